"""Moves what is done to each head of q, k and v into the matmuls that make them.

As ops of their own, a head's norm, its rope and the append to the cache cost a hand-off, and a pass
over the heads in which neither memory nor the tensor cores work.
"""

from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import fields, replace

from mpkspec.ir import expr
from mpkspec.ir.cores.base import groups_in
from mpkspec.ir.cores.gemm import Gemm
from mpkspec.ir.cores.head_gemm import HeadGemm, finishes_heads, has_registers
from mpkspec.ir.cores.paged_attention import Append, PagedAttention
from mpkspec.ir.cores.rowwise import Rowwise
from mpkspec.ir.expr import Expr, Named, Read
from mpkspec.ir.program import FusedOp
from mpkspec.ir.state import CachedValues, KvCache
from mpkspec.ir.values import STEP_ROWS, Value

_OF_A_HEAD = Read | Named | expr.Constant | expr.Position | expr.Vector | expr.Mean | expr.Swap
_ARITHMETIC = expr.Unary | expr.Binary

Fused = tuple[int, FusedOp]  # an op, and the number of the matmul whose place it takes


class _Folder:
    def __init__(self, ops: Iterable[FusedOp], rows: int, kept: Container[Value]) -> None:
        self.ops, self.rows, self.kept = dict(enumerate(ops)), rows, kept
        self.writers = {op.members[-1]: number for number, op in self.ops.items()}
        accesses = (access for op in self.ops.values() for access in op.core.accesses)
        self.uses = Counter((access.mode, access.target) for access in accesses)
        self.values: dict[KvCache, CachedValues] = {}

    def into_matmul(
        self, root: Expr, output: Value, head_dim: int, appends: KvCache | CachedValues | None
    ) -> Fused | None:
        """Fuses `root` into the matmul whose result it reads.

        None if it reads anything else, or if another op needs that result.
        """
        sources = expr.reads(root)
        if len(sources) != 1 or not all(
            isinstance(n, _OF_A_HEAD | _ARITHMETIC) for n in expr.walk(root)
        ):
            return None
        number = self.writers[source := sources[0]]
        op, core = self.ops[number], self.ops[number].core
        if type(core) is not Gemm or self.uses["read", source] > 1 or source in self.kept:
            return None
        has_plain_tiles = len(core.pack.tensors) == 1 and not (core.is_thin or core.band_blocks)
        if not has_plain_tiles or core.feed or core.rows != STEP_ROWS:
            return None
        whole, epilogue = (
            expr.substitute(root, {Read(source): Named(source, own)})
            for own in (core.root, core.epilogue)
        )
        if not (
            finishes_heads(head_dim, epilogue) and has_registers(core.pack, epilogue, self.rows)
        ):
            return None
        shared = {each.name: getattr(core, each.name) for each in fields(core)}
        shared |= {"output": output, "root": whole, "epilogue": epilogue}
        fused = HeadGemm(**shared, head_dim=head_dim, appends=appends)
        members = (*op.members, *expr.named_in(root), output)
        return number, replace(op, core=fused, members=members)

    def of_rowwise(self, core: Rowwise) -> list[Fused]:
        if core.feed or core.output.ranks > 1 or not groups_in(core.root):
            return []
        fused = self.into_matmul(core.root, core.output, core.segment, None)
        return [fused] if fused else []

    def of_append(self, core: Append, appended: Value) -> list[Fused]:
        node = core.attention.node
        cache = node.cache
        # An FP8 cache packs each key with its value, so they cannot be appended apart.
        # A drafter appends to one cache several times.
        if cache.is_wide or cache.scales or self.uses["append", cache] > 1:
            return []
        if expr.reads(node.key) == expr.reads(node.value):
            return []
        values = CachedValues(f"{cache.name} values", cache)
        of_keys = self.into_matmul(node.key, appended, cache.head_dim, cache)
        of_values = self.into_matmul(node.value, replace(appended), cache.head_dim, values)
        if not (of_keys and of_values):
            return []
        self.values[cache] = values
        return [of_keys, of_values]

    def fold(self) -> tuple[FusedOp, ...]:
        for number, op in list(self.ops.items()):
            fused: list[Fused] = []
            if isinstance(core := op.core, Rowwise):
                fused = self.of_rowwise(core)
            elif isinstance(core, Append):
                fused = self.of_append(core, op.members[-1])
            elif isinstance(core, PagedAttention):
                values = self.values.get(core.attention.node.cache)
                self.ops[number] = replace(op, core=replace(core, values=values)) if values else op
            if fused:
                for place, matmul in fused:
                    self.ops[place], self.writers[matmul.members[-1]] = matmul, place
                del self.ops[number]
        return tuple(self.ops.values())


def fold_heads(ops: Iterable[FusedOp], rows: int, kept: Container[Value]) -> tuple[FusedOp, ...]:
    """For a bucket of so many rows. Values that are `kept` stay in memory."""
    return _Folder(ops, rows, kept).fold()
