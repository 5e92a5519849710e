"""Charges the time in which memory stood idle to what the critical path was doing meanwhile."""

from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from mpkspec.ir.layout import TILE_BYTES
from mpkspec.ir.values import Array
from mpkspec.trace.format import Op, Timeline
from mpkspec.trace.ledger.bound import peak_flops
from mpkspec.trace.ledger.causes import Account, Cause, Entry, Ledger
from mpkspec.trace.ledger.memory import Memory
from mpkspec.trace.ledger.stretches import COMMUNICATING, HANDING_OFF, RUNNING, Stretches
from mpkspec.trace.profile import Profile, profile_for
from mpkspec.trace.step import State, Step
from mpkspec.trace.totals import Totals

# All the time that these cores run for has one cause.
_CORE_CAUSES = {"plan": Cause.HOST} | dict.fromkeys(
    ("shortlist", "sample", "accept", "advance"), Cause.SAMPLING
)
_ROWS_GRAIN = 8  # tensor cores take a matmul's rows in multiples of this
# Measured on an idle H100. A profile's `latency_ns` is fitted with its `knee`, so it is not used.
_TILE_LATENCY_NS = 770
# The time of a reread byte, relative to a byte from memory. An H100's LM head showed 0.1 to 0.3.
_MOST_REREAD_COST = 1 / 3
_LEAST_ENTRY_NS = 1e-3


def _ratio(part: Array, whole: Array) -> Array:
    return np.asarray(np.clip(part / np.maximum(whole, 1e-9), 0, 1))


def _in_turn(ns: Array, most: dict[Cause, Array]) -> dict[Cause, Array]:
    """Each cause takes what those before it leave, up to the most that it can explain."""
    parts = {}
    for cause, limit in most.items():
        parts[cause] = np.minimum(limit, ns)
        ns = ns - parts[cause]
    return parts


def _padding_ratio(timeline: Timeline, step: int, op: Op) -> float:
    """A matmul's padding rows, divided by its live rows."""
    if op.core != "matmul" or timeline.kind.rows == 1:
        return 0
    chosen = timeline.experts(step, op).ravel()
    rows = np.bincount(chosen) if chosen.size else np.array([timeline.live_rows(step, op)])
    return float((-rows % _ROWS_GRAIN).sum() / max(1, rows.sum()))


def _decoding_ns(stretches: Stretches, profile: Profile) -> Array:
    """For each task of one row, its work beyond what as many bytes of bf16 would take."""
    timeline, plain = stretches.timeline, profile.cores.get("matmul")
    if timeline.kind.rows > 1 or not plain:
        return np.zeros(len(timeline.tasks))
    is_coded = np.array([bool(op.format) for op in timeline.manifest.ops])[timeline.tasks.op]
    tiles = stretches.task_bytes * timeline.manifest.gpus / TILE_BYTES
    beyond = stretches.step.spent[:, State.WORKING] - plain.task_ns - plain.tile_ns * tiles
    return np.asarray(np.maximum(beyond, 0) * is_coded)


