"""Checks that the parts of a trace agree, so that whatever reads it can index without care."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from mpkspec.ir.values import Array
from mpkspec.schema import limits
from mpkspec.trace.format import BEGAN, ENDED, READY, Kind, Manifest, Timeline, Trace

_LATEST_NS = 1 << 53

Checks = Iterator[tuple[object, str]]  # each a condition, and what is wrong if it fails


def _within(numbers: Array, end: int) -> bool:
    return not numbers.size or bool(numbers.min() >= 0 and numbers.max() < end)


def _rising(numbers: Array) -> bool:
    return bool((np.diff(numbers) >= 0).all())


def _check_manifest(manifest: Manifest, own: Kind) -> Checks:
    ops = manifest.ops
    yield all(op.main < len(op.members) for op in ops), "an op's main step is missing"
    yield all(op.choices[0] < op.choices[1] for op in ops if op.choices), "an op has no expert"
    producers = [(n, r.producer) for n, op in enumerate(ops) for r in op.regions]
    yield all(p is None or p < n for n, p in producers), "an op reads from a later one"
    places = [place for op in ops for m in op.members for place in (m.place, *m.callers)]
    places += own.line_map.values()
    lines = [source.text.count("\n") + 1 for source in manifest.sources]
    in_files = all(p.source < len(lines) and p.line <= lines[p.source] for p in places)
    yield in_files, "a place lies outside the spec's files"
    yield len(own.op_lines) == len(ops), "an op has no CUDA"
    kinds = [kind.name for kind in manifest.kinds]
    yield not manifest.hang or manifest.hang.kind in kinds, "the hang is in no kind of step"


def _check_timeline(timeline: Timeline, ops: int) -> Checks:
    tasks, events, steps = timeline.tasks, timeline.events, timeline.steps
    count = tasks.op.size
    per_task = (tasks.op, tasks.first, tasks.last, tasks.queue, events.wait)
    yield all(array.shape == (count,) for array in per_task), "the task arrays differ in length"
    in_order = _rising(tasks.op) and np.array_equal(np.unique(tasks.op), np.arange(ops))
    yield in_order, "the tasks do not follow the ops"
    units = _within(tasks.first, limits.SIZE) and _within(tasks.last, limits.SIZE + 1)
    yield units and (tasks.first < tasks.last).all(), "a task has no units"
    yield np.array_equal(np.sort(tasks.queue), np.arange(count)), "the queues miss a task"
    starts, ranks = tasks.queue_start, tasks.ranks
    yield (
        timeline.kind.sms <= ranks * limits.SMS and starts.shape == (timeline.kind.sms + 1,),
        "an SM has no queue",
    )
    yield timeline.kind.sms % ranks == 0, "the ranks differ in their SMs"
    yield starts[0] == 0 and starts[-1] == count and _rising(starts), "the queues overlap"
    yield (
        (np.diff(tasks.queue) > 0)[np.diff(tasks.sm[tasks.queue]) == 0].all(),
        "a queue is out of order",
    )

    signals = (events.signal_task.size,)
    yield events.signal_task.shape == events.signal_event.shape == signals, "a signal has no task"
    known = _within(events.wait, events.count.size) and _within(
        events.signal_event, events.count.size
    )
    yield (
        known and _within(events.signal_task, count) and _rising(events.signal_task),
        "an event is unknown",
    )
    yield (
        events.shared.ndim == 1 and _within(events.shared, events.count.size),
        "an event is unknown",
    )
    counted = np.bincount(events.signal_event, minlength=events.count.size)
    yield np.array_equal(counted, events.count) and counted.all(), "an event's count is wrong"
    last_op = np.zeros(len(counted), np.int64)
    np.maximum.at(last_op, events.signal_event, tasks.op[events.signal_task])
    yield (
        ((events.wait == 0) | (last_op[events.wait] < tasks.op)).all(),
        "a task waits for a later one",
    )

    awaited = np.isin(events.signal_event, events.wait[events.wait != 0])
    has_successor = np.bincount(events.signal_task[awaited], minlength=count) > 0
    closes = events.producers(0).tolist() == [*range(count - ranks, count)]
    yield closes and has_successor[:-ranks].all(), "the last task does not close the step"
    yield np.array_equal(tasks.rank[-ranks:], np.arange(ranks)), "a rank has no last task"
    sizes, differ = np.bincount(tasks.rank), "the ranks run different programs"
    yield (sizes == sizes[0]).all(), differ
    alike = (tasks.op, tasks.first, tasks.last, tasks.sm % tasks.rank_sms)
    yield all((each[timeline.twins] == each[timeline.twins[0]]).all() for each in alike), differ
    yield _rising(tasks.op * ranks + tasks.rank), "an op's tasks do not follow the ranks"

    recorded = steps.position.size
    yield steps.position.shape == steps.rows.shape == (recorded,), "a step has no position"
    yield (
        _within(steps.position, limits.SIZE) and _within(steps.rows, limits.SIZE),
        "a step is too long",
    )
    yield steps.times.shape == (recorded, count, 4), "the records do not match the tasks"
    if steps.experts.size:
        choices = max((op.choices[1] for op in timeline.manifest.ops if op.choices), default=0)
        fits = steps.experts.shape == (recorded, timeline.kind.rows, choices)
        yield fits and _within(steps.experts, limits.EXPERTS), "the experts do not match the routes"
    began, ready, ended = (steps.times[..., column] for column in (BEGAN, READY, ENDED))
    ordered = (began <= ready).all() and (ready <= ended).all()
    yield _within(steps.times, _LATEST_NS) and ordered, "a task's times are out of order"
    yield _rising(ended[:, -1]), "the steps are out of order"
    queued = tasks.turn > 0
    yield (began[:, queued] >= ended[:, tasks.before[queued]]).all(), "an SM runs two tasks at once"

    if hang := timeline.hang:
        known = all(wait.task < count and wait.event < len(counted) for wait in hang.waits)
        yield known and recorded, "the hang is in no recorded step"


def inconsistency(trace: Trace) -> str | None:
    """The first thing that is wrong. Each check may rely on those before it."""
    for timeline in trace.timelines:
        manifest = timeline.manifest
        checks = (
            _check_manifest(manifest, timeline.kind),
            _check_timeline(timeline, len(manifest.ops)),
        )
        for holds, problem in chain(*checks):
            if not holds:
                return problem
    return None if any(len(t.steps) for t in trace.timelines) else "it holds no steps"
