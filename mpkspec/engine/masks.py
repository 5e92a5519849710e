"""Keeps each grammar in step with its sequence, and gives the device its masks.

A step is ordered before the token that its mask depends on is known, so the device waits for the
mask just before it samples. Such commands have one step each, and only one is written ahead. So
whoever takes a step's results can at once write every mask that is owed, and a caller that then
goes away leaves the device nothing to wait for.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpkspec.device.backend import Backend
from mpkspec.device.commands import Command
from mpkspec.engine.request import RequestError, Sequence
from mpkspec.errors import InputError, RunError
from mpkspec.ir.layout import ceil_div
from mpkspec.ir.values import Array


class _Owed(NamedTuple):
    command: int  # its number
    order: int
    sequence: Sequence
    position: int  # of the token to be chosen


def _next_mask(sequence: Sequence, vocabulary: int) -> Array | None:
    grammar = sequence.request.grammar
    assert grammar is not None
    if sequence.is_accepting:
        raise RunError("the grammar was interrupted, and has lost its place")
    for token in sequence.tokens[sequence.accepted :]:
        sequence.is_accepting = True
        grammar.accept(token)
        sequence.accepted, sequence.is_accepting = sequence.accepted + 1, False
    if (mask := grammar.allowed()) is None:
        return None
    words = np.asarray(mask).reshape(-1)[: ceil_div(vocabulary, 32)].astype(np.uint32)
    if len(words) * 32 > vocabulary:
        words[-1] &= (1 << vocabulary % 32) - 1
    if not words.any():
        raise RunError("the grammar allows none of the model's tokens")
    return words


class Masks:
    def __init__(self, backend: Backend, end: Callable[[Sequence, str, Exception], None]) -> None:
        self._backend, self._end = backend, end
        self.owed: list[_Owed] = []

    def _mask(self, sequence: Sequence) -> Array | None:
        """A grammar that fails ends its own request, whose step then runs unmasked and unheeded."""
        if sequence.has_ended:
            return None
        try:
            return _next_mask(sequence, self._backend.vocabulary)
        except InputError as error:
            self._end(sequence, "failed", error)
        except RunError as error:
            self._end(sequence, "failed", RequestError(str(error)))
        except Exception as error:
            failure = RequestError(f"the grammar failed: {error}")
            failure.__cause__ = error
            self._end(sequence, "failed", failure)
        return None

    def add(self, command: Command, sequence: Sequence, position: int) -> None:
        """For the last order so far of the next command to be written."""
        order = len(command.orders) - 1
        if len(sequence.tokens) == position:
            command.masks[order] = self._mask(sequence)
        else:
            self.owed.append(_Owed(int(self._backend.rings.written[0]), order, sequence, position))

    def send(self) -> None:
        """Those that the results up to now decide."""
        ring, owed, self.owed = self._backend.rings.masks, self.owed, []
        for own in owed:
            if own.sequence.has_ended or len(own.sequence.tokens) == own.position:
                assert ring
                ring.write(own.command, own.order, self._mask(own.sequence))
            else:
                self.owed.append(own)
