"""Asks the simulator for the best schedule, and for those near it that deserve a compile."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mpkspec.device.describe import describe_kernel
from mpkspec.schema.tuning import Tuning
from mpkspec.tools.tune.candidates import Space, Stretch
from mpkspec.trace.format import ENDED, Timeline
from mpkspec.trace.profile import Profile
from mpkspec.trace.record import Clock, Recorder
from mpkspec.trace.simulator import Changes, simulate

# The simulator lets L2 hold any prefetch, so it is offered no more than an H100's does.
_MODELLED = {
    "attention_parts": (1, 2, 4, 8),
    "ring_tiles": (8, 10, 13),
    "tiles_in_flight": (2, 3, 4),
    "prefetch_tiles": (8, 16),
}
_UNMODELLED = {"register_tiles": (0, 2, 4, 6, 8), "handoff": ("data", "counters")}
_LEAST_GAIN = 0.01  # that the simulator is believed for
_MOST_LOSS = 0.08  # that it may predict of a schedule which the card still tries
_MOST_KERNELS = 13  # with those of the prompt, one round of compiling on 16 cores

log = logging.getLogger("mpkspec")


@dataclass(frozen=True)
class Shortlist:
    defaults: Tuning
    best: Tuning  # by the simulator
    candidates: list[Tuning]  # the defaults first, and no two that would run alike
    predicted_ms: dict[Tuning, float]  # of all that were simulated


class _Predictor:
    def __init__(self, space: Space, profile: Profile) -> None:
        self.space, self.profile = space, profile
        self.predicted_ms: dict[Tuning, float] = {}
        self._by_identity: dict[object, float] = {}
        self._timelines: dict[str, Timeline] = {}  # by source

    def _step_ms(self, stretch: Stretch, tuning: Tuning) -> float:
        if (code := stretch.source.listing.text) not in self._timelines:
            kernel = describe_kernel(stretch.program, stretch.source)
            clock = Clock("simulated", self.profile.device, 0)
            recorder = Recorder(self.space.lowered.spec, [kernel], clock)
            (self._timelines[code],) = recorder.finish().timelines
        timeline = self._timelines[code]
        in_flight = min(tuning.tiles_in_flight, stretch.source.resources.ring_slots)
        pacing = {"tiles_in_flight": in_flight, "prefetch_tiles": tuning.prefetch_tiles}
        timeline = replace(timeline, kind=timeline.kind.model_copy(update=pacing))
        middle = stretch.positions[len(stretch.positions) // 2]
        return float(simulate(timeline, self.profile, middle, Changes()).times[0, -1, ENDED]) / 1e6

    def __call__(self, tuning: Tuning) -> float:
        if (identity := self.space.identity(tuning)) not in self._by_identity:
            stretches = (s for s in self.space.stretches(tuning) if s.positions)
            total_ms = sum(len(s.positions) * self._step_ms(s, tuning) for s in stretches)
            self._by_identity[identity] = total_ms / len(self.space.case.timed)
            self.predicted_ms[tuning] = self._by_identity[identity]
        return self._by_identity[identity]


def _fitting(space: Space, tunings: list[Tuning]) -> list[Tuning]:
    return [tuning for tuning in tunings if space.ring_slots(tuning) >= 2]


def _descend(space: Space, predict: _Predictor) -> tuple[Tuning, list[dict[str, object]]]:
    """One choice at a time. Also gives the changes of kernel that came close, the best first."""
    best, close = space.present, []
    for name in ("long_from", *_MODELLED):
        if name == "long_from":
            others = space.other_buckets(best)
        else:
            values = dict.fromkeys([getattr(space.defaults, name), *_MODELLED[name]])
            others = [best.but(**{name: value}) for value in values]
        ranked = sorted([best, *_fitting(space, others)], key=predict)
        if predict(ranked[0]) < predict(best) * (1 - _LEAST_GAIN):
            best = ranked[0]
        if name in ("attention_parts", "ring_tiles"):
            close += [(predict(t) / predict(best) - 1, {name: getattr(t, name)}) for t in ranked]
    close.sort(key=lambda entry: entry[0])
    return best, [change for loss, change in close if loss < _MOST_LOSS]


def _for_the_card(space: Space, best: Tuning, close: list[dict[str, object]]) -> Iterator[Tuning]:
    """The most needed first."""
    yield best
    yield best.but(long_from=space.present.long_from)
    yield from space.other_buckets(best)
    yield from (best.but(**change) for change in close if "attention_parts" in change)
    for name, values in _UNMODELLED.items():
        yield from (best.but(**{name: value}) for value in values)
    yield from (best.but(**change) for change in close)


def shortlist(space: Space, profile: Profile, for_a_card: bool = True) -> Shortlist:
    predict, defaults = _Predictor(space, profile), space.defaults
    predict(defaults)
    best, close = _descend(space, predict)
    kept: dict[object, Tuning] = {}
    sources: set[str] = set()
    nearby = _for_the_card(space, best, close) if for_a_card else [best]
    for tuning in (defaults, space.present, *nearby):
        more = sources | {stretch.source.listing.text for stretch in space.stretches(tuning)}
        if len(more) <= _MOST_KERNELS and (not kept or _fitting(space, [tuning])):
            kept.setdefault(space.identity(tuning), tuning)
            sources = more
    predict.predicted_ms[best] = predict(best)
    log.info("simulated %d schedules", len(predict.predicted_ms))
    return Shortlist(defaults, best, list(kept.values()), predict.predicted_ms)
