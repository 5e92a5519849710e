"""An expression as a task of its own. The device side is cuda/kernel/rowwise.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from mpkspec.ir.cores.base import (
    Access,
    Core,
    DeviceBody,
    Mismatch,
    groups_in,
    packets_for,
    team_scratch_bytes,
    team_shape,
)
from mpkspec.ir.cores.norm_feed import NORM_HEADER, NormFeed, print_writes
from mpkspec.ir.expr import Expr, Gather, Read, Swap, Total, walk
from mpkspec.ir.expr_cuda import Line, TaskPrinter
from mpkspec.ir.expr_numpy import Evaluator, Memory, Window
from mpkspec.ir.layout import WORKERS, ceil_div
from mpkspec.ir.values import RowSet, Value

_SEGMENT = 4 * WORKERS  # columns in a unit, where no group decides
_WIDEST_FOR_A_WARP = 256


@dataclass(frozen=True, eq=False)
class Rowwise(Core):
    name, row_unit, polls = "rowwise", "segment", True

    output: Value
    root: Expr
    segment: int
    feed: NormFeed | None = None  # only with many rows

    @classmethod
    def match(cls, output: Value, root: Expr) -> "Rowwise":
        groups = groups_in(root)
        if len(groups) > 1:
            sizes = " and ".join(map(str, sorted(groups)))
            raise Mismatch(f"they work on groups of {sizes} columns")
        return cls(output, root, min(groups, default=_SEGMENT))

    @property
    def row_units(self) -> int:
        return ceil_div(self.output.size, self.segment)

    @property
    def rows(self) -> RowSet:
        return self.output.rows

    def most_workers(self, capacity: int) -> int:
        return ceil_div(capacity * self.output.size, max(self.segment, 512))

    @property
    def work(self) -> int:
        return 256 * self.output.size * max(1, self.rows.top)

    @property
    def copied(self) -> Value | None:
        return self.root.value if isinstance(self.root, Read | Gather) else None

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.feed.expressions(self.root) if self.feed else (self.root,)

    @property
    def columns_written_together(self) -> int:
        return self.segment

    def list_accesses(self) -> Iterator[Access]:
        for node in walk(self.root):
            if isinstance(node, Read | Total):
                yield Access("read", node.value, self.segment)
        yield Access("write", self.output, self.segment)
        yield from self.feed.accesses if self.feed else ()

    @cached_property
    def _evaluate(self) -> Evaluator:
        return Evaluator(*self.expressions)

    def run(self, memory: Memory, first: int, last: int) -> None:
        window = Window(memory, first * self.segment, min(last * self.segment, self.output.size))
        output, *for_norm = self._evaluate(window)
        memory.write(self.output, window.first, output)
        if self.feed:
            self.feed.write(memory, *for_norm)

    def _team(self, rows: int) -> dict[str, int]:
        if rows > 1:
            return team_shape(
                min(self.segment, self.output.size),
                self.segment,
                rows * max(1, self.rows.top),
                self.root,
            )
        swaps = any(isinstance(node, Swap) for node in walk(self.root))  # only a warp can
        team = 32 if swaps or self.segment <= _WIDEST_FOR_A_WARP else WORKERS
        return {"team": team, "swaps": int(swaps), **packets_for(self.segment, self.segment, team)}

    def scratch_bytes(self, rows: int) -> int:
        return team_scratch_bytes(self._team(rows))

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        shape = {"columns": self.output.size, "segment": self.segment, "workers": self.workers}
        body = printer.function(
            "auto body = [&](const auto& span)",
            self.expressions,
            partial(print_writes, printer, self.output, self.feed),
            origin=self.output.origin,
        )
        rows = Line(f"auto rows = [&]() INLINED {{ return {printer.live_rows(self.output)}; }};")
        lines = [*body, rows, Line("rowwise<Shape>(worker, rows, body);")]
        headers = ("kernel/rowwise.cuh", *[NORM_HEADER] * bool(self.feed))
        return DeviceBody(shape | self._team(printer.rows), lines, headers)
