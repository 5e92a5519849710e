"""The device buffer that a kernel writes its timestamps to: a ring over the latest steps."""

from typing import Self

import numpy as np

from mpkspec.ir.program import Program
from mpkspec.ir.records import STEP_TIMES, TASK_TIMES
from mpkspec.ir.spread import spread
from mpkspec.ir.values import Array
from mpkspec.device.cuda.faults import DeadlineError
from mpkspec.device.cuda.ranks import Ranks
from mpkspec.trace.clocks import aligned
from mpkspec.trace.format import BEGAN, ENDED, READY, STAMPS, STARVED, Steps
from mpkspec.trace.hang import finished_tasks
from mpkspec.trace.record import steps_kept

_SHOWN_OF_A_HANG_NS = 20_000  # the whole deadline would dwarf what came before it


def _unwrap(words: Array, near_ns: Array) -> Array:
    """A stamp is the timer's low word, and lies within 2 s of a time that is known whole."""
    times = (words - near_ns.astype(np.uint32)).view(np.int32) + near_ns.astype(np.int64)
    times[..., STARVED] = words[..., STARVED]
    return np.asarray(times)


class TraceBuffer:
    def __init__(self, cuda: Ranks, program: Program, steps: int) -> None:
        self.cuda, self.program, self.steps_run = cuda, spread(program), 0
        self._slots = min(steps, steps_kept(self.program)) + 1  # one more, for a step that hangs
        self._step_bytes = self._slots * STEP_TIMES.dtype.itemsize
        self._slot_shape = len(program.tasks), len(TASK_TIMES.fields)
        self._slot_bytes = len(program.tasks) * TASK_TIMES.dtype.itemsize
        self._experts = np.zeros((self._slots, program.kind.rows, program.plan.choices), np.uint32)
        records_bytes = self._step_bytes + self._slots * self._slot_bytes
        self._address = cuda.allocate(records_bytes + self._experts.nbytes)
        self._choices = self._address + records_bytes
        cuda.fill(self._address, records_bytes + self._experts.nbytes, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.cuda.free(self._address)

    def arguments(self) -> dict[str, int]:
        return {
            "step_records": self._address,
            "task_records": self._address + self._step_bytes,
            "traced_steps": self._slots,
            "choices": self._choices,
            "choice_steps": self._slots,
            "steps_before": self.steps_run,
        }

    def _words(self, slots: Array) -> Array:
        tasks = self.program.tasks
        words = np.empty((len(slots), len(tasks), len(TASK_TIMES.fields)), np.uint32)
        for slot, into in zip(slots.tolist(), words, strict=True):
            address = self._address + self._step_bytes + slot * self._slot_bytes
            into[:] = np.concatenate(self.cuda.read_all(address, self._slot_shape, np.uint32))
        return words[:, tasks.index_in_queue]

    def _chosen(self, slots: Array) -> Array:
        if self._experts.size:
            self.cuda.read(self._choices, self._experts)
        return self._experts[slots].astype(np.int64)

    def read(self) -> Steps:
        tasks, events = self.program.tasks, self.program.events
        slots = np.arange(max(0, self.steps_run - self._slots + 1), self.steps_run) % self._slots
        steps = self.cuda.read_all(self._address, [self._slots], STEP_TIMES.dtype)[:, slots]
        times = _unwrap(self._words(slots), steps["ended_ns"][tasks.rank].T[..., None])
        times = aligned(times, tasks, events) if len(self.cuda.cards) > 1 else times
        position, rows = (steps[0][name].astype(np.int64) for name in ("position", "rows"))
        return Steps(position, rows, times, self._chosen(slots))

    def _align_starts(self, words: Array, finished: Array) -> None:
        """A hung step may have no exchange to go by, but it opened on all ranks at once."""
        rank = self.program.tasks.rank
        ranks, firsts = np.unique(rank[finished], return_index=True)
        starts = words[finished, READY][firsts]
        for own, ahead in zip(ranks, starts - starts[:1], strict=True):
            words[np.ix_(rank == own, STAMPS)] -= ahead

    def read_hung_step(self, error: DeadlineError, position: int, rows: int) -> Steps:
        """Tasks that never ended are given no length, at a time a little after all the others."""
        tasks = self.program.tasks
        slots = np.array([self.steps_run % self._slots])
        (words,), finished = self._words(slots), finished_tasks(tasks, error.hang.stuck)
        if len(self.cuda.cards) > 1:
            self._align_starts(words, finished)
        times = _unwrap(words, np.array([error.stalled_ns]))
        quiet_ns = times[finished, ENDED].max() if finished.any() else error.stalled_ns
        times[~finished] = [(quiet_ns + _SHOWN_OF_A_HANG_NS) * (c in STAMPS) for c in range(4)]
        start_ns = times[finished, BEGAN].min(initial=quiet_ns)
        for wait in error.hang.waits:
            before = tasks.before[wait.task]
            times[wait.task, BEGAN] = times[before, ENDED] if tasks.turn[wait.task] else start_ns
        return Steps(np.array([position]), np.array([rows]), times[None], self._chosen(slots))
