"""Every rank runs the same program. This writes all their tasks out as one, as a trace has them."""

from dataclasses import replace

import numpy as np

from mpkspec.ir.program import Events, Program, Tasks
from mpkspec.ir.values import Array


def event_numbers(program: Program) -> Array:
    """[ranks, events]: a shared event stays one, as all ranks' counters get the same signals."""
    events, is_own = np.arange(len(program.events.count)), ~program.events.is_shared
    numbers = np.tile(events, (program.plan.ranks, 1))
    numbers[1:, is_own] = len(events) + np.arange(numbers[1:, is_own].size).reshape(
        len(numbers) - 1, is_own.sum()
    )
    return numbers


def spread(program: Program) -> Program:
    """SMs are numbered rank after rank, and so are the tasks of each op."""
    ranks, tasks, events = program.plan.ranks, program.tasks, program.events
    if ranks == 1:
        return program
    order = np.argsort(np.tile(tasks.op, ranks), kind="stable")
    task_numbers, numbers = np.argsort(order).reshape(ranks, -1), event_numbers(program)
    op, first, last = (np.tile(x, ranks)[order] for x in (tasks.op, tasks.first, tasks.last))
    queue_start = np.cumsum([0, *np.tile(np.diff(tasks.queue_start), ranks)])
    signal_task = task_numbers[:, events.signal_task].ravel()
    signal_event = numbers[:, events.signal_event].ravel()
    by_task = np.argsort(signal_task, kind="stable")
    return replace(
        program,
        bucket=replace(program.bucket, sms=ranks * program.bucket.sms),
        tasks=Tasks(op, first, last, task_numbers[:, tasks.queue].ravel(), queue_start, ranks),
        events=Events(
            numbers[:, events.wait].ravel()[order],
            np.bincount(signal_event),
            signal_task[by_task],
            signal_event[by_task],
            events.shared,
        ),
    )
