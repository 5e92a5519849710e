"""Asks the simulator about specs, and about changes to traced runs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mpkspec.device.describe import describe_kernel
from mpkspec.emit.source import emit_source
from mpkspec.errors import InputError
from mpkspec.lower.pipeline import Lowered, lower
from mpkspec.schema.source import Source
from mpkspec.tools.question import DEFAULT_CONTEXT, USAGE, parse_question
from mpkspec.trace.format import ENDED, Kind, Trace
from mpkspec.trace.profile import Profile, profile_for
from mpkspec.trace.record import Clock, Recorder
from mpkspec.trace.simulator import missing_costs, simulate
from mpkspec.trace.totals import Totals


def _recorder(
    lowered: Lowered, profile: Profile, sms: int, context: int, shared_gpu: bool
) -> Recorder:
    """Of the bucket that runs one row at that context."""
    buckets = [b for b in lowered.buckets(sms) if b.rows == 1 and b.long_from <= context]
    program = lowered.program(buckets[-1])
    kernel = describe_kernel(program, emit_source(program, profile.gpu))
    clock = Clock("simulated", profile.device, 0, profile.bytes_a_second, shared_gpu)
    return Recorder(lowered.spec, [kernel], clock)


def _scheduled_as(lowered: Lowered, kind: Kind) -> Lowered:
    """With the settings that a trace ran under, which need not be today's defaults."""
    names = "tiles_in_flight", "prefetch_tiles", "register_tiles"
    settings = {name: getattr(kind, name) for name in names}
    settings["handoff"] = "data" if kind.polls else "counters"
    return lowered.tuned(lowered.tuning.model_copy(update=settings))


def simulate_spec(
    lowered: Lowered,
    profile: Profile,
    context: int = DEFAULT_CONTEXT,
    what_if: str = "",
    shared_gpu: bool = False,
) -> Trace:
    """Each rank has a GPU of the profile, or with `shared_gpu` an equal part of one."""
    asked, spec = parse_question(what_if), lowered.spec
    if asked.ranks not in (None, lowered.plan.ranks):
        lowered = lower(spec.sources, spec.overrides, asked.ranks).tuned(spec.tuning)
    shared_gpu &= lowered.plan.ranks > 1 and not asked.ranks
    sms = asked.sms or max(1, profile.sms // (lowered.plan.ranks if shared_gpu else 1))
    recorder = _recorder(lowered, profile, sms, context, shared_gpu)
    (schedule,) = recorder.finish().timelines
    question = parse_question(what_if, [op.name for op in schedule.manifest.ops])
    assumed: dict[str, Any] = {"what_if": what_if, "profile": profile.model_dump()}
    if question.changes.speedups:  # they cut the bytes, so that the spec's floor no longer holds
        assumed["bytes_a_second"] = None
    manifest = schedule.manifest.model_copy(update=assumed)
    times = simulate(schedule, profile, context, question.changes).times
    recorder.count_step(schedule.kind.name, np.array([[0, context, 1, 1]]))
    recorder.add(schedule.kind.name, times, np.zeros((1, 1, 0), np.int64))
    return Trace(manifest, (replace(recorder.finish().timelines[0], manifest=manifest),))


@dataclass(frozen=True)
class Answer:
    question: str
    before_ns: float  # both simulated
    after_ns: float

    @property
    def change_ns(self) -> float:
        return self.after_ns - self.before_ns


class Oracle:
    """Compares the simulation of a trace's schedule with and without a change."""

    def __init__(self, totals: Totals) -> None:
        self.timeline, self.context = totals.timeline, round(totals.context)
        self.profile = profile_for(totals.timeline.manifest)

    @cached_property
    def refusal(self) -> str | None:
        if self.timeline.manifest.measured_on == "cpu":
            return "the simulator models a GPU, and this trace is of the CPU; simulate its spec"
        if self.timeline.kind.rows > 1:
            return "the simulator models decode steps only, with one row"
        return missing_costs(self.timeline, self.profile)

    def _step_ns(self, question: str) -> float:
        schedule, manifest = self.timeline, self.timeline.manifest
        asked = parse_question(text := f"{manifest.what_if},{question}")
        now = ranks, sms, shared_gpu = manifest.ranks, schedule.tasks.rank_sms, manifest.shared_gpu
        if asked.ranks:  # each gets all that the trace had of one card
            ranks, sms, shared_gpu = asked.ranks, schedule.kind.sms // manifest.gpus, False
        if (ranks, sms := asked.sms or sms, shared_gpu) != now:
            sources = tuple(Source(source.name, source.text) for source in manifest.sources)
            lowered = lower(sources, manifest.overrides, ranks)
            if ranks == manifest.ranks:  # another shard has defaults of its own
                lowered = _scheduled_as(lowered, schedule.kind)
            recorder = _recorder(lowered, self.profile, sms, self.context, shared_gpu)
            (schedule,) = recorder.finish().timelines
        names = [op.name for op in (*manifest.ops, *schedule.manifest.ops)]
        changes = parse_question(text, names).changes
        return float(simulate(schedule, self.profile, self.context, changes).times[0, -1, ENDED])

    @cached_property
    def before_ns(self) -> float:
        return self._step_ns("")

    def ask(self, question: str) -> Answer:
        if self.refusal:
            raise InputError(self.refusal)
        if not question.strip(", "):
            raise InputError(f"this what-if is empty; write {USAGE}")
        after_ns = self._step_ns(question)
        return Answer(question, self.before_ns, after_ns)
