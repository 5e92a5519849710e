"""The requests in flight. After each step, one callback in the event loop reads all their tokens.

So the driver's thread does nothing for a token, and a client that reads slowly holds up nothing:
its deltas wait in its own Call.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from mpkspec.api.prepared import Prepared
from mpkspec.api.results import Delta
from mpkspec.api.transcript import Transcript
from mpkspec.engine.driver import Driver, Submission
from mpkspec.engine.engine import Engine
from mpkspec.engine.request import Request
from mpkspec.server.errors import ApiError
from mpkspec.server.metrics import Metrics


@dataclass(eq=False, slots=True)
class Choice:
    """One sequence of a call, as far as it has been read."""

    index: int
    transcript: Transcript
    new_tokens: int = 0


class Call:
    """One request: `n` choices for each of its prompts. Only the event loop touches it."""

    def __init__(
        self, prompts: list[Prepared], n: int, streams: bool, has_seed: bool = False
    ) -> None:
        """With a client's seed, each prompt samples as it would alone. Else all choices differ."""
        self.prompts, self.n, self.streams = prompts, n, streams
        self.arrived_s = 0.0  # by time.perf_counter
        self.requests: list[Request] = [
            prompts[index // n].request(seed_offset=index % n if has_seed else index)
            for index in range(len(prompts) * n)
        ]
        self.choices: list[Choice] = []  # once the engine has accepted them all
        self.unfinished = len(self.requests)
        self.news: list[tuple[Choice, Delta]] = []  # for a stream to send
        self.error: ApiError | None = None
        self._waiter: asyncio.Future[None] | None = None

    def next_change(self) -> "asyncio.Future[None]":
        """Changes that came earlier do not count. An Event would cost each token more."""
        self._waiter = asyncio.Future()
        return self._waiter

    def announce(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def fail(self, error: BaseException) -> None:
        self.error = self.error or ApiError.of(error)
        self.announce()


class Calls:
    def __init__(self, engine: Engine, metrics: Metrics, most_sequences: int) -> None:
        """`most_sequences` counts those that run and those that wait."""
        self._device, self._metrics, self._most = engine.backend.device, metrics, most_sequences
        self._live: dict[Call, Submission] = {}
        self._sequences = 0  # unfinished, and one for each request that is being prepared
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_waking = False
        self.driver = Driver(engine, self._wake)

    def require_room(self, sequences: int) -> None:
        """An idle server takes any request, or a large one could never run."""
        if self._sequences and self._sequences + sequences > self._most:
            raise ApiError("the queue is full; try again soon", status=429, code="queue_full")

    @contextmanager
    def preparing(self) -> Iterator[None]:
        self.require_room(1)
        self._sequences += 1
        try:
            yield
        finally:
            self._sequences -= 1

    @contextmanager
    def running(self, call: Call) -> Iterator[None]:
        """Leaving this cancels whatever is left of the call."""
        self.require_room(call.unfinished)
        self._loop = asyncio.get_running_loop()
        self._live[call] = self.driver.submit(call.requests)
        self._sequences += call.unfinished
        try:
            yield
        finally:
            self._drop(call, "cancelled")

    def abort(self, error: ApiError) -> None:
        for call in list(self._live):
            call.fail(error)
            self._drop(call, "error")

    def _drop(self, call: Call, reason: str) -> None:
        if submission := self._live.pop(call, None):
            submission.cancel()
            self._sequences -= call.unfinished
            if call.unfinished:
                self._metrics.ended.labels(reason).inc(call.unfinished)

    def _wake(self) -> None:
        """In the driver's thread. A loop that has fallen behind reads several steps at once."""
        if self._loop and not self._is_waking:
            self._is_waking = True
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._read_all)

    def _read_all(self) -> None:
        self._is_waking = False
        for call, submission in list(self._live.items()):
            try:
                if call.choices or self._begin(call, submission):
                    self._read(call)
            except Exception as error:
                call.fail(error)
                self._drop(call, "error")

    def _begin(self, call: Call, submission: Submission) -> bool:
        if submission.error:
            raise submission.error
        if submission.sequences is None:
            return False
        for sequence in submission.sequences:
            if sequence.error and not sequence.times_s:  # in time for an error status
                raise sequence.error
        call.choices = [
            Choice(index, Transcript(sequence, call.prompts[index // call.n], self._device))
            for index, sequence in enumerate(submission.sequences)
        ]
        call.announce()
        return True

    def _read(self, call: Call) -> None:
        for choice in call.choices:
            transcript = choice.transcript
            while not transcript.finish_reason and transcript.has_news:
                delta = transcript.read(most_tokens=1)
                self._metrics.count(transcript.sequence, delta, choice.new_tokens, call.arrived_s)
                choice.new_tokens += len(delta.token_ids)
                if delta.finish_reason:
                    call.unfinished -= 1
                    self._sequences -= 1
                if call.streams:
                    call.news.append((choice, delta))
        if call.news or not call.unfinished:
            call.announce()
