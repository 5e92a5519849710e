"""The cores of a wide step, which fills the KV cache from up to WIDE_ROWS tokens of a prompt."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mpkspec.ir import layout
from mpkspec.ir.cores.attention import Attention
from mpkspec.ir.cores.base import Access, Core, DeviceBody, Stream
from mpkspec.ir.cores.lanes import Laned
from mpkspec.ir.cores.matmul import Product
from mpkspec.ir.expr import Expr, reads
from mpkspec.ir.expr_cuda import Line, TaskPrinter
from mpkspec.ir.expr_numpy import Evaluator, Memory, Window
from mpkspec.ir.values import Tensor, Value

_STAGED_ROWS = 64
_SWAP_BYTES = layout.WARPS * 256 * 4  # a head's columns for each warp


class WideProduct(Laned[Product]):
    """Takes a plain input. The device side is cuda/wide_product.cuh."""

    name = "product"

    def stream(self, rows: int) -> Stream:
        pack, (source,) = self.inner.pack, reads(self.inner.operand)
        shared = {"splits": self.lanes, "count": pack.blocks, "tile_bytes": pack.tile_bytes}
        row_bytes = pack.padded_depth * layout.BF16_BYTES
        return Stream(pack, pack.block_bytes, layout.WARPS, row_bytes, None, input=source, **shared)

    def scratch_bytes(self, rows: int) -> int:
        return _STAGED_ROWS * (layout.WARPS * layout.BLOCK_ROWS + 4) * 4

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        inner = self.inner
        shape = inner.matrix_shape | {"lanes": self.lanes}
        call = Line("wide_product<Shape>(worker, output);")
        return DeviceBody(shape, [*inner.print_epilogue(printer), call])


@dataclass(frozen=True, eq=False)
class Append(Laned[Attention]):
    """Puts every row's key and value in the cache. See cuda/wide_attention.cuh."""

    name = "append"

    appended: Value  # holds nothing, but orders the cache's readers after this

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.inner.node.key, self.inner.node.value

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return ()

    def shared_accesses(self) -> Iterator[Access]:
        yield from (Access("read", value) for value in reads(*self.expressions))
        yield Access("append", self.inner.node.cache)
        yield Access("write", self.appended)

    @cached_property
    def _evaluate(self) -> Evaluator:
        return Evaluator(*self.expressions)

    def run(self, memory: Memory, first: int, last: int) -> None:
        cache = self.inner.node.cache
        for row in self.single_rows(memory, first, last):
            fresh = np.array(self._evaluate(Window(row, 0, cache.size)))
            row.append(cache, 0, fresh.reshape(2, cache.heads, 1, cache.head_dim))

    def scratch_bytes(self, rows: int) -> int:
        return _SWAP_BYTES

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        cache, lines = self.inner.node.cache, self.inner.lambdas(printer, "key", "value")
        call = f"append<Shape>(worker, worker.operand_bytes({printer.slot(cache)}), key, value);"
        shape = self.inner.shape(1, self.lanes) | {"heads": cache.heads}
        return DeviceBody(shape, [*lines, Line(call)])


@dataclass(frozen=True, eq=False)
class WideAttention(Laned[Attention]):
    """Reads even the step's own tokens from the cache."""

    name = "attention"

    appended: Value

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.inner.node.query,)

    def shared_accesses(self) -> Iterator[Access]:
        yield from (Access("read", value) for value in (*reads(*self.expressions), self.appended))
        yield Access("history", self.inner.node.cache)
        yield Access("write", self.inner.output)

    def run(self, memory: Memory, first: int, last: int) -> None:
        inner = self.inner
        for row in self.single_rows(memory, first, last):
            oldest, position = inner.seen(row)
            sums, _ = inner.attend(row, 0, inner.heads, slice(oldest, position + 1), False, True)
            row.write(inner.output, 0, sums.reshape(1, -1))

    def stream(self, rows: int) -> Stream:
        heads = self.inner.node.cache.heads
        return replace(self.inner.stream(1), splits=self.lanes, count=heads, input=self.appended)

    def scratch_bytes(self, rows: int) -> int:
        dims = layout.padded_dims(self.inner.node.cache)
        return layout.QUERY_ROWS * (dims + 8) * layout.BF16_BYTES + _SWAP_BYTES

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        lines = self.inner.call(printer, "wide_attention", "query", "rate")
        return DeviceBody(self.inner.shape(1, self.lanes), lines)


@dataclass(frozen=True, eq=False)
class PassOver(Core):
    """Moves the sequence on past the step's rows."""

    name, unit = "advance", "step"

    appended: tuple[Value, ...]  # that nothing else reads

    def list_accesses(self) -> Iterator[Access]:
        return (Access("read", value) for value in self.appended)

    def run(self, memory: Memory, first: int, last: int) -> None:
        memory.choose([])

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        return DeviceBody({}, [Line("pass_over(worker);")])
