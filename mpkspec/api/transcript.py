"""Turns one request's tokens into text, and at their end into a Generation."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mpkspec.checkpoint.text import Codec, TextStream
from mpkspec.engine.request import Request
from mpkspec.text.stop_strings import StopFilter

FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True, kw_only=True)
class Generation:
    """What one prompt gave. `token_ids` are the new ones, with those that stopped it."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    device: str
    prompt_tokens: int
    first_token_ms: float  # in a batch, from the batch's start; 0 if it ended before any came
    ms_per_token: float | None  # from the first new token to the last; None with fewer than two
    reused_tokens: int = 0  # of the prompt, whose keys and values were already in the cache
    seed: int | None = None  # None if greedy
    error: str | None = None  # why one prompt of a list failed

    @property
    def last_token_ms(self) -> float:
        """From the same moment as `first_token_ms`."""
        return self.first_token_ms + (self.ms_per_token or 0) * (len(self.token_ids) - 1)


class Transcript:
    def __init__(self, request: Request, codec: Codec, stops: Sequence[str], device: str) -> None:
        self._request, self._device = request, device
        self._text, self._special = TextStream(codec, request.prompt.tolist()), codec.special_tokens
        self._filter = StopFilter(stops, self._special.values())
        self._ids: list[int] = []
        self._first = self._last = 0.0
        self.pieces: list[str] = []

    @property
    def met_stop_string(self) -> bool:
        return self._filter.stopped

    def _say(self, piece: str, last: bool = False, special: bool = False) -> None:
        if safe := self._filter.push(piece, last, special):
            self.pieces.append(safe)

    def push(self, token: int) -> None:
        self._last = time.perf_counter()
        self._first = self._first or self._last
        self._ids.append(token)
        if token in self._special:
            self._say(self._special[token], special=True)
        elif token not in self._request.stop_tokens:
            self._say(self._text.push(token))

    def finish(self) -> FinishReason:
        """After the last token. Lets go of the text that was held back."""
        self._say(self._text.flush(), last=True)
        stopped = self.met_stop_string or self._ids[-1] in self._request.stop_tokens
        return "stop" if stopped else "length"

    def generation(self, reason: FinishReason, began: float) -> Generation:
        """`began` is a reading of `time.perf_counter`."""
        request, steps = self._request, len(self._ids) - 1
        return Generation(
            text="".join(self.pieces),
            token_ids=self._ids,
            finish_reason=reason,
            device=self._device,
            prompt_tokens=len(request.prompt),
            first_token_ms=(self._first - began) * 1e3 if self._ids else 0.0,
            ms_per_token=(self._last - self._first) * 1e3 / steps if steps > 0 else None,
            reused_tokens=request.cached,
            seed=request.sampling.seed if request.sampling.temperature else None,
        )
