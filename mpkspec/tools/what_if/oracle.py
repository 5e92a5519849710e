"""Estimates what a change would gain a traced run."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mpkspec.errors import InputError
from mpkspec.lower.pipeline import Lowered
from mpkspec.schema.document import NO_DRAFTER
from mpkspec.schema.source import Source
from mpkspec.tools.what_if.edits import drafted_as, edited, scheduled_as, with_drafter, with_keys
from mpkspec.tools.what_if.question import USAGE, Question, parse_question, without_yaml
from mpkspec.tools.what_if.steps import Batch, most_drafts, schedule
from mpkspec.trace.format import ENDED
from mpkspec.trace.log import POSITION
from mpkspec.trace.profile import profile_for
from mpkspec.trace.simulator import missing_costs, simulate, simulate_step
from mpkspec.trace.totals import Totals
from mpkspec.trace.views.sentences import microseconds

_DRAFT_CHANCE = 0.7  # that a draft is accepted if those before it are, unless a question says
_KEYS_OF_ALL_BUCKETS = {"ring_tiles"}  # the other `schedule:` keys are for steps of one row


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
        lowered = edited(sources, manifest.overrides, ranks, asked, may_draft)
        if may_draft and not asked.draft:
            own_files = len(lowered.spec.sources) - bool(asked.format)
            lowered = drafted_as(lowered, sources[own_files:], timeline)
        if keeps_schedule and timeline.kind.rows == 1:
            lowered = scheduled_as(lowered, timeline.kind)
        return with_keys(with_drafter(lowered, asked), asked)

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