class _StepAccounts:
    def __init__(self, totals: Totals, step: Step, profile: Profile) -> None:
        self.totals, self.step, self.profile = totals, step, profile
        self.stretches = Stretches(step)
        self.memory = Memory(self.stretches)

    def _sm_mean(self, of_tasks: Array) -> Array:
        """For each running stretch."""
        return self.stretches.spread(of_tasks)[RUNNING] / self.step.timeline.kind.sms

    @cached_property
    def _decoding_ns(self) -> Array:
        """For each running stretch."""
        return self._sm_mean(_decoding_ns(self.stretches, self.profile))

    @cached_property
    def _paced_ns(self) -> Array:
        """For each task, the least that its bytes take with so few in flight, by Little's law."""
        manifest, kind = self.step.timeline.manifest, self.step.timeline.kind
        latency_ns = _TILE_LATENCY_NS * (self.profile.device == manifest.device)
        tiles = self.stretches.task_bytes * manifest.gpus / TILE_BYTES
        return np.asarray(tiles * latency_ns / kind.tiles_in_flight)

    def _stragglers_latency_share(self) -> Array:
        """For each task of the path, the share of its run that latency alone would starve it."""
        path, spent = self.stretches.path, self.step.spent
        paced_ns, working_ns = self._paced_ns[path], spent[path, State.WORKING]
        was_starved = _ratio(spent[path, State.STARVED], self.stretches.run_ns[path])
        return np.asarray(np.minimum(_ratio(paced_ns - working_ns, paced_ns), was_starved))

    def _starvation(self, starved: Array) -> dict[Cause, Array]:
        """Divides the time in which SMs were starved although memory had more to give."""
        timeline, stretches = self.step.timeline, self.stretches
        reread_ns = np.zeros(len(starved))
        if timeline.is_logged:
            streamed = timeline.steps.streamed_bytes[self.step.index] / timeline.manifest.gpus
            again = np.maximum(streamed - stretches.task_bytes, 0)
            reread_ns = stretches.spread(again)[RUNNING] * self.memory.byte_ns * _MOST_REREAD_COST
        slower_ns = np.maximum(self._sm_mean(self._paced_ns) - self.memory.used[RUNNING], 0)
        most = {Cause.LATENCY: slower_ns, Cause.REREADS: reread_ns, Cause.UNEXPLAINED: starved}
        return _in_turn(starved, most)

    def _work(self, excess: Array, used: Array) -> dict[Cause, Array]:
        """Divides the time by which the average SM's work outlasts the bytes that it used."""
        timeline, index, stretches = self.step.timeline, self.step.index, self.stretches
        flops_ns = np.zeros(len(excess))
        if peak := peak_flops(timeline.manifest):
            flops = stretches.spread(timeline.task_flops(index))[RUNNING] / timeline.manifest.gpus
            flops_ns = flops / peak * 1e9
        padding = [_padding_ratio(timeline, index, timeline.op_of(t)) for t in stretches.path]
        estimates = {
            Cause.PEAK_FLOPS: np.maximum(flops_ns - used, 0),
            Cause.PADDING: flops_ns * padding,
            Cause.FORMAT: self._decoding_ns,
            Cause.COMPUTE: excess,
        }
        return _in_turn(excess, estimates)

    def _running(self) -> Array:
        """[the path's tasks, causes]: why the SMs fell behind memory while each ran."""
        stretches, step, path = self.stretches, self.step, self.stretches.path
        length, used = stretches.length[RUNNING], self.memory.used[RUNNING]
        busy = np.minimum(self._sm_mean(stretches.run_ns), length)
        working = np.minimum(self._sm_mean(step.spent[:, State.WORKING]), busy)
        # Were the same work spread evenly over all SMs, it would take this much less.
        uneven = np.maximum(length - np.maximum(busy, used), 0)
        slow = np.minimum(self.totals.slow_ns[path], uneven)
        jobless = np.maximum(1 - stretches.wave_mean(stretches.has_job), 0) * (length - slow)
        few = (uneven - slow) * _ratio(jobless, length - slow - busy)
        held_back = (uneven - slow - few) * self._stragglers_latency_share()
        parts = {
            Cause.SLOW_TASK: slow,
            Cause.TOO_FEW_JOBS: few,
            Cause.IMBALANCE: uneven - slow - few - held_back,
            Cause.LATENCY: held_back,
            **self._work(np.maximum(working - used, 0), used),
            Cause.UNEXPLAINED: np.maximum(busy - np.maximum(working, used), 0),  # starved
        }
        behind = np.zeros((len(path), len(Cause)))
        behind[:, list(parts)] = np.column_stack(list(parts.values()))
        for row, task in zip(behind, path, strict=True):
            if cause := _CORE_CAUSES.get(step.timeline.op_of(task).core):
                others = row[Cause.SLOW_TASK + 1 :]
                others[:], row[cause] = 0, others.sum()
        return behind

    def _blame_full_rings_on_decoding(self, by_cause: Array) -> None:
        """SMs that decode a format empty their rings slowly, and so the next stall finds less room.

        The format takes over as much of each stall as quicker SMs would have made room for.
        """
        decoding = np.zeros(len(by_cause))
        decoding[RUNNING] = np.maximum(self._decoding_ns - by_cause[RUNNING, Cause.FORMAT], 0)
        could_catch_up = decoding > np.maximum(self.memory.behind, 0)
        stall = np.cumsum(could_catch_up | (self.memory.behind < 0))
        least_lead = np.full(stall[-1] + 1, np.inf)
        np.minimum.at(least_lead, stall, self.memory.leads)
        idle, slower = np.bincount(stall, by_cause.sum(axis=1)), np.bincount(stall, decoding)
        avoidable = np.minimum.reduce([idle, slower, least_lead])
        by_cause *= 1 - _ratio(avoidable, idle)[stall, None]
        by_cause[:, Cause.FORMAT] += decoding * _ratio(avoidable, slower)[stall]

    def charges(self) -> Array:
        """[the path's tasks, causes], in ns."""
        behind, idle = np.maximum(self.memory.behind, 0), self.memory.idle
        by_cause = np.zeros((len(behind), len(Cause)))
        by_cause[COMMUNICATING, Cause.COMMUNICATION] = behind[COMMUNICATING]
        by_cause[HANDING_OFF, Cause.HANDOFFS] = behind[HANDING_OFF]
        by_cause[RUNNING] = self._running()
        # Stalls in a row fill the rings together, so the last does not pay for them all.
        stall = np.cumsum(self.memory.behind < 0)
        by_cause *= _ratio(np.bincount(stall, idle.full), np.bincount(stall, behind))[stall, None]
        self._blame_full_rings_on_decoding(by_cause)
        by_cause[:, Cause.UNCHOSEN_EXPERT] = idle.unchosen
        starved = by_cause[RUNNING, Cause.UNEXPLAINED] + idle.late[RUNNING]
        by_cause[RUNNING, Cause.UNEXPLAINED] = 0
        for cause, ns in self._starvation(starved).items():
            by_cause[RUNNING, cause] += ns
        return np.asarray(by_cause.reshape(-1, 3, len(Cause)).sum(axis=1))


