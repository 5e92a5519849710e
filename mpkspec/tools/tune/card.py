"""Compiles schedules side by side, and times them on a model that stays loaded."""

import logging
import statistics
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from mpkspec.api.model import Model
from mpkspec.emit.kernel import Kernel, build_kernels
from mpkspec.engine.request import Request
from mpkspec.ir.layout import TILE_BYTES
from mpkspec.schema.tuning import Tuning
from mpkspec.tools.bench import executor_of, random_prompt, step_ms
from mpkspec.tools.tune.candidates import Space, Stretch

_BRIEF_RUNS, _BRIEF_MS, _LEAST_STEPS = 3, 40, 12

log = logging.getLogger("mpkspec")


def compile_all(space: Space, candidates: Iterable[Tuning]) -> dict[Stretch, Kernel]:
    """Each distinct source once."""
    stretches = [stretch for tuning in candidates for stretch in space.stretches(tuning)]
    distinct = {stretch.source.listing.text: stretch.program for stretch in stretches}
    log.info("compiling %d kernels side by side", len(distinct))
    built = dict(zip(distinct, build_kernels(distinct.values(), space.gpu), strict=True))
    return {s: Kernel(s.program, s.source, built[s.source.listing.text].cubin) for s in stretches}


class CardTimer:
    def __init__(
        self, model: Model, space: Space, kernels: dict[Stretch, Kernel], expected_ms: float
    ) -> None:
        self.model, self.executor = model, executor_of(model)
        self.space, self.kernels = space, kernels
        self.most_prefetch_tiles = max(1, self.executor.cuda.most_prefetch_bytes // TILE_BYTES)
        self._steps = max(_LEAST_STEPS, round(_BRIEF_MS / expected_ms))
        self._tokens = np.array(random_prompt(space.lowered, space.case.length), np.int64)

    @contextmanager
    def leaving_no_mark(self) -> Iterator[None]:
        """Afterwards the model has the schedule and the kernels that it had."""
        executor = self.executor
        with self.model._turns.take():
            tuning, pacing = executor.lowered.spec.tuning, executor.launcher.tuning
            own = [loaded.kernel for loaded in executor.kernels.values() if loaded.rows == 1]
        try:
            yield
        finally:
            executor.reschedule(tuning, own)
            executor.launcher.tuning = pacing

    def _use(self, tuning: Tuning) -> None:
        self.executor.reschedule(tuning, [self.kernels[s] for s in self.space.stretches(tuning)])

    def _step_ms(self, request: Request) -> float:
        """By the host's clock, from the first token to the last."""
        request = self.executor.prepare_for(request)
        heard = [time.perf_counter() for _ in self.executor.generate(request, None)]
        return (heard[-1] - heard[0]) * 1e3 / (len(heard) - 1)

    def _middle_ms(self, positions: range) -> float:
        steps = min(self._steps, len(positions))
        prompt = self._tokens[: positions.start + (len(positions) - steps) // 2]
        request = Request(prompt, steps + 1)
        return statistics.median(
            self._step_ms(replace(request, cached=self.executor.reusable(prompt)))
            for _ in range(_BRIEF_RUNS)
        )

    def briefly(self, tuning: Tuning) -> float:
        """A few steps from the middle of each kind's stretch, after a prompt that stays cached."""
        spans = [s.positions for s in self.space.stretches(tuning) if s.positions]
        with self.model._turns.take():
            self._use(tuning)
            total_ms = sum(len(span) * self._middle_ms(span) for span in spans)
        return total_ms / len(self.space.case.timed)

    def as_bench_does(self, tuning: Tuning) -> float:
        case = self.space.case
        with self.model._turns.take():
            self._use(tuning)
        prompt = random_prompt(self.space.lowered, case.prompt_tokens)
        return step_ms([self.model.generate(prompt, case.new_tokens, ignore_eos=True)])
