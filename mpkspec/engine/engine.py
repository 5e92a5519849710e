"""The one engine, which any number of threads may call.

It has no thread of its own. A caller that waits for tokens drives the scheduler, for everybody's
requests, and the others sleep until it has had a step's results. So calls share steps, a stream
that nobody reads blocks nobody, and with no caller the device falls idle.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from mpkspec.device.backend import Backend
from mpkspec.engine.request import Logits, Request, Sequence
from mpkspec.engine.scheduler import Scheduler
from mpkspec.errors import RunError
from mpkspec.ir.values import Array
from mpkspec.trace.record import Recorder

_CLOSED = "this model has been closed"


class Engine:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.scheduler = backend, Scheduler(backend)
        self._numbers, self._new = itertools.count(), list[Sequence]()
        self._changed = threading.Condition()
        self._driver: int | None = None  # the thread
        self._asking = 0  # threads that want the engine for something other than steps
        self._trace_lock, self._is_closed = threading.RLock(), False

    def _let_go(self) -> None:
        with self._changed:
            if self._driver == threading.get_ident():
                self._driver = None
                self._changed.notify_all()

    @contextmanager
    def exclusive(self) -> Iterator[Backend]:
        """No other thread touches the scheduler or the backend within this."""
        if self._driver == threading.get_ident():
            raise RunError("a model cannot be used from a signal handler while it takes a step")
        try:
            with self._changed:
                try:
                    self._asking += 1
                    self._changed.wait_for(lambda: self._driver is None)
                    self._driver = threading.get_ident()
                finally:
                    self._asking -= 1
                    self._changed.notify_all()
            if self._is_closed:
                raise RunError(_CLOSED)
            self.backend.activate()
            yield self.backend
        finally:
            self._let_go()

    def submit(self, requests: Iterable[Request]) -> list[Sequence]:
        """They begin once some thread waits for anything. Any compiling is done here."""
        with self.exclusive():
            sequences = [Sequence(next(self._numbers), request) for request in requests]
            try:
                self.scheduler.add(sequences)
            except BaseException:
                for sequence in sequences:
                    sequence.cancel()
                raise
            self._new += sequences
            return sequences

    @contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        """A failed step fails the running requests, and Ctrl-C none. The next are served anyway."""
        try:
            yield
        except Exception as error:
            residents = self.scheduler.residents
            self.scheduler.start_over(residents.running or residents.waiting, error)
        except BaseException:
            self.scheduler.start_over()
            raise

    def _take_a_step(self) -> None:
        """Returns with one step's results, or sooner if there is no step or another thread asks."""
        scheduler, backend = self.scheduler, self.backend
        backend.activate()
        while self._new:
            self._new.pop().began_s = time.perf_counter()
        with self._surviving_failure():
            scheduler.send_commands()
            while scheduler.unfinished and not self._asking:
                if result := backend.next_result():
                    return scheduler.take(result)
        return None

    def run_until(self, is_done: Callable[[], object]) -> None:
        """`is_done` must come true by the time that every sequence has ended."""
        while not is_done():
            try:
                with self._changed:
                    if self._driver is not None or self._asking:
                        if not is_done():
                            self._changed.wait()
                        continue
                    self._driver = threading.get_ident()
                if not (self._is_closed or is_done()):
                    self._take_a_step()
            finally:
                self._let_go()

    def finish(self, sequences: Iterable[Sequence]) -> None:
        """Runs them to their ends, and raises the first error."""
        sequences = list(sequences)
        try:
            for sequence in sequences:
                self.run_until(lambda: sequence.has_ended)  # noqa: B023
                if sequence.error:
                    raise sequence.error
        finally:
            for sequence in sequences:
                sequence.cancel()

    def teacher_force(self, tokens: Array, bucket: str, first: int = 0) -> tuple[Array, Array]:
        """Logits [tokens, vocabulary] and experts [tokens, choices], from the position `first`."""
        logits = Logits(first, self.backend.buckets[bucket].chunks, bucket)
        self.finish(sequences := self.submit([Request(np.asarray(tokens), 0, logits=logits)]))
        return np.concatenate(sequences[0].logits), np.concatenate(sequences[0].experts)

    def drain(self) -> None:
        """Within `exclusive`: takes the results of every unfinished command, and sends no more."""
        with self._surviving_failure():
            while self.scheduler.unfinished:
                if result := self.backend.next_result():
                    self.scheduler.take(result)

    @contextmanager
    def tracing(self) -> Iterator[Recorder]:
        """Records every step from now on, whoever's requests it holds. One call traces at a time."""
        with self._trace_lock:
            with self.exclusive() as backend:
                self.drain()
                recorder = backend.start_trace()
            try:
                yield recorder
            finally:
                if not self._is_closed:
                    with self.exclusive() as backend:
                        self.drain()
                        backend.stop_trace()

    def close(self) -> None:
        """Requests that have not ended get an error."""
        if self._is_closed:
            return
        with self.exclusive() as backend:
            self._is_closed, residents = True, self.scheduler.residents
            for sequence in (*residents.running, *residents.waiting):
                self.scheduler.end(sequence, "failed", RunError(_CLOSED))
            backend.close()
