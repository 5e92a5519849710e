"""Cores for steps of many rows, whose work is known only as they run.

Their units are lanes, which take the jobs of the live rows in turn. Each wraps the core that does
the same for a few rows, and on NumPy a lane runs that on its share of them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from mpkspec.ir.cores.base import Access, Core, DeviceBody
from mpkspec.ir.cores.rowwise import Rowwise
from mpkspec.ir.expr import Expr
from mpkspec.ir.expr_cuda import TaskPrinter
from mpkspec.ir.expr_numpy import Memory
from mpkspec.ir.values import Tensor

Inner = TypeVar("Inner", bound=Core)


@dataclass(frozen=True, eq=False)
class Laned(Core, Generic[Inner]):
    unit = "lane"

    inner: Inner
    lanes: int

    @property
    def units(self) -> int:
        return self.lanes

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.inner.expressions

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return self.inner.vectors

    def shared_accesses(self) -> Iterable[Access]:
        return self.inner.list_accesses()

    def list_accesses(self) -> Iterator[Access]:
        for access in self.shared_accesses():
            yield replace(access, columns=0, share=self.lanes, joint=True)

    def single_rows(self, memory: Memory, first: int, last: int) -> Iterator[Memory]:
        for row in range(len(memory.tokens)):
            if first <= row % self.lanes < last:
                yield memory.part(slice(row, row + 1))

    def run(self, memory: Memory, first: int, last: int) -> None:
        for lane in range(first, min(last, len(memory.tokens))):
            self.inner.run(memory.part(slice(lane, None, self.lanes)), 0, self.inner.units)

    def scratch_bytes(self, rows: int) -> int:
        return self.inner.scratch_bytes(1)


class LanedRowwise(Laned[Rowwise]):
    name = "rowwise"

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        body = self.inner.cuda(printer)
        return replace(body, shape=body.shape | {"lanes": self.lanes})
