"""What a task sees on the NumPy backend. Values share buffers as on a GPU."""

import copy
from dataclasses import dataclass, field

import numpy as np

from mpkspec.device.numpy.pages import Pages
from mpkspec.device.numpy.rounds import Rounds, drafts_up_to
from mpkspec.device.numpy.sampler import Sampler
from mpkspec.device.numpy.tables import Planner
from mpkspec.errors import RunError
from mpkspec.ir.program import Program
from mpkspec.ir.records import PAIR_COUNT
from mpkspec.ir.state import CachedValues, FixedState, KvCache, State
from mpkspec.ir.step_tables import RETURNS_LOGITS
from mpkspec.ir.values import Array, RowSet, Tensor, Value

Regions = dict[tuple[str, Value | State], list[tuple[int, int]]]


@dataclass
class DeviceState:
    """What all buckets share."""

    planner: Planner
    pages: Pages
    sampler: Sampler
    rounds: Rounds
    weights: dict[Tensor, list[Array]] = field(default_factory=dict)  # by rank
    logits: dict[int, Array] = field(default_factory=dict)  # that are returned, by their row
    kept: dict[Value, Array] = field(default_factory=dict)  # by position, to outlast their step


class StepMemory:
    """For one bucket. Set `tables` for each step, and `rank` and `regions` for each task."""

    def __init__(self, program: Program, state: DeviceState) -> None:
        plan = program.plan
        shared = {
            b: np.full((plan.ranks, b.rows, b.ranks, b.stride), np.nan, np.float32)
            for b in {*plan.buffers.values()}
        }
        self._buffers = {value: shared[buffer] for value, buffer in plan.buffers.items()}
        self._program, self._state, self.rank = program, state, 0
        self.experts = np.zeros((program.bucket.rows, plan.choices), np.int64)
        self.regions: Regions = {}
        self.tables: Array = np.empty(0)
        self.following: list[Array] = []  # the next step's tables, once it has been planned
        self.rows: Array = np.arange(0)
        self._index: Array | slice = slice(0)

    def live(self, rows: RowSet) -> "StepMemory":
        if rows.table:
            count = self._buffers[rows.table][self.rank, 0, 0, PAIR_COUNT]
        else:
            count = self.tables["head"]["outputs" if rows.kind == "outputs" else "rows"]
        live = self.part(np.arange(int(count)))
        live._index = slice(int(count))  # which gives views, where an array would copy
        return live

    def part(self, rows: Array) -> "StepMemory":
        part = copy.copy(self)
        part.rows = part._index = rows
        return part

    def _admit(self, mode: str, target: Value | State, first: int, last: int) -> None:
        for start, end in self.regions.get((mode, target), ()):
            if start <= first and last <= end:
                return
        raise RunError(f"a task did not declare its {mode} of `{target.name}`[{first}:{last}]")

    def weight(self, tensor: Tensor) -> Array:
        return self._state.weights[tensor][self.rank]

    def received(self, value: Value, first: int, last: int) -> Array:
        self._admit("read", value, first, last)
        return np.asarray(self._buffers[value][self.rank][self._index, :, first:last])

    def read(self, value: Value, first: int, last: int) -> Array:
        self._admit("read", value, first, last)
        return self._buffers[value][self.rank, :, 0][self._index, first:last]

    def write(self, value: Value, first: int, data: Array) -> None:
        self._admit("write", value, first, last := first + data.shape[1])
        if value.ranks > 1:
            self._buffers[value][:, :, self.rank][:, self._index, first:last] = data
        else:
            self._buffers[value][self.rank, :, 0][self._index, first:last] = data
        if value in self._state.kept:
            self._state.kept[value][self.tables["row"]["position"][self.rows], first:last] = data

    def history(self, cache: KvCache, first: int, last: int, slot: int, tokens: range) -> Array:
        includes_own = tokens.stop > self.tables["row"]["position"][self.rows[0]]
        self._admit("read" if includes_own else "history", cache, first, last)
        heads, state = slice(first // cache.head_dim, last // cache.head_dim), self._state
        return state.pages.read(cache, self.rank, heads, state.planner.page_tables, slot, tokens)

    def append(self, cache: KvCache, first: int, data: Array) -> None:
        head, state, rows = first // cache.head_dim, self._state, self.tables["row"][self.rows]
        self._admit("append", cache, first, first + data.shape[1] * cache.head_dim)
        place = slice(head, head + data.shape[1]), slice(None)
        state.pages.write(cache, self.rank, place, state.planner.page_tables, rows, data)

    def append_half(self, half: KvCache | CachedValues, data: Array) -> None:
        self._admit("append", half, 0, half.size)
        cache = half.cache if isinstance(half, CachedValues) else half
        first = 0 if half is cache else cache.first_value
        state = self._state
        place = slice(None), slice(first, first + cache.head_dim)
        rows = self.tables["row"][self.rows]
        state.pages.write(cache, self.rank, place, state.planner.page_tables, rows, data)

    def _columns(self, state: FixedState, first: int, last: int) -> tuple[Array, tuple[Array, ...]]:
        slot = int(self.tables["row"]["slot"][self.rows[0]])
        tables = self._state.planner.page_tables
        return self._state.pages.columns_of(state, self.rank, tables, slot, range(first, last))

    def recall(self, state: FixedState, first: int, last: int) -> Array:
        self._admit("history", state, first, last)
        if not self.tables["row"]["position"][self.rows[0]]:
            return np.zeros((last - first, state.depth), np.float32)
        pool, index = self._columns(state, first, last)
        return np.asarray(pool[index])

    def keep(self, state: FixedState, first: int, data: Array) -> None:
        self._admit("append", state, first, first + len(data))
        pool, index = self._columns(state, first, first + len(data))
        pool[index] = data

    def note_experts(self, route: Value, experts: Array) -> None:
        start = self._program.plan.choice_starts[route]
        self.experts[self._index, start : start + experts.shape[1]] = experts

    def return_logits(self, first: int, data: Array) -> None:
        wanted = self.tables["output"][self.rows][["options", "logits_row"]].tolist()
        size, logits = self._program.plan.graph.source.logits.size, self._state.logits
        for (options, row), own in zip(wanted, data, strict=True):
            if options & RETURNS_LOGITS and self.rank == 0:
                logits.setdefault(row, np.empty(size, np.float32))[first : first + len(own)] = own

    # On GPUs, every rank does the following in the same way. Here rank 0 does it for all.

    def choose_with_options(self, number: int, logits: Array) -> int | None:
        is_round = self._program.bucket.verifies  # where each rank commits its own state
        if self.rank and not is_round:
            return 0
        drafts = drafts_up_to(self.tables, number) if is_round else None
        return self._state.sampler.choose(number, self.tables["output"][number], logits, drafts)

    def plan_next_step(self) -> None:
        if self.rank == 0:
            self.following.append(self._state.planner.plan(self._program))

    def advance(self, tokens: list[int | None]) -> None:
        if self.rank == 0:
            self._state.planner.advance(self.tables, self.following[0], tokens)

    def looked_up(self) -> Array:
        return self._state.rounds.look_up(self.tables["row"][self.rows])

    def accept(self, tokens: Array) -> Array:
        return self._state.rounds.accept(self.tables, tokens, moves_on=self.rank == 0)

    def end_round(self, verdicts: Array) -> None:
        self.plan_next_step()
        if self.rank == 0:
            self._state.rounds.report(self.tables, verdicts)
