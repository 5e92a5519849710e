"""Keeps a reply from ending early, by masking its stop tokens."""

from collections.abc import Collection

import numpy as np

from mpkspec.engine.request import Grammar
from mpkspec.ir.layout import ceil_div
from mpkspec.ir.values import Array


class MinTokens:
    """Wraps the request's grammar, if any. If that allows only stop tokens, the reply may end."""

    def __init__(
        self, count: int, stop_tokens: Collection[int], vocabulary: int, inner: Grammar | None
    ) -> None:
        self._owed, self._inner = count, inner
        goes_on = np.arange(32 * ceil_div(vocabulary, 32)) < vocabulary
        goes_on[list(stop_tokens)] = False
        self._others = np.packbits(goes_on, bitorder="little").view(np.uint32)

    def allowed(self) -> Array | None:
        own = self._inner.allowed() if self._inner else None
        if self._owed <= 0:
            return own
        if own is None:
            return self._others
        both: Array = own & self._others
        return both if both.any() else own

    def accept(self, token: int) -> None:
        self._owed -= 1
        if self._inner:
            self._inner.accept(token)
