"""Evaluates expressions with NumPy, in float32."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mpkspec.ir import expr
from mpkspec.ir.functions import BINARY, UNARY
from mpkspec.ir.state import CachedValues, FixedState, KvCache, Tail
from mpkspec.ir.values import Array, RowSet, Shard, Tensor, Value


class Memory(Protocol):
    """What one task can see. Columns outside the regions that it declared are refused."""

    tables: Array  # a Step record
    rows: Array  # the numbers of those that it covers
    rank: int

    def live(self, rows: RowSet) -> "Memory":
        """The same, for all the rows of that set which this step has."""

    def part(self, rows: Array) -> "Memory":
        """The same, for the rows with these numbers."""

    def weight(self, tensor: Tensor) -> Array:
        """A Stack has one more axis in front."""

    def read(self, value: Value, first: int, last: int) -> Array:
        """[rows, last - first]"""

    def received(self, value: Value, first: int, last: int) -> Array:
        """[rows, ranks, last - first], of a value that every rank puts."""

    def write(self, value: Value, first: int, data: Array) -> None: ...

    def history(self, cache: KvCache, first: int, last: int, slot: int, tokens: range) -> Array:
        """[heads, tokens, words] of one sequence, through its page table."""

    def append(self, cache: KvCache, first: int, data: Array) -> None:
        """Takes [rows, heads, words]."""

    def append_half(self, half: KvCache | CachedValues, data: Array) -> None:
        """Appends [rows, heads, dims]: values to a CachedValues, or keys to the cache itself."""

    def recall(self, state: FixedState, first: int, last: int) -> Array:
        """[last - first, depth], as it was before the rows, which are one chunk."""

    def keep(self, state: FixedState, first: int, data: Array) -> None:
        """Takes the same, as it is after them."""

    def note_experts(self, route: Value, experts: Array) -> None:
        """Takes [rows, top], for the trace."""

    def return_logits(self, first: int, data: Array) -> None:
        """Copies some columns of the outputs whose logits the host wants."""

    def choose_with_options(self, number: int, logits: Array) -> int | None:
        """The token of the step's output with that number, or None for a NaN."""

    def plan_next_step(self) -> None: ...

    def advance(self, tokens: list[int | None]) -> None:
        """Takes each output's token, or None where its logits hold a NaN."""

    def looked_up(self) -> Array:
        """The `ngram` drafter's tokens for the rows, which are one chunk, less the first."""

    def accept(self, tokens: Array) -> Array:
        """Takes each row's token, or -1 for a NaN. Gives the verdicts of ir/drafting.py."""

    def end_round(self, verdicts: Array) -> None:
        """Takes the verdict on each row's token."""


@dataclass(slots=True)
class Window:
    """The columns [first, last) of a step's rows."""

    memory: Memory
    first: int
    last: int
    results: Mapping[str, Array] | None = None


def _mean(data: Array, group: int) -> Array:
    means: Array = np.add.reduce(data.reshape(len(data), -1, group), axis=2) / group
    return means if means.shape[1] == 1 else np.repeat(means, group, axis=1)


