"""Asks the simulator about specs, and about changes to traced runs."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mpkspec.api.drafter import with_draft
from mpkspec.errors import InputError
from mpkspec.ir.drafter import Drafter
from mpkspec.ir.formats import BF16
from mpkspec.lower.draft.model import draft_model
from mpkspec.lower.pipeline import Lowered, lower
from mpkspec.schema.document import MTP, NGRAM, NO_DRAFTER
from mpkspec.schema.overrides import (
    format_overrides,
    kv_cache_override,
    quantize_override,
    without_quantize,
)
from mpkspec.schema.source import Source
from mpkspec.tools.question import DEFAULT_CONTEXT, USAGE, Question, parse_question, without_yaml
from mpkspec.tools.simulated_steps import Batch, most_drafts, schedule
from mpkspec.trace.format import ENDED, STAMPS, Kind, Timeline, Trace
from mpkspec.trace.log import POSITION
from mpkspec.trace.profile import Profile, profile_for
from mpkspec.trace.simulator import Changes, missing_costs, simulate, simulate_step
from mpkspec.trace.totals import Totals
from mpkspec.trace.views.sentences import microseconds

_DRAFT_CHANCE = 0.7  # that a draft is accepted if those before it are, unless a question says
_KEYS_OF_ALL_BUCKETS = {"ring_tiles"}  # the other `schedule:` keys are for steps of one row


def _scheduled_as(lowered: Lowered, kind: Kind) -> Lowered:
    """With the settings that a trace ran under, which need not be today's defaults."""
    names = "tiles_in_flight", "prefetch_tiles", "register_tiles"
    settings = {name: getattr(kind, name) for name in names}
    settings["handoff"] = "data" if kind.polls else "counters"
    return lowered.tuned(lowered.tuning.model_copy(update=settings))


