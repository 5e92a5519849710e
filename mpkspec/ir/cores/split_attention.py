"""Attention over a long context, as parts on many SMs and a merge. See cuda/merge.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mpkspec.ir import layout
from mpkspec.ir.cores.attention import Attention
from mpkspec.ir.cores.base import Access, Core, DeviceBody
from mpkspec.ir.expr_cuda import Line, TaskPrinter
from mpkspec.ir.expr_numpy import Memory
from mpkspec.ir.values import Value

_MOST_SPLITS = 64
_LEAST_HEAD_BYTES = 192 << 10  # of one head's cache, from which splitting repays its hand-off


@dataclass(frozen=True, eq=False)
class SplitAttention(Attention):
    """A unit is a bundle of heads over a run of the context, so a group reads its cache once.

    For each head it writes the result over those tokens, and log2 of their weight.
    """

    name, unit = "split_attention", "part"

    @property
    def written_columns(self) -> int:
        return self.bundle * (self.head_dim + 1)

    def run(self, memory: Memory, first: int, last: int) -> None:
        oldest, position = self.seen(memory)
        for unit in range(first, last):
            head, part = unit // self.splits * self.bundle, unit % self.splits
            run = slice(
                *(oldest + (position - oldest) * i // self.splits for i in (part, part + 1))
            )
            sums, logs = self.attend(memory, head, head + self.bundle, run, not part, not part)
            parts = np.concatenate([sums, logs / np.float32(np.log(2))], axis=2)
            memory.write(self.output, unit * self.written_columns, parts.reshape(1, -1))


@dataclass(frozen=True, eq=False)
class Merge(Core):
    name, unit = "merge", "head"

    output: Value
    parts: SplitAttention

    @property
    def units(self) -> int:
        return self.parts.heads

    def list_accesses(self) -> Iterator[Access]:
        parts = self.parts
        yield Access("read", parts.output, parts.splits * parts.written_columns, parts.bundle)
        yield Access("write", self.output, parts.head_dim)

    def run(self, memory: Memory, first: int, last: int) -> None:
        parts = self.parts
        columns = parts.splits * parts.written_columns
        for head in range(first, last):
            start = head // parts.bundle * columns
            data = memory.read(parts.output, start, start + columns)
            data = data.reshape(parts.splits, parts.bundle, -1)[:, head % parts.bundle]
            weights = np.exp2(data[:, -1] - data[:, -1].max())
            merged = weights @ data[:, :-1] / weights.sum()
            memory.write(self.output, head * parts.head_dim, merged[None])

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        parts = self.parts
        shape = {"head_dim": parts.head_dim, "bundle": parts.bundle, "splits": parts.splits}
        buffers = f"{printer.activation(parts.output)}, {printer.activation(self.output)}"
        return DeviceBody(shape, [Line(f"merge<Shape>(worker, {buffers});")])


def _division(core: Attention, sms: int) -> tuple[int, int]:
    """The heads in a bundle, and the parts of the context."""
    bundle = core.widest_bundle
    return bundle, min(_MOST_SPLITS, sms // (core.heads // bundle))


def splits_from(core: Core, sms: int) -> int | None:
    """The context from which splitting this op pays, if it ever does."""
    if not isinstance(core, Attention) or _division(core, sms)[1] < 2:
        return None
    context = _LEAST_HEAD_BYTES * layout.SLAB_TOKENS // layout.slab_bytes(core.node.cache)
    return context if core.node.cache.visible(context) == context else None


def split(core: Core, sms: int) -> tuple[SplitAttention, Merge]:
    assert isinstance(core, Attention)
    (bundle, splits), whole = _division(core, sms), core.output
    size = core.heads * splits * (core.head_dim + 1)
    value = Value(f"{whole.name}_parts", size, whole.op, whole.origin)
    parts = SplitAttention(value, core.node, bundle, splits)
    return parts, Merge(whole, parts)
