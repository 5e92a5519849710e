"""One request that has the executor to itself, and the iterator through which it is read."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from mpkspec.checkpoint.text import Codec
from mpkspec.errors import RunError
from mpkspec.device.backend import Executor
from mpkspec.engine.request import Request
from mpkspec.api.transcript import FinishReason, Generation, Transcript
from mpkspec.trace.record import Recorder


class Completion:
    """Any thread may advance or cancel it. Its lock is held for one token, and over no callback."""

    def __init__(
        self,
        executor: Executor,
        request: Request,
        codec: Codec,
        stops: Sequence[str],
        recorder: Recorder | None = None,
        on_answer: Callable[[str], object] | None = None,
    ) -> None:
        """`on_answer` gets the text at the end, unless the request failed or gave no token."""
        self._on_answer = on_answer
        request = executor.prepare_for(request)
        self._tokens = executor.generate(request, recorder)
        self._transcript, self._began = Transcript(request, codec, stops, executor.device), 0.0
        self._lock, self._advancing, self._cancelled = threading.RLock(), False, False
        self.pieces = self._transcript.pieces
        self.error: Exception | None = None  # for the reader, whichever call met it
        self.generation: Generation | None = None  # once it has ended, in any way

    def advance(self) -> None:
        """Takes one token, unless the request has ended."""
        with self._lock:
            if self.generation:
                return
            reason: FinishReason | None = "cancelled"
            try:
                self._advancing = True
                if not self._cancelled:
                    reason = self._take()
            except Exception as error:
                self.error = error
            finally:
                self._advancing = False
                if reason or self._cancelled:
                    self._end(reason or "cancelled")

    def cancel(self, error: Exception | None = None) -> None:
        self._cancelled = True
        with self._lock:
            if not self.generation:
                self.error = error
                # The garbage collector or a signal handler may get here from inside `advance`.
                if not self._advancing:
                    self._end("cancelled")

    def _take(self) -> FinishReason | None:
        self._began = self._began or time.perf_counter()
        if (token := next(self._tokens, None)) is None:
            return self._transcript.finish()
        self._transcript.push(token)
        return "stop" if self._transcript.met_stop_string else None

    def _end(self, reason: FinishReason) -> None:
        try:
            self._advancing = True
            self._tokens.close()
        finally:
            self.generation = self._transcript.generation(reason, self._began)
            if self._on_answer and self.generation.token_ids and not self.error:
                self._on_answer(self.generation.text)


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
        if not self._completion.generation:
            raise RunError("this stream has not ended; read it to the end, or close it")
        return self._completion.generation

    def __next__(self) -> str:
        completion = self._completion
        while not completion.generation and self._read == len(completion.pieces):
            completion.advance()
        if self._cancel.alive:
            if self._read < len(completion.pieces):
                self._read += 1
                return completion.pieces[self._read - 1]
            self.close()
            if completion.error:
                raise completion.error
        raise StopIteration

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


def read_all(stream: Stream, on_text: Callable[[str], object] | None) -> Generation:
    with stream:
        for piece in stream:
            if on_text:
                on_text(piece)
    return stream.generation
