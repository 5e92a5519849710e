"""Turns one sequence's tokens into text, and at their end into a Generation."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from mpkspec.engine.request import Sequence
from mpkspec.text.detokenize import TextStream
from mpkspec.text.stop_strings import StopFilter
from mpkspec.text.tokenizer import Codec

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
    def __init__(
        self, sequence: Sequence, codec: Codec, stops: Collection[str], device: str
    ) -> None:
        self._sequence, self._request, self._device = (
            sequence,
            (request := sequence.request),
            device,
        )
        self._text, self._special = TextStream(codec, request.prompt.tolist()), codec.special_tokens
        self._filter = StopFilter(list(stops), self._special.values())
        self._ids: list[int] = []
        self.pieces: list[str] = []

    @property
    def met_stop_string(self) -> bool:
        return self._filter.stopped

    def _say(self, piece: str, last: bool = False, special: bool = False) -> None:
        if safe := self._filter.push(piece, last, special):
            self.pieces.append(safe)

    @property
    def is_behind(self) -> bool:
        return len(self._request.prompt) + len(self._ids) < len(self._sequence.tokens)

    def take_token(self) -> None:
        """The sequence's next. It must be behind."""
        self._ids.append(token := self._sequence.tokens[len(self._request.prompt) + len(self._ids)])
        if token in self._special:
            self._say(self._special[token], special=True)
        elif token not in self._request.stop_tokens:
            self._say(self._text.push(token))

    def finish(self) -> FinishReason:
        """After the last token. Lets go of the text that was held back."""
        self._say(self._text.flush(), last=True)
        stopped = self.met_stop_string or self._ids[-1] in self._request.stop_tokens
        return "stop" if stopped else "length"

    def generation(self, reason: FinishReason, began_s: float | None = None) -> Generation:
        """Times count from `began_s`, by default from when the sequence began."""
        request, sequence, steps = self._request, self._sequence, len(self._ids) - 1
        first_s, last_s = (sequence.times_s[at] if self._ids else 0.0 for at in (0, steps))
        return Generation(
            text="".join(self.pieces),
            token_ids=self._ids,
            finish_reason=reason,
            device=self._device,
            prompt_tokens=len(request.prompt),
            first_token_ms=(first_s - (began_s or sequence.began_s)) * 1e3 if self._ids else 0.0,
            ms_per_token=(last_s - first_s) * 1e3 / steps if steps > 0 else None,
            reused_tokens=sequence.reused_tokens,
            seed=request.sampling.seed if request.sampling.temperature else None,
        )
