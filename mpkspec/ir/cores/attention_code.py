"""The device code of an attention: which headers run it, their Shape, and their scratch.

Usual heads fit a warp's registers, so each warp takes other tokens. Wide ones do not, so each warp
takes other dims. Either runs a step of one row, the appends of many rows, and their jobs.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from mpkspec.ir import layout
from mpkspec.ir.cores.base import DeviceBody, packets_for, team_scratch_bytes, team_shape
from mpkspec.ir.draft_expr import AttendBlock
from mpkspec.ir.expr import Attend, Score, reads
from mpkspec.ir.expr_cuda import Line, TaskPrinter, float_literal
from mpkspec.ir.layout import BF16_BYTES, WARPS, ceil_div, round_up
from mpkspec.ir.values import Value
from mpkspec.schema import limits

_MOST_MERGED_BYTES = 16_384


@dataclass(frozen=True)
class AttentionCode(ABC):
    prefix: ClassVar[str]  # of its headers and of their functions
    queries: ClassVar[tuple[str, ...]]  # the expressions that those take, as Attend names them
    cached: ClassVar[tuple[str, ...]]
    one_row_bundle: ClassVar[int]  # the most heads that attend together
    many_rows_bundle: ClassVar[int]
    decode_jobs: ClassVar[int]  # that each SM should have, however few sequences decode

    node: Attend
    bundle: int

    @abstractmethod
    def head_shape(self) -> dict[str, int]: ...

    @abstractmethod
    def one_row_shape(self) -> dict[str, int]: ...

    @abstractmethod
    def append_shape(self, printer: TaskPrinter) -> dict[str, int]: ...

    @abstractmethod
    def jobs_shape(self, printer: TaskPrinter) -> dict[str, int]: ...

    @abstractmethod
    def one_row_bytes(self) -> int: ...

    @abstractmethod
    def append_bytes(self, rows: int) -> int: ...

    @abstractmethod
    def jobs_bytes(self) -> int: ...

    def _cache_shape(self) -> dict[str, int]:
        cache = self.node.cache
        return self.head_shape() | {
            "value_dim": cache.value_dim,
            "token_words": cache.token_words,
            "first_value": cache.first_value,
            "is_fp8": int(bool(cache.scales)),
        }

    def _attending_shape(self) -> dict[str, int]:
        node = self.node
        return self._cache_shape() | {
            "group": node.heads // node.cache.heads,
            "bundle": self.bundle,
            "window": limits.SIZE if node.cache.skips_first else node.cache.window or 0,
            "skips_first": int(node.cache.skips_first),
            "is_chunked": int(node.cache.is_chunked),
            "has_sinks": int(bool(node.sinks)),
        }

    def _lambdas(self, printer: TaskPrinter, *names: str) -> list[Line]:
        parts, lines = self.node.queries | self.node.cached | {"rate": (self.node.score, 1)}, []
        for name in names:
            head = (
                f"auto {name} = {'[](float score)' if name == 'rate' else '[&](const auto& span)'}"
            )
            if name in parts:
                lines += printer.function(head, [parts[name][0]], lambda own: f"return {own[0]};")
            else:
                lines.append(Line(f"const NoExpression {name};"))
        return lines

    def _scales(self, printer: TaskPrinter) -> str:
        scales = self.node.cache.scales
        return f"scales_at({printer.vector(scales)})" if scales else "CacheScales{}"

    def _output_and_settings(self, printer: TaskPrinter, output: Value) -> list[Line]:
        sinks = printer.vector(self.node.sinks) if self.node.sinks else "nullptr"
        settings = f"{float_literal(self.node.scale)}, {sinks}, {self._scales(printer)}"
        return [
            Line(f"const auto output = {printer.activation(output)};"),
            Line(f"const AttentionSettings settings{{{settings}}};"),
        ]

    def _headers(self, name: str) -> tuple[str, ...]:
        formats = ["attention/fp8_cache.cuh"] if self.node.cache.scales else []
        return *formats, f"attention/{self.prefix}{name}.cuh"

    def one_row(self, printer: TaskPrinter, output: Value, splits: int) -> DeviceBody:
        names = *self.queries, *self.cached, "rate"
        arguments = f"worker, cache, settings, output, {', '.join(names)}"
        lines = [
            *self._lambdas(printer, *names),
            *self._output_and_settings(printer, output),
            Line(f"const auto cache = {printer.cache(self.node.cache)};"),
            Line(f"{self.prefix}attention<Shape>({arguments});"),
        ]
        shape = self._attending_shape() | {"splits": splits, "appends": int(self.node.appends)}
        return DeviceBody(shape | self.one_row_shape(), lines, self._headers("one_row"))

    def append(self, printer: TaskPrinter, workers: int) -> DeviceBody:
        cache, lines = self.node.cache, self._lambdas(printer, *self.cached)
        arguments = ", ".join(["worker", printer.cache(cache), self._scales(printer), *self.cached])
        lines.append(Line(f"{self.prefix}append<Shape>({arguments});"))
        shape = self._cache_shape() | {"kv_heads": cache.heads, "workers": workers}
        return DeviceBody(shape | self.append_shape(printer), lines, self._headers("paged"))

    def jobs(self, printer: TaskPrinter, output: Value, parts: Value) -> DeviceBody:
        buffers = {n: printer.activation(*reads(q)) for n, (q, _) in self.node.queries.items()}
        queries = ", ".join(buffers.get(name, "NoExpression{}") for name in self.queries)
        arrivals = printer.number(printer.first_arrivals[parts], "first arrival")
        arguments = f"{queries}, {printer.activation(parts)}, {arrivals}, output, rate"
        lines = [
            *self._lambdas(printer, "rate"),
            *self._output_and_settings(printer, output),
            Line(f"{self.prefix}paged_attention<Shape>(worker, settings, {arguments});"),
        ]
        shape = self._attending_shape() | {"heads": self.node.heads} | self.jobs_shape(printer)
        return DeviceBody(shape, lines, self._headers("paged"))


class _WarpsShareTokens(AttentionCode):
    prefix, queries, cached = "", ("query",), ("key", "value")
    one_row_bundle = many_rows_bundle = layout.MMA_COLUMNS
    decode_jobs = 2

    @property
    def _merge_dims(self) -> int:
        fit = _MOST_MERGED_BYTES // (WARPS * self.bundle * 4)
        return min(self.node.cache.padded_dims, fit // 16 * 16)

    @property
    def _packets(self) -> dict[str, int]:
        return packets_for(self.node.cache.padded_dims, self.node.cache.head_dim, 32)

    def _team(self, rows: int) -> dict[str, int]:
        cache = self.node.cache
        return team_shape(cache.padded_dims, cache.head_dim, rows, self.node.key, self.node.value)

    def _prefill_slabs(self, printer: TaskPrinter) -> dict[str, int]:
        return {"prefill_slabs": self.node.cache.tile_slabs(printer.kv_tile_bytes)}

    def _decode_shape(self) -> dict[str, int]:
        tile_slabs = self.node.cache.tile_slabs(layout.TILE_BYTES)
        return {"tile_slabs": tile_slabs, "merge_dims": self._merge_dims}

    def head_shape(self) -> dict[str, int]:
        return {"head_dim": self.node.cache.head_dim}

    def one_row_shape(self) -> dict[str, int]:
        return self._decode_shape() | self._packets

    def append_shape(self, printer: TaskPrinter) -> dict[str, int]:
        return self._prefill_slabs(printer) | self._team(printer.rows)

    def jobs_shape(self, printer: TaskPrinter) -> dict[str, int]:
        is_plain = int(self.node.score is Score() and self.node.scale > 0)
        sees_block = int(isinstance(self.node, AttendBlock))
        flags = {"has_plain_scores": is_plain, "sees_block": sees_block}
        return self._decode_shape() | self._prefill_slabs(printer) | flags

    def one_row_bytes(self) -> int:
        cache, held = self.node.cache, self._packets
        swap_bytes = layout.WORKERS * held["packet"] * held["packets"] * 4
        query_bytes = self.bundle * (cache.padded_dims + 8) * BF16_BYTES
        return cache.slab_bytes + query_bytes + swap_bytes + self.jobs_bytes()

    def append_bytes(self, rows: int) -> int:
        return team_scratch_bytes(self._team(rows))

    def jobs_bytes(self) -> int:
        """Of the header's WarpMerge."""
        return WARPS * self.bundle * (4 + self._merge_dims) * 4


