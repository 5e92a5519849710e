"""A matmul between two fused expressions, and how a step of one row runs it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Self

import numpy as np

from mpkspec.ir import expr
from mpkspec.ir.cores.base import Access, Core, DeviceBody, Mismatch, Stream, groups_in
from mpkspec.ir.cores.norm_feed import NormFeed, print_writes
from mpkspec.ir.expr import Binary, Dot, Expr, Mean, Named, Result, reads, walk
from mpkspec.ir.expr_cuda import Line, TaskPrinter
from mpkspec.ir.expr_numpy import Evaluator, Memory, Window
from mpkspec.ir.layout import BF16_BYTES, BLOCK_ROWS, WARPS, WORKERS, Pack, ceil_div, round_up
from mpkspec.ir.values import Array, RowSet, Tensor, Value

_MOST_PANES = 2
_MOST_STAGED_BYTES = 32_768
_BLOCKS_IN_A_GROUP = 8
_INPUT_REGISTERS = 64  # that a thread may fill with loads before it uses any
_OTHER_REGISTERS = 68  # that it needs beside those and any tiles of weights


def _is_mean(node: Expr) -> bool:
    return isinstance(node, Mean)


def _split_scale(node: Expr) -> tuple[Expr | None, Expr | None]:
    """Splits off a factor that is made of means, and so is the same in every column.

    It can wait until after the matmul, so a norm costs no pass of its own over the row.
    """
    outside = walk(node, stop=_is_mean)
    if not any(map(_is_mean, outside)):
        return node, None
    if not any(map(expr.is_load, outside)):
        return None, node
    if isinstance(node, Named):
        operand, scale = _split_scale(node.arg)
        return operand and Named(node.value, operand), scale
    if isinstance(node, Binary) and node.function == "*":
        sides = zip(_split_scale(node.left), _split_scale(node.right), strict=True)
        operand, scale = (a * b if a and b else a or b for a, b in sides)
        return operand, scale
    return node, None


def _nesting_of_means(*roots: Expr) -> int:
    depths: dict[Expr, int] = {}
    for node in walk(*roots):
        depths[node] = _is_mean(node) + max(map(depths.__getitem__, node.args), default=0)
    return max(depths.values())


@dataclass(frozen=True, eq=False)
class Matmul(Core):
    """The device side is cuda/matmul/matvec.cuh."""

    name, row_unit, polls = "matmul", "block", True

    output: Value
    root: Expr  # all that it computes, which the rest is taken from
    pack: Pack
    expert: expr.Column | None  # which copy of the pack
    operand: Expr  # over K
    terms: tuple[Expr, ...]  # over K; their means are the Results `mean[i]`
    epilogue: Expr  # over the output's columns; each pane's result is a Result `dot[i]`
    # Only with many rows, for a norm after it and a norm before it.
    feed: NormFeed | None = field(default=None, kw_only=True)
    mean_parts: Value | None = field(default=None, kw_only=True)  # they add up to `mean[0]`

    @classmethod
    def match(cls, output: Value, root: Expr) -> Self:
        outside = expr.down_to_heavy(root)
        dots = [node for node in outside if isinstance(node, Dot)]
        if expr.has_heavy(*(dot.arg for dot in dots)):
            raise Mismatch("a matmul reads every column of its input, which many SMs produce")
        if any(expr.group_of(node) for node in outside):
            raise Mismatch("it works on groups of columns, which a matmul spreads over SMs")
        if len(dots) > _MOST_PANES or any(dot.args != dots[0].args for dot in dots):
            raise Mismatch(f"a task holds at most {_MOST_PANES} matmuls, of the same input")
        source = dots[0].arg
        is_banded = any(dot.tensor.shape[1] < source.size for dot in dots)
        if is_banded and (len(dots) > 1 or groups_in(source)):
            raise Mismatch("a matmul for each head takes only elementwise work on that head")
        operand, scale = _split_scale(source)
        grouped = (node for node in walk(source) if expr.group_of(node))
        if not operand or any(not isinstance(n, Mean) or n.group != source.size for n in grouped):
            raise Mismatch("a matmul takes only elementwise work and norms of its whole input")
        means = [n for n in walk(scale, stop=_is_mean) if isinstance(n, Mean)] if scale else []
        terms = tuple(mean.arg for mean in means)
        results: dict[Expr, Expr] = {dot: Result(f"dot[{i}]") for i, dot in enumerate(dots)}
        if scale:
            scale = expr.substitute(scale, {m: Result(f"mean[{i}]") for i, m in enumerate(means)})
            results = {dot: result * scale for dot, result in results.items()}
        pack = Pack(tuple(dot.tensor for dot in dots))
        epilogue = expr.substitute(root, results)
        return cls(output, root, pack, dots[0].expert, operand, terms, epilogue)

    @property
    def row_units(self) -> int:
        return self.pack.blocks

    @property
    def rows(self) -> RowSet:
        return self.output.rows

    @property
    def k(self) -> int:
        return self.pack.tensors[0].shape[1]

    @property
    def band_blocks(self) -> int:
        """So many blocks multiply K columns of the input, and then the next K. Or 0: all do."""
        bands = self.operand.size // self.k
        return self.pack.blocks // bands if bands > 1 else 0

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.operand, *self.terms, *self._written, *([self.expert] if self.expert else []))

    @property
    def _written(self) -> tuple[Expr, ...]:
        return self.feed.expressions(self.epilogue) if self.feed else (self.epilogue,)

    @property
    def takes_plain_input(self) -> bool:
        return isinstance(self.operand, expr.Read) and not self.terms

    def list_accesses(self) -> Iterator[Access]:
        band = (self.k, self.band_blocks) if self.band_blocks else (0, 1)
        for value in reads(self.operand, *self.terms):
            yield Access("read", value, *band, as_bf16=self.takes_plain_input)
        for value in reads(self.epilogue):
            yield Access("read", value, self.pack.block_columns)
        yield Access("write", self.output, self.pack.block_columns)
        yield from self.feed.accesses if self.feed else ()
        yield from [Access("read", self.mean_parts)] if self.mean_parts else ()

    @cached_property
    def _evaluators(self) -> tuple[Evaluator, Evaluator]:
        means = (Mean(term, self.k) for term in self.terms)
        return Evaluator(self.operand, *means), Evaluator(*self._written)

    def run(self, memory: Memory, first: int, last: int) -> None:
        blocks = self.band_blocks or self.pack.blocks
        for band in range(first // blocks, ceil_div(last, blocks)):
            self._run_band(memory, band, max(first, band * blocks), min(last, (band + 1) * blocks))

    def _run_band(self, memory: Memory, band: int, first: int, last: int) -> None:
        before, after = self._evaluators
        start = first * self.pack.block_columns
        end = min(last * self.pack.block_columns, self.output.size)
        operand, *means = before.by_row(Window(memory, band * self.k, (band + 1) * self.k))
        if parts := self.mean_parts:
            means = [memory.read(parts, 0, parts.size).sum(axis=1, keepdims=True)]
        results = {f"mean[{i}]": mean for i, mean in enumerate(means)}
        for i, tensor in enumerate(self.pack.tensors):
            results[f"dot[{i}]"] = self._multiply(memory, tensor, slice(start, end), operand)
        output, *for_norm = after(Window(memory, start, end, results))
        self.store(memory, start, output)
        if self.feed:
            self.feed.write(memory, *for_norm)

    def store(self, memory: Memory, start: int, output: Array) -> None:
        memory.write(self.output, start, output)

    def _multiply(self, memory: Memory, tensor: Tensor, columns: slice, operand: Array) -> Array:
        matrix = memory.weight(tensor)
        if not self.expert:
            return np.asarray(matrix[columns] @ operand.T).T
        experts = memory.read(self.expert.value, self.expert.index, self.expert.index + 1)[:, 0]
        product = np.empty((len(operand), columns.stop - columns.start), np.float32)
        for expert in set(experts.tolist()):
            rows = experts == expert
            product[rows] = (matrix[int(expert), columns] @ operand[rows].T).T
        return product

    @property
    def _staged_k(self) -> int:
        return round_up(self.k, self.pack.format.slice_k)

    @property
    def _panel(self) -> int:
        return min(self._staged_k, _MOST_STAGED_BYTES // BF16_BYTES)

    @property
    def stream(self) -> Stream:
        pack, group = self.pack, _BLOCKS_IN_A_GROUP
        panel_bytes = pack.bytes_of(self._panel)
        return Stream(pack, pack.block_bytes, group, panel_bytes, pack.tile_bytes, self.expert)

    def _reads_bf16(self, printer: TaskPrinter) -> bool:
        return self.takes_plain_input and printer.buffers[reads(self.operand)[0]].dtype == "bf16"

    def _held_tiles(self, printer: TaskPrinter, input_registers: int) -> int:
        """As many as a task has, and as there are registers for beside the expressions' loads."""
        if self._panel < self._staged_k or self.band_blocks:
            return 0
        block_tiles = ceil_div(self._staged_k, WARPS * self.pack.format.slice_k)
        tiles = min(printer.most_units, _BLOCKS_IN_A_GROUP) * block_tiles
        spare = printer.registers - _OTHER_REGISTERS - input_registers
        spare -= 4 * expr.count_loads(self.epilogue)
        fit = spare // self.pack.format.slice_registers
        return max(0, min(tiles, fit, printer.register_tiles))

    def scratch_bytes(self, rows: int) -> int:
        staged = self._panel * BF16_BYTES
        sums = 2 * WARPS * _BLOCKS_IN_A_GROUP * BLOCK_ROWS * 4
        return staged + sums + (max(1, len(self.terms)) + 1) * WARPS * 4

    def print_store(self, printer: TaskPrinter, texts: list[str]) -> str:
        return print_writes(printer, self.output, self.feed, texts)

    def print_epilogue(self, printer: TaskPrinter) -> list[Line]:
        return printer.function(
            "auto output = [&](const auto& span, auto multiply)",
            self._written,
            partial(self.print_store, printer),
            core="const auto result = multiply();",
            origin=self.output.origin,
        )

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        inputs = (self.operand, *self.terms)
        loads = expr.count_loads(*inputs)
        packet = 8 if self.takes_plain_input else 4
        needed = ceil_div(self._panel, WORKERS * packet)
        passes = ceil_div(needed, max(1, _INPUT_REGISTERS // (packet * loads)))
        is_held_whole = passes == 1 and self._panel == self._staged_k
        packets = ceil_div(needed, passes)
        is_copied = passes == 1 and self.k % packet == 0 and self._reads_bf16(printer)
        shape = {
            "columns": self.output.size,
            "k": self.k,
            "band_blocks": self.band_blocks,
            "panes": len(self.pack.tensors),
            "held": self._held_tiles(printer, packets * (4 if is_copied else packet * loads)),
            "means": len(self.terms),
            "inner_means": sum(map(_is_mean, walk(*inputs))),
            "sweeps": 0 if is_held_whole else _nesting_of_means(*inputs),
            "group": _BLOCKS_IN_A_GROUP,
            "panel": self._panel,
            "packet": packet,
            "packets": packets,
        }
        before = printer.function(
            "auto input = [&](const auto& span)",
            inputs,
            lambda texts: f"return matvec_input({', '.join(texts)});",
        )
        if is_copied:
            before = [Line(f"const auto input = {printer.activation(*reads(self.operand))};")]
        after = self.print_epilogue(printer)
        format = self.pack.format
        call = Line(f"matvec<Shape, {format.device_type}>(worker, input, output);")
        return DeviceBody(shape, [*before, *after, call], (format.header, "matmul/matvec.cuh"))
