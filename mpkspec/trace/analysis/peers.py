"""Which tasks a task can fairly be compared with."""

import numpy as np

from mpkspec.ir.values import Array
from mpkspec.trace.format import Timeline

_FEWEST = 3  # of which one can stand out


class Peers:
    """Those of its fold with as many units. Failing that, its fold's commonest kind, scaled by
    units. Failing that, and if it streams nothing, the commonest kind that streams nothing.

    A worker has none, as it runs whichever jobs fall to it, and perhaps none at all. Nor has
    the step's plan, which alone reads the host's memory.
    """

    def __init__(self, timeline: Timeline) -> None:
        fold, units = timeline.fold, timeline.tasks.last - timeline.tasks.first
        keys = fold * (int(units.max()) + 1) + units
        _, example, own, sizes = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True
        )
        self._members = np.split(np.argsort(own, kind="stable"), np.cumsum(sizes)[:-1])
        is_worker = np.array([op.has_workers for op in timeline.manifest.ops])[timeline.tasks.op]
        is_light = ((timeline.memory_bytes(1) == 0) & ~is_worker)[example]
        reference = np.arange(len(sizes))
        for group in np.flatnonzero(sizes < _FEWEST):
            for alike in (is_light & is_light[group], fold[example] == fold[example[group]]):
                if (sizes * alike).max() >= _FEWEST:
                    reference[group] = (sizes * alike).argmax()
        self._reference = reference[own]
        self._scale = np.maximum(1, units / units[example[self._reference]])
        is_plan = np.array([op.core == "plan" for op in timeline.manifest.ops])[timeline.tasks.op]
        self._has_peers = (sizes[self._reference] >= _FEWEST) & ~is_worker & ~is_plan

    def typical(self, run_ns: Array) -> Array:
        """For each task, its peers' median, or its own time if it has none."""
        medians = np.array([np.median(run_ns[members]) for members in self._members])
        return np.where(self._has_peers, medians[self._reference] * self._scale, run_ns)
