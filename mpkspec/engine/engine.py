"""Shares an executor, which runs one request at a time, among calls, threads and streams."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from mpkspec.errors import RunError
from mpkspec.api.stream import Completion
from mpkspec.device.backend import Executor

_CLOSED = "this model has been closed"


class Turns:
    """A stream holds no lock between its pieces, since its reader may never come back.

    Instead the next call runs the stream's request to its end, and the text waits for the reader.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._lock, self._in_call, self._closed = threading.RLock(), False, False
        # Weak, as a failed request's traceback would keep its model from being freed.
        self._started: weakref.WeakSet[Completion] = weakref.WeakSet()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            if self._in_call:
                raise RunError("a model cannot be used from its own `on_text` callback")
            try:
                self._in_call = True
                yield
            finally:
                self._in_call = False

    @contextmanager
    def take(self) -> Iterator[Executor]:
        with self._locked():
            if self._closed:
                raise RunError(_CLOSED)
            for completion in list(self._started):
                while not completion.generation:
                    completion.advance()
            self._started.clear()
            yield self._executor

    def start(self, completion: Completion) -> None:
        """Within a turn, which the request may outlast."""
        self._started.add(completion)

    def close(self) -> None:
        with self._locked():
            if not self._closed:
                self._closed = True
                for completion in list(self._started):
                    completion.cancel(RunError(_CLOSED))
                self._executor.close()
