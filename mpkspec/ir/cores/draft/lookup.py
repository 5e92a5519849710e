"""The `ngram` drafter."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mpkspec.ir.cores.base import Access, ChunkCore, DeviceBody
from mpkspec.ir.expr_cuda import Line, TaskPrinter
from mpkspec.ir.expr_numpy import Memory
from mpkspec.ir.layout import WARPS
from mpkspec.ir.values import Value


@dataclass(frozen=True, eq=False)
class LookUp(ChunkCore):
    """Writes each row's token: the sequence's last, and then those that it drafts."""

    name, row_unit = "lookup", "sequence"

    tokens: Value

    def most_workers(self, capacity: int) -> int:
        return capacity

    def list_accesses(self) -> Iterator[Access]:
        yield Access("write", self.tokens)

    def run(self, memory: Memory, first: int, last: int) -> None:
        tokens = memory.tables["row"]["token"]
        tokens[memory.rows[1:]] = memory.looked_up()
        memory.write(self.tokens, 0, tokens[memory.rows, None].astype(np.float32))

    def scratch_bytes(self, rows: int) -> int:
        return 4 * WARPS

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        call = Line(f"look_up<Shape>(worker, {printer.activation(self.tokens)});")
        return DeviceBody({"workers": self.workers}, [call], ("draft/lookup.cuh",))
