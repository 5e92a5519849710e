"""How a step of many rows attends: one op appends every row's key and value to the cache, and
another reads them back with the earlier ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mpkspec.ir.cores.attention import Attention
from mpkspec.ir.cores.base import Access, Core, DeviceBody, Stream
from mpkspec.ir.draft_expr import AttendBlock
from mpkspec.ir.expr import Expr, reads
from mpkspec.ir.expr_cuda import TaskPrinter
from mpkspec.ir.expr_numpy import Memory
from mpkspec.ir.layout import ceil_div
from mpkspec.ir.state import CachedValues
from mpkspec.ir.values import Tensor, Value


@dataclass(frozen=True, eq=False)
class Append(Core):
    name, row_unit = "append", "row"

    attention: Attention

    def most_workers(self, capacity: int) -> int:
        return ceil_div(capacity * self.attention.node.cache.size, 512)

    @property
    def work(self) -> int:
        return 512 * self.attention.node.cache.size

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple(part for part, _ in self.attention.node.cached.values())

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return tuple(filter(None, [self.attention.node.cache.scales]))

    def list_accesses(self) -> Iterator[Access]:
        yield from (Access("read", value) for value in reads(*self.expressions))
        yield Access("append", self.attention.node.cache)

    def run(self, memory: Memory, first: int, last: int) -> None:
        cache = self.attention.node.cache
        memory.append(cache, 0, self.attention.fresh_words(memory, 0, cache.heads))

    def scratch_bytes(self, rows: int) -> int:
        return self.attention.code.append_bytes(rows)

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        return self.attention.code.append(printer, self.workers)


@dataclass(frozen=True, eq=False)
class PagedAttention(Core):
    """Takes its jobs from the step's table of pieces."""

    name, row_unit = "attention", "piece"

    attention: Attention  # with as many heads in a bundle as a job takes
    parts: Value  # scratch, for the results of contexts that are split between SMs
    values: CachedValues | None = None  # if a matmul appends them

    def most_workers(self, capacity: int) -> int:
        return (capacity + self.decode_parts) * self.attention.heads

    @property
    def work(self) -> int:
        return 4096 * self.attention.output.size

    @property
    def decode_parts(self) -> int:
        return self.parts.rows.count

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return self.attention.vectors

    def list_accesses(self) -> Iterator[Access]:
        queries = (part for part, _ in self.attention.node.queries.values())
        yield from (Access("read", value, as_bf16=True) for value in reads(*queries))
        yield from [Access("read", self.values)] if self.values else ()
        yield Access("read", self.attention.node.cache)
        yield Access("write", self.parts)
        yield Access("write", self.attention.output)

    def run_task(self, memory: Memory, first: int, last: int) -> None:
        """NumPy does not split a context, so the first part of one stands for all."""
        head, rows = memory.tables["head"], memory.live(self.rows).rows
        pieces = memory.tables["piece"][: head["prefill_pieces"] + head["decode_pieces"]]
        for piece in pieces[pieces["part"] == 0][first :: self.workers]:
            own = rows[piece["first_row"] :][: piece["rows"]]
            self._attend(memory.part(own), int(piece["slot"]), int(piece["position"]))

    @property
    def _block_rows(self) -> int:
        return node.rows if isinstance(node := self.attention.node, AttendBlock) else 0

    def _attend(self, memory: Memory, slot: int, position: int) -> None:
        attention, cache, rows = self.attention, self.attention.node.cache, len(memory.rows)
        tokens = range(attention.earlier_tokens(memory).start, position + rows)
        seeing, table = memory, memory.tables["row"][: memory.tables["head"]["rows"]]
        if self._block_rows:  # every row sees what the last of the block would
            seeing = memory.part(np.flatnonzero(table["slot"] == slot)[: self._block_rows][-1:])
            tokens = range(int(table["position"][seeing.rows[0]]) + 1)
        cached = seeing.history(cache, 0, cache.size, slot, tokens)
        sums, _ = attention.attend(memory, 0, attention.heads, cached, with_sinks=True)
        memory.write(attention.output, 0, sums.swapaxes(0, 1).reshape(rows, -1))

    def run(self, memory: Memory, first: int, last: int) -> None:
        raise TypeError("attention goes piece by piece, and not row by row")

    @property
    def stream(self) -> Stream:
        cache, group = self.attention.node.cache, self.attention.group
        return Stream(
            cache,
            cache.head_page_bytes,
            group,
            tile_bytes=cache.tile_bytes,
            splits=max(1, self.workers),
            count=cache.heads,
            input=cache,
            bundles=group // self.attention.bundle,
            block_rows=self._block_rows,
        )

    def scratch_bytes(self, rows: int) -> int:
        return self.attention.code.jobs_bytes()

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        return self.attention.code.jobs(printer, self.attention.output, self.parts)