class _WarpsShareDims(AttentionCode):
    prefix, queries, cached = "wide_", ("query", "second_query"), ("key", "second_key", "value")
    # One row's context has at most 64 parts, so it takes two bundles to reach every SM.
    one_row_bundle, many_rows_bundle = 16, layout.WIDE_QUERIES
    decode_jobs = 1  # their parts are costly to join

    @property
    def _swap_columns(self) -> int:
        return round_up(max(dim for _, dim in self.node.cached.values()), 128)

    def _softmax_bytes(self, queries: int, slabs: int) -> int:
        """Of WideSoftmax's Scratch."""
        columns = 8 * ceil_div(queries, 8)
        products = slabs * WARPS * columns * layout.SLAB_TOKENS * 4
        results = min(queries, 8) * (round_up(self.node.cache.value_dim, 16) + 4) * 4
        return max(products, results) + columns * (slabs * layout.SLAB_TOKENS * BF16_BYTES + 3 * 4)

    def head_shape(self) -> dict[str, int]:
        cache = self.node.cache
        dims = {"first_dim": cache.head_dim, "second_dim": cache.second_dim}
        return dims | {"has_own_values": int(cache.has_own_values)}

    def one_row_shape(self) -> dict[str, int]:
        return {"swap_columns": self._swap_columns}

    def append_shape(self, printer: TaskPrinter) -> dict[str, int]:
        return self.one_row_shape()

    def jobs_shape(self, printer: TaskPrinter) -> dict[str, int]:
        return {}

    def one_row_bytes(self) -> int:
        cache = self.node.cache
        prepared = self.bundle * (cache.key_words + 8) * BF16_BYTES + self.append_bytes(1)
        return cache.slab_bytes // 2 + max(prepared, self._softmax_bytes(self.bundle, 2))

    def append_bytes(self, rows: int) -> int:
        return WARPS * self._swap_columns * 4

    def jobs_bytes(self) -> int:
        return self._softmax_bytes(layout.WIDE_QUERIES, 1)


def attention_code(node: Attend, bundle: int) -> AttentionCode:
    return (_WarpsShareDims if node.cache.is_wide else _WarpsShareTokens)(node, bundle)
