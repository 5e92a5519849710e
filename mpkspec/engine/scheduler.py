"""Runs many requests side by side. A sequence that ends gives its row and pages to the next."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Container, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from mpkspec.errors import InputError, MpkspecError, format_bytes
from mpkspec.ir.layout import PAGE_TOKENS, ceil_div
from mpkspec.ir.values import Array
from mpkspec.engine.request import NanError, Request

# A request's number, and its next token, or None after its last, or why it failed.
Event = tuple[int, int | MpkspecError | None]


@dataclass(eq=False)
class Running:
    number: int
    request: Request
    pages: list[int]
    tokens: list[int] = field(default_factory=list)  # the new ones

    @property
    def position(self) -> int:
        """Of the last token, which is the next to take a step."""
        return len(self.request.prompt) + len(self.tokens) - 1

    @property
    def has_ended(self) -> bool:
        request = self.request
        return len(self.tokens) == request.new_tokens or self.tokens[-1] in request.stop_tokens


def pages_for(request: Request) -> int:
    return ceil_div(request.max_length, PAGE_TOKENS)


class Batch(ABC):
    """An executor's pool of pages, and its steps. Requests sample alike, but for their seeds."""

    def __init__(self, requests: Sequence[Request], rows: int, page_bytes: int, free: int) -> None:
        """`free` is the bytes that the pool may take."""
        self.rows, self.page_bytes, self.free_bytes = rows, page_bytes, max(0, free)
        room = self.free_bytes // max(1, page_bytes)
        sizes = sorted(size for size in map(pages_for, requests) if size <= room)
        self.pages, self.most_pages = min(sum(sizes[-rows:]), room), max(sizes, default=0)
        self.free_pages = list(range(self.pages))

    def admit(self, number: int, request: Request) -> Running:
        return Running(number, request, [self.free_pages.pop() for _ in range(pages_for(request))])

    def release(self, running: Running) -> None:
        self.free_pages += running.pages

    @abstractmethod
    def prefill(self, running: Running) -> int:
        """Takes in the prompt, and gives the first token."""

    @abstractmethod
    def decode(self, rows: Sequence[Running]) -> Generator[list[int | None], None, None]:
        """Each row's next token, or None for NaN, step by step, at most until one of them ends."""

    @abstractmethod
    def look(self, rows: Sequence[Running]) -> tuple[Array, Array]:
        """Takes one step, and gives each row's logits and chosen experts."""

    @abstractmethod
    def close(self) -> None: ...


class _Scheduler:
    def __init__(self, batch: Batch, requests: Sequence[Request], dropped: Container[int]) -> None:
        self.batch, self.dropped = batch, dropped
        self.waiting, self.rows = deque(enumerate(requests)), list[Running]()

    def leave(self, running: Running) -> None:
        self.rows.remove(running)
        self.batch.release(running)

    def take(self, running: Running, token: int | None) -> Generator[Event, None, None]:
        if running.number in self.dropped:
            self.leave(running)
        elif token is None:
            self.leave(running)
            yield running.number, NanError(running.position + 1)
        else:
            running.tokens.append(token)
            yield running.number, token
            if running.number in self.dropped or running.has_ended:
                self.leave(running)
                yield running.number, None

    def fill(self) -> Generator[Event, None, None]:
        """In order, so that a large request is not passed over for ever."""
        batch = self.batch
        while self.waiting and len(self.rows) < batch.rows:
            number, request = self.waiting[0]
            if len(batch.free_pages) < (pages := pages_for(request)) <= batch.pages:
                return
            self.waiting.popleft()
            if pages > batch.pages:
                needed, free = map(format_bytes, (pages * batch.page_bytes, batch.free_bytes))
                what = f"a KV cache of {request.max_length:,} tokens"
                yield number, InputError(f"{what} would take {needed}, but {free} is free")
                continue
            self.rows.append(running := batch.admit(number, request))
            try:
                token: int | None = batch.prefill(running)
            except NanError:
                token = None
            yield from self.take(running, token)

    def run(self) -> Generator[Event, None, None]:
        while self.waiting or self.rows:
            yield from self.fill()
            # The longest first, so that the last jobs of attention to be taken are short.
            if not (rows := sorted(self.rows, key=lambda running: -running.position)):
                continue
            with closing(self.batch.decode(rows)) as steps:
                for tokens in steps:
                    for running, token in zip(rows, tokens, strict=True):
                        yield from self.take(running, token)
                    if len(self.rows) < len(rows):
                        break


def run_batch(
    batch: Batch, requests: Sequence[Request], dropped: Container[int] = ()
) -> Generator[Event, None, None]:
    """The caller may end a request early by adding its number to `dropped`."""
    with closing(batch):
        yield from _Scheduler(batch, requests, dropped).run()


def teacher_force_rows(batch: Batch, tokens: Array) -> tuple[Array, Array]:
    """Every row takes the same tokens, each a step behind the last. Rows answer in turn."""
    with closing(batch):
        rows = [batch.admit(row, Request(tokens[:0], len(tokens))) for row in range(batch.rows)]
        found: dict[int, tuple[Array, Array]] = {}
        for step in range(len(tokens) + batch.rows - 1):
            live = [row for row in rows if 0 <= step - row.number < len(tokens)]
            for row in live:
                row.tokens.append(int(tokens[step - row.number]))
            for row, logits, experts in zip(live, *batch.look(live), strict=True):
                if row.position % batch.rows == row.number:
                    found[row.position] = logits.copy(), experts.copy()
    logits, experts = zip(*(found[position] for position in range(len(tokens))), strict=True)
    return np.array(logits), np.array(experts)
