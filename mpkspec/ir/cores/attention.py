"""Attention with fused q, k and v expressions. The device side is cuda/attention.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mpkspec.ir import layout
from mpkspec.ir.cores.base import Access, Core, DeviceBody, Mismatch, Stream, groups_in, packets_for
from mpkspec.ir.expr import Attend, Expr, reads, unnamed
from mpkspec.ir.expr_cuda import Line, TaskPrinter, float_literal
from mpkspec.ir.expr_numpy import Evaluator, Memory, Window
from mpkspec.ir.values import Array, Tensor, Value

_MOST_MERGED_BYTES = 16_384


@dataclass(frozen=True, eq=False)
class Attention(Core):
    name, unit = "attention", "head"

    output: Value
    node: Attend

    @classmethod
    def match(cls, output: Value, root: Expr) -> "Attention":
        node = unnamed(root)
        if not isinstance(node, Attend):
            raise Mismatch("attention writes its result as it is")
        if groups_in(*node.args) - {node.cache.head_dim}:
            raise Mismatch("attention sees one head at a time")
        return cls(output, node)

    @property
    def head_dim(self) -> int:
        return self.node.cache.head_dim

    @property
    def units(self) -> int:
        return self.output.size // self.head_dim

    @property
    def group(self) -> int:
        """Query heads to a KV head."""
        return self.units // self.node.cache.heads

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.node.query, self.node.key, self.node.value

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return (self.node.sinks,) if self.node.sinks else ()

    def list_accesses(self) -> Iterator[Access]:
        for value in reads(self.node.query):
            yield Access("read", value, self.head_dim)
        for value in reads(self.node.key, self.node.value):
            yield Access("read", value, self.head_dim, self.group)
        yield Access("history", self.node.cache, self.head_dim, self.group)
        yield Access("append", self.node.cache, self.head_dim, self.group)
        yield Access("write", self.output, self.head_dim)

    @cached_property
    def _evaluators(self) -> tuple[Evaluator, Evaluator, Evaluator]:
        node = self.node
        return Evaluator(node.query), Evaluator(node.key, node.value), Evaluator(node.score)

    def run(self, memory: Memory, first: int, last: int) -> None:
        group = self.group
        if first % group or last % group:  # each KV head apart, with the query heads that it has
            for start in range(first - first % group, last, group):
                self._attend(memory, max(start, first), min(start + group, last))
        else:
            self._attend(memory, first, last)

    def _attend(self, memory: Memory, first: int, last: int) -> None:
        dim, rows, cache = self.head_dim, len(memory.tokens), self.node.cache
        kv_first, kv_last = first // self.group, layout.ceil_div(last, self.group)
        kv_heads = kv_last - kv_first
        query, key_and_value, score = self._evaluators
        (queries,) = query.by_row(Window(memory, first * dim, last * dim))
        fresh = np.array(key_and_value.by_row(Window(memory, kv_first * dim, kv_last * dim)))
        fresh = fresh.reshape(2, rows, kv_heads, dim).swapaxes(1, 2)  # [2, KV heads, rows, dim]
        oldest = memory.position - int(cache.visible(memory.position))
        past = memory.history(cache, kv_first * dim, kv_last * dim)[:, :, oldest:]
        # [KV heads, query heads of each x rows, dim]
        queries = (queries * self.node.scale).reshape(rows, -1, dim).swapaxes(0, 1)
        queries = queries.reshape(kv_heads, -1, dim)
        scores = np.concatenate([queries @ keys.swapaxes(1, 2) for keys in (past[0], fresh[0])], 2)
        (scores,) = score(Window(memory, 0, 0, {"score": scores}))
        if rows > 1:
            age = np.arange(rows)[:, None] - np.arange(-past.shape[2], rows)
            seen = (age >= 0) & (age < (cache.window or np.inf))
            seen = np.tile(seen, (queries.shape[1] // rows, 1))
            scores = np.where(seen, scores, np.float32(-np.inf))
        sinks: Array = np.array(-np.inf, np.float32)
        if self.node.sinks:
            sinks = memory.weight(self.node.sinks)[first:last].repeat(rows).reshape(kv_heads, -1, 1)
        top = np.maximum(scores.max(axis=2, keepdims=True), sinks)
        weights = np.exp(scores - top)
        sums = weights[..., :-rows] @ past[1] + weights[..., -rows:] @ fresh[1]
        sums /= weights.sum(axis=2, keepdims=True) + np.exp(sinks - top)
        result = sums.reshape(-1, rows, dim).swapaxes(0, 1).reshape(rows, -1)
        memory.write(self.output, first * dim, result)
        if first % self.group == 0:
            memory.append(cache, kv_first * dim, fresh)

    @property
    def _dims(self) -> int:
        return layout.round_up(self.head_dim, 16)

    @property
    def _tile_slabs(self) -> int:
        """As many as fit a tile, and divide a page."""
        fit = layout.TILE_BYTES // layout.slab_bytes(self.node.cache)
        page = layout.PAGE_TOKENS // layout.SLAB_TOKENS
        return max(count for count in range(1, fit + 1) if page % count == 0)

    def _merge_dims(self, rows: int) -> int:
        return min(self._dims, _MOST_MERGED_BYTES // (layout.WARPS * rows * 4))

    def stream(self, rows: int) -> Stream:
        cache = self.node.cache
        tile_bytes = self._tile_slabs * layout.slab_bytes(cache)
        return Stream(cache, layout.head_page_bytes(cache), self.group, tile_bytes)

    def scratch_bytes(self, rows: int) -> int:
        held = packets_for(self._dims, self.head_dim, 32)
        floats = 32 * held["packet"] * held["packets"] + rows * (2 + self._merge_dims(rows))
        queries = rows * (self._dims + 8) * layout.BF16_BYTES
        return layout.slab_bytes(self.node.cache) + queries + layout.WARPS * floats * 4

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        node = self.node
        shape = {
            "head_dim": self.head_dim,
            "group": self.group,
            "window": node.cache.window or 0,
            "has_sinks": int(bool(node.sinks)),
            "tile_slabs": self._tile_slabs,
            "merge_dims": self._merge_dims(printer.rows),
            **packets_for(self._dims, self.head_dim, 32),
        }
        lines = []
        heads = (f"auto {name} = [&](const auto& span)" for name in ("query", "key", "value"))
        for head, root in zip((*heads, "auto rate = [](float score)"), node.args, strict=True):
            lines += printer.function(head, [root], lambda texts: f"return {texts[0]};")
        settings = (
            f"worker.operand_bytes({printer.slot(node.cache)})",
            float_literal(node.scale),
            printer.vector(node.sinks) if node.sinks else "nullptr",
        )
        lines += [
            Line(f"const auto output = {printer.activation(self.output)};"),
            Line(f"const AttentionSettings settings{{{', '.join(settings)}}};"),
            Line("attention<Shape>(worker, settings, output, query, key, value, rate);"),
        ]
        return DeviceBody(shape, lines)
