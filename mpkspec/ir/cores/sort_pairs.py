"""Sorts a step's (row, choice) pairs by expert. The device side is cuda/experts/sort.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mpkspec.ir import records
from mpkspec.ir.cores.base import Access, Core, DeviceBody
from mpkspec.ir.expr import Expr, SortPairs
from mpkspec.ir.expr_cuda import Line, TaskPrinter
from mpkspec.ir.expr_numpy import Memory
from mpkspec.ir.layout import WARPS
from mpkspec.ir.values import Value

_LEAST_WORKER_PAIRS = 1024


@dataclass(frozen=True, eq=False)
class PairSort(Core):
    name, row_unit = "sort", "step"

    output: Value
    node: SortPairs

    def most_workers(self, capacity: int) -> int:
        workers = capacity * self.output.rows.top // _LEAST_WORKER_PAIRS
        return workers if workers > 1 else 0

    @property
    def work(self) -> int:
        return 6144 * self.output.rows.top

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.node.args

    def list_accesses(self) -> Iterator[Access]:
        yield Access("write", self.output)

    def run_task(self, memory: Memory, first: int, last: int) -> None:
        """On NumPy the first worker sorts all the pairs."""
        if first == 0 and len((live := memory.live(self.rows)).rows):
            self.run(live, first, last)

    def run(self, memory: Memory, first: int, last: int) -> None:
        """NumPy's matmuls go by each pair's own expert, so the groups are left out."""
        top, route = self.output.rows.top, self.node.first_choice.value
        experts, weights = (own.ravel() for own in np.hsplit(memory.read(route, 0, 2 * top), 2))
        order, counts = np.argsort(experts, kind="stable"), np.bincount(experts.astype(int))
        padded = counts + -counts % 8
        gaps_before = np.cumsum(padded - counts) - (padded - counts)
        places = np.empty(len(order), int)
        places[order] = np.arange(len(order)) + np.repeat(gaps_before, counts)
        rows = np.repeat(memory.rows, top)
        table = np.zeros((padded.sum(), records.PAIR_COLUMNS), np.float32)
        table[:, records.PAIR_EXPERT] = np.repeat(np.arange(len(counts)), padded)
        table[places, records.PAIR_WEIGHT], table[places, records.PAIR_ROW] = weights, rows
        table[places, records.PAIR_POSITION] = memory.tables["row"]["position"][rows]
        table[: len(places), records.PAIR_PLACE] = places
        table[0, records.PAIR_COUNT] = len(table)
        memory.part(np.arange(len(table))).write(self.output, 0, table)

    def scratch_bytes(self, rows: int) -> int:
        return WARPS * (self.output.rows.experts + 1) * 4

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        pairs = self.output.rows
        shape = {"experts": pairs.experts, "top": pairs.top, "workers": self.units}
        buffers = printer.activations(self.node.first_choice.value, self.output)
        call = Line(f"sort_pairs<Shape>(worker, {buffers});")
        return DeviceBody(shape, [call], ("experts/sort.cuh",))
