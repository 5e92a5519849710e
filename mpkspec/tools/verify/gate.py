"""How far apart two float32 results may be and still agree."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from mpkspec.ir.values import Array, Value
from mpkspec.tools.verify.matching import Matching
from mpkspec.tools.verify.observed import Observed

_NARROWEST, _WIDEST = 1e-4, 1e-2
# Times the distance of float32 from float64. For a value that is only an estimate.
_FOR_LOGITS, _FOR_VALUES = 3, 10


def logit_error(ours: Array, theirs: Array) -> float:
    """Relative L2, after taking away each position's mean logit."""
    with np.errstate(all="ignore"):
        ours, theirs = (x - x.mean(axis=1, keepdims=True) for x in (ours, theirs))
        apart, size = (np.square(x).sum(dtype=np.float64) for x in (ours - theirs, theirs))
        distance = math.sqrt(apart / size) if apart else 0.0
    return math.inf if math.isnan(distance) else distance


def rounding_may_explain(errors: Iterable[float]) -> bool:
    return any(_NARROWEST < error <= _WIDEST for error in errors)


@dataclass(frozen=True)
class Gate:
    logits: float = _NARROWEST
    _widened: dict[Value, float] = field(default_factory=dict)

    def of(self, value: Value) -> float:
        return self._widened.get(value, _NARROWEST)

    @staticmethod
    def widest(matching: Matching) -> "Gate":
        """For values whose rounding cannot be measured."""
        return Gate(_NARROWEST, dict.fromkeys(matching.errors, _WIDEST))

    @staticmethod
    def with_rounding(matching: Matching, seen: Observed, exact: Observed) -> "Gate":
        """`exact` is the pass that `seen` is, in float64."""
        widened, tolerance = {}, _NARROWEST
        for value, error in matching.errors.items():
            if error <= _WIDEST and (theirs := seen.tensors.nearest(matching.ours[value])):
                allowed = _FOR_VALUES * exact.tensors.error(theirs)
                tolerance = max(tolerance, allowed) if allowed <= _WIDEST else tolerance
            widened[value] = tolerance  # rounding is handed on, so it never narrows again
        allowed = _FOR_LOGITS * logit_error(seen.logits, exact.logits)
        # Beyond the widest, it comes of a near tie between experts, and would pass any mistake.
        return Gate(allowed if _NARROWEST < allowed <= _WIDEST else _NARROWEST, widened)
