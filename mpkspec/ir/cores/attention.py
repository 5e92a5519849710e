"""Attention with fused q, k and v expressions. One row runs cuda/attention/one_row.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from mpkspec.ir import layout
from mpkspec.ir.cores.base import Access, Core, DeviceBody, Mismatch, Stream, groups_in, packets_for
from mpkspec.ir.expr import Attend, Expr, reads, unnamed
from mpkspec.ir.expr_cuda import Line, TaskPrinter, float_literal
from mpkspec.ir.expr_numpy import Evaluator, Memory, Window
from mpkspec.ir.values import Array, Tensor, Value

_MOST_MERGED_BYTES = 16_384
_LAMBDAS = ("query", "key", "value", "rate")
_NO_SINK = -1e38  # weighs nothing beside any score, yet keeps a part with no tokens from 0 / 0


@dataclass(frozen=True, eq=False)
class Attention(Core):
    name, row_unit, polls = "attention", "head", True
    unit_delay_bytes = 96 << 10

    output: Value
    node: Attend
    bundle: int = 1  # query heads in a unit
    splits: int = 1  # units that share out the context of those heads

    @classmethod
    def match(cls, output: Value, root: Expr) -> "Attention":
        node = unnamed(root)
        if not isinstance(node, Attend) or output.ranks > 1:
            raise Mismatch("attention writes its result as it is")
        if groups_in(*node.args) - {node.cache.head_dim}:
            raise Mismatch("attention sees one head at a time")
        return cls(output, node)

    @property
    def head_dim(self) -> int:
        return self.node.cache.head_dim

    @property
    def heads(self) -> int:
        return self.node.size // self.head_dim

    @property
    def row_units(self) -> int:
        return self.heads // self.bundle * self.splits

    @property
    def group(self) -> int:
        """Query heads to a KV head."""
        return self.heads // self.node.cache.heads

    @property
    def widest_bundle(self) -> int:
        """The most heads of a group that one mma can take together."""
        return max(size for size in range(1, layout.MMA_COLUMNS + 1) if self.group % size == 0)

    @property
    def _sharers(self) -> int:
        """Units to a KV head."""
        return self.row_units // self.node.cache.heads

    @property
    def written_columns(self) -> int:
        return self.head_dim

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.node.query, self.node.key, self.node.value

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return (self.node.sinks,) if self.node.sinks else ()

    def list_accesses(self) -> Iterator[Access]:
        for value in reads(self.node.query):
            yield Access("read", value, self.bundle * self.head_dim, self.splits)
        for value in reads(self.node.key, self.node.value):
            yield Access("read", value, self.head_dim, self._sharers)
        yield Access("history", self.node.cache, self.head_dim, self._sharers)
        yield Access("append", self.node.cache, self.head_dim, self._sharers)
        yield Access("write", self.output, self.written_columns)

    @cached_property
    def _evaluators(self) -> tuple[Evaluator, Evaluator, Evaluator]:
        node = self.node
        return Evaluator(node.query), Evaluator(node.key, node.value), Evaluator(node.score)

    def run(self, memory: Memory, first: int, last: int) -> None:
        group, bounds = self.group, [first, last]
        if first % group or last % group:  # each KV head apart, with the query heads that it has
            bounds[1:1] = range(first - first % group + group, last, group)
        for start, end in pairwise(bounds):
            sums, _ = self.attend_one_row(memory, start, end, self.earlier_tokens(memory), True)
            memory.write(self.output, start * self.head_dim, sums.reshape(1, -1))

    def earlier_tokens(self, memory: Memory) -> range:
        """Those that the first row sees."""
        position = int(memory.tables["row"]["position"][memory.rows[0]])
        return range(position - int(self.node.cache.visible(position)), position)

    def keys_and_values(self, memory: Memory, kv_first: int, kv_last: int) -> Array:
        """[rows, 2, KV heads, dim]"""
        window = Window(memory, kv_first * self.head_dim, kv_last * self.head_dim)
        fresh = np.stack(self._evaluators[1].by_row(window), axis=1)
        return fresh.reshape(len(fresh), 2, -1, self.head_dim)

    def attend_one_row(
        self, memory: Memory, first: int, last: int, tokens: range, with_own: bool
    ) -> tuple[Array, Array]:
        """Some heads against some cached tokens, and `with_own` the row's, which it appends."""
        dim, cache, slot = self.head_dim, self.node.cache, int(memory.tables["row"]["slot"][0])
        kv_first, kv_last = first // self.group, layout.ceil_div(last, self.group)
        cached = memory.history(cache, kv_first * dim, kv_last * dim, slot, tokens)
        if with_own:
            fresh = self.keys_and_values(memory, kv_first, kv_last)
            cached = np.concatenate([cached, fresh[0, :, :, None]], axis=2)
            if first % self.group == 0:
                memory.append(cache, kv_first * dim, fresh)
        return self.attend(memory, first, last, cached, with_own)

    def attend(
        self, memory: Memory, first: int, last: int, cached: Array, with_sinks: bool
    ) -> tuple[Array, Array]:
        """`cached` is [2, KV heads, tokens, dim], and several rows are its last tokens.

        Gives [heads, rows, dim], and the log of each query's total weight.
        """
        dim, rows, (keys, values) = self.head_dim, len(memory.rows), cached
        query, _, score = self._evaluators
        (queries,) = query.by_row(Window(memory, first * dim, last * dim))
        queries = (queries * self.node.scale).reshape(rows, -1, dim).swapaxes(0, 1)
        products = queries.reshape(len(keys), -1, dim) @ keys.swapaxes(1, 2)
        (scores,) = score(Window(memory, 0, 0, {"score": products}))
        scores = scores.reshape(last - first, rows, keys.shape[1])
        if rows > 1:
            age = np.arange(rows)[:, None] - np.arange(rows - keys.shape[1], rows)
            seen = (age >= 0) & (age < (self.node.cache.window or np.inf))
            scores = np.where(seen, scores, np.float32(-np.inf))
        sinks: Array = np.array(_NO_SINK, np.float32)
        if self.node.sinks and with_sinks:
            sinks = memory.weight(self.node.sinks)[first:last, None, None]
        top = np.maximum(scores.max(axis=2, keepdims=True, initial=-np.inf), sinks)
        weights = np.exp(scores - top)
        total = weights.sum(axis=2, keepdims=True) + np.exp(sinks - top)
        sums = (weights.reshape(products.shape) @ values).reshape(queries.shape)
        return sums / total, top + np.log(total)

    @property
    def _merge_dims(self) -> int:
        fit = _MOST_MERGED_BYTES // (layout.WARPS * self.bundle * 4)
        return min(self.node.cache.padded_dims, fit // 16 * 16)

    @property
    def merge_bytes(self) -> int:
        """Of the header's WarpMerge."""
        return layout.WARPS * self.bundle * (4 + self._merge_dims) * 4

    @property
    def stream(self) -> Stream:
        cache = self.node.cache
        tile_bytes = cache.tile_slabs(layout.TILE_BYTES) * cache.slab_bytes
        shape = cache.head_page_bytes, self._sharers
        return Stream(cache, *shape, tile_bytes=tile_bytes, splits=self.splits)

    @property
    def _packets(self) -> dict[str, int]:
        return packets_for(self.node.cache.padded_dims, self.head_dim, 32)

    def scratch_bytes(self, rows: int) -> int:
        cache, held = self.node.cache, self._packets
        swap_bytes = layout.WORKERS * held["packet"] * held["packets"] * 4
        query_bytes = self.bundle * (cache.padded_dims + 8) * layout.BF16_BYTES
        return cache.slab_bytes + query_bytes + swap_bytes + self.merge_bytes

    def shape(self) -> dict[str, int]:
        return {
            "head_dim": self.head_dim,
            "group": self.group,
            "bundle": self.bundle,
            "window": self.node.cache.window or 0,
            "has_sinks": int(bool(self.node.sinks)),
            "tile_slabs": self.node.cache.tile_slabs(layout.TILE_BYTES),
            "merge_dims": self._merge_dims,
        }

    def lambdas(self, printer: TaskPrinter, *names: str) -> list[Line]:
        roots, lines = dict(zip(_LAMBDAS, self.node.args, strict=True)), []
        for name in names:
            takes = "[](float score)" if name == "rate" else "[&](const auto& span)"
            head = f"auto {name} = {takes}"
            lines += printer.function(head, [roots[name]], lambda texts: f"return {texts[0]};")
        return lines

    def output_and_settings(self, printer: TaskPrinter) -> list[Line]:
        node = self.node
        sinks = printer.vector(node.sinks) if node.sinks else "nullptr"
        return [
            Line(f"const auto output = {printer.activation(self.output)};"),
            Line(f"const AttentionSettings settings{{{float_literal(node.scale)}, {sinks}}};"),
        ]

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        lines = [
            *self.lambdas(printer, *_LAMBDAS),
            *self.output_and_settings(printer),
            Line(f"const auto cache = {printer.cache(self.node.cache)};"),
            Line(f"attention<Shape>(worker, cache, settings, output, {', '.join(_LAMBDAS)});"),
        ]
        shape = self.shape() | {"splits": self.splits} | self._packets
        return DeviceBody(shape, lines, ("attention/one_row.cuh",))
