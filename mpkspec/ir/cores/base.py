"""What the passes, the backends and the emitter know of any core."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np

from mpkspec.ir import expr
from mpkspec.ir.expr_cuda import Line, TaskPrinter
from mpkspec.ir.expr_numpy import Memory
from mpkspec.ir.layout import MEMORY_BOUND_ROWS, TILE_BYTES, WORKERS, Pack, ceil_div
from mpkspec.ir.state import KvCache, State
from mpkspec.ir.values import STEP_ROWS, Array, RowSet, Tensor, Value

# Of a state, `history` reads what earlier steps appended, and `read` what this step does too.
Mode = Literal["read", "write", "history", "append"]


class Mismatch(Exception):
    """Why an expression cannot run as one task of a core."""


@dataclass(frozen=True)
class Access:
    """The region of `target` that a run of units touches.

    Each `share` units in turn have the next `columns` columns; 0 columns means all of them.
    """

    mode: Mode
    target: Value | State
    columns: int = 0
    share: int = 1
    as_bf16: bool = False  # the reader does nothing with the numbers but round them
    joint: bool = False  # workers divide it as the step runs, so each counts as touching it all

    def region(self, first: Array, last: Array) -> tuple[Array, Array]:
        """The columns [start, end) for each run of units. Of sharers, only the first writes."""
        if not self.columns:
            return np.zeros_like(first), np.full_like(first, self.target.size)
        start = -(-first // self.share) if self.mode in ("write", "append") else first // self.share
        end = -(-last // self.share)
        return start * self.columns, np.minimum(end * self.columns, self.target.size)


@dataclass(frozen=True)
class Stream:
    """What the loader sends through the ring for each unit: the fields of a Fetch record."""

    source: Pack | KvCache
    unit_bytes: int  # a block of a matrix, or a head's share of a page
    group: int  # blocks multiplied together, or units or heads to a KV head
    panel_bytes: int = 0
    tile_bytes: int = TILE_BYTES
    expert: expr.Column | None = None  # which copy of a pack, known only once it has been chosen
    splits: int = 1  # units that share out a cache's tokens, or workers that share out the jobs
    count: int = 1  # for workers: how many times `unit_bytes` the whole op has
    copies: float = 1  # of a pack, that a full step is expected to read
    input: Value | State | None = None  # written in this step, and streamed too
    bundles: int = 1  # of a KV head's query heads
    block_rows: int = 0  # of a chunk, that see each other in a drafter's attention


@dataclass(frozen=True)
class DeviceBody:
    shape: dict[str, int]  # the members of the header's Shape parameter
    lines: list[Line]
    headers: tuple[str, ...]
    driver: str = ""  # a function that many kinds of task share, and that calls back for the rest


@dataclass(frozen=True, eq=False)
class Core(ABC):
    """An op after fusion. Its work comes in units, and a task runs some adjacent ones.

    With many rows the work is known only as a step runs. The units are then a fixed pool of
    workers, one to a task, which share out the live rows.
    """

    name: ClassVar[str]
    row_unit: ClassVar[str]  # what a row's work is counted in
    unit_delay_bytes: ClassVar[int] = 0  # that an SM could stream in a unit's fixed time
    polls: ClassVar[bool] = False  # its device code loads each input until it has been written

    workers: int = field(default=0, kw_only=True)  # 0 for no pool
    cluster: int = field(default=1, kw_only=True)  # adjacent workers that share their input

    @property
    def row_units(self) -> int:
        return 1

    @property
    def units(self) -> int:
        return self.workers or self.row_units

    @property
    def unit(self) -> str:
        return "worker" if self.workers else self.row_unit

    @property
    def rows(self) -> RowSet:
        return STEP_ROWS

    def most_workers(self, capacity: int) -> int:
        """That could have work, with so many rows in its set. 0 if it is always a single task."""
        return 0

    @property
    def work(self) -> int:
        """For one of the step's rows, roughly in multiplications. A wave's ops share SMs by it."""
        return 1

    def run_task(self, memory: Memory, first: int, last: int) -> None:
        """Runs some units on NumPy."""
        memory = memory.live(self.rows)
        if self.workers:
            memory, first, last = memory.part(memory.rows[first :: self.workers]), 0, self.row_units
        if len(memory.rows):
            self.run(memory, first, last)

    @abstractmethod
    def list_accesses(self) -> Iterable[Access]:
        """All but those of values that `expressions` gather from."""

    @abstractmethod
    def run(self, memory: Memory, first: int, last: int) -> None:
        """The NumPy body, for some units of each of the memory's rows."""

    @abstractmethod
    def cuda(self, printer: TaskPrinter) -> DeviceBody: ...

    @property
    def expressions(self) -> tuple[expr.Expr, ...]:
        return ()

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        """Those that the core reads itself, outside its expressions."""
        return ()

    @property
    def choices(self) -> int:
        """How many experts it chooses for each row."""
        return 0

    @property
    def decode_parts(self) -> int:
        return 0

    @property
    def copied(self) -> Value | None:
        """What it writes unchanged, if that is all it does."""
        return None

    @property
    def uses_partial_sums(self) -> bool:
        """Every such op uses the same memory for them, so it must follow those of earlier waves."""
        return False

    @property
    def stream(self) -> Stream | None:
        return None

    def scratch_bytes(self, rows: int) -> int:
        """At least the size of the header's Scratch, as a static_assert there checks."""
        return 0

    @cached_property
    def accesses(self) -> tuple[Access, ...]:
        summed = {n.value for n in expr.walk(*self.expressions) if isinstance(n, expr.Combine)}
        whole = [*expr.gathers(*self.expressions), *filter(None, [self.rows.table])]
        gathered = (Access("read", v, as_bf16=v in summed) for v in dict.fromkeys(whole))
        accesses = (*gathered, *self.list_accesses())
        if self.workers:
            return tuple(replace(a, columns=0, share=self.workers, joint=True) for a in accesses)
        return accesses

    @cached_property
    def packs(self) -> tuple[Pack, ...]:
        nodes = expr.walk(*self.expressions)
        packs = [Pack((n.tensor,)) for n in nodes if isinstance(n, expr.Vector | expr.Lookup)]
        packs += [Pack((tensor,)) for tensor in self.vectors]
        if (stream := self.stream) and isinstance(stream.source, Pack):
            packs.append(stream.source)
        return tuple(dict.fromkeys(packs))


