"""How a step of many rows runs a matmul. The device side is in cuda/matmul/."""

from dataclasses import dataclass
from typing import Self

from mpkspec.ir.cores.base import DeviceBody, Mismatch, Stream
from mpkspec.ir.cores.matmul import Matmul
from mpkspec.ir.expr import Binary, Constant, Expr, Named, Result, Unary, reads, walk
from mpkspec.ir.expr_cuda import Line, TaskPrinter
from mpkspec.ir.layout import (
    BLOCK_ROWS,
    LEAST_PART_STRIPS,
    MEMORY_BOUND_ROWS,
    STRIP_K,
    THIN_BLOCKS,
    WARPS,
    Pack,
    ceil_div,
    round_up,
)
from mpkspec.ir.values import Value

_STAGED_ROWS, _THIN_STAGED_ROWS = 32, 16


@dataclass(frozen=True, eq=False)
class Gemm(Matmul):
    copies: float = 1  # the distinct experts that a full step is expected to choose
    is_thin: bool = False  # each worker has whole blocks, and its warps split K

    @classmethod
    def match(cls, output: Value, root: Expr) -> Self:
        if not (core := super().match(output, root)).takes_plain_input:
            raise Mismatch("with many rows, every SM would have to repeat it for each")
        return core

    def most_workers(self, capacity: int) -> int:
        if self.is_thin:
            return self.pack.blocks
        tiles = ceil_div(self.pack.blocks, WARPS) * ceil_div(capacity, 8 if self.expert else 128)
        return tiles * ceil_div(self.k, LEAST_PART_STRIPS * STRIP_K)

    @property
    def work(self) -> int:
        """Unless it is thin, a tile with one block takes as long as a full one."""
        blocks = self.pack.blocks if self.is_thin else round_up(self.pack.blocks, WARPS)
        return blocks * BLOCK_ROWS * self.pack.padded_k * max(1, self.rows.top)

    @property
    def columns_written_together(self) -> int:
        """The columns of one row that adjacent threads finish together."""
        return BLOCK_ROWS if self.is_thin else WARPS * BLOCK_ROWS

    @property
    def uses_partial_sums(self) -> bool:
        return self.workers > 1 and not self.is_thin

    @property
    def stream(self) -> Stream:
        pack, (source,) = self.pack, reads(self.operand)
        return Stream(
            pack,
            pack.block_bytes,
            WARPS,
            tile_bytes=pack.tile_bytes,
            expert=self.expert,
            splits=max(1, self.workers),
            count=pack.blocks,
            copies=self.copies,
            input=source,
        )

    def scratch_bytes(self, rows: int) -> int:
        if self.is_thin:
            return WARPS // 2 * _THIN_STAGED_ROWS * (THIN_BLOCKS * BLOCK_ROWS + 4) * 4
        return min(rows, _STAGED_ROWS) * (WARPS * BLOCK_ROWS + 4) * 4

    def _norm_shape(self, printer: TaskPrinter) -> dict[str, int]:
        """What cuda/matmul/norm.cuh needs, of a norm after this and of one before it."""
        weight = self.feed and self.feed.weight
        shape = {"norm_weight": printer.slot(Pack((weight,))) if weight else -1, "mean_parts": 0}
        if parts := self.mean_parts:
            shape["mean_parts"], shape["mean_stride"] = parts.size, printer.buffers[parts].stride
            shape["mean_operand"] = printer.slot(parts)
        return shape

    def _is_elementwise(self, printer: TaskPrinter) -> bool:
        """Whether the output is whole strips of a later op's input, made from the sums alone.

        It is then computed in registers, and only its rounded results are transposed.
        """
        output, of_sums = self.output, Result | Constant | Named | Unary | Binary
        is_operand = printer.buffers[output].dtype == "bf16" and output.ranks == 1
        has_whole_tiles = output.size % (WARPS * self.pack.block_columns) == 0
        is_plain = all(isinstance(node, of_sums) for node in walk(self.epilogue))
        return printer.rows > MEMORY_BOUND_ROWS and is_operand and has_whole_tiles and is_plain

    def output_shape(self, printer: TaskPrinter) -> dict[str, int]:
        """What cuda/matmul/gemm_output.cuh needs."""
        packet = 8 if printer.buffers[self.output].dtype == "bf16" else 4
        return {
            "packet": packet,
            "is_elementwise": int(self._is_elementwise(printer)),
            "head_dim": 0,
        }

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        shape = {"columns": self.output.size, "panes": len(self.pack.tensors)}
        shape |= self._norm_shape(printer)
        name, header = ("thin_matmul", "thin") if self.is_thin else ("gemm", "gemm")
        if not self.is_thin:
            shape |= self.output_shape(printer)
        format, lines = self.pack.format, self.print_epilogue(printer)
        headers, driver = (format.header, f"matmul/{header}.cuh"), f"{name}<{format.device_type}>"
        return DeviceBody(shape, [*lines, Line("use(Shape{}, output);")], headers, driver)
