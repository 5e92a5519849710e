"""Which tasks a task can fairly be compared with."""

from collections.abc import Sequence

import numpy as np

from mpkspec.ir.values import Array
from mpkspec.trace.format import Timeline

_FEWEST = 3  # of which one can stand out


def _workers_loads(timeline: Timeline, steps: Sequence[int]) -> Array:
    """For each task, a number that workers share if they had equal bytes and FLOPs in those steps.

    It is 0 for a task that is no worker, and for a worker that streamed nothing.
    """
    is_worker = timeline.is_worker
    if not (timeline.is_logged and is_worker.any()):
        return np.zeros(len(timeline.tasks), np.int64)
    work = timeline.steps.streamed_bytes, timeline.steps.flops
    streamed, flops = (own[list(steps)].sum(axis=0) for own in work)
    by_bytes, by_flops = (np.unique(own, return_inverse=True)[1] for own in (streamed, flops))
    _, loads = np.unique(by_bytes * len(flops) + by_flops, return_inverse=True)
    return np.asarray((loads + 1) * (is_worker & (streamed > 0)))


class Peers:
    """Groups the tasks that should take equally long, so that a slow one stands out.

    A task's peers run the same op, in any layer, over as many units. If there are too few, it is
    compared with that op's largest group, scaled by units. If that is too small as well and the
    task streams nothing, it is compared with the largest group that streams nothing.

    A worker's peers run the same op with equal bytes and FLOPs. A worker that streams nothing has
    no peers, and nor has the step's plan, the only task that reads the host's memory.
    """

    def __init__(self, timeline: Timeline, steps: Sequence[int]) -> None:
        fold, units = timeline.fold, timeline.tasks.last - timeline.tasks.first
        is_worker, loads = timeline.is_worker, _workers_loads(timeline, steps)
        amount = np.where(is_worker, loads, units)
        _, example, own, sizes = np.unique(
            fold * (int(amount.max()) + 1) + amount,
            return_index=True,
            return_inverse=True,
            return_counts=True,
        )
        self._members = np.split(np.argsort(own, kind="stable"), np.cumsum(sizes)[:-1])
        is_light = ((timeline.memory_bytes(1) == 0) & ~is_worker)[example]
        reference = np.arange(len(sizes))
        for group in np.flatnonzero((sizes < _FEWEST) & ~is_worker[example]):
            for alike in (is_light & is_light[group], fold[example] == fold[example[group]]):
                if (sizes * alike).max() >= _FEWEST:
                    reference[group] = (sizes * alike).argmax()
        self._reference = reference[own]
        self._scale = np.maximum(1, units / units[example[self._reference]])
        is_comparable = ~timeline.is_plan & (~is_worker | (loads > 0))
        self._has_peers = (sizes[self._reference] >= _FEWEST) & is_comparable
        self._compared = np.unique(self._reference[self._has_peers])

    def typical(self, run_ns: Array) -> Array:
        """For each task, its peers' median, or its own time if it has none."""
        medians = np.zeros(len(self._members))
        medians[self._compared] = [np.median(run_ns[self._members[own]]) for own in self._compared]
        return np.where(self._has_peers, medians[self._reference] * self._scale, run_ns)
