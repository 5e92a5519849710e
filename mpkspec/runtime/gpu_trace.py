"""The device buffer that a kernel writes its timestamps to: a ring over the latest steps."""

from typing import Self

import numpy as np

from mpkspec.ir.program import Program
from mpkspec.ir.records import STEP_TIMES, TASK_TIMES
from mpkspec.runtime.driver import Device
from mpkspec.trace.format import STARVED, Steps
from mpkspec.trace.record import steps_kept


class TraceBuffer:
    def __init__(self, device: Device, program: Program, steps: int) -> None:
        self.device, self.program, self.steps_run = device, program, 0
        self.slots = min(steps, steps_kept(program))
        self._step_bytes = self.slots * STEP_TIMES.dtype.itemsize
        task_bytes = self.slots * len(program.tasks) * TASK_TIMES.dtype.itemsize
        self._address = device.allocate(self._step_bytes + task_bytes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.device.free(self._address)

    def arguments(self) -> dict[str, int]:
        return {
            "step_records": self._address,
            "task_records": self._address + self._step_bytes,
            "traced_steps": self.slots,
            "steps_before": self.steps_run,
        }

    def read(self) -> Steps:
        tasks = self.program.tasks
        slots = np.arange(max(0, self.steps_run - self.slots), self.steps_run) % self.slots
        steps = self.device.read(self._address, np.empty(self.slots, STEP_TIMES.dtype))[slots]
        words = np.empty((self.slots, len(tasks), len(TASK_TIMES.fields)), np.uint32)
        self.device.read(self._address + self._step_bytes, words)
        words = words[slots][:, tasks.index_in_queue]
        # A stamp is the timer's low word, and lies within 2 s of its step's end, which is whole.
        ends = steps["ended_ns"][:, None, None]
        times = (words - ends.astype(np.uint32)).view(np.int32) + ends.astype(np.int64)
        times[..., STARVED] = words[..., STARVED]
        return Steps(steps["position"].astype(np.int64), steps["rows"].astype(np.int64), times)
