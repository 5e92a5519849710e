"""Gives a model the drafter that its caller or its spec asks for, and finds that one's weights."""

import logging
from collections.abc import Collection
from dataclasses import replace
from difflib import get_close_matches
from os import PathLike
from pathlib import Path

from mpkspec.arguments import check_count, shown
from mpkspec.checkpoint.as_spec import resolve_spec
from mpkspec.checkpoint.open import Checkpoint, open_weights, random_seed
from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.checkpoint.weights import Weights
from mpkspec.errors import InputError
from mpkspec.files import holds
from mpkspec.ir.drafter import Drafter, DraftModel
from mpkspec.ir.expr import Dot, walk
from mpkspec.ir.formats import BF16
from mpkspec.ir.graph import Graph
from mpkspec.lower.draft.model import draft_model, elaborated, own_head
from mpkspec.lower.graph.quantise import with_formats
from mpkspec.lower.pipeline import Lowered
from mpkspec.schema import limits
from mpkspec.schema.diagnostics import Report
from mpkspec.schema.document import MTP, NGRAM, NO_DRAFTER
from mpkspec.schema.overrides import format_overrides

_NGRAM_TOKENS, _MTP_TOKENS, _MODEL_TOKENS = 15, 3, 4

log = logging.getLogger("mpkspec")


def _drafter(lowered: Lowered, draft: str | Path, tokens: int | None) -> Drafter:
    if draft == NGRAM:
        return Drafter(NGRAM, tokens or _NGRAM_TOKENS)
    if draft == MTP:
        return Drafter(MTP, tokens or _MTP_TOKENS, own_head(lowered.spec))
    if isinstance(draft, str) and not holds(Path(draft).exists):
        for word in get_close_matches(draft, (NGRAM, MTP, NO_DRAFTER), 1, cutoff=0.65):
            raise InputError(f"there is no drafter `{draft}`; did you mean `{word}`?")
    model = draft_model(resolve_spec(draft), format_overrides(lowered.spec.overrides))
    name, most = model.spec.name, model.most_tokens
    if tokens and most and tokens > most:
        raise InputError(f"{name} drafts at most {most} tokens a round, not {tokens}")
    return Drafter(name, tokens or min(most or _MODEL_TOKENS, limits.DRAFT_TOKENS), model)


def with_draft(lowered: Lowered, draft: object = None, tokens: int | None = None) -> Lowered:
    """`draft` takes the place of the spec's section, and `tokens` that of its number."""
    if tokens is not None:
        tokens = check_count("the drafted tokens", tokens, limits.DRAFT_TOKENS)
    if draft is None and (section := lowered.spec.draft):
        draft, tokens = section.model, tokens or section.tokens
    if draft is None or draft == NO_DRAFTER:
        if tokens:
            raise InputError("a number of drafted tokens needs a drafter, such as `--draft ngram`")
        return lowered
    if not isinstance(draft, str | PathLike):
        raise InputError(f"the drafter must be `{NGRAM}`, `{MTP}` or a spec, not {shown(draft)}")
    named = draft if isinstance(draft, str) else Path(draft)
    return lowered.drafted_by(_drafter(lowered, named, tokens))


def _in_bf16(graph: Graph, names: Collection[str]) -> Graph:
    """A drafter's graph lists none of the matrices that it takes from its target."""
    products = (node for node in walk(*graph.definitions.values()) if isinstance(node, Dot))
    read = {tensor.name: tensor for node in products for tensor in node.tensor.stored}
    whole = with_formats(
        replace(graph, tensors=read | {**graph.tensors}), dict.fromkeys(names, BF16)
    )
    return replace(whole, tensors={name: whole.tensors[name] for name in graph.tensors})


def _as_stored(model: DraftModel, weights: Weights) -> DraftModel:
    if weights.untied:
        model = elaborated(model.spec.untied(weights.untied), Report(), model.is_in_target)
    return replace(model, graph=_in_bf16(model.graph, weights.unquantised))


def drafter_weights(
    lowered: Lowered, target: Checkpoint, source: str | Path | None
) -> tuple[Lowered, Weights]:
    """`source` is what the target's weights were given as. If those are random, so are these.

    The model comes back changed if they have values of their own for a tensor that the spec ties,
    or are quantised but for some matrices.
    """
    assert lowered.drafter and lowered.drafter.model
    drafter, model = lowered.drafter, lowered.drafter.model
    has_own_seed = not model.is_in_target and random_seed(model.spec.checkpoint) is not None
    if random_seed(target.name) is not None and not has_own_seed:
        return lowered, target.weights
    if model.spec.checkpoint is None and not model.is_in_target:
        log.warning(
            "the drafter %s names no `checkpoint`, so its weights are random; "
            "the answer stays the same, but comes more slowly",
            drafter.name,
        )
        return lowered, RandomWeights(0)
    weights = open_weights(source if model.is_in_target else None, model.spec, model.graph)
    if weights.untied or weights.unquantised:
        lowered = lowered.drafted_by(replace(drafter, model=_as_stored(model, weights)))
    return lowered, weights
