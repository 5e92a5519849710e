"""Compiles schedules side by side, and times them on a model that stays loaded."""

import logging
import statistics
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from mpkspec.api.model import Model
from mpkspec.device.cuda.backend import CudaBackend
from mpkspec.emit.kernel import Kernel, build_kernels
from mpkspec.engine.request import Request
from mpkspec.ir.layout import TILE_BYTES
from mpkspec.ir.values import Array
from mpkspec.schema.tuning import Tuning
from mpkspec.tools.bench.timing import backend_of, random_prompt, step_ms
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


@contextmanager
def idle_backend(model: Model) -> Iterator[CudaBackend]:
    """Within this no command is unfinished, so kernels may be replaced."""
    with model._engine.exclusive():
        model._engine.drain()
        yield backend_of(model)


class CardTimer:
    def __init__(
        self, model: Model, space: Space, kernels: dict[Stretch, Kernel], expected_ms: float
    ) -> None:
        self.model, self.backend = model, backend_of(model)
        self.space, self.kernels = space, kernels
        self.most_prefetch_tiles = max(1, self.backend.cuda.most_prefetch_bytes // TILE_BYTES)
        self._steps = max(_LEAST_STEPS, round(_BRIEF_MS / expected_ms))
        self._tokens = np.array(random_prompt(space.lowered, space.case.length), np.int64)

    @contextmanager
    def leaving_no_mark(self) -> Iterator[None]:
        """Afterwards the model has the schedule and the kernels that it had."""
        with idle_backend(self.model) as backend:
            tuning, pacing = backend.lowered.spec.tuning, backend.launcher.tuning
            own = [k.kernel for k in backend.kernels.values() if k.program.bucket.rows == 1]
        try:
            yield
        finally:
            with idle_backend(self.model) as backend:
                backend.reschedule(tuning, own)
                backend.launcher.tuning = pacing

    def _use(self, tuning: Tuning) -> None:
        with idle_backend(self.model) as backend:
            backend.reschedule(tuning, [self.kernels[s] for s in self.space.stretches(tuning)])

    def _step_ms(self, prompt: Array, steps: int) -> float:
        """By the host's clock, from the first token to the last."""
        engine = self.model._engine
        request = Request(prompt, steps + 1, shares_prefix=True)
        (sequence,) = engine.submit([request])
        engine.finish([sequence])
        return (sequence.times_s[-1] - sequence.times_s[0]) * 1e3 / steps

    def _middle_ms(self, positions: range) -> float:
        steps = min(self._steps, len(positions))
        prompt = self._tokens[: positions.start + (len(positions) - steps) // 2]
        return statistics.median(self._step_ms(prompt, steps) for _ in range(_BRIEF_RUNS))

    def briefly(self, tuning: Tuning) -> float:
        """A few steps from the middle of each stretch, after a prompt that stays cached."""
        spans = [s.positions for s in self.space.stretches(tuning) if s.positions]
        self._use(tuning)
        return sum(len(span) * self._middle_ms(span) for span in spans) / len(self.space.case.timed)

    def as_bench_does(self, tuning: Tuning) -> float:
        case = self.space.case
        self._use(tuning)
        prompt = random_prompt(self.space.lowered, case.prompt_tokens)
        return step_ms([self.model.generate(prompt, case.new_tokens, ignore_eos=True)])
