"""What each SM did within any windows of time, at a cost that does not depend on the zoom."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mpkspec.ir.values import Array
from mpkspec.trace.analysis.layers import layer_spans
from mpkspec.trace.colours import COLOURS
from mpkspec.trace.step import TASK_STATES, State, Step

_STATES, _BY_COLOUR = slice(0, TASK_STATES), slice(TASK_STATES, TASK_STATES + COLOURS)


@dataclass(frozen=True)
class Cells:
    """[rows, columns] of shares, each of a cell's time on all of its row's SMs."""

    states: Array  # with a last axis by State
    colour: Array  # of the op that ran longest


class Lanes:
    """Prefix sums of each state's time over all SMs in turn, so a cell costs two look-ups."""

    def __init__(self, step: Step) -> None:
        self.step, tasks = step, step.timeline.tasks
        self.layers = layer_spans(step)
        order = tasks.queue
        self._starts = (step.bounds[order, :-1] + tasks.sm[order, None] * step.length_ns).ravel()
        self._lengths = step.spent[order].ravel()
        counts_for = np.zeros((len(order), TASK_STATES, _BY_COLOUR.stop), bool)
        counts_for[:, :, _STATES] = np.eye(TASK_STATES)
        colours = _BY_COLOUR.start + step.timeline.colour[order]
        counts_for[np.arange(len(order)), State.WORKING :, colours] = True
        self._counts_for = counts_for.reshape(len(self._starts), -1)
        amounts = self._counts_for * self._lengths[:, None]
        self._before = np.cumsum(amounts, axis=0) - amounts

    def _locate(self, sms: Array, times_ns: Array) -> tuple[Array, Array]:
        along = sms[:, None] * self.step.length_ns + np.clip(times_ns, 0, self.step.length_ns)
        segment = np.maximum(np.searchsorted(self._starts, along, side="right") - 1, 0)
        return segment, along - self._starts[segment]

    def cells(self, row_edges: Array, edges_ns: Array) -> Cells:
        """Row r holds the SMs from row_edges[r] up to row_edges[r + 1]."""
        step, sms = self.step, np.arange(row_edges[0], row_edges[-1])
        segment, into = self._locate(sms, edges_ns)
        into = np.clip(into, 0, self._lengths[segment])
        so_far = self._before[segment] + self._counts_for[segment] * into[..., None]
        barrier_ns = step.barrier_ns[sms // step.timeline.tasks.rank_sms, None]
        at_barrier = np.clip(edges_ns - step.length_ns + barrier_ns, 0, barrier_ns)
        so_far[..., State.COMMUNICATION] += at_barrier.astype(so_far.dtype)
        spent = np.diff(np.add.reduceat(so_far, row_edges[:-1] - row_edges[0]), axis=1)
        shares = spent / (np.diff(row_edges)[:, None] * np.diff(edges_ns))[..., None]
        idle = 1 - shares[..., _STATES].sum(axis=2, keepdims=True)
        states = np.concatenate([shares[..., _STATES], idle], axis=2)
        return Cells(states, shares[..., _BY_COLOUR].argmax(axis=2))

    def critical_path(
        self, row_edges: Array, edges_ns: Array
    ) -> Iterator[tuple[int, slice, slice, int]]:
        """For each of its tasks in view: the row, the stall's and run's columns, and the task."""
        step, path = self.step, self.step.critical_path
        rows = np.searchsorted(row_edges, step.timeline.tasks.sm[path], side="right") - 1
        columns = np.searchsorted(edges_ns, step.critical_bounds[:, [0, State.WORKING, -1]])
        for task, row, (runnable, ready, ended) in zip(path, rows, columns.tolist(), strict=True):
            if 0 <= row < len(row_edges) - 1 and ended and ready < len(edges_ns):
                running = slice(max(ready - 1, 0), ended)
                yield row, slice(max(runnable - 1, 0), running.start), running, task

    def tasks_at(self, sms: Array, times_ns: Array) -> Array:
        """[SMs, times]: the task that each is waiting for or running, or else its last."""
        tasks = self.step.timeline.tasks
        place = self._locate(sms, np.minimum(times_ns, self.step.length_ns - 0.5))[0] // TASK_STATES
        return np.asarray(tasks.queue[place])
