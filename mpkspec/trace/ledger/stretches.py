"""Cuts a step along its critical path, and measures what all the SMs did in each stretch."""

from functools import cached_property

import numpy as np

from mpkspec.ir.values import Array
from mpkspec.trace.step import State, Step

# Each task of the path gives three stretches in turn. Any of them may be empty.
COMMUNICATING, HANDING_OFF, RUNNING = (slice(part, None, 3) for part in range(3))

_LEAST_JOB_SHARE = 0.25  # of its op's longest task; a worker that ends sooner found no job


class Stretches:
    """Times are in ns, and bytes are those of one GPU."""

    def __init__(self, step: Step) -> None:
        self.step, self.timeline, self.path = step, step.timeline, step.critical_path
        ends = step.critical_bounds[:, [State.HANDOFF, State.WORKING, -1]].ravel()
        self.edges: Array = np.maximum.accumulate(np.concatenate([[0], ends]))
        self.length: Array = np.diff(self.edges).astype(float)
        self.run_ns: Array = step.ended - step.ready
        self.task_bytes: Array = self.timeline.task_bytes(step.index) / self.timeline.manifest.gpus
        _, waves = np.unique([op.wave for op in self.timeline.manifest.ops], return_inverse=True)
        self.wave: Array = waves[self.timeline.tasks.op]  # for each task, numbered without gaps
        # Every start and end of a task, in order of time.
        instants = np.concatenate([step.ready, np.maximum(step.ended, step.ready + 1)])
        self._order = np.argsort(instants, kind="stable")
        self._instants = instants[self._order]

    def spread(self, of_tasks: Array) -> Array:
        """Divides each task's amount, such as its bytes, among the stretches that it runs in."""
        pace = of_tasks / np.maximum(self.run_ns, 1)
        total_pace = np.cumsum(np.concatenate([pace, -pace])[self._order])
        so_far = np.concatenate([[0], np.cumsum(total_pace[:-1] * np.diff(self._instants))])
        return np.asarray(np.diff(np.interp(self.edges, self._instants, so_far)))

    def wave_mean(self, of_tasks: Array) -> Array:
        """For each task of the path, the sum over its wave's tasks, divided by the SMs."""
        return np.asarray(
            np.bincount(self.wave, of_tasks)[self.wave[self.path]] / self.timeline.kind.sms
        )

    @cached_property
    def has_job(self) -> Array:
        """For each task. A worker may find none, and the plan is no part of its wave's work."""
        timeline, op = self.timeline, self.timeline.tasks.op
        longest = np.zeros(len(timeline.manifest.ops))
        np.maximum.at(longest, op, self.run_ns.astype(float))
        is_worker, is_plan = timeline.is_worker, timeline.is_plan
        has_job = np.where(is_worker, self.run_ns >= _LEAST_JOB_SHARE * longest[op], ~is_plan)
        if not timeline.is_logged:
            return np.asarray(has_job)
        streamed = timeline.steps.streamed_bytes[self.step.index]
        streams = np.bincount(op, streamed)[op] > 0
        return np.asarray(np.where(is_worker & streams, streamed > 0, has_job))
