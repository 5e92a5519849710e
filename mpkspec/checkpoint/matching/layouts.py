"""Applies a spec's `weights:` rules, so that a checkpoint's tensors have the steps' names."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mpkspec.checkpoint.matching.names import is_ignored, renamed, stack_ending
from mpkspec.checkpoint.quantised.coded_entry import CodedEntry
from mpkspec.checkpoint.quantised.fp4 import with_fp4
from mpkspec.checkpoint.quantised.fp8 import with_scales
from mpkspec.checkpoint.quantised.int4 import with_int4
from mpkspec.checkpoint.tensor_files import Entry, entries_of
from mpkspec.errors import InputError
from mpkspec.ir.values import Array
from mpkspec.schema import limits
from mpkspec.schema.config.quantizers import Scheme
from mpkspec.schema.document import EXPERT, WeightRules

_OF_ACTIVATIONS = re.compile(r".+\.(input|input_global|output|activation|q|k|v|kv|prob)_scale")
_NAME_CHARACTERS = 1_000
_MOST_OFFERED = 2 * limits.TENSORS  # a checkpoint may hold more than a spec reads


@dataclass(frozen=True)
class _Part(Entry):
    """A run of another entry's rows."""

    whole: Entry
    start: int

    def rows(self, first: int, last: int) -> Array:
        return self.whole.rows(self.start + first, self.start + last)

    def block(self, first: int, last: int, columns: slice) -> Array:
        return self.whole.block(self.start + first, self.start + last, columns)

    def item(self, index: int) -> Entry:
        return self.whole.item(self.start + index)


@dataclass(frozen=True)
class _Transposed(Entry):
    """The transpose of a matrix, or of each matrix in a stack."""

    stored: Entry

    def rows(self, first: int, last: int) -> Array:
        return self.block(first, last, slice(0, self.shape[1]))

    def block(self, first: int, last: int, columns: slice) -> Array:
        block = self.stored.block(columns.start, columns.stop, slice(first, last))
        bits = block.view(f"u{block.itemsize}")  # which NumPy copies far faster than bfloat16
        return bits.T.copy().view(block.dtype)

    def item(self, index: int) -> Entry:
        return _transposed(self.stored.item(index))


def _transposed(stored: Entry) -> Entry:
    shape = (*stored.shape[:-2], *stored.shape[:-3:-1])
    return _Transposed(stored.source, shape, stored.dtype, stored)


def _part(whole: Entry, start: int, shape: tuple[int, ...]) -> Entry:
    if isinstance(whole, CodedEntry):
        return whole.part(start, shape)
    return _Part(whole.source, shape, whole.dtype, whole, start)


def _unstacked(name: str, stack: Entry, rules: WeightRules) -> Iterator[tuple[str, Entry]]:
    end = stack_ending(name, rules)
    if end is None or is_ignored(name, rules):
        yield name, stack
        return
    parts = rules.unstack[end]
    if not parts or not all(EXPERT in part for part in parts):
        raise InputError(f"`weights: unstack` must give `{end}` names that each hold `{EXPERT}`")
    stored_shape, needed = list(stack.shape), "[experts, rows, ...]"
    if is_transposed := end in rules.transposed_stacks:
        stack, needed = _transposed(stack), "[experts, columns, rows]"
    has_numbers = len(stack.shape) == len(parts) == 1  # a single one for each expert
    axes = (*stack.shape, 1) if has_numbers else stack.shape
    has_axes = len(axes) == 3 if is_transposed else len(axes) >= 2
    if not has_axes or 0 in axes or axes[1] % len(parts):
        raise InputError(
            f"`{stack.source}` is {stored_shape}, but `weights: unstack` needs "
            f"{needed} with rows that make {len(parts)} equal part(s)"
        )
    shape = (axes[1] // len(parts), *axes[2:])
    for expert in range(axes[0]):
        whole, start = (stack, expert) if has_numbers else (stack.item(expert), 0)
        for index, part in enumerate(parts):
            entry = _part(whole, start + index * shape[0], shape)
            yield name.removesuffix(end) + part.replace(EXPERT, str(expert)), entry


def _scales_activations(name: str, entry: Entry) -> bool:
    """One number, or one for each head as [heads, 1, 1]."""
    is_small = math.prod(entry.shape) == 1 or entry.shape[1:] == (1, 1)
    return is_small and bool(_OF_ACTIVATIONS.fullmatch(name))


def decoded(stored: Mapping[str, Entry], scheme: Scheme | None = None) -> dict[str, Entry]:
    """Joins each quantised matrix and its scales into one entry, which reads as floats.

    Scales of activations are dropped, and those of the KV cache are read by `CacheScales`.
    """
    offered = with_scales(with_fp4(with_int4(stored, scheme)))
    if len(offered) == len(stored):  # so the checkpoint is not quantised
        return offered
    return {name: entry for name, entry in offered.items() if not _scales_activations(name, entry)}


def offered_entries(
    paths: Sequence[Path], rules: WeightRules, scheme: Scheme | None = None
) -> dict[str, Entry]:
    held = (entry for path in paths for entry in entries_of(path))
    return offer(held, rules, paths[0].parent, scheme)


def offer(
    held: Iterable[Entry], rules: WeightRules, holder: Path | str, scheme: Scheme | None = None
) -> dict[str, Entry]:
    """A checkpoint's tensors, decoded, unstacked and under the names that the spec uses."""

    def add(entries: dict[str, Entry], name: str, entry: Entry) -> None:
        if (other := entries.setdefault(name, entry)) is not entry:
            same = other.source == entry.source == name
            sources = "" if same else f", as `{other.source}` and as `{entry.source}`"
            raise InputError(f"{holder} holds the tensor `{name}` twice{sources}")
        if len(name) > _NAME_CHARACTERS:
            raise InputError(
                f"{holder} has a tensor whose name, `{name[:40]}...`, "
                f"is longer than the limit of {_NAME_CHARACTERS:,} characters"
            )
        if len(entries) > _MOST_OFFERED:
            raise InputError(f"{holder} holds more than the limit of {_MOST_OFFERED:,} tensors")

    stored: dict[str, Entry] = {}
    for entry in held:
        add(stored, entry.source, entry)
    offered: dict[str, Entry] = {}
    for stored_name, whole in decoded(stored, scheme).items():
        for name, entry in _unstacked(renamed(stored_name, rules.rename), whole, rules):
            add(offered, name, entry)
    return offered
