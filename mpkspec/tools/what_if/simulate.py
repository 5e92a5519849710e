"""Simulates the steps of a spec, which gives a trace."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mpkspec.errors import InputError
from mpkspec.lower.pipeline import Lowered
from mpkspec.tools.what_if.edits import edited, redrafted, with_drafter, with_keys
from mpkspec.tools.what_if.question import DEFAULT_CONTEXT, parse_question, without_yaml
from mpkspec.tools.what_if.steps import Batch, most_drafts, schedule
from mpkspec.trace.format import STAMPS, Trace
from mpkspec.trace.profile import Profile
from mpkspec.trace.simulator import Changes, simulate_step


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
        lowered = edited(spec.sources, spec.overrides, ranks, asked, drafts).tuned(spec.tuning)
        if drafter and not asked.draft:
            lowered = redrafted(lowered, drafter)
    lowered = with_keys(with_drafter(lowered, asked), asked)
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
