"""Expressions over rows. Every op is one, and fusing two ops puts one inside the other.

Nodes are interned, so equal expressions are the same object and shared parts are visited once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any, Self
from weakref import WeakValueDictionary

from mpkspec.ir.records import PAIR_COLUMNS
from mpkspec.ir.selection import Selection
from mpkspec.ir.state import KvCache, RecurrentState, Tail
from mpkspec.ir.values import Tensor, Value
from mpkspec.schema.expressions.evaluate import Symbolic

_NODES: WeakValueDictionary[tuple[Any, ...], "Expr"] = WeakValueDictionary()


class _Interned(type):
    def __call__(cls, *fields: Any) -> Any:
        if (node := _NODES.get(key := (cls, *fields))) is None:
            node = super().__call__(*fields)
            derived = node.__dict__  # past the frozen dataclass
            derived["fields"] = fields
            derived["args"] = tuple([field for field in fields if isinstance(field, Expr)])
            derived["size"] = node.columns()
            _NODES[key] = node
        return node


class Expr(Symbolic, metaclass=_Interned):
    fields: tuple[Any, ...]
    args: tuple["Expr", ...]
    size: int  # columns; 0 for what is the same in every column

    def columns(self) -> int:
        return max((arg.size for arg in self.args), default=0)

    def but(self, **changes: Any) -> Self:
        """As dataclasses.replace, which cannot make an interned node."""
        names = (field.name for field in fields(self))  # type: ignore[arg-type]
        return type(self)(*(changes.get(name, getattr(self, name)) for name in names))

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        """An unpickled node is interned like any other."""
        return type(self), self.fields

    def __str__(self) -> str:
        return f"a value of {self.size} columns"

    def __add__(self, other: "Expr | float") -> "Expr":
        return Binary("+", self, lift(other))

    def __sub__(self, other: "Expr | float") -> "Expr":
        return Binary("-", self, lift(other))

    def __mul__(self, other: "Expr | float") -> "Expr":
        return Binary("*", self, lift(other))


@dataclass(frozen=True, eq=False)
class Constant(Expr):
    number: float


@dataclass(frozen=True, eq=False)
class Position(Expr):
    """The row's place in its sequence."""


@dataclass(frozen=True, eq=False)
class Read(Expr):
    value: Value

    def columns(self) -> int:
        return self.value.size


@dataclass(frozen=True, eq=False)
class Pick(Expr):
    """The `run` columns from `start` in each `period` columns of a value."""

    value: Value
    start: int
    run: int
    period: int

    def columns(self) -> int:
        return self.value.size // self.period * self.run

    @property
    def selection(self) -> Selection:
        return Selection(self.start, self.run, self.period, self.value.size)


@dataclass(frozen=True, eq=False)
class Slice(Pick):
    """A single run. Its start is data, so that layers which differ only in it share their code."""


@dataclass(frozen=True, eq=False)
class Column(Expr):
    """In every column, one column of a value, such as a chosen expert or its weight."""

    value: Value
    index: int


@dataclass(frozen=True, eq=False)
class OutputRow(Expr):
    """Which of the step's rows an output is."""


@dataclass(frozen=True, eq=False)
class Gather(Expr):
    """The row of a value that `row` names, for a reader whose own rows are outputs or pairs."""

    value: Value
    row: Expr

    def columns(self) -> int:
        return self.value.size


@dataclass(frozen=True, eq=False)
class Combine(Expr):
    """The sum of a value over the pairs of each row."""

    value: Value
    places: Column  # of the table of pairs

    def columns(self) -> int:
        return self.value.size


@dataclass(frozen=True, eq=False)
class SortPairs(Expr):
    """The table of a route's (row, choice) pairs, sorted by expert. See ir/records.py."""

    first_choice: Column  # of the route

    def columns(self) -> int:
        return PAIR_COLUMNS


@dataclass(frozen=True, eq=False)
class Total(Expr):
    """The sum of what the ranks have put, in the order of the ranks."""

    value: Value

    def columns(self) -> int:
        return self.value.size


@dataclass(frozen=True, eq=False)
class Joined(Expr):
    """The first `width` columns of what the ranks have put, end to end."""

    value: Value
    width: int

    def columns(self) -> int:
        return self.width


