"""A discrete-event model of one rank: shared bandwidth, the ring's look-ahead, and hand-offs.

Loading is a fluid. Every loader that has room pulls at one rate, its tiles in flight over the
latency of a tile, and that latency grows with the bytes that all of them have in flight. So one
odometer, the bytes that a loader would have pulled had it never paused, serves them all.
"""

import math
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from mpkspec.ir.program import Events, Tasks
from mpkspec.ir.records import STEP_EVENT
from mpkspec.ir.values import Array


class Demands(NamedTuple):
    """For each task."""

    work_ns: Array  # if its bytes are there
    tail_ns: Array  # from the landing of its last tile
    bytes: Array  # that its loader takes from memory
    is_gate: Array  # the loader cannot pass its start before it begins, as experts are unchosen
    delay_ns: Array
    sending_ns: Array  # for which its puts hold the link
    flight_ns: Array  # from then until the peers see them


class Rates(NamedTuple):
    ahead_bytes: float  # by which a loader may lead its workers
    bytes_a_ns: Array  # of a loader; these two go by the number of SMs that are loading
    handoff_ns: Array


def _loadable_after(queues: list[list[int]], demands: Demands, most: float) -> list[float]:
    """For each task, how far past it a loader may run."""
    sizes, gates = demands.bytes.tolist(), demands.is_gate.tolist()
    ahead = [most] * len(sizes)
    for queue in queues if any(gates) else ():
        room = most
        for task in reversed(queue):
            ahead[task] = room
            room = 0 if gates[task] else min(most, room + sizes[task])
    return ahead


@dataclass(slots=True)
class _Sm:
    queue: list[int]
    head: int = 0  # in the queue
    step: int = 0
    free_ns: float = 0  # when it can next see an event
    needed: float = 0  # bytes since the launch, up to the end of its latest task
    loaded: float = 0  # bytes since the launch; less the odometer while it is loading
    is_loading: bool = False
    is_starved: bool = False
    mark: int = 0  # which of its entries among the odometer's marks still counts


