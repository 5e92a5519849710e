"""The least time that a step could take: that of its bytes, or that of its FLOPs."""

from typing import NamedTuple

from mpkspec.trace.format import Manifest, Timeline
from mpkspec.trace.profile import profile_for
from mpkspec.trace.totals import Totals


class Bound(NamedTuple):
    ns: float  # the mean of each step's larger time
    floor_ns: float
    flops_ns: float | None  # None where the card's peak is not known

    @property
    def by(self) -> str:
        return "flops" if (self.flops_ns or 0) > self.floor_ns else "bytes"


def peak_flops(manifest: Manifest) -> float | None:
    """Of one GPU, a second. Only the profile of that very card will do."""
    profile = profile_for(manifest)
    return profile.flops_a_second if profile.device == manifest.device else None


def bound(timeline: Timeline, steps: list[int]) -> Bound | None:
    """Of the mean of those steps. None where they have no floor."""
    floors = [ns for step in steps if (ns := timeline.floor_ns(step)) is not None]
    if not floors:
        return None
    manifest, count = timeline.manifest, len(floors)
    if not (peak := peak_flops(manifest)):
        return Bound(sum(floors) / count, sum(floors) / count, None)
    flops_ns = [float(timeline.task_flops(i).sum()) / manifest.gpus / peak * 1e9 for i in steps]
    larger = map(max, floors, flops_ns)
    return Bound(sum(larger) / count, sum(floors) / count, sum(flops_ns) / count)


def mean_bound(totals: Totals) -> Bound | None:
    return None if totals.hung else bound(totals.timeline, list(totals.steps))
