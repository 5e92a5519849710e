"""Two more rings in host memory: grammars' masks on their way in, log-probabilities on theirs out.

Each is allocated once a request needs it, and has an entry for each slot of the ring of commands.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpkspec.errors import RunError
from mpkspec.ir.layout import MAX_SEQUENCES
from mpkspec.ir.sampling import Logprob
from mpkspec.ir.step_tables import (
    COMMAND_SLOTS,
    COMMAND_STEPS,
    LOGPROBS,
    MASK_ALLOWS_ALL,
    MASK_AWAITED,
    MASK_WRITTEN,
    mask_record,
)
from mpkspec.ir.values import Array

Allocate = Callable[[int, Any], Array]


class LateMaskError(RunError):
    """The device gave a step up, as when the host was suspended. The step can be run again."""

    def __init__(self) -> None:
        super().__init__("a step did not get a grammar's mask in time")


class MaskRing:
    def __init__(self, vocabulary: int, allocate: Allocate) -> None:
        entries = allocate(COMMAND_SLOTS * MAX_SEQUENCES, mask_record(vocabulary).dtype)
        self.entries = entries.reshape(COMMAND_SLOTS, MAX_SEQUENCES)
        self._states, self._words = self.entries["state"], self.entries["word"]

    def promise(self, command: int, order: int) -> None:
        self._states[command % COMMAND_SLOTS, order] = MASK_AWAITED

    def write(self, command: int, order: int, mask: Array | None) -> None:
        """`mask` is in uint32s, and allows no token past its end."""
        at = command % COMMAND_SLOTS, order
        if mask is not None:
            words = self._words[at]
            words[: len(mask)], words[len(mask) :] = mask, 0
        self._states[at] = MASK_ALLOWS_ALL if mask is None else MASK_WRITTEN  # last

    def abandon(self) -> None:
        """Lets any step that waits run to its end."""
        self._states[self._states == MASK_AWAITED] = MASK_ALLOWS_ALL


class LogprobRing:
    def __init__(self, allocate: Allocate) -> None:
        shape = COMMAND_SLOTS, COMMAND_STEPS, MAX_SEQUENCES
        self.entries = allocate(int(np.prod(shape)), LOGPROBS.dtype).reshape(shape)

    def read(self, command: int, step: int, outputs: slice, top: int) -> list[Logprob]:
        own = self.entries[command % COMMAND_SLOTS, step, outputs]
        columns = own["token"], own["logprob"], own["top_token"][:, :top], own["top"][:, :top]
        return [
            Logprob(token, logprob, tuple(zip(tokens, logprobs, strict=True)))
            for token, logprob, tokens, logprobs in zip(*(c.tolist() for c in columns), strict=True)
        ]