def _padded_bytes_ns(totals: Totals, floor_ns: float) -> Array:
    """For each task. The trace has the unpadded bytes only as a sum, so all share the excess."""
    manifest = totals.timeline.manifest
    stored_ns = manifest.read_ns(float(totals.bytes.sum()) / manifest.gpus) or 0
    return np.asarray(totals.bytes * max(stored_ns - floor_ns, 0) / max(totals.bytes.sum(), 1))


def _entries(totals: Totals, cause: Cause, of_tasks: Array) -> tuple[Entry, ...]:
    entries = (
        Entry(cause, fold.ops[0], float(own.sum()), int(fold.tasks[own.argmax()]))
        for fold in totals.folds
        if (own := of_tasks[fold.tasks]).sum() >= _LEAST_ENTRY_NS
    )
    return tuple(sorted(entries, key=lambda entry: -entry.ns))


def _make_ledger(totals: Totals, floor_ns: float) -> Ledger:
    timeline = totals.timeline
    profile, charged = profile_for(timeline.manifest), np.zeros((len(timeline.tasks), len(Cause)))
    for index in totals.steps:
        step = Step(timeline, index)
        charges = _StepAccounts(totals, step, profile).charges()
        charged[step.critical_path] += charges / len(totals.steps)
    charged[:, Cause.PADDING] += _padded_bytes_ns(totals, floor_ns)
    *named, leftovers = (_entries(totals, cause, charged[:, cause]) for cause in Cause)
    accounts = [Account(own[0].cause, sum(e.ns for e in own), own) for own in named if own]
    accounts.sort(key=lambda account: -account.ns)
    rest_ns = totals.step_ns - floor_ns - sum(account.ns for account in accounts)
    rest = Account(Cause.UNEXPLAINED, rest_ns, leftovers)
    return Ledger(totals.step_ns, floor_ns, (*accounts, rest))


_MADE: WeakKeyDictionary[Totals, Ledger] = WeakKeyDictionary()


def ledger(totals: Totals) -> Ledger | None:
    """None for steps that have no floor, as on the CPU or in a hang."""
    if totals not in _MADE and (floor_ns := totals.floor_ns) is not None:
        _MADE[totals] = _make_ledger(totals, floor_ns)
    return _MADE.get(totals)
