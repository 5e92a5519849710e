"""What a task sees on the NumPy executor. Values share buffers as on a GPU."""

import copy

import numpy as np

from mpkspec.errors import RunError
from mpkspec.ir.program import Program
from mpkspec.ir.sampling import Sampling
from mpkspec.ir.values import Array, Cache, Tensor, Value

Regions = dict[tuple[str, Value | Cache], list[tuple[int, int]]]
Kv = dict[Cache, Array]  # of one sequence: [ranks, 2, heads, tokens, head_dim], unpaged


class StepMemory:
    """For one kind of step. `begin` sets each step's rows, and `rank` says whose task runs."""

    def __init__(self, program: Program, weights: dict[Tensor, list[Array]]) -> None:
        plan, rows = program.plan, program.kind.rows
        shared = {
            b: np.full((plan.ranks, rows, b.ranks, b.stride), np.nan, np.float32)
            for b in {*plan.buffers.values()}
        }
        self._buffers = {value: shared[buffer] for value, buffer in plan.buffers.items()}
        self._choice_starts, self._weights, self.rank = plan.choice_starts, weights, 0
        self.experts = np.zeros((rows, plan.choices), np.int64)
        self.regions: Regions = {}
        self.kept: dict[Value, Array] = {}  # by position, for values that outlast their step
        self.chosen: list[int | None] = []

    def begin(self, tokens: Array, positions: Array, kvs: list[Kv], how: list[Sampling]) -> None:
        """Each has an entry for every row."""
        self.tokens, self.positions, self._kvs = tokens, positions, kvs
        self._samplings, self.sampling = how, how[-1]
        self._rows = slice(len(tokens))

    def part(self, rows: slice) -> "StepMemory":
        part = copy.copy(self)
        part.begin(self.tokens[rows], self.positions[rows], self._kvs[rows], self._samplings[rows])
        part._rows = slice(*rows.indices(len(self.tokens)))
        return part

    def _admit(self, mode: str, target: Value | Cache, first: int, last: int) -> None:
        for start, end in self.regions.get((mode, target), ()):
            if start <= first and last <= end:
                return
        raise RunError(f"a task did not declare its {mode} of `{target.name}`[{first}:{last}]")

    def weight(self, tensor: Tensor) -> Array:
        return self._weights[tensor][self.rank]

    def columns(self, value: Value, first: int, last: int) -> Array:
        return self._buffers[value][self.rank, self._rows, 0, first:last]

    def received(self, value: Value, first: int, last: int) -> Array:
        self._admit("read", value, first, last)
        return self._buffers[value][self.rank, self._rows, :, first:last]

    def read(self, value: Value, first: int, last: int) -> Array:
        self._admit("read", value, first, last)
        return self.columns(value, first, last)

    def write(self, value: Value, first: int, data: Array) -> None:
        self._admit("write", value, first, last := first + data.shape[1])
        if value.ranks > 1:
            self._buffers[value][:, self._rows, self.rank, first:last] = data
        else:
            self.columns(value, first, last)[:] = data
        if value in self.kept:
            self.kept[value][self.positions, first:last] = data

    def history(self, cache: Cache, first: int, last: int) -> Array:
        self._admit("history", cache, first, last)
        return self._kvs[0][cache][self.rank, :, first // cache.head_dim : last // cache.head_dim]

    def append(self, cache: Cache, first: int, data: Array) -> None:
        _, heads, rows, head_dim = data.shape
        self._admit("append", cache, first, first + heads * head_dim)
        head, position = first // head_dim, self.positions[0]
        self._kvs[0][cache][self.rank, :, head : head + heads, position : position + rows] = data

    def note_experts(self, route: Value, experts: Array) -> None:
        start = self._choice_starts[route]
        self.experts[self._rows, start : start + experts.shape[1]] = experts

    def choose(self, tokens: list[int | None]) -> None:
        self.chosen = tokens
