"""Estimates when memory was busy, from when tasks used their bytes and how far loaders can lead.

Bytes are counted here as the ns that they take at the streaming rate. The *lead* is what has
loaded and is not yet used. It grows while the SMs use bytes more slowly than memory gives them,
and memory stands idle once it has filled the rings.
"""

from typing import NamedTuple

import numpy as np

from mpkspec.ir.layout import TILE_BYTES
from mpkspec.ir.values import Array
from mpkspec.trace.ledger.stretches import RUNNING, Stretches
from mpkspec.trace.step import State, Step

_STARVED_SHARE = 0.1  # of a task's run, from which its ring is taken to have been empty


class Idle(NamedTuple):
    """For each stretch, the ns in which memory stood idle, by the evidence for it."""

    full: Array  # the rings had no room
    unchosen: Array  # they had room, but the experts were not yet chosen
    late: Array  # they had room, and yet SMs were starved


class Memory:
    """Of a step whose trace has a bandwidth."""

    def __init__(self, stretches: Stretches) -> None:
        self._stretches, timeline = stretches, stretches.timeline
        manifest, kind = timeline.manifest, timeline.kind
        self.byte_ns = manifest.read_ns(1) or 0
        self.used: Array = stretches.spread(stretches.task_bytes) * self.byte_ns
        self.behind: Array = stretches.length - self.used  # negative where the SMs catch up
        tile_ns = TILE_BYTES * kind.sms / manifest.gpus * self.byte_ns  # one for every SM
        # Prefetches may add to this, and count where the SMs are seen to catch up by more.
        self._room = (kind.ring_slots + kind.register_tiles) * tile_ns
        self._in_flight = kind.tiles_in_flight * tile_ns
        limits = self._limits_before_choices(), self._limits_after_starving()
        # The step before is taken to have ended as this one does.
        _, leads = self._follow(0, *limits)
        self.idle, self.leads = self._follow(float(leads[-1]), *limits)

    def _limits_before_choices(self) -> Array:
        """Until a layer's experts are chosen, a loader has only the ops before them to load."""
        stretches, timeline = self._stretches, self._stretches.timeline
        ops, limits = timeline.manifest.ops, np.full(len(stretches.length), np.inf)
        last_core = "sort" if any(op.core == "sort" for op in ops) else "router"
        experts = np.flatnonzero([op.runs_an_expert for op in ops])
        ended = stretches.step.ended
        for number in (number for number, op in enumerate(ops) if op.core == last_core):
            chosen_ns = ended[timeline.tasks.of_op(number)].max()
            stretch = int(np.searchsorted(stretches.edges[1:-1], chosen_ns))
            if len(later := experts[experts > number]):
                before = slice(timeline.tasks.of_op(int(later[0])).start)
                left_ns = ended[before] - stretches.edges[stretch + 1]
                unused = (left_ns / stretches.run_ns[before].clip(1)).clip(0, 1)
                limits[stretch] = stretches.task_bytes[before] @ unused * self.byte_ns
        return limits

    def _limits_after_starving(self) -> Array:
        """An SM that was starved leads by its tiles in flight, and by what has loaded since."""
        stretches, step = self._stretches, self._stretches.step
        wave_end = np.zeros(stretches.wave.max() + 1)
        np.maximum.at(wave_end, stretches.wave, step.ended.astype(float))
        since = wave_end[stretches.wave] - step.ended
        was_starved = step.spent[:, State.STARVED] > _STARVED_SHARE * stretches.run_ns
        unfilled = np.maximum(self._room - self._in_flight - since, 0) * was_starved
        limits = np.full(len(stretches.length), np.inf)
        limits[RUNNING] = np.maximum(self._room - stretches.wave_mean(unfilled), 0)
        return limits

    def _follow(self, lead: float, unchosen: Array, starved: Array) -> tuple[Idle, Array]:
        """From the lead at the step's start. Also gives that at the end of each stretch."""
        idle, leads = np.zeros((3, len(self.behind))), np.zeros(len(self.behind))
        charged: list[tuple[int, int]] = []
        columns = self.behind.tolist(), unchosen.tolist(), starved.tolist()
        for stretch, (behind, *limits) in enumerate(zip(*columns, strict=True)):
            lead += behind
            # SMs that use more than was thought to have loaded show that memory was not idle.
            while lead < 0 and charged:
                lead += idle[charged[-1]]
                idle[charged[-1]] = max(lead, 0)
                lead = min(lead, 0)
                if not idle[charged[-1]]:
                    charged.pop()
            lead = max(lead, 0)
            for evidence, limit in enumerate((self._room, *limits)):
                if lead > limit:
                    idle[evidence, stretch], lead = lead - limit, limit
                    charged.append((evidence, stretch))
            leads[stretch] = lead
        return Idle(*idle), leads

    def busy_until(self) -> Array:
        """At each edge of the stretches, for how long memory has been busy."""
        so_far = np.concatenate([[0], np.cumsum(self._stretches.length - sum(self.idle))])
        # What is found to be idle time at the end of a short stretch lay in those before it.
        return np.asarray(np.maximum(np.minimum.accumulate(so_far[::-1])[::-1], 0))


class Bandwidth:
    """Memory's estimated rate over a step's time. The trace must have a `bytes_a_second`."""

    def __init__(self, step: Step) -> None:
        stretches = Stretches(step)
        self.edges_ns = stretches.edges  # the estimate is constant between two of these
        self._busy_ns = Memory(stretches).busy_until()

    def shares(self, edges_ns: Array) -> Array:
        """Between each two times from the step's start, from 0 to 1 of the streaming rate."""
        busy_ns = np.diff(np.interp(edges_ns, self.edges_ns, self._busy_ns))
        return np.asarray(busy_ns / np.maximum(np.diff(edges_ns), 1e-9))


def bandwidth_of(step: Step) -> Bandwidth | None:
    """None where the card's is not known, or the step never ended."""
    return Bandwidth(step) if step.timeline.manifest.bytes_a_second and not step.hung else None