@dataclass(frozen=True, eq=False)
class Named(Expr):
    """The whole of a value's definition, standing where a Read of it stood."""

    value: Value
    arg: Expr


@dataclass(frozen=True, eq=False)
class Vector(Expr):
    """A one-dimensional tensor, repeated to fill `width` columns."""

    tensor: Tensor
    width: int
    expert: Column | None  # which of a Stack

    def columns(self) -> int:
        return self.width


@dataclass(frozen=True, eq=False)
class Lookup(Expr):
    """The row of a matrix that the token names, or its position. Zeros if another rank has it."""

    tensor: Tensor
    by_position: bool

    def columns(self) -> int:
        return self.tensor.shape[1]


@dataclass(frozen=True, eq=False)
class LookupOf(Lookup):
    """The row that `entry` names, or the last. In a round, a drafter writes the tokens."""

    entry: Expr


@dataclass(frozen=True, eq=False)
class MaskedToken(Expr):
    """In a round, a chunk's first token, and `mask` for each of its other rows."""

    mask: int


@dataclass(frozen=True, eq=False)
class Unary(Expr):
    function: str
    arg: Expr


@dataclass(frozen=True, eq=False)
class Binary(Expr):
    function: str
    left: Expr
    right: Expr


@dataclass(frozen=True, eq=False)
class Mean(Expr):
    """In each column, the mean of its run of `group` columns."""

    arg: Expr
    group: int


@dataclass(frozen=True, eq=False)
class Swap(Expr):
    """In the first `limit` of each `group` columns, exchanges neighbouring runs of `distance`."""

    arg: Expr
    group: int
    limit: int
    distance: int


@dataclass(frozen=True, eq=False)
class Dot(Expr):
    """A matrix [columns, K] times the row. Each band of a PerHead has K columns of it."""

    tensor: Tensor
    arg: Expr
    expert: Column | None  # which of a Stack

    def columns(self) -> int:
        return self.tensor.shape[0]


@dataclass(frozen=True, eq=False)
class Score(Expr):
    """One query times one key, scaled."""

    def columns(self) -> int:
        return 1


@dataclass(frozen=True, eq=False)
class Attend(Expr):
    """Causal attention over this step's rows and the cache, which it then extends."""

    query: Expr
    key: Expr
    value: Expr
    cache: KvCache
    scale: float
    score: Expr  # what the softmax takes, from a Score
    sinks: Tensor | None  # for each query head, one more score, whose value is zero
    second_query: Expr | None  # where queries and keys have two parts
    second_key: Expr | None
    appends: bool  # or else an earlier Attend has put these keys and values into the cache

    @property
    def heads(self) -> int:
        return self.query.size // self.cache.head_dim

    def columns(self) -> int:
        return self.heads * self.cache.value_dim

    @property
    def queries(self) -> dict[str, tuple[Expr, int]]:
        """By field, each part with its columns in a head."""
        parts = {"query": (self.query, self.cache.head_dim)}
        if self.second_query:
            parts["second_query"] = self.second_query, self.cache.second_dim
        return parts

    @property
    def cached(self) -> dict[str, tuple[Expr, int]]:
        """Likewise, what the cache keeps."""
        parts = {"key": (self.key, self.cache.head_dim)}
        if self.second_key:
            parts["second_key"] = self.second_key, self.cache.second_dim
        if self.cache.has_own_values:
            parts["value"] = self.value, self.cache.value_dim
        return parts

    @property
    def score_flops(self) -> int:
        """Of all heads, for a row and one token that it sees."""
        return 2 * (self.size + sum(part.size for part, _ in self.queries.values()))


@dataclass(frozen=True, eq=False)
class Earlier(Expr):
    """What `arg` was `distance` positions ago in the row's sequence, or zero before the first."""

    arg: Expr
    tail: Tail
    distance: int


@dataclass(frozen=True, eq=False)
class Recall(Expr):
    """In a step of one row, an Earlier at a distance above 0: just a load from the tail."""

    tail: Tail
    distance: int

    def columns(self) -> int:
        return self.tail.size


@dataclass(frozen=True, eq=False)
class Keep(Expr):
    """In a step of one row, the Earlier at distance 0, which puts `arg` into the tail as well."""

    arg: Expr
    tail: Tail