def _edited(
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


def _redrafted(lowered: Lowered, drafter: Drafter) -> Lowered:
    """With that drafter, in the formats that the model now has."""
    if not drafter.model or drafter.model.is_in_target:
        return with_draft(lowered, drafter.name, drafter.tokens)
    model = draft_model(drafter.model.spec.sources, format_overrides(lowered.spec.overrides))
    return lowered.drafted_by(replace(drafter, model=model))


def _drafted_as(lowered: Lowered, theirs: tuple[Source, ...], timeline: Timeline) -> Lowered:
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


def _with_drafter(lowered: Lowered, asked: Question) -> Lowered:
    if asked.draft:
        return with_draft(lowered, asked.draft, asked.draft_tokens)
    return lowered


def _with_keys(lowered: Lowered, asked: Question) -> Lowered:
    return lowered.tuned(lowered.tuning.but(**asked.schedule)) if asked.schedule else lowered


def _timed(trace: Trace, profile: Profile, changes: Changes, assumed: dict[str, Any]) -> Trace:
    """The steps run one after another."""
    manifest, now_ns = trace.manifest.model_copy(update=assumed), 0
    turns = ((n, step, t) for t in trace.timelines for step, n in enumerate(t.steps.number))
    for _, step, timeline in sorted(turns, key=lambda turn: turn[0]):
        times = timeline.steps.times[step]
        times[:] = simulate_step(timeline, profile, step, changes)
        times[:, STAMPS] += now_ns
        now_ns = timeline.end_ns(step)
    timelines = (replace(t, manifest=manifest.seen_from(t.kind)) for t in trace.timelines)
    return Trace(manifest, tuple(timelines))


def simulate_spec(
    lowered: Lowered,
    profile: Profile,
    context: int = DEFAULT_CONTEXT,
    what_if: str = "",
    shared_gpu: bool = False,
    batches: Sequence[Batch] = (),
) -> Trace:
    """A step for each batch, or else one in which a sequence with `context` tokens decodes.

    Each rank has a GPU of the profile, or with `shared_gpu` an equal part of one.
    """
    what_if = without_yaml(what_if)
    asked, spec, drafter = parse_question(what_if), lowered.spec, lowered.drafter
    if asked.accept:
        raise InputError("`accept` does not change a round's time; it is for `report --what-if`")
    ranks = asked.ranks or lowered.plan.ranks
    if ranks != lowered.plan.ranks or asked.changes_the_model:
        drafts = bool(drafter or asked.draft)
        lowered = _edited(spec.sources, spec.overrides, ranks, asked, drafts).tuned(spec.tuning)
        if drafter and not asked.draft:
            lowered = _redrafted(lowered, drafter)
    lowered = _with_keys(_with_drafter(lowered, asked), asked)
    shared_gpu &= lowered.plan.ranks > 1 and not asked.ranks
    sms = asked.sms or max(1, profile.sms // (lowered.plan.ranks if shared_gpu else 1))
    if asked.draft or not batches:
        plain = batches or [Batch.decoding(1, context)]
        batches = [batch.with_drafts(most_drafts(lowered)) for batch in plain]
    trace = schedule(lowered, profile, sms, batches, shared_gpu)
    names = [op.name for timeline in trace.timelines for op in timeline.manifest.ops]
    changes = parse_question(what_if, names).changes
    assumed: dict[str, Any] = {"what_if": what_if, "profile": profile.model_dump()}
    if changes.speedups:  # they cut the bytes, so that the spec's floor no longer holds
        assumed["bytes_a_second"] = None
    return _timed(trace, profile, changes, assumed)


@dataclass(frozen=True)
class Answer:
    question: str
    before_ns: float  # both simulated
    after_ns: float
    is_per_token: bool = False  # the times are for one token of each sequence, not for a step
    caveat: str = ""  # why some of the question made no difference

    @property
    def change_ns(self) -> float:
        return self.after_ns - self.before_ns

    @property
    def text(self) -> str:
        size = microseconds(abs(self.change_ns))
        sign = "slower" if self.change_ns > 0 else "faster"
        change = "takes as long" if size == microseconds(0) else f"is {size} {sign}"
        effect = f"a step {change}"
        if self.is_per_token:
            before, after = microseconds(self.before_ns), microseconds(self.after_ns)
            effect = f"a token {change}: {after}, from {before}"
        return f"Simulated with {self.question}, {effect}. {self.caveat}".rstrip()


def _tokens(batch: Batch, accept: float | None) -> float:
    """The tokens that a step gives each sequence: `accept` if given, or else an estimate."""
    expected = sum(_DRAFT_CHANCE**drafts for drafts in range(batch.drafts + 1))
    return min(accept or round(expected, 1), batch.drafts + 1)


class Oracle:
    """Compares the simulation of a trace's schedule with and without a change.

    For many rows it simulates the step of median length, with that step's chunks and experts.
    """

    def __init__(self, totals: Totals) -> None:
        self.timeline, self.context = totals.timeline, round(totals.context)
        self.profile = profile_for(totals.timeline.manifest)
        self._step = totals.steps[int(np.argsort(totals.lengths_ns)[len(totals.steps) // 2])]

    def answers_as(self, other: "Oracle") -> bool:
        """Whether both simulate the same step. With one row, only the context tells steps apart."""
        if self.timeline is not other.timeline:
            return False
        is_one_row = self.timeline.kind.rows == 1
        return self.context == other.context if is_one_row else self._step == other._step

    @cached_property
    def refusal(self) -> str | None:
        if self.timeline.manifest.measured_on == "cpu":
            return "the simulator models a GPU, and this trace is of the CPU; simulate its spec"
        if self.timeline.kind.rows > 1 and not self.timeline.is_logged:
            return "this trace does not say what its steps of many rows held; record it again"
        return missing_costs(self.timeline, self.profile)

    @cached_property
    def _batch(self) -> Batch:
        if self.timeline.kind.rows == 1:
            return Batch.decoding(1, self.context)
        return Batch.of(self.timeline, self._step)

    def _lowered(self, asked: Question, ranks: int, keeps_schedule: bool) -> Lowered:
        timeline, manifest = self.timeline, self.timeline.manifest
        sources = tuple(Source(source.name, source.text) for source in manifest.sources)
        may_draft = timeline.kind.rows > 1 or bool(asked.draft)
        lowered = _edited(sources, manifest.overrides, ranks, asked, may_draft)
        if may_draft and not asked.draft:
            own_files = len(lowered.spec.sources) - bool(asked.format)
            lowered = _drafted_as(lowered, sources[own_files:], timeline)
        if keeps_schedule and timeline.kind.rows == 1:
            lowered = _scheduled_as(lowered, timeline.kind)
        return _with_keys(_with_drafter(lowered, asked), asked)

    def _step_ns(self, question: str, afresh: bool = False) -> tuple[float, Batch]:
        """With `afresh`, the spec is lowered again even if the question does not call for it."""
        timeline, manifest, step = self.timeline, self.timeline.manifest, self._step
        asked, batch = parse_question(text := f"{manifest.what_if},{question}"), self._batch
        now = ranks, sms, shared_gpu = manifest.ranks, timeline.tasks.rank_sms, manifest.shared_gpu
        if asked.ranks:  # each gets all that the trace had of one card
            ranks, sms, shared_gpu = asked.ranks, timeline.kind.sms // manifest.gpus, False
        if (ranks, sms := asked.sms or sms, shared_gpu) != now or asked.edits_the_spec or afresh:
            added = parse_question(question)  # without the trace's own what-if
            # Another shard, or another format, has defaults of its own.
            keeps_schedule = ranks == manifest.ranks and not added.format
            lowered = self._lowered(asked, ranks, keeps_schedule)
            if added.draft:
                batch = batch.with_drafts(most_drafts(lowered))
            (timeline,) = schedule(lowered, self.profile, sms, [batch], shared_gpu).timelines
            step = 0
        names = [op.name for op in (*manifest.ops, *timeline.manifest.ops)]
        changes = parse_question(text, names).changes
        if timeline.kind.rows == 1:
            times = simulate(timeline, self.profile, int(batch.chunks[0, POSITION]), changes).times
        else:
            times = simulate_step(timeline, self.profile, step, changes)
        return float(times[0, -1, ENDED]), batch

    @cached_property
    def before_ns(self) -> float:
        return self._step_ns("")[0]

    @cached_property
    def _unedited_ns(self) -> float:
        """Today's compiler may differ from the trace's, which is no part of an edit's gain."""
        return self._step_ns("", afresh=True)[0]

    def _caveat(self, asked: Question, batch: Batch) -> str:
        """For a change that this step, or the simulator, ignores."""
        if asked.draft not in (None, NO_DRAFTER) and not batch.is_round:
            return "A step drafts nothing if it holds a prompt, or has no rows to spare."
        if batch.rows > 1 and (idle := sorted(asked.schedule.keys() - _KEYS_OF_ALL_BUCKETS)):
            return f"`{idle[0]}` applies only to steps of one row."
        if "prefetch_gap_cycles" in asked.schedule:
            return "The simulator does not model `prefetch_gap_cycles`; `mpkspec tune` measures it."
        return ""

    def ask(self, question: str) -> Answer:
        """If the question adds, changes or removes a drafter, the answer is per token."""
        if self.refusal:
            raise InputError(self.refusal)
        if not question.strip(", "):
            raise InputError(f"this what-if is empty; write {USAGE}")
        question = without_yaml(question)
        after_ns, batch = self._step_ns(question)
        asked = parse_question(question)
        before_ns = self._unedited_ns if asked.edits_the_spec else self.before_ns
        caveat = self._caveat(asked, batch)
        if not asked.draft:
            return Answer(question, before_ns, after_ns, caveat=caveat)
        drafting = batch if batch.is_round else self._batch
        if (tokens := _tokens(drafting, asked.accept)) < (asked.accept or 0):
            raise InputError(f"a step here gives at most {tokens:g} tokens, not {asked.accept:g}")
        if drafting.is_round and not asked.accept:
            question = f"{question},accept={tokens:g}"
        before_ns /= _tokens(self._batch, tokens)
        return Answer(
            question, before_ns, after_ns / _tokens(batch, tokens), drafting.is_round, caveat
        )
