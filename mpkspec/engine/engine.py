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
from mpkspec.errors import MpkspecError, RunError
from mpkspec.ir.values import Array
from mpkspec.trace.record import Recorder

_CLOSED = "this model has been closed"


class Engine:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.scheduler = backend, Scheduler(backend)
        self._numbers, self._new = itertools.count(), list[Sequence]()
        # `with` takes the lock itself, since Ctrl-C can strike inside a Condition's `__enter__`.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._driver: int | None = None  # the thread
        self._asking: set[int] = set()  # threads that want the engine for something but steps
        self._is_torn = False  # while the scheduler changes, and so after an interruption
        self._is_closed = self._is_freed = False
        self._trace_lock, self._is_tracing = threading.RLock(), False

    # ---- Turns

    def _is_inside(self) -> bool:
        """Only a signal handler or a finaliser can find its own thread in the engine."""
        return self._driver == threading.get_ident() or threading.get_ident() in self._asking

    def _refuse_reentry(self) -> None:
        if self._is_inside():
            raise RunError("a model cannot be used from a signal handler while it takes a step")

    def _let_go(self) -> None:
        """It may be repeated, so an interruption of one call is mended by the next."""
        with self._lock:
            self._changed.notify_all()
            self._asking.discard(threading.get_ident())
            if self._driver == threading.get_ident():
                self._driver = None

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """It comes before any more steps."""
        self._refuse_reentry()
        try:
            with self._lock:
                self._asking.add(thread := threading.get_ident())
                self._changed.wait_for(lambda: self._driver is None)
                self._driver = thread
                self._asking.discard(thread)
            yield
            self._free_if_closed()
            self._let_go()
        except BaseException:
            self._let_go()
            raise

    @contextmanager
    def exclusive(self) -> Iterator[Backend]:
        """No other thread touches the scheduler or the backend within this."""
        with self._turn():
            if self._is_closed:
                raise RunError(_CLOSED)
            self._take_over()
            yield self.backend

    def _take_over(self) -> None:
        self.backend.activate()
        if self._is_torn:
            self.scheduler.start_over()
            self._is_torn = False

    # ---- Requests and steps

    def submit(self, requests: Iterable[Request]) -> list[Sequence]:
        """They begin once some thread waits for anything. Any compiling is done here."""
        if not (sequences := [Sequence(next(self._numbers), request) for request in requests]):
            return []
        with self.exclusive():
            self.scheduler.prepare([sequence.request for sequence in sequences])
            try:
                self._is_torn = True
                self._new += sequences
                self.scheduler.add(sequences)
                self._is_torn = False
            except BaseException:  # they may have no pages to run in
                for sequence in sequences:
                    sequence.cancel()
                raise
        return sequences

    def _run(self, steps: Callable[[], None]) -> None:
        """A step that fails ends the running requests.

        Anything else that is raised, as by Ctrl-C, goes to the caller and ends no request.
        """
        self._is_torn = True
        try:
            steps()
        except (MpkspecError, MemoryError) as error:
            self.scheduler.fail(error)
        self._is_torn = False

    def _is_wanted(self) -> bool:
        return bool(self._asking) or self._is_closed

    def _take_a_step(self) -> None:
        """Returns with one step's results, or sooner if there is no step or another thread asks.

        It never leaves the device waiting for a grammar's mask.
        """
        scheduler = self.scheduler
        if self._new:
            now_s = time.perf_counter()
            for sequence in self._new:
                sequence.began_s = now_s
            self._new.clear()
        scheduler.send_commands()
        while scheduler.unfinished and (scheduler.masks.owed or not self._is_wanted()):
            if result := self.backend.next_result():
                scheduler.take(result)
                return

    def _drive(self, is_done: Callable[[], object]) -> None:
        steps = self.scheduler.steps
        if not self._is_closed:
            self._take_over()
            self._run(self._take_a_step)
        self._free_if_closed()
        is_idle = self.scheduler.steps == steps and not self.scheduler.has_work
        if is_idle and not is_done():
            raise RunError(_CLOSED if self._is_closed else "there is no request left to wait for")

    def run_until(self, is_done: Callable[[], object]) -> None:
        """`is_done` must come true by the time that every sequence has ended."""
        self._refuse_reentry()
        try:
            while not is_done():
                with self._lock:
                    if self._driver is not None or self._asking:
                        if not is_done():
                            self._changed.wait()
                        continue
                    self._driver = threading.get_ident()
                self._drive(is_done)
                self._let_go()
        except BaseException:  # not `finally`, whose own call could be the one interrupted
            self._let_go()
            raise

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

    def _take_unfinished(self) -> None:
        while self.scheduler.unfinished:
            if result := self.backend.next_result():
                self.scheduler.take(result)

    def drain(self) -> None:
        """Within `exclusive`: takes the results of every unfinished command, and sends no more."""
        self._run(self._take_unfinished)

    @contextmanager
    def tracing(self) -> Iterator[Recorder]:
        """Records every step from now on, whoever's it is. One call traces at a time."""
        with self._trace_lock:
            with self.exclusive() as backend:
                if self._is_tracing:
                    raise RunError("a trace cannot begin in a callback of a call that is traced")
                self.drain()
                recorder = backend.start_trace()
            try:
                self._is_tracing = True
                yield recorder
            finally:
                self._is_tracing = False
                with self._turn():
                    if not self._is_closed:
                        self._take_over()
                        self.drain()
                        backend.stop_trace()

    # ---- The end

    def _free_if_closed(self) -> None:
        if self._is_closed and not self._is_freed:
            self.scheduler.abandon(RunError(_CLOSED))
            self._is_freed = True
            self.backend.activate()
            self.backend.close()

    def close(self) -> None:
        """Requests that have not ended get an error.

        From a signal handler that has interrupted a step, it takes effect after that step.
        """
        self._is_closed = True
        if not self._is_inside():
            with self._turn():
                self._free_if_closed()
