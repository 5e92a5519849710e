"""Finds the steps that `--kind` names: a bucket's, or those of an alias such as `prefill`."""

from collections.abc import Callable
from dataclasses import replace

from mpkspec.errors import InputError
from mpkspec.ir.bucket import ALIASES, DECODE, LONG, ROUNDS, bucket_named
from mpkspec.trace.format import Timeline, Trace
from mpkspec.trace.log import Contents

_PROMPT_KINDS = ("prefill", "wide")

Test = Callable[[Contents], object]


def _recorded(trace: Trace) -> dict[str, Timeline]:
    return {timeline.kind.name: timeline for timeline in trace.timelines if len(timeline.steps)}


def _where(timeline: Timeline, test: Test) -> tuple[int, ...]:
    return tuple(step for step, held in enumerate(timeline.contents) if test(held))


def _by_alias(trace: Trace, kind: str) -> Timeline | None:
    """From the bucket that the name selects, or else from that with the most such steps."""
    timelines = [timeline for timeline in trace.timelines if timeline.kind.rows > 1]
    tests: list[Test] = [lambda held: held.prompts]
    if kind not in _PROMPT_KINDS:  # a step of decoding alone is preferred to a mixed one
        tests = [lambda held: not held.prompts, lambda held: held.decoding]
    for test in tests:
        if found := [replace(t, selected=own) for t in timelines if (own := _where(t, test))]:
            return max(found, key=lambda t: (t.kind.name == bucket_named(kind), len(t.selected)))
    return None


def find_timeline(trace: Trace, kind: str) -> Timeline | None:
    recorded = _recorded(trace)
    if kind in recorded:
        return recorded[kind]
    if kind in ALIASES:
        return _by_alias(trace, kind)
    return next((t for name, t in recorded.items() if bucket_named(name) == kind), None)


def counterpart(trace: Trace, kind: str) -> Timeline | None:
    """To compare with steps of that kind.

    Two schedules may give a token to different buckets, a batch may never run one row, and only
    a run with a drafter has rounds.
    """
    found = find_timeline(trace, kind)
    if not found and kind in ROUNDS:
        usual = choose_timeline(trace)
        decoding = _where(usual, lambda held: not held.prompts)
        return replace(usual, selected=decoding) if decoding else None
    if found or kind not in (DECODE, LONG):
        return found
    return find_timeline(trace, LONG if kind == DECODE else DECODE) or _by_alias(trace, DECODE)


def choose_timeline(trace: Trace, kind: str | None = None) -> Timeline:
    """By default the bucket that hung, or else the one with the most steps that decode."""
    recorded = _recorded(trace)
    if kind is None:
        return max(
            recorded.values(),
            key=lambda t: (bool(t.hang), len(_where(t, lambda held: held.decoding)), len(t.steps)),
        )
    if found := find_timeline(trace, kind):
        return found
    if kind == DECODE and (found := _by_alias(trace, kind)):  # as in a batch that ends together
        return found
    title = trace.manifest.title
    logged = (own for t in trace.timelines for own in t.logged_contents)
    if kind in _PROMPT_KINDS and any(held.prompt_rows > 1 for held in logged):
        raise InputError(
            f"{title}, has times only for each bucket's latest steps, and none holds a prompt; "
            "trace a run with fewer new tokens"
        )
    if logs := [t.log for t in trace.timelines if t.kind.name == kind and len(t.log)]:
        raise InputError(f"{title}, logged {len(logs[0]):,} {kind} steps, but has times for none")
    raise InputError(f"{title}, has no {kind} steps, only {' and '.join(recorded)}")


def choose_steps(timeline: Timeline, step: int | None) -> list[int] | None:
    """`step` counts the selected steps from 1."""
    if step is not None and not 1 <= step <= len(timeline.shown):
        which = "such" if timeline.selected else timeline.kind.name
        raise InputError(f"this trace has {which} steps 1 to {len(timeline.shown)}, not {step}")
    return None if step is None else [timeline.shown[step - 1]]
