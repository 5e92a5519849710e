"""Rules that pick rows or columns."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Selection:
    """Of `total` rows or columns, the `run` from `start` in each `period`.

    It is a rule and not a list, since a spec may select millions in every layer.
    """

    start: int
    run: int
    period: int
    total: int
    repeat: int = 1  # how often each is taken

    def indices(self, own: Indices) -> Indices:
        """Where the selected ones numbered `own` lie. Any past the end repeat the last."""
        periods, offsets = np.divmod(own // self.repeat, self.run)
        return np.asarray(np.minimum(periods * self.period + self.start + offsets, self.total - 1))


def selected(selections: tuple[Selection, ...], own: Indices) -> Indices:
    """As `Selection.indices`, through one selection after another."""
    for selection in reversed(selections):
        own = selection.indices(own)
    return own