@dataclass(frozen=True, eq=False)
class Recur(Expr):
    """Takes each head's state on by one row after another, as ir/ops/recurrence.py says."""

    query: Expr
    key: Expr
    value: Expr
    decay: Expr
    write: Expr
    erase: Expr | None
    state: RecurrentState

    def columns(self) -> int:
        return self.value.size


@dataclass(frozen=True, eq=False)
class Route(Expr):
    """The `top` columns that rank highest, best first, and then the weight of each."""

    scores: Expr
    ranks: Expr
    top: int
    softmax: bool  # of the scores, over all columns
    normalize: bool  # the chosen weights then add up to one
    groups: int = 1  # equal runs of columns
    top_groups: int = 1  # only this many groups are chosen from
    group_best: int = 1  # a group ranks by the sum of this many of its highest ranks

    def columns(self) -> int:
        return 2 * self.top


@dataclass(frozen=True, eq=False)
class Result(Expr):
    """Something that a core hands to its output expression, such as `dot[0]`."""

    name: str


# These load what an earlier task wrote.
Activation = Read | Pick | Column | Total | Joined | Gather | Combine
_Gather = Pick | Column | Joined | Gather | Combine
_Load = Read | Pick | Vector | Lookup | Total | Joined | Gather | Combine | Recall
Stateful = Attend | Earlier | Recur  # these see the earlier rows of a sequence
_Heavy = Dot | Stateful


def lift(operand: Expr | float) -> Expr:
    return operand if isinstance(operand, Expr) else Constant(float(operand))


def unnamed(node: Expr) -> Expr:
    while isinstance(node, Named):
        node = node.arg
    return node


def group_of(node: Expr) -> int | None:
    """The run of columns that must be held together to evaluate this node."""
    if isinstance(node, Vector) and node.tensor.shape[0] != node.width:
        return node.tensor.shape[0]
    return node.group if isinstance(node, Mean | Swap) else None


def is_heavy(node: Expr) -> bool:
    """Whether the node streams weights or keeps a state, so that it is never computed twice."""
    return isinstance(node, _Heavy)


def is_load(node: Expr) -> bool:
    """Whether the node brings a number from memory for each column."""
    return isinstance(node, _Load)


def walk(*roots: Expr, stop: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Each node once, after its arguments. Does not look inside nodes that `stop` picks."""
    done: dict[Expr, None] = {}
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        node, args = stack[-1]
        for arg in args:
            if arg in done:
                continue
            if arg.args and not (stop and stop(arg)):
                stack.append((arg, iter(arg.args)))
                break
            done[arg] = None
        else:
            stack.pop()
            if node is not None:
                done[node] = None
    return list(done)


def down_to_heavy(root: Expr) -> list[Expr]:
    """The heavy nodes, and all that is done with their results or beside them."""
    return walk(root, stop=is_heavy)


def has_heavy(*roots: Expr) -> bool:
    return any(map(is_heavy, walk(*roots)))


def count_loads(*roots: Expr) -> int:
    return sum(map(is_load, walk(*roots)))


def substitute(root: Expr, replacements: dict[Expr, Expr]) -> Expr:
    new: dict[Expr, Expr] = {}
    for node in walk(root, stop=replacements.__contains__):
        if node in replacements:
            new[node] = replacements[node]
        elif not new.keys().isdisjoint(node.args):
            new[node] = type(node)(*[new.get(field, field) for field in node.fields])
    return new.get(root, root)


def with_source(node: Activation, value: Value) -> Expr:
    """The same load, from another value."""
    return type(node)(value, *node.fields[1:])


def reads(*roots: Expr) -> list[Value]:
    return [node.value for node in walk(*roots) if isinstance(node, Read)]


def gathers(*roots: Expr) -> list[Value]:
    """The values that are read out of order, and so must be whole in memory."""
    return list({n.value: 0 for n in walk(*roots) if isinstance(n, _Gather)})


def received(*roots: Expr) -> list[Total | Joined]:
    return [node for node in walk(*roots) if isinstance(node, Total | Joined)]


def sources(*roots: Expr) -> list[Value]:
    return list({n.value: 0 for n in walk(*roots) if isinstance(n, Activation)})


def named_in(*roots: Expr) -> tuple[Value, ...]:
    """The values that have been fused in, each after those that it is made from."""
    return tuple(node.value for node in walk(*roots) if isinstance(node, Named))
