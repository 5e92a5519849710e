"""Lowers a spec again, with the changes that a question asks for or that a trace ran with."""

import json
from collections.abc import Sequence
from dataclasses import replace

from mpkspec.api.drafter import with_draft
from mpkspec.ir.drafter import Drafter
from mpkspec.ir.formats import BF16
from mpkspec.lower.draft.model import draft_model
from mpkspec.lower.pipeline import Lowered, lower
from mpkspec.schema.document import MTP, NGRAM
from mpkspec.schema.overrides import (
    format_overrides,
    kv_cache_override,
    quantize_override,
    without_quantize,
)
from mpkspec.schema.source import Source
from mpkspec.tools.what_if.question import Question
from mpkspec.trace.format import Kind, Timeline


def scheduled_as(lowered: Lowered, kind: Kind) -> Lowered:
    """With the settings that a trace ran under, which need not be today's defaults."""
    names = "tiles_in_flight", "prefetch_tiles", "register_tiles"
    settings = {name: getattr(kind, name) for name in names}
    settings["handoff"] = "data" if kind.polls else "counters"
    return lowered.tuned(lowered.tuning.model_copy(update=settings))


def edited(
    sources: tuple[Source, ...], overrides: Sequence[str], ranks: int, asked: Question, drafts: bool
) -> Lowered:
    """With the question's params and formats. That of weights is a file that extends the spec."""
    if asked.format:
        section = None if asked.format == BF16.name else {"format": asked.format}
        text = json.dumps({"extends": sources[0].name, "quantize": section})
        sources = (Source(f"what-if/{sources[0].name}", text), *sources)
        overrides = without_quantize(overrides)  # or a `--quantize` would win over that file
        if section and drafts:  # which covers the drafter too
            overrides = (*overrides, quantize_override(asked.format))
    cache = [kv_cache_override(asked.kv_cache)] if asked.kv_cache else []
    return lower(sources, (*overrides, *asked.overrides, *cache), ranks)


def redrafted(lowered: Lowered, drafter: Drafter) -> Lowered:
    """With that drafter, in the formats that the model now has."""
    if not drafter.model or drafter.model.is_in_target:
        return with_draft(lowered, drafter.name, drafter.tokens)
    model = draft_model(drafter.model.spec.sources, format_overrides(lowered.spec.overrides))
    return lowered.drafted_by(replace(drafter, model=model))


def drafted_as(lowered: Lowered, theirs: tuple[Source, ...], timeline: Timeline) -> Lowered:
    """With the drafter that a trace ran. `theirs` are its files, if it is a spec of its own."""
    ops = timeline.manifest.ops
    passes = sum(op.core == "sample" for op in ops) - 1
    if theirs:
        model = draft_model(theirs, format_overrides(lowered.spec.overrides))
        tokens = passes if passes > 1 else model.most_tokens or 1
        return lowered.drafted_by(Drafter(model.spec.name, tokens, model))
    if any(op.core == "lookup" for op in ops):
        return with_draft(lowered, NGRAM)
    has_head = lowered.spec.mtp and any(op.name.startswith("context_") for op in ops)
    return with_draft(lowered, MTP, passes or None) if has_head else lowered


def with_drafter(lowered: Lowered, asked: Question) -> Lowered:
    if asked.draft:
        return with_draft(lowered, asked.draft, asked.draft_tokens)
    return lowered


def with_keys(lowered: Lowered, asked: Question) -> Lowered:
    return lowered.tuned(lowered.tuning.but(**asked.schedule)) if asked.schedule else lowered
