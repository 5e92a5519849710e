"""Reads what the SMs left behind when a deadline passed."""

import numpy as np

from mpkspec.errors import RunError
from mpkspec.ir.program import Program
from mpkspec.ir.records import FAULT_EVENT, FAULT_RING, FAULT_STEP, STEP_EVENT
from mpkspec.ir.values import Array
from mpkspec.trace.format import Awaited, Hang, Wait
from mpkspec.trace.hang import explain_hang, finished_tasks

_AWAITED: dict[int, Awaited] = {FAULT_EVENT: "event", FAULT_STEP: "step", FAULT_RING: "tile"}
_WRAP = 1 << 32


class DeadlineError(RunError):
    def __init__(self, program: Program, exits: Array, counters: Array, deadline_ns: int) -> None:
        """`exits` has a record for each SM, and `counters` each event's last count."""
        tasks, events, failed = program.tasks, program.events, exits[exits["fault"] != 0]
        # The other SMs finished this step of the launch, and waited for the next.
        self.step = step = int(failed["step"].min())
        self.stalled_ns = int(failed["ended_ns"].min()) - deadline_ns
        waits = []
        for record in failed[failed["step"] == step]:
            task, awaited = int(tasks.queue[record["index"]]), _AWAITED[int(record["fault"])]
            event = STEP_EVENT if awaited == "step" else int(events.wait[task])
            earlier = (step - 1 if event == STEP_EVENT else step) * int(events.count[event])
            seen = (int(counters[event]) - earlier) % _WRAP
            waits.append(Wait(task=task, awaited=awaited, event=event, seen=seen))
        sender, sms = tasks.sm[events.signal_task], program.kind.sms
        due = step * np.bincount(sender, minlength=sms)
        due += np.bincount(sender[finished_tasks(tasks, waits)[events.signal_task]], minlength=sms)
        self.hang = Hang(
            kind=program.kind.name,
            deadline_ns=deadline_ns,
            waits=tuple(waits),
            silent_sms=tuple(np.flatnonzero(due % _WRAP != exits["signals"]).tolist()),
        )
        super().__init__("\n".join(explain_hang(self.hang, tasks, events, program.describe)))
