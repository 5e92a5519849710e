"""A recurrence, with the expressions of its inputs. The device side is in cuda/recurrence/."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mpkspec.ir import expr
from mpkspec.ir.cores.base import Access, ChunkCore, DeviceBody, Mismatch, groups_in
from mpkspec.ir.expr import Constant, Expr, Read, Recur, reads
from mpkspec.ir.expr_cuda import Line, TaskPrinter
from mpkspec.ir.expr_numpy import Evaluator, Memory, Window
from mpkspec.ir.layout import WARPS, WORKERS, ceil_div, round_up
from mpkspec.ir.values import Array, Value

_COLUMN_LANES = 16  # as in cuda/recurrence/state.cuh
_TEAMS = WORKERS // _COLUMN_LANES
_STATE_REGISTERS = 64  # of a thread
_MOST_UNITS = 128  # so that each has an SM of a large card to itself
_STAGED_BYTES = 17_408  # as much scratch as the matmuls of many rows leave beside the rings
_INPUTS = ("query", "key", "value", "decay", "write", "erase")


@dataclass(frozen=True, eq=False)
class Recurrence(ChunkCore):
    """A unit is some columns of one head's state, since no column depends on another."""

    name, row_unit, polls = "recurrence", "part", True

    output: Value
    node: Recur

    @classmethod
    def match(cls, output: Value, root: Expr) -> "Recurrence":
        node = expr.unnamed(root)
        if not isinstance(node, Recur) or output.ranks > 1:
            raise Mismatch("a recurrence writes its result as it is")
        if expr.has_heavy(*node.args):
            raise Mismatch("a recurrence goes head by head, and other ops divide work otherwise")
        if groups_in(*node.args[:2]) - {node.state.key_dim} or groups_in(*node.args[2:]):
            raise Mismatch("a task of a recurrence sees one key, and a part of one value")
        return cls(output, node)

    @property
    def takes_plain_inputs(self) -> bool:
        return all(isinstance(arg, Read) for arg in self.node.args)

    @property
    def _group(self) -> int:
        """Heads to a key."""
        return self.node.state.heads * self.node.state.key_dim // self.node.key.size

    @property
    def _decay_dim(self) -> int:
        return self.node.decay.size // self.node.state.heads

    @property
    def _most_team_columns(self) -> int:
        registers = ceil_div(self.node.state.key_dim, _COLUMN_LANES)
        return max(columns for columns in (2, 4, 8) if columns * registers <= _STATE_REGISTERS)

    @cached_property
    def _team_columns(self) -> int:
        few = (n for n in (2, 4) if self.output.size <= _MOST_UNITS * _TEAMS * n)
        return next(few, self._most_team_columns)

    @cached_property
    def unit_columns(self) -> int:
        sizes = range(1, _TEAMS * self._team_columns + 1)
        return max(size for size in sizes if self.node.state.value_dim % size == 0)

    @property
    def row_units(self) -> int:
        return self.output.size // self.unit_columns

    def most_workers(self, capacity: int) -> int:
        return capacity * self.row_units

    @property
    def row_flops(self) -> int:
        return (7 if self.node.erase else 5) * self.output.size * self.node.state.key_dim

    @property
    def work(self) -> int:
        return 8 * self.row_flops  # without tensor cores

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.node.args

    def list_accesses(self) -> Iterator[Access]:
        node, state, columns = self.node, self.node.state, self.unit_columns
        of_head = state.value_dim // columns
        for value in reads(node.query, node.key):
            yield Access("read", value, state.key_dim, of_head * self._group)
        yield from (Access("read", value, columns) for value in reads(node.value))
        yield from (Access("read", value, self._decay_dim, of_head) for value in reads(node.decay))
        yield from (Access("read", value, 1, of_head) for value in reads(*node.args[4:]))
        yield Access("history", state, columns)
        yield Access("append", state, columns)
        yield Access("write", self.output, columns)

    @cached_property
    def _evaluators(self) -> list[Evaluator]:
        return [Evaluator(arg) for arg in self.node.args]

    def _inputs(self, memory: Memory, start: int, end: int) -> Iterator[tuple[Array, Array]]:
        """Each as [rows, runs, numbers], with the run that each column of the state takes."""
        state, columns = self.node.state, np.arange(start, end)
        heads = columns // state.value_dim
        keys, rates = (heads // self._group, state.key_dim), (heads, 1)
        owners = keys, keys, (columns, 1), (heads, self._decay_dim), rates, rates
        for evaluate, (owner, size) in zip(self._evaluators, owners, strict=False):
            (data,) = evaluate.by_row(Window(memory, owner[0] * size, (owner[-1] + 1) * size))
            yield data.reshape(len(data), -1, size), owner - owner[0]

    def walk(self, memory: Memory, start: int, end: int) -> tuple[Array, Array]:
        """Some columns of the results of a chunk's rows, and of the state after them."""
        inputs = list(self._inputs(memory, start, end))
        state = memory.recall(self.node.state, start, end)  # [columns, key_dim]
        results = np.empty((len(memory.rows), end - start), np.float32)
        for row in range(len(results)):
            query, key, value, decay, write, *erase = (data[row, owner] for data, owner in inputs)
            state *= np.exp(decay)
            update = write * value
            if erase:
                update -= erase[0] * np.einsum("ck,ck->c", state, key)[:, None]
            state += update * key
            results[row] = np.einsum("ck,ck->c", state, query)
        return results, state

    def run(self, memory: Memory, first: int, last: int) -> None:
        """The memory's rows are one chunk."""
        start = first * self.unit_columns
        results, state = self.walk(memory, start, last * self.unit_columns)
        memory.write(self.output, start, results)
        memory.keep(self.node.state, start, state)

    @property
    def _row_bytes(self) -> int:
        """Of the header's StagedRow."""
        sizes = *[self.node.state.key_dim] * 2, self.unit_columns, self._decay_dim, 2
        return 4 * sum(round_up(size, 4) for size in sizes)

    @property
    def _staged_rows(self) -> int:
        return min(WARPS, _STAGED_BYTES // (2 * self._row_bytes))

    def scratch_bytes(self, rows: int) -> int:
        if rows > 1:
            return 2 * self._staged_rows * self._row_bytes
        return self._row_bytes + 2 * 4 * round_up(self.node.state.key_dim, 32)

    @property
    def inputs(self) -> list[Value]:
        """With many rows, in the header's order."""
        node = self.node
        return [reads(arg)[0] for arg in (*node.args[:5], node.erase or node.write)]

    def shape(self, rows: int) -> dict[str, int]:
        node, state = self.node, self.node.state
        shape = {
            "key_dim": state.key_dim,
            "value_dim": state.value_dim,
            "heads": state.heads,
            "group": self._group,
            "decay_dim": self._decay_dim,
            "erases": int(node.erase is not None),
            "unit_columns": self.unit_columns,
            "team_columns": self._team_columns,
        }
        if rows > 1:
            shape["workers"], shape["staged_rows"] = self.workers, self._staged_rows
            shape["decode_columns"] = self._most_team_columns
        return shape

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        node, shape = self.node, self.shape(printer.rows)
        start = f"worker, {printer.fixed_state(node.state)}, {printer.activation(self.output)}"
        if printer.rows > 1:
            call = Line(f"recurrence<Shape>({start}, {printer.activations(*self.inputs)});")
            return DeviceBody(shape, [call], ("recurrence/many_rows.cuh",))
        lines: list[Line] = []
        for name, root in zip(_INPUTS, (*node.args[:5], node.erase or Constant(0.0)), strict=True):
            head = f"auto {name} = [&](const auto& span)"
            lines += printer.function(head, [root], lambda texts: f"return {texts[0]};")
        call = Line(f"recurrence<Shape>({start}, {', '.join(_INPUTS)});")
        return DeviceBody(shape, [*lines, call], ("recurrence/one_row.cuh",))
