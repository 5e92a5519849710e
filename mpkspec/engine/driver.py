"""A thread that drives the engine, for callers that cannot wait on it, such as an event loop."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from mpkspec.engine.engine import Engine
from mpkspec.engine.request import Request, Sequence

T = TypeVar("T")

log = logging.getLogger("mpkspec")


@dataclass(eq=False)
class Submission:
    """Requests on their way to the engine. The driver sets `sequences`, or else `error`."""

    requests: list[Request]
    sequences: list[Sequence] | None = None
    error: Exception | None = None
    is_cancelled: bool = False

    def cancel(self) -> None:
        """From any thread, at any time."""
        self.is_cancelled = True
        for sequence in self.sequences or ():
            sequence.cancel()


class Driver:
    """It sleeps while there is no work, and the device is then idle."""

    def __init__(self, engine: Engine, on_step: Callable[[], object]) -> None:
        """`on_step` is called in the driver's thread, so it should only wake another."""
        self._engine, self._on_step = engine, on_step
        self._arrivals: deque[Submission] = deque()
        self._errands: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._has_arrivals, self._is_closing = threading.Event(), False
        self._failures = engine.scheduler.failures
        self.is_healthy = True  # unless a step has failed, and so has a trial after it
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, requests: list[Request]) -> Submission:
        """Returns at once."""
        self._arrivals.append(submission := Submission(requests))
        self._has_arrivals.set()
        return submission

    def between_steps(self, errand: Callable[[], T]) -> Future[T]:
        """Runs it in the driver's thread, which then reports any steps that it has taken."""
        self._errands.append((errand, future := Future[T]()))
        self._has_arrivals.set()
        return future

    def close(self) -> None:
        """Waits for the step in progress. What has not ended is left to `Engine.close`."""
        self._is_closing = True
        self._has_arrivals.set()
        self._thread.join()

    def _submit_arrivals(self) -> None:
        """In one call, as each takes a look at the whole queue and at the device's memory."""
        arrivals = [self._arrivals.popleft() for _ in range(len(self._arrivals))]
        try:
            sequences = iter(self._engine.submit(r for own in arrivals for r in own.requests))
        except Exception as error:
            for submission in arrivals:
                submission.error = error
            return
        for submission in arrivals:
            submission.sequences = [next(sequences) for _ in submission.requests]
            if submission.is_cancelled:
                submission.cancel()

    def _run_errands(self) -> None:
        while self._errands:
            errand, future = self._errands.popleft()
            try:
                future.set_result(errand())
            except Exception as error:
                future.set_exception(error)

    def _step(self) -> None:
        scheduler = self._engine.scheduler
        steps = scheduler.steps
        self._engine.run_until(lambda: scheduler.steps > steps or not scheduler.has_work)

    def _check_health(self) -> None:
        """A GPU that has faulted fails every later step, and only a new process can mend that."""
        trial = Request(np.zeros(1, np.int64), 1)
        try:
            self._engine.finish(self._engine.submit([trial]))
            self._engine.scheduler.residents.retire_ended()
            self.is_healthy = True
        except Exception as error:
            log.error("the model can no longer run: %s", error)
            self.is_healthy = False
        self._failures = self._engine.scheduler.failures

    def _work(self) -> None:
        scheduler = self._engine.scheduler
        while (self._arrivals or self._errands or scheduler.has_work) and not self._is_closing:
            self._run_errands()
            if self._arrivals:
                self._submit_arrivals()
            self._step()
            self._on_step()
        scheduler.residents.retire_ended()  # as there is no next command to do it
        if scheduler.failures > self._failures or not self.is_healthy:
            self._check_health()

    def _run(self) -> None:
        while not self._is_closing:
            self._has_arrivals.wait()
            self._has_arrivals.clear()
            try:
                self._work()
            except Exception as error:  # a bug: the engine gives other errors to its sequences
                self._engine.scheduler.abandon(error)
                self._on_step()
                self._check_health()
        self._run_errands()
