"""Simulates a step of a schedule, from a GPU's profile. The parts are in simulation/.

Ranks run the same program at the same pace, so one is simulated, and its peers' puts reach it
when its own reach them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from mpkspec.errors import InputError
from mpkspec.ir.layout import TILE_BYTES
from mpkspec.ir.program import Events, Tasks
from mpkspec.ir.values import Array
from mpkspec.trace.format import Steps, Timeline
from mpkspec.trace.profile import Profile
from mpkspec.trace.simulation import many_rows, one_row
from mpkspec.trace.simulation.events import Demands, Rates, Simulation


@dataclass(frozen=True)
class Changes:
    speedups: Mapping[str, float] = field(default_factory=dict)  # by op: of its work and its bytes
    free_ops: frozenset[str] = frozenset()  # whose work takes no time, though their bytes load
    free_handoffs: bool = False
    delays_ns: Mapping[int, float] = field(default_factory=dict)  # by task; on every rank alike
    link_speedup: float = 1  # of its bandwidth and its latency; infinite for a free one


def missing_costs(timeline: Timeline, profile: Profile) -> str | None:
    if timeline.kind.rows > 1:
        unknown = ["steps of many rows"] * (profile.many_rows is None)
    else:
        unknown = sorted({op.core for op in timeline.manifest.ops} - profile.cores.keys())
    return f"the profile of {profile.device} has no costs for {unknown[0]}" if unknown else None


def first_rank(timeline: Timeline) -> tuple[Tasks, Events]:
    """Its tasks alone, numbered from 0. A shared event counts only the rank's own signals."""
    tasks, events, own = timeline.tasks, timeline.events, timeline.twins[0]
    starts, signals = tasks.queue_start[: tasks.rank_sms + 1], tasks.rank[events.signal_task] == 0
    queue = np.searchsorted(own, tasks.queue[: starts[-1]])
    senders, sent = np.searchsorted(own, events.signal_task[signals]), events.signal_event[signals]
    count = np.bincount(sent, minlength=len(events.count))
    return (
        Tasks(tasks.op[own], tasks.first[own], tasks.last[own], queue, starts),
        Events(events.wait[own], count, senders, sent, events.shared),
    )


def _gates(tasks: Tasks, routes: list[int]) -> Array:
    """Whether each task is the first on its SM to need its route."""
    of_tasks, is_gate = np.array(routes)[tasks.op], np.zeros(len(tasks), bool)
    for queue in np.split(tasks.queue, tasks.queue_start[1:-1]) if any(routes) else ():
        needed, firsts = np.unique(of_tasks[queue], return_index=True)
        is_gate[queue[firsts[needed > 0]]] = True
    return is_gate


def _link_ns(
    timeline: Timeline, profile: Profile, rows: int, speedup: float
) -> tuple[Array, Array]:
    """For each task: sending its puts to all the peers, and their flight."""
    slowness, put_bytes = (timeline.manifest.gpus > 1) / speedup, timeline.put_bytes * rows
    # A counter is raised only after a fence, which waits for the puts to be acknowledged.
    crossings = np.where((put_bytes > 0) & (not timeline.kind.polls), 3, 1)
    sending_ns = put_bytes / profile.link_bytes_a_second * 1e9
    return sending_ns * slowness, crossings * profile.link_latency_ns * slowness


def _many_rows_work(timeline: Timeline, profile: Profile, step: int) -> tuple[Array, Array, Array]:
    """Workers load a recurrent state themselves, so it passes no loader, but bounds their time."""
    work_ns, tail_ns = many_rows.times_ns(timeline, profile, step)
    sizes, op = timeline.steps.memory_bytes[step], timeline.tasks.op
    is_streamed = timeline.steps.streamed_bytes[step] > 0
    op_bytes = np.bincount(op, sizes * ~is_streamed) / timeline.manifest.gpus
    work_ns = np.maximum(work_ns, op_bytes[op] / profile.bytes_a_second * 1e9)
    return work_ns, tail_ns, sizes * is_streamed + many_rows.spilled_bytes(timeline, step)


