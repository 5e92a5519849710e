"""Explains a missed deadline."""

import numpy as np

from mpkspec.errors import RunError
from mpkspec.ir.program import Program
from mpkspec.ir.records import FAULT_EVENT, FAULT_RING
from mpkspec.ir.values import Array

_SHOWN = 4


def deadline_error(program: Program, faults: Array, counters: Array, deadline_s: float) -> RunError:
    """`faults` has a record for each SM, and `counters` each event's last count."""
    faults = faults[faults["cause"] != 0]
    stuck = program.tasks.queue[faults["index"]]
    lines = [f"the kernel stopped after waiting {deadline_s:g} s. The earliest waits were:"]
    for at in np.lexsort((stuck, faults["step"]))[:_SHOWN]:
        task, step, cause = stuck[at], int(faults["step"][at]), faults["cause"][at]
        awaited = "its weights" if cause == FAULT_RING else "the step before to end"
        if cause == FAULT_EVENT:
            event = program.events.wait[task]
            expected = int(program.events.count[event])
            seen = (int(counters[event]) - step * expected) % (1 << 32)
            awaited = f"event {event}, which had {seen} of {expected} signals"
        lines.append(f"  {program.describe(task)} waited for {awaited}")
    return RunError("\n".join(lines))
