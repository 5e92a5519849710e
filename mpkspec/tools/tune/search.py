"""Finds the fastest schedule of a short list with a timer, and checks it against the defaults."""

import logging
import math
import statistics
from dataclasses import dataclass
from typing import Protocol

from mpkspec.errors import RunError
from mpkspec.schema.tuning import Tuning
from mpkspec.tools.bench.timing import RUNS
from mpkspec.tools.tune.candidates import Case, changes, paced_like

_LADDERS = {
    "tiles_in_flight": (1, 2, 3, 4, 5, 6, 8),
    "prefetch_tiles": (0, 4, 8, 12, 16, 24, 32, 48, 64),
    "prefetch_gap_cycles": (0, 300, 600, 900, 1200, 1600, 2400, 4000),
}
_SWEEPS = 2  # over the ladders, as each one's best depends on the others
_RUNNERS_UP = 3  # kernels that get another try at the best pacing
_LEAST_STEP = 0.002  # the gain for which the search leaves a schedule
_LEAST_GAIN = 0.005  # over the defaults, however steady the runs are

log = logging.getLogger("mpkspec")


class Timer(Protocol):
    """Both give milliseconds a step."""

    most_prefetch_tiles: int

    def briefly(self, tuning: Tuning) -> float: ...

    def as_bench_does(self, tuning: Tuning) -> float: ...


@dataclass(frozen=True)
class Trial:
    tuning: Tuning
    simulated_ms: float | None
    measured_ms: float | None  # briefly


@dataclass(frozen=True)
class Tuned:
    device_name: str
    sms: int
    case: Case
    simulated: bool  # nothing was measured
    winner: Tuning
    ms_per_step: float
    defaults: Tuning
    defaults_ms_per_step: float
    tried: list[Trial]

    @property
    def gain(self) -> float:
        return 1 - self.ms_per_step / self.defaults_ms_per_step


def describe(tuning: Tuning, defaults: Tuning) -> str:
    shown = (f"{k}: {'null' if v is None else v}" for k, v in changes(tuning, defaults).items())
    return ", ".join(shown) or "the defaults"


class Search:
    def __init__(self, timer: Timer, defaults: Tuning) -> None:
        self.timer, self.defaults = timer, defaults
        self.measured_ms = {defaults: timer.briefly(defaults)}

    def _time(self, tuning: Tuning) -> float:
        if tuning not in self.measured_ms:
            try:
                self.measured_ms[tuning] = self.timer.briefly(tuning)
            except RunError as error:
                log.warning("skipping %s: %s", describe(tuning, self.defaults), error)
                self.measured_ms[tuning] = math.inf
        return self.measured_ms[tuning]

    def _better(self, best: Tuning, other: Tuning) -> Tuning:
        return other if self._time(other) < self._time(best) * (1 - _LEAST_STEP) else best

    def _climb(self, best: Tuning, name: str) -> Tuning:
        """Down the ladder and up it, each for as long as that helps."""
        start, ladder = getattr(best, name), list(_LADDERS[name])
        if name == "prefetch_tiles":
            best = self._better(best, best.but(prefetch_tiles=0))  # which may lie past a plateau
            start = best.prefetch_tiles
            most = self.timer.most_prefetch_tiles
            start, ladder = min(start, most), sorted({min(tiles, most) for tiles in ladder})
        for rungs in ([v for v in ladder[::-1] if v < start], [v for v in ladder if v > start]):
            for value in rungs:
                if self._better(best, other := best.but(**{name: value})) is best:
                    break
                best = other
        return best

    def fastest(self, candidates: list[Tuning]) -> Tuning:
        ranked = sorted(candidates, key=self._time)
        best = self._better(self.defaults, ranked[0])
        log.info("timed %d schedules; trying the pacing of the best", len(ranked))
        for _ in range(_SWEEPS):
            for name in _LADDERS:
                if name != "prefetch_gap_cycles" or best.prefetch_tiles:
                    best = self._climb(best, name)
        for other in [*ranked[: 1 + _RUNNERS_UP], self.defaults]:
            if math.isfinite(self._time(other)):
                best = self._better(best, paced_like(other, best))
        return best

    def confirm(self, finalists: list[Tuning]) -> tuple[Tuning, float, float]:
        """The winner, its time and the defaults'. Runs take turns, so drift falls on all alike."""
        working = (t for t in (self.defaults, *finalists) if math.isfinite(self._time(t)))
        runs: dict[Tuning, list[float]] = {tuning: [] for tuning in working}
        log.info("timing the best again beside the defaults, %d times each", RUNS)
        for _ in range(RUNS):
            for tuning, times in runs.items():
                times.append(self.timer.as_bench_does(tuning))
        median = {tuning: statistics.median(times) for tuning, times in runs.items()}
        winner, usual_ms = min(median, key=median.__getitem__), median[self.defaults]
        middles = (sorted(runs[tuning])[1:-1] for tuning in (winner, self.defaults))
        noise_ms = max(_LEAST_GAIN * usual_ms, *(times[-1] - times[0] for times in middles))
        if winner != self.defaults and usual_ms - median[winner] <= noise_ms:
            log.info("the best gains no more than the noise, so the defaults stay")
            winner = self.defaults
        return winner, median[winner], usual_ms