def groups_in(*roots: expr.Expr) -> set[int]:
    return {group for node in expr.walk(*roots) if (group := expr.group_of(node))}


def team_shape(columns: int, aligned_to: int, rows: int, *roots: expr.Expr) -> dict[str, int]:
    """How threads share a run of one row's columns, in a step of many rows.

    With few rows, large teams end soonest. With many, small ones keep more loads under way.
    """
    swaps = any(isinstance(node, expr.Swap) for node in expr.walk(*roots))
    loads = expr.count_loads(*roots) + 6 * any(
        isinstance(n, expr.Combine) for n in expr.walk(*roots)
    )
    most = min(8 if rows <= MEMORY_BOUND_ROWS else 16 if swaps else 32, 128 // max(1, loads))
    teams = (team for team in (8, 16, 32, 64, 128) if team * max(4, most) >= columns)
    team = min(next(teams, WORKERS), 32 if swaps else WORKERS)
    return {"team": team, "swaps": int(swaps), **packets_for(columns, aligned_to, team)}


def team_scratch_bytes(shape: dict[str, int]) -> int:
    return 4 * (WORKERS * shape["packet"] * shape["packets"] if shape["swaps"] else 32)


def packets_for(columns: int, aligned_to: int, team: int) -> dict[str, int]:
    """How `team` threads hold `columns`, in runs that start at multiples of `aligned_to`."""
    each = ceil_div(columns, team)
    packet = max(size for size in (1, 2, 4) if aligned_to % size == 0 and size <= each)
    return {"packet": packet, "packets": ceil_div(each, packet)}


@dataclass(frozen=True, eq=False)
class ChunkCore(Core):
    """One whose `run` takes a chunk at a time, which is one sequence's rows in the step."""

    def run_task(self, memory: Memory, first: int, last: int) -> None:
        memory = memory.live(STEP_ROWS)
        chunks = memory.tables["chunk"][: memory.tables["head"]["chunks"]]
        if self.workers:
            chunks, first, last = chunks[first :: self.workers], 0, self.row_units
        for chunk in chunks:
            self.run(memory.part(memory.rows[chunk["first_row"] :][: chunk["rows"]]), first, last)
