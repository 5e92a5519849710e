"""Checks that the parts of a trace agree, so that whatever reads it can index without care."""

from collections.abc import Iterator

import numpy as np

from mpkspec.ir.layout import MAX_SEQUENCES
from mpkspec.ir.values import Array
from mpkspec.schema import limits
from mpkspec.trace.format import BEGAN, ENDED, READY, Kind, Manifest, Timeline, Trace
from mpkspec.trace.log import OUTPUTS, POSITION, REQUEST_EVENTS, ROWS, Log, Requests

_LATEST_NS = _MOST_WORK = 1 << 53
_MOST_CONTEXT = limits.SIZE * MAX_SEQUENCES  # of all a step's chunks

Checks = Iterator[tuple[object, str]]  # each a condition, and what is wrong if it fails


def _within(numbers: Array, end: int) -> bool:
    return not numbers.size or bool(numbers.min() >= 0 and numbers.max() < end)


def _rising(numbers: Array) -> bool:
    return bool((np.diff(numbers) >= 0).all())


def _is_clock(times_ns: Array, count: int) -> bool:
    """Of so many entries. A trace may lack it."""
    is_whole = times_ns.shape in ((0,), (count,))
    return is_whole and _within(times_ns, _LATEST_NS) and _rising(times_ns)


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
    yield not manifest.hang or manifest.hang.kind in kinds, "the hang is in no bucket"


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
    has_successor[tasks.before[tasks.turn > 0]] = True  # the next on its SM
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
        _within(steps.position, _MOST_CONTEXT) and _within(steps.rows, limits.SIZE),
        "a step is too long",
    )
    yield steps.times.shape == (recorded, count, 4), "the records do not match the tasks"
    if steps.experts.size:
        choices = max((op.choices[1] for op in timeline.manifest.ops if op.choices), default=0)
        shape = steps.experts.shape
        fits = len(shape) == 3 and shape[::2] == (recorded, choices)
        fits = fits and steps.rows.max() <= shape[1] <= timeline.kind.rows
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


def _check_log(log: Log, ops: int) -> Checks:
    count, chunks = log.number.size, log.chunks
    by_step = (log.number, log.chunk_count, log.floor_bytes)
    yield all(array.shape == (count,) for array in by_step), "the log's arrays differ in length"
    yield _is_clock(log.host_ns, count), "the host's times are out of order"
    if not count:
        return
    in_order = _within(log.number, _MOST_WORK) and (np.diff(log.number) > 0).all()
    yield in_order, "the log is out of order"
    counted = _within(log.chunk_count - 1, MAX_SEQUENCES)
    yield counted and chunks.shape == (log.chunk_count.sum(), 4), "a step has no chunks"
    yield _within(chunks[:, POSITION:], limits.SIZE), "a chunk is too long"
    yield (chunks[:, ROWS] >= chunks[:, OUTPUTS].clip(1)).all(), "a chunk has too few rows"
    yield log.op_bytes.shape == log.op_flops.shape == (count, ops), "the log misses an op"
    work = (log.floor_bytes, log.op_bytes, log.op_flops)
    yield all(_within(array, _MOST_WORK) for array in work), "a step's work is out of range"


def _check_logged_steps(timeline: Timeline) -> Checks:
    steps, log = timeline.steps, timeline.log
    if not timeline.is_logged:
        return
    listed = steps.number.shape == (len(steps),) and np.isin(steps.number, log.number).all()
    yield listed and (np.diff(steps.number) > 0).all(), "a timed step is not in the log"
    sums = log.sum_by_step(log.chunks)[timeline.entries].T
    agree = np.array_equal(sums[[POSITION, ROWS]], [steps.position, steps.rows])
    yield agree, "a step differs from its chunks"
    work = (steps.memory_bytes, steps.streamed_bytes, steps.flops)
    yield all(a.shape == steps.times.shape[:2] for a in work), "the work does not match the tasks"
    yield all(_within(array, _MOST_WORK) for array in work), "a task's work is out of range"


def _check_run(timelines: tuple[Timeline, ...], requests: Requests) -> Checks:
    numbers = np.concatenate([timeline.log.number for timeline in timelines])
    yield len(np.unique(numbers)) == len(numbers), "two buckets ran the same step"
    arrays = (requests.request, requests.event, requests.steps_before)
    yield all(a.shape == (requests.event.size,) for a in arrays), "an event has no request"
    yield _within(requests.event, len(REQUEST_EVENTS)), "a request's event is unknown"
    in_order = _within(requests.steps_before, _MOST_WORK) and _rising(requests.steps_before)
    yield in_order, "the requests' events are out of order"
    yield _is_clock(requests.host_ns, requests.event.size), "the host's times are out of order"
    yield any(len(timeline.steps) for timeline in timelines), "it holds no steps"


def _check_trace(trace: Trace) -> Checks:
    for timeline in trace.timelines:
        ops = len(timeline.manifest.ops)
        yield from _check_manifest(timeline.manifest, timeline.kind)
        yield from _check_timeline(timeline, ops)
        yield from _check_log(timeline.log, ops)
        yield from _check_logged_steps(timeline)
    yield from _check_run(trace.timelines, trace.requests)


def inconsistency(trace: Trace) -> str | None:
    """The first thing that is wrong. Each check may rely on those before it."""
    return next((problem for holds, problem in _check_trace(trace) if not holds), None)