class Simulation:
    def __init__(self, tasks: Tasks, events: Events, demands: Demands, rates: Rates) -> None:
        queues = [queue.tolist() for queue in np.split(tasks.queue, tasks.queue_start[1:-1])]
        self.work_ns, self.tail_ns = demands.work_ns.tolist(), demands.tail_ns.tolist()
        self.bytes, self.delays_ns = demands.bytes.tolist(), demands.delay_ns.tolist()
        self.sending_ns, self.flight_ns = demands.sending_ns.tolist(), demands.flight_ns.tolist()
        self.ahead = rates.ahead_bytes
        self.ahead_of = _loadable_after(queues, demands, self.ahead)
        self.bytes_a_ns, self.handoff_ns = rates.bytes_a_ns.tolist(), rates.handoff_ns.tolist()

        self.wait, self.counts = events.wait.tolist(), events.count.tolist()
        self.is_shared = events.is_shared.tolist()
        self.signals: list[list[int]] = [[] for _ in self.wait]
        for task, event in zip(
            events.signal_task.tolist(), events.signal_event.tolist(), strict=True
        ):
            self.signals[task].append(event)
        self.sms = [_Sm(queue) for queue in queues]
        self.now = self.odometer = self.link_free_ns = 0.0
        self.loading = self.step = 0
        self.agenda: list[tuple[float, bool, int]] = []  # when, whether a task ends, the SM
        self.marks: list[tuple[float, int, int]] = []  # an odometer reading, the SM, its `mark`
        self.parked: dict[int, list[int]] = {}  # SMs, by the event that they wait for
        self.open_step(0)

    def open_step(self, at_ns: float) -> None:
        self.missing, self.fired_ns = list(self.counts), [at_ns] * len(self.counts)
        self.ready_ns, self.ended_ns = [0.0] * len(self.wait), [0.0] * len(self.wait)

    def load_until(self, number: int, target: float) -> None:
        sm = self.sms[number]
        if not sm.is_loading:
            sm.is_loading, sm.loaded = True, sm.loaded - self.odometer
            self.loading += 1
        sm.mark += 1
        heappush(self.marks, (target - sm.loaded, number, sm.mark))

    def offer_next(self, number: int) -> None:
        sm = self.sms[number]
        event = STEP_EVENT if sm.step > self.step else self.wait[sm.queue[sm.head]]
        if sm.step > self.step or (event != STEP_EVENT and self.missing[event]):
            self.parked.setdefault(event, []).append(number)
        else:
            heappush(self.agenda, (max(sm.free_ns, self.fired_ns[event], self.now), False, number))

    def end_at(self, number: int, task: int, at_ns: float) -> None:
        heappush(self.agenda, (at_ns + self.delays_ns[task], True, number))
        self.load_until(number, self.sms[number].needed + self.ahead_of[task])

    def start_task(self, number: int) -> None:
        sm = self.sms[number]
        task = sm.queue[sm.head]
        self.ready_ns[task] = self.now
        sm.needed += self.bytes[task]
        sm.is_starved = sm.loaded + self.odometer * sm.is_loading < sm.needed
        if sm.is_starved:
            self.load_until(number, sm.needed)
        else:
            self.end_at(number, task, self.now + self.work_ns[task])

    def reach_mark(self, number: int) -> None:
        sm = self.sms[number]
        if sm.is_starved:
            sm.is_starved, task = False, sm.queue[sm.head]
            unstarved_ns = self.ready_ns[task] + self.work_ns[task]
            self.end_at(number, task, max(unstarved_ns, self.now + self.tail_ns[task]))
        else:
            sm.is_loading, sm.loaded = False, sm.loaded + self.odometer
            self.loading -= 1

    def send(self, task: int) -> float:
        """Puts queue for the link. Returns how much later the peers learn that the task ended."""
        self.link_free_ns = max(self.link_free_ns, self.now) + self.sending_ns[task]
        return float(self.link_free_ns - self.now + self.flight_ns[task])

    def end_task(self, number: int) -> tuple[list[float], list[float]] | None:
        """Returns the step's ready and end times if this was its last task."""
        sm, finished = self.sms[number], None
        task = sm.queue[sm.head]
        self.ended_ns[task] = self.now
        sm.free_ns = self.now + self.handoff_ns[self.loading]
        sm.head = (sm.head + 1) % len(sm.queue)
        sm.step += sm.head == 0
        woken, heard_ns = [number], sm.free_ns + self.send(task)
        for event in self.signals[task]:
            self.missing[event] -= 1
            seen_ns = heard_ns if self.is_shared[event] else sm.free_ns
            self.fired_ns[event] = max(self.fired_ns[event], seen_ns)
            if not self.missing[event]:
                woken += self.parked.pop(event, ())
        if STEP_EVENT in self.signals[task]:
            finished, self.step = (self.ready_ns, self.ended_ns), self.step + 1
            self.open_step(heard_ns)
        for other in woken:
            self.offer_next(other)
        return finished

    def run(self, steps: int) -> Array:
        """[steps, 2, tasks]: when each task was ready, and when it ended."""
        for number in (number for number, sm in enumerate(self.sms) if sm.queue):
            self.load_until(number, self.ahead)
            self.offer_next(number)
        results: list[tuple[list[float], list[float]]] = []
        agenda, marks = self.agenda, self.marks
        while len(results) < steps:
            while marks and marks[0][2] != self.sms[marks[0][1]].mark:
                heappop(marks)
            rate = self.bytes_a_ns[self.loading]
            mark_ns = self.now + max(0, marks[0][0] - self.odometer) / rate if marks else math.inf
            next_ns = min(mark_ns, agenda[0][0]) if agenda else mark_ns
            self.odometer += (next_ns - self.now) * rate
            self.now = next_ns
            if next_ns == mark_ns:
                self.reach_mark(heappop(marks)[1])
            elif not (entry := heappop(agenda))[1]:
                self.start_task(entry[2])
            elif finished := self.end_task(entry[2]):
                results.append(finished)
        return np.array(results)
