"""One request's text, and the iterator through which it is read."""

import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Self

from mpkspec.api.prepared import Prepared
from mpkspec.api.results import Delta, Generation
from mpkspec.api.transcript import Transcript
from mpkspec.engine.engine import Engine
from mpkspec.errors import InputError, RunError


class Completion:
    """Any thread may advance or cancel it. Its lock is never held over a step."""

    def __init__(
        self,
        engine: Engine,
        prepared: Prepared,
        on_answer: Callable[[Generation], object] | None = None,
    ) -> None:
        """`on_answer` is called at the end, unless the request failed or gave no token."""
        self._engine, self._on_answer = engine, on_answer
        (self.sequence,) = engine.submit([prepared.request()])
        if isinstance(self.sequence.error, InputError):  # refused; any other is for the reader
            raise self.sequence.error
        self._transcript = Transcript(self.sequence, prepared, engine.backend.device)
        self._lock, self._is_reading = threading.RLock(), False
        self.deltas = self._transcript.deltas
        self.error: Exception | None = None  # for the reader, whichever call met it
        self.generation: Generation | None = None  # once it has ended, in any way

    def advance(self) -> None:
        """Takes one token, unless the request has ended."""
        sequence, transcript = self.sequence, self._transcript
        self._engine.run_until(lambda: transcript.has_news or sequence.is_cancelled)
        with self._lock:
            goes_on = False
            try:
                self._is_reading = True
                if not (self.generation or sequence.is_cancelled):
                    goes_on = not transcript.read(1).finish_reason
            except Exception as error:
                self.error = error
            finally:
                self._is_reading = False
                if not goes_on or sequence.is_cancelled:
                    self._end()

    def finish(self) -> None:
        """Runs it to its end. The text waits for its reader."""
        while not self.generation:
            self.advance()

    def cancel(self) -> None:
        self.sequence.cancel()
        with self._lock:
            # The garbage collector or a signal handler may get here from inside `advance`.
            if not self._is_reading:
                self._end()

    def _end(self) -> None:
        self.sequence.cancel()
        if not self.generation:
            generation = self._transcript.generation()
            # A `cancel` from the garbage collector or a signal handler may have ended it by now.
            if not self.generation:
                self.generation = generation
                if self._on_answer and generation.token_ids and not self.error:
                    self._on_answer(generation)


class Stream:
    """The text of one request, in pieces as it comes.

    Leaving a loop over it, closing it or dropping it cancels the rest.
    """

    def __init__(self, completion: Completion, owner: object) -> None:
        self._completion, self._read = completion, 0
        self._owner = owner  # a model closes when nothing refers to it
        self._cancel = weakref.finalize(self, completion.cancel)
        self._cancel.atexit = False

    @property
    def generation(self) -> Generation:
        """The result, once the stream has ended or been cancelled."""
        if self._completion.sequence.has_ended:  # in another call's steps, or as the model closed
            self._completion.finish()
        if not self._completion.generation:
            raise RunError("this stream has not ended; read it to the end, or close it")
        return self._completion.generation

    def _next_delta(self) -> Delta | None:
        completion = self._completion
        while not completion.generation and self._read == len(completion.deltas):
            completion.advance()
        if self._cancel.alive:
            if self._read < len(completion.deltas):
                self._read += 1
                return completion.deltas[self._read - 1]
            self.close()
            if completion.error:
                raise completion.error
        return None

    def __next__(self) -> str:
        while delta := self._next_delta():
            if delta.text:
                return delta.text
        raise StopIteration

    def deltas(self) -> Iterator[Delta]:
        """In place of the text alone: all that each token adds, with the text's parts."""
        with self:
            while delta := self._next_delta():
                yield delta

    def __iter__(self) -> Iterator[str]:
        """A loop drops this generator as it leaves, even while the stream itself is held."""
        with self:
            while (piece := next(self, None)) is not None:
                yield piece

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels what is left of the request."""
        self._cancel.detach()
        self._completion.cancel()


OnDelta = Callable[[Delta], object]


def listener(on_text: Callable[[str], object] | None, on_delta: OnDelta | None) -> OnDelta:
    def listen(delta: Delta) -> None:
        if on_delta:
            on_delta(delta)
        if on_text and delta.text:
            on_text(delta.text)

    return listen


def read_all(stream: Stream, on_delta: OnDelta) -> Generation:
    with stream:
        for delta in stream.deltas():
            on_delta(delta)
    return stream.generation