def demands(timeline: Timeline, profile: Profile, at: int, changes: Changes) -> Demands:
    """Of the first rank's tasks. `at` is the cached tokens of one row, or else a recorded step."""
    if problem := missing_costs(timeline, profile):
        raise InputError(problem)
    tasks, ops = timeline.tasks, timeline.manifest.ops
    if timeline.kind.rows == 1:
        work_ns, tail_ns = one_row.times_ns(timeline, profile, at)
        sizes, routes, rows = timeline.memory_bytes(at), one_row.routes(ops), 1
    else:
        work_ns, tail_ns, sizes = _many_rows_work(timeline, profile, at)
        routes, rows = many_rows.routes(ops), int(timeline.steps.rows[at])
    speedup = np.array([changes.speedups.get(op.name, 1) for op in ops])[tasks.op]
    pace = np.array([op.name not in changes.free_ops for op in ops])[tasks.op] / speedup
    delay_ns = np.zeros(len(tasks))
    for task, ns in changes.delays_ns.items():
        delay_ns[timeline.twins[:, np.argwhere(timeline.twins == task)[0, 1]]] = ns
    link_ns = _link_ns(timeline, profile, rows, changes.link_speedup)
    columns = work_ns * pace, tail_ns * pace, sizes / speedup, _gates(tasks, routes), delay_ns
    return Demands(*(column[timeline.twins[0]] for column in (*columns, *link_ns)))


def rates(timeline: Timeline, profile: Profile, changes: Changes) -> Rates:
    kind, manifest = timeline.kind, timeline.manifest
    own = profile.many_rows if kind.rows > 1 and profile.many_rows else profile
    if isinstance(own, Profile):
        idle_ns, share = own.idle_handoff_ns(kind.polls), 1.0
    else:
        idle_ns, share = own.handoff_ns, own.bandwidth_share
    in_flight, knee = kind.tiles_in_flight * TILE_BYTES, profile.knee
    loading = np.arange(timeline.tasks.rank_sms + 1) * (manifest.ranks // manifest.gpus)
    queued_ns = loading * in_flight / (profile.bytes_a_second * share) * 1e9
    latency_ns = (profile.latency_ns**knee + queued_ns**knee) ** (1 / knee)
    return Rates(
        ahead_bytes=(kind.ring_slots + own.prefetch_worth * kind.prefetch_tiles) * TILE_BYTES,
        bytes_a_ns=in_flight / latency_ns,
        handoff_ns=(idle_ns + own.handoff_queues * queued_ns) * (not changes.free_handoffs),
    )


def _times(timeline: Timeline, profile: Profile, at: int, changes: Changes, steps: int) -> Array:
    """[1, tasks, 4], of the last of so many steps."""
    needs, tasks = demands(timeline, profile, at, changes), timeline.tasks
    simulation = Simulation(*first_rank(timeline), needs, rates(timeline, profile, changes))
    *earlier, last = simulation.run(steps)
    ready, ended = last - (earlier[-1][1, -1] if earlier else 0)
    starved = np.maximum(ended - ready - needs.work_ns - needs.delay_ns, 0)
    of_all = np.empty((3, len(tasks)))
    of_all[:, timeline.twins] = np.array([ready, starved, ended])[:, None]
    ready, starved, ended = of_all
    began = np.where(tasks.turn > 0, ended[tasks.before], 0)
    return np.asarray(np.rint(np.stack([began, ready, starved, ended], axis=1)[None]), np.int64)


def simulate(timeline: Timeline, profile: Profile, context: int, changes: Changes) -> Steps:
    """A step of one row with `context` tokens cached, after another that fills the rings."""
    return Steps(np.array([context]), np.array([1]), _times(timeline, profile, context, changes, 2))


def simulate_step(timeline: Timeline, profile: Profile, step: int, changes: Changes) -> Array:
    """[1, tasks, 4]: the times of a step like a recorded one. For many rows it must be logged."""
    if timeline.kind.rows == 1:
        return simulate(timeline, profile, int(timeline.steps.position[step]), changes).times
    return _times(timeline, profile, step, changes, 1)
