"""The device buffer that a kernel writes its times and experts to: a ring over the latest steps."""

import numpy as np

from mpkspec.device.cuda.faults import DeadlineError
from mpkspec.device.cuda.ranks import Ranks
from mpkspec.ir.program import Program
from mpkspec.ir.records import TASK_TIMES
from mpkspec.ir.spread import spread
from mpkspec.ir.step_tables import COMMAND_STEPS, COMMANDS_AHEAD
from mpkspec.ir.values import Array
from mpkspec.trace.clocks import aligned
from mpkspec.trace.format import BEGAN, ENDED, READY, STAMPS, STARVED
from mpkspec.trace.hang import finished_tasks
from mpkspec.trace.record import steps_kept

_MOST_CHOICE_BYTES, _MOST_STEPS = 100_000_000, 1 << 14
_SHOWN_OF_A_HANG_NS = 20_000  # the whole deadline would dwarf what came before it


def _unwrap(words: Array, near_ns: Array) -> Array:
    """A stamp is the timer's low word, and lies within 2 s of a time that is known whole."""
    times = (words - near_ns.astype(np.uint32)).view(np.int32) + near_ns.astype(np.int64)
    times[..., STARVED] = words[..., STARVED]
    return np.asarray(times)


class TraceBuffer:
    """Steps are numbered as the kernel has run them, and it holds those from `first` on."""

    def __init__(self, cuda: Ranks, program: Program, with_times: bool, first: int) -> None:
        """Without times it keeps only the experts, of the steps whose logits the host may want."""
        self.cuda, self.program, self._first = cuda, spread(program), first
        self._experts_shape = program.bucket.rows, program.plan.choices
        self._experts_bytes = 4 * program.bucket.rows * program.plan.choices
        steps = COMMANDS_AHEAD * (COMMAND_STEPS if program.bucket.rows == 1 else 1)
        if with_times:
            fit = _MOST_CHOICE_BYTES // max(1, self._experts_bytes)
            steps = max(steps, min(steps_kept(self.program), fit, _MOST_STEPS))
        self._slots, self._with_times = steps + 1, with_times  # one more, for a step that hangs
        self._step_bytes = 8 * (self._slots + self._slots % 2) * with_times
        self._slot_shape = len(program.tasks), len(TASK_TIMES.fields)
        self._slot_bytes = len(program.tasks) * TASK_TIMES.dtype.itemsize * with_times
        times_bytes = self._step_bytes + self._slots * self._slot_bytes
        self._address = cuda.allocate(size_bytes := times_bytes + self._slots * self._experts_bytes)
        self._choices = self._address + times_bytes
        cuda.fill(self._address, size_bytes, 0)

    def free(self) -> None:
        self.cuda.free(self._address)

    def arguments(self, steps_run: int) -> dict[str, int]:
        return {
            "step_ends_ns": self._address,
            "task_records": self._address + self._step_bytes,
            "traced_steps": self._slots * self._with_times,
            "choices": self._choices,
            "choice_steps": self._slots,
            "steps_before": steps_run % self._slots,
        }

    def _words(self, slots: Array) -> Array:
        tasks = self.program.tasks
        words = np.empty((len(slots), len(tasks), len(TASK_TIMES.fields)), np.uint32)
        for slot, into in zip(slots.tolist(), words, strict=True):
            address = self._address + self._step_bytes + slot * self._slot_bytes
            into[:] = np.concatenate(self.cuda.read_all(address, self._slot_shape, np.uint32))
        return words[:, tasks.index_in_queue]

    def experts(self, step: int) -> Array:
        """[the bucket's rows, choices]"""
        experts = np.zeros(self._experts_shape, np.uint32)
        if experts.size:
            self.cuda.read(self._choices + step % self._slots * self._experts_bytes, experts)
        return experts.astype(np.int64)

    def read(self, end: int, steps_run: int) -> tuple[Array, Array]:
        """The times and the experts of those steps before `end` that it still holds."""
        tasks, events = self.program.tasks, self.program.events
        steps = np.arange(max(self._first, steps_run - self._slots + 1), end)
        ends_ns = self.cuda.read_all(self._address, [self._slots], np.uint64)[
            :, steps % self._slots
        ]
        times = _unwrap(self._words(steps % self._slots), ends_ns[tasks.rank].T[..., None])
        times = aligned(times, tasks, events) if len(self.cuda.cards) > 1 else times
        experts = np.array([self.experts(step) for step in steps.tolist()], np.int64)
        return times, experts.reshape(len(steps), *self._experts_shape)

    def _align_starts(self, words: Array, finished: Array) -> None:
        """A hung step may have no exchange to go by, but it opened on all ranks at once."""
        rank = self.program.tasks.rank
        ranks, firsts = np.unique(rank[finished], return_index=True)
        starts = words[finished, READY][firsts]
        for own, ahead in zip(ranks, starts - starts[:1], strict=True):
            words[np.ix_(rank == own, STAMPS)] -= ahead

    def read_hung_step(self, error: DeadlineError, step: int) -> tuple[Array, Array]:
        """Tasks that never ended are given no length, at a time a little after all the others."""
        tasks = self.program.tasks
        slots = np.array([step % self._slots])
        (words,), finished = self._words(slots), finished_tasks(tasks, error.hang.stuck)
        if len(self.cuda.cards) > 1:
            self._align_starts(words, finished)
        times = _unwrap(words, np.array([error.stalled_ns]))
        # If it never opened, the first SM may have begun to wait well before the last step's end.
        quiet_ns = times[finished, ENDED].max() if finished.any() else error.last_stalled_ns
        times[~finished] = [(quiet_ns + _SHOWN_OF_A_HANG_NS) * (c in STAMPS) for c in range(4)]
        start_ns = times[finished, BEGAN].min(initial=quiet_ns)
        for wait in error.hang.waits:
            before = tasks.before[wait.task]
            times[wait.task, BEGAN] = times[before, ENDED] if tasks.turn[wait.task] else start_ns
        return times[None], self.experts(step)[None]
