"""A matmul of many rows that finishes whole heads. The device side is cuda/matmul/heads.cuh.

A tile of it is as wide as a head, or wider. So its output expression can also take a head's norm
and its rope, and can put keys or values straight into the cache.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from mpkspec.ir import expr
from mpkspec.ir.cores.base import Access, groups_in
from mpkspec.ir.cores.gemm import Gemm
from mpkspec.ir.expr import Expr
from mpkspec.ir.expr_cuda import Number, TaskPrinter
from mpkspec.ir.expr_numpy import Memory
from mpkspec.ir.formats import BF16
from mpkspec.ir.layout import MEMORY_BOUND_ROWS, Pack
from mpkspec.ir.state import CachedValues, KvCache
from mpkspec.ir.values import Array

_HEAD_DIMS = (64, 128)
_THREAD_COLUMNS = 16  # COLUMNS in cuda/matmul/heads.cuh


def _packet(head_dim: int, root: Expr, most: int = 8) -> int:
    """How many adjacent columns a thread takes at once, or 0 if no size will do.

    Both columns of every rope pair must fall to the same thread.
    """
    team = head_dim // _THREAD_COLUMNS
    distances = [node.distance for node in expr.walk(root) if isinstance(node, expr.Swap)]
    fitting = (size for size in (most, 4) if not any(d % (team * size) for d in distances))
    return next(fitting, 0)


def has_registers(pack: Pack, epilogue: Expr, rows: int) -> bool:
    """Whether the fused epilogue fits without spilling.

    Each vector that it loads takes 16 registers a thread, and in rows2048 the sums leave few.
    """
    if rows > MEMORY_BOUND_ROWS:
        return pack.format is BF16 and expr.count_loads(epilogue) <= 2
    return expr.count_loads(epilogue) <= 4


def finishes_heads(head_dim: int, epilogue: Expr) -> bool:
    """Whether a HeadGemm can have that output expression."""
    fits = head_dim in _HEAD_DIMS and groups_in(epilogue) <= {head_dim}
    return fits and bool(_packet(head_dim, epilogue))


@dataclass(frozen=True, eq=False)
class HeadGemm(Gemm):
    head_dim: int = field(kw_only=True)
    appends: KvCache | CachedValues | None = field(kw_only=True)  # in place of writing its output

    @property
    def _cache(self) -> KvCache | None:
        return self.appends.cache if isinstance(self.appends, CachedValues) else self.appends

    def list_accesses(self) -> Iterator[Access]:
        for access in super().list_accesses():
            yield (
                Access("append", self.appends)
                if self.appends and access.mode == "write"
                else access
            )

    def store(self, memory: Memory, start: int, output: Array) -> None:
        if self.appends:
            memory.append_half(self.appends, output.reshape(len(output), -1, self.head_dim))
        else:
            super().store(memory, start, output)

    def print_store(self, printer: TaskPrinter, texts: list[str]) -> str:
        return f"span.append({texts[0]});" if self.appends else super().print_store(printer, texts)

    def output_shape(self, printer: TaskPrinter) -> dict[str, int]:
        cache, nodes = self._cache, expr.walk(self.epilogue)
        is_rounded = bool(cache) or printer.buffers[self.output].dtype == "bf16"
        shared = (n.tensor for n in nodes if isinstance(n, expr.Vector) and expr.group_of(n))
        shape = {
            "packet": _packet(self.head_dim, self.epilogue, 8 if is_rounded else 4),
            "is_elementwise": 0,
            "head_dim": self.head_dim,
            "head_vectors": sum({1 << printer.slot(Pack((tensor,))) for tensor in shared}),
            "appends": int(bool(cache)),
        }
        if not cache:
            return shape
        page_group = Number(printer.state_places[cache].page_group, "page group")
        return shape | {
            "has_values": int(self.appends is not cache),
            "cache_operand": printer.slot(cache),
            "group_operand": printer.slot(page_group),
            "token_words": cache.token_words,
            "first_value": cache.first_value,
            "is_fp8": 0,
            "prefill_slabs": cache.tile_slabs(printer.kv_tile_bytes),
        }
