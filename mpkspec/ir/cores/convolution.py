"""An expression of a value's last few positions. See cuda/recurrence/convolution.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from mpkspec.ir import expr
from mpkspec.ir.cores.base import (
    Access,
    ChunkCore,
    DeviceBody,
    Mismatch,
    groups_in,
    packets_for,
)
from mpkspec.ir.cores.matmul import Matmul
from mpkspec.ir.expr import Dot, Earlier, Expr, Keep, Read, Recall, Result, reads, walk
from mpkspec.ir.expr_cuda import Line, TaskPrinter
from mpkspec.ir.expr_numpy import Evaluator, Memory, Window, read_tail
from mpkspec.ir.layout import WARPS, WORKERS, ceil_div
from mpkspec.ir.state import Tail
from mpkspec.ir.values import Array, Value

_SEGMENT, _WIDEST_SEGMENT = 128, 256  # columns that a warp takes: where no group decides, and ever
_MOST_INPUT_LOADS = 2  # since a warp loads several rows at once


def _of_one_tail(heavy: list[Expr]) -> list[Earlier]:
    earlier = [node for node in heavy if isinstance(node, Earlier)]
    if len(earlier) < len(heavy) or len({node.tail for node in earlier}) > 1:
        raise Mismatch("a convolution goes along a sequence's rows, by tasks of its own")
    return earlier


def _returned(texts: list[str]) -> str:
    return f"return {texts[0]};"


@dataclass(frozen=True, eq=False)
class Convolution(ChunkCore):
    name, row_unit, polls = "convolution", "segment", True

    output: Value
    tail: Tail
    operand: Expr
    epilogue: Expr  # in which the operand of `d` positions ago is the Result `earlier[d]`
    segment: int

    @classmethod
    def match(cls, output: Value, root: Expr) -> "Convolution":
        earlier = _of_one_tail([node for node in walk(root) if expr.is_heavy(node)])
        operand, groups = earlier[0].arg, groups_in(root)
        if groups_in(operand) or expr.count_loads(operand) > _MOST_INPUT_LOADS:
            raise Mismatch("a convolution works out its input for several rows at once")
        if len(groups) > 1 or max(groups, default=0) > _WIDEST_SEGMENT:
            raise Mismatch(f"a convolution sees one group of at most {_WIDEST_SEGMENT} columns")
        results: dict[Expr, Expr] = {n: Result(f"earlier[{n.distance}]") for n in earlier}
        epilogue = expr.substitute(root, results)
        return cls(output, earlier[0].tail, operand, epilogue, min(groups, default=_SEGMENT))

    @property
    def _unit_columns(self) -> int:
        return WARPS * self.segment

    @property
    def row_units(self) -> int:
        return ceil_div(self.output.size, self._unit_columns)

    def most_workers(self, capacity: int) -> int:
        return capacity * ceil_div(self.output.size, self.segment)

    @property
    def work(self) -> int:
        return (768 if groups_in(self.epilogue) else 512) * self.output.size

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.operand, self.epilogue

    def list_accesses(self) -> Iterator[Access]:
        columns, is_plain = self._unit_columns, isinstance(self.operand, Read)
        yield from (Access("read", v, columns, as_bf16=is_plain) for v in reads(self.operand))
        yield from (Access("read", value, columns) for value in reads(self.epilogue))
        yield Access("history", self.tail, columns)
        yield Access("append", self.tail, columns)
        yield Access("write", self.output, columns)

    @cached_property
    def _evaluators(self) -> tuple[Evaluator, Evaluator]:
        return Evaluator(self.operand), Evaluator(self.epilogue)

    def inputs(self, window: Window) -> tuple[Array, int]:
        """The tail's and then the chunk's, oldest first; and the position after the last."""
        (fresh,) = self._evaluators[0].by_row(window)
        ring, position = read_tail(window, self.tail)
        return np.concatenate([np.roll(ring, -position, axis=0), fresh]), position + len(fresh)

    def results(self, window: Window, inputs: Array) -> Array:
        width = self.tail.width
        rows = len(inputs) - width
        window.results = {f"earlier[{d}]": inputs[width - d :][:rows] for d in range(width)}
        return self._evaluators[1](window)[0]

    def tail_after(self, inputs: Array, next_position: int) -> Array:
        return np.roll(inputs[-self.tail.width :], next_position, axis=0).T

    def run(self, memory: Memory, first: int, last: int) -> None:
        """The memory's rows are one chunk."""
        start, end = first * self._unit_columns, min(last * self._unit_columns, self.output.size)
        window = Window(memory, start, end)
        inputs, next_position = self.inputs(window)
        memory.write(self.output, start, self.results(window, inputs))
        memory.keep(self.tail, start, self.tail_after(inputs, next_position))

    @property
    def _team(self) -> dict[str, int]:
        swaps = any(isinstance(node, expr.Swap) for node in walk(self.epilogue))
        return {"swaps": int(swaps), **packets_for(self.segment, self.segment, 32)}

    def scratch_bytes(self, rows: int) -> int:
        team = self._team
        return 4 * (WORKERS * team["packet"] * team["packets"] if team["swaps"] else WARPS)

    @property
    def shape(self) -> dict[str, int]:
        return {
            "columns": self.output.size,
            "segment": self.segment,
            "workers": self.workers,
            "width": self.tail.width,
        } | self._team

    def print_input(self, printer: TaskPrinter) -> list[Line]:
        return printer.function("auto input = [&](const auto& span)", [self.operand], _returned)

    def print_finish(self, printer: TaskPrinter) -> list[Line]:
        head = "auto finish = [&](const auto& span, auto recall)"
        core = "const auto result = recall();"
        return printer.function(head, [self.epilogue], _returned, core, self.output.origin)

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        lines = [*self.print_input(printer), *self.print_finish(printer)]
        places = f"{printer.fixed_state(self.tail)}, {printer.activation(self.output)}"
        call = Line(f"convolution<Shape>(worker, {places}, input, finish);")
        return DeviceBody(self.shape, [*lines, call], ("recurrence/convolution.cuh",))


@dataclass(frozen=True, eq=False)
class ConvolvedMatmul(Matmul):
    """With one row, the thread that has a column of a matmul's result can convolve it too."""

    @classmethod
    def match(cls, output: Value, root: Expr) -> Self:
        heavy = [node for node in walk(root) if expr.is_heavy(node)]
        earlier = _of_one_tail([node for node in heavy if not isinstance(node, Dot)])
        if expr.has_heavy(*(node.arg for node in heavy if isinstance(node, Dot))):
            raise Mismatch("a matmul reads every column of its input, which many SMs produce")
        loads: dict[Expr, Expr] = {
            node: Recall(node.tail, node.distance) if node.distance else Keep(node.arg, node.tail)
            for node in earlier
        }
        return super().match(output, expr.substitute(root, loads))

    def list_accesses(self) -> Iterator[Access]:
        (tail,) = (node.tail for node in walk(self.epilogue) if isinstance(node, Keep))
        yield from super().list_accesses()
        yield Access("history", tail, self.pack.block_columns)
        yield Access("append", tail, self.pack.block_columns)

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        body = super().cuda(printer)
        return replace(body, headers=(*body.headers, "recurrence/tail.cuh"))
