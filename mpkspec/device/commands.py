"""What passes between the scheduler and a device: a ring of commands, and a ring of results."""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from mpkspec.device.sampling_rings import LogprobRing, MaskRing
from mpkspec.ir.bucket import BUCKET_NAMES, ROUNDS
from mpkspec.ir.layout import MAX_SEQUENCES
from mpkspec.ir.sampling import Logprob, Sampling
from mpkspec.ir.step_tables import (
    COMMAND_SLOTS,
    COMMAND_STEPS,
    HAS_MASK,
    NOTHING,
    RETURNS_LOGITS,
    STOP_TOKENS,
    TOKEN_DROPPED,
    TOKEN_NONE,
    TOKEN_UNWRITTEN,
    command_record,
)
from mpkspec.ir.values import Array

COUNTER_WRAP = 1 << 32  # the device counts commands, steps and events in 32 bits


class Admission(NamedTuple):
    slot: int
    position: int  # of its first token that is not in the cache
    sampling: Sampling
    stop_tokens: Collection[int]
    penalties: Array | None = None  # its table, as of the tokens that it has so far


class Order(NamedTuple):
    """As the record in ir/step_tables.py. The last two are only for the trace."""

    slot: int
    rows: int
    tokens: list[int]  # those of its rows that the host knows, and the next if they are scored
    outputs: int
    options: int
    request: int
    position: int

    @property
    def returns_logits(self) -> bool:
        return bool(self.options & RETURNS_LOGITS)


@dataclass
class Command:
    bucket: str
    steps: int
    orders: list[Order] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    grants: list[tuple[int, int, int, int]] = field(
        default_factory=list
    )  # slot, group, index, page
    masks: dict[int, Array | None] = field(default_factory=dict)  # by order; others come later

    @property
    def is_round(self) -> bool:
        return self.bucket in ROUNDS


@dataclass
class StepResult:
    bucket: str
    command: int  # its number
    step: int  # within that
    is_last: bool
    orders: list[Order]
    tokens: list[int]  # for each order: its token, or a TOKEN_ constant
    logits: Array = field(default_factory=lambda: np.empty(0))  # by output, if any returns them
    experts: dict[int, Array] = field(default_factory=dict)  # and [rows, choices] for its slot
    logprobs: dict[int, list[Logprob]] = field(default_factory=dict)  # by slot
    runs: dict[int, list[int]] = field(default_factory=dict)  # by slot: the tokens of a round


def _sequence_record(admission: Admission) -> tuple[Any, ...]:
    how, stops = admission.sampling, sorted(t for t in admission.stop_tokens if 0 <= t < NOTHING)
    stops = (stops + [NOTHING] * STOP_TOKENS)[:STOP_TOKENS]
    sampling = how.seed, how.temperature, how.top_p, how.top_k, how.min_p
    return sampling, admission.slot, admission.position, stops, *[0] * 6


class Rings:
    """The host's side. The device reads `commands` and `written`, and writes `results`."""

    def __init__(self, page_groups: int, allocate: Callable[[int, Any], Array]) -> None:
        """`allocate` gives so many items of a dtype, in memory that the device can reach."""
        self._page_groups = page_groups
        self.commands = allocate(COMMAND_SLOTS, command_record(page_groups).dtype)
        self.written = allocate(1, np.uint32)
        shape = COMMAND_SLOTS, COMMAND_STEPS, MAX_SEQUENCES
        self.results = allocate(int(np.prod(shape)), np.uint32).reshape(shape)
        self.masks: MaskRing | None = None
        self.logprobs: LogprobRing | None = None
        self.unfinished: deque[tuple[int, Command]] = deque()  # each with its number
        self._step = 0  # of the oldest, whose results come next
        self.written[0] = COUNTER_WRAP - COMMAND_SLOTS  # so that every run crosses the wrap

    def _begin_mask(self, number: int, command: Command, order: int) -> None:
        assert self.masks
        if order in command.masks:
            self.masks.write(number, order, command.masks[order])
        else:
            self.masks.promise(number, order)

    def write(self, command: Command, entry_of_page: Callable[[Array], Array]) -> None:
        number = int(self.written[0])
        record = self.commands[number % COMMAND_SLOTS]
        tokens, orders = list[int](), list[tuple[int, ...]]()
        for slot, rows, given, outputs, options, _, _ in command.orders:
            if options & HAS_MASK:
                self._begin_mask(number, command, len(orders))
            orders.append((slot, rows, len(tokens) if given else NOTHING, outputs, options))
            tokens += given
        counts = len(orders), len(command.admissions), len(command.grants)
        record["head"] = BUCKET_NAMES.index(command.bucket), command.steps, *counts
        record["order"][: len(orders)] = orders
        if tokens:
            record["token"][: len(tokens)] = tokens
        if command.admissions:
            record["admission"][: counts[1]] = list(map(_sequence_record, command.admissions))
        if command.grants:
            (slot, group, index, page), grants = (
                np.array(command.grants).T,
                record["grant"][: counts[2]],
            )
            grants["table"], grants["index"] = slot * self._page_groups + group, index
            grants["page"] = entry_of_page(page)
        self.results[number % COMMAND_SLOTS, : command.steps, : len(orders)] = TOKEN_UNWRITTEN
        if command.is_round:
            self.results[number % COMMAND_SLOTS, 1] = TOKEN_UNWRITTEN
        self.unfinished.append((number, command))
        self.written[0] = (number + 1) % COUNTER_WRAP  # last, for the device may be looking

    def _tokens(self, number: int, command: Command, step: int) -> list[int] | None:
        tokens: list[int] = self.results[
            number % COMMAND_SLOTS, step, : len(command.orders)
        ].tolist()
        return None if TOKEN_UNWRITTEN in tokens else tokens

    def _runs(
        self, number: int, command: Command, tokens: list[int]
    ) -> dict[int, list[int]] | None:
        """Of a round whose orders have these results, once its rows have theirs."""
        ran = [o for o, token in zip(command.orders, tokens, strict=True) if token != TOKEN_DROPPED]
        rows = self.results[number % COMMAND_SLOTS, 1, : sum(o.rows for o in ran)].tolist()
        if TOKEN_UNWRITTEN in rows:
            return None
        left = iter(rows)
        return {o.slot: [t for t in islice(left, o.rows) if t != TOKEN_NONE] for o in ran}

    def read(self) -> StepResult | None:
        """The next step's results, if they are all there."""
        (number, command), step = self.unfinished[0], self._step
        if (tokens := self._tokens(number, command, step)) is None:
            return None
        if (runs := self._runs(number, command, tokens) if command.is_round else {}) is None:
            return None
        self._step = (step + 1) % command.steps
        if not self._step:
            self.unfinished.popleft()
        return StepResult(
            command.bucket, number, step, not self._step, command.orders, tokens, runs=runs
        )

    def move_back(self, slot: int, rows: int) -> None:
        """For the trace: the unfinished orders assumed that these rows would be accepted."""
        for _, command in self.unfinished:
            for at, order in enumerate(command.orders):
                if order.slot == slot:
                    command.orders[at] = order._replace(position=order.position - rows)

    def first_to_run(self) -> Command | None:
        """Of an idle device: the first command that has steps left."""
        return next(
            (c for n, c in self.unfinished if self._tokens(n, c, c.steps - 1) is None), None
        )

    def abandon(self) -> None:
        """No step then waits for the host."""
        if self.masks:
            self.masks.abandon()
        self.unfinished.clear()
        self._step = 0

    @property
    def next_step(self) -> int:
        return self._step