def _vector(window: Window, node: expr.Vector, expert: Array | None = None) -> Array:
    data = window.memory.weight(node.tensor)
    data = data[None] if expert is None else data[expert[:, 0].astype(int)]
    if data.shape[1] == node.width:
        return data[:, window.first : window.last]
    return np.tile(data, (window.last - window.first) // data.shape[1])


def _swap(data: Array, node: expr.Swap) -> Array:
    groups = data.reshape(-1, node.group)
    pairs = groups[:, : node.limit].reshape(len(groups), -1, 2, node.distance)
    swapped = pairs[:, :, ::-1].reshape(len(groups), -1)
    if node.limit < node.group:
        swapped = np.concatenate([swapped, groups[:, node.limit :]], axis=1)
    return swapped.reshape(data.shape)


def _lookup(window: Window, node: expr.Lookup, entries: Array | None = None) -> Array:
    memory = window.memory
    rows = memory.tables["row"]["position" if node.by_position else "token"][memory.rows]
    rows = (rows if entries is None else entries[:, 0]).astype(np.int64)
    table = memory.weight(node.tensor)[:, window.first : window.last]
    if not isinstance(node.tensor, Shard):
        return np.asarray(table[rows if entries is None else np.minimum(rows, len(table) - 1)])
    rows = rows - node.tensor.start(memory.rank)
    return np.where((rows == rows % len(table))[:, None], table[rows % len(table)], np.float32(0))


def are_drafts(memory: Memory) -> Array:
    """For each of its rows in a round, whether it comes after the first of its chunk."""
    slots = memory.tables["row"]["slot"]
    return np.asarray((memory.rows > 0) & (slots[memory.rows] == slots[memory.rows - 1]))


def _masked_tokens(memory: Memory, mask: int) -> Array:
    return np.where(are_drafts(memory), mask, memory.tables["row"]["token"][memory.rows])[:, None]


def _pick(window: Window, node: expr.Pick) -> Array:
    whole = window.memory.read(node.value, 0, node.value.size)
    return np.asarray(whole[:, node.selection.indices(np.arange(window.first, window.last))])


def _joined(window: Window, value: Value) -> Array:
    parts = window.memory.received(value, 0, value.size)
    return parts.reshape(len(parts), -1)[:, window.first : window.last]


def _gather(window: Window, value: Value, rows: Array) -> Array:
    return window.memory.part(rows[:, 0].astype(int)).read(value, window.first, window.last)


def _combine(window: Window, node: expr.Combine) -> Array:
    memory, top, places = window.memory, node.value.rows.top, node.places
    pairs = memory.part((memory.rows[:, None] * top + np.arange(top)).ravel())
    shares = _gather(window, node.value, pairs.read(places.value, places.index, places.index + 1))
    return np.asarray(shares.reshape(len(memory.rows), top, -1).sum(axis=1))


def read_tail(window: Window, tail: Tail) -> tuple[Array, int]:
    """[width, columns], in which a position has the row position % width; and the chunk's first."""
    memory = window.memory
    position = int(memory.tables["row"]["position"][memory.rows[0]])
    return memory.recall(tail, window.first, window.last).T, position


def _recall(window: Window, node: expr.Recall) -> Array:
    ring, position = read_tail(window, node.tail)
    return ring[[(position - node.distance) % len(ring)]]


def _keep(window: Window, tail: Tail, data: Array) -> Array:
    ring, position = read_tail(window, tail)
    ring[position % len(ring)] = data[0]
    window.memory.keep(tail, window.first, ring.T)
    return data


def _step(node: expr.Expr) -> Callable[..., Array]:
    """A function of the window and the node's arguments. Results broadcast to [rows, columns]."""
    match node:
        case expr.Constant(number):
            constant = np.array(number, np.float32)
            return lambda w: constant
        case expr.Position():
            return lambda w: w.memory.tables["row"]["position"][w.memory.rows, None].astype("f4")
        case expr.MaskedToken(mask):
            return lambda w: _masked_tokens(w.memory, mask)
        case expr.OutputRow():
            return lambda w: w.memory.tables["output"]["row"][w.memory.rows, None]
        case expr.Gather(value):
            return lambda w, rows: _gather(w, value, rows)
        case expr.Combine():
            return lambda w, _: _combine(w, node)
        case expr.Read(value):
            return lambda w: w.memory.read(value, w.first, w.last)
        case expr.Pick():
            return lambda w: _pick(w, node)
        case expr.Column(value, index):
            return lambda w: w.memory.read(value, index, index + 1)
        case expr.Total(value):
            return lambda w: w.memory.received(value, w.first, w.last).sum(axis=1)
        case expr.Joined(value):
            return lambda w: _joined(w, value)
        case expr.Recall():
            return lambda w: _recall(w, node)
        case expr.Keep(_, tail):
            return lambda w, x: _keep(w, tail, x)
        case expr.Score():
            return lambda w: w.results["score"]
        case expr.Named():
            return lambda w, x: x
        case expr.Vector():
            return lambda w, *expert: _vector(w, node, *expert)
        case expr.Lookup():
            return lambda w, *entries: _lookup(w, node, *entries)
        case expr.Unary(function):
            unary = UNARY[function]
            return lambda w, x: unary(x)
        case expr.Binary(function):
            binary = BINARY[function]
            return lambda w, x, y: binary(x, y)
        case expr.Mean(_, group):
            return lambda w, x: _mean(x, group)
        case expr.Swap():
            return lambda w, x: _swap(x, node)
        case expr.Result(name):
            return lambda w: w.results[name]
    raise TypeError(f"only a core can evaluate {type(node).__name__}")


class Evaluator:
    """Expressions prepared once, to be evaluated on many windows."""

    def __init__(self, *roots: expr.Expr) -> None:
        index = {node: i for i, node in enumerate(expr.walk(*roots))}
        self._steps = [(_step(node), [index[arg] for arg in node.args]) for node in index]
        self._roots = [index[root] for root in roots]

    def __call__(self, window: Window) -> list[Array]:
        done: list[Array] = []
        for step, args in self._steps:
            done.append(step(window, *[done[arg] for arg in args]))
        return [done[root] for root in self._roots]

    def by_row(self, window: Window) -> list[Array]:
        """With a row for each token, even where an expression reads only weights."""
        rows = len(window.memory.rows)
        return [data if len(data) == rows else data.repeat(rows, 0) for data in self(window)]
