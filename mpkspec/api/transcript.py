"""Turns one sequence's tokens into deltas as they come, and at their end into a Generation."""

import sys

from mpkspec.api.prepared import Prepared
from mpkspec.api.results import Delta, FinishReason, Generation, Logprob
from mpkspec.engine.request import Sequence
from mpkspec.text.detokenize import TextStream
from mpkspec.text.stop_strings import StopFilter


class Transcript:
    """One thread at a time may read it, which need not be the one that drives the engine."""

    def __init__(self, sequence: Sequence, prepared: Prepared, device: str) -> None:
        self.sequence, self._device, codec = sequence, device, prepared.codec
        self._text, self._special = (
            TextStream(codec, prepared.prompt.tolist()),
            codec.special_tokens,
        )
        self._filter = StopFilter(prepared.options.stop, self._special.values())
        self._filters = bool(prepared.options.stop)  # most have none, and each token's time counts
        self._position = len(prepared.prompt)  # of the next token to take
        self.deltas: list[Delta] = []  # all that `read` has given
        self.finish_reason: FinishReason | None = None

    @property
    def has_news(self) -> bool:
        return self._position < len(self.sequence.tokens) or self.sequence.has_ended

    @property
    def prompt_logprobs(self) -> list[Logprob]:
        """For each of the prompt's tokens but the first. All are there by the first delta."""
        return []

    def _say(self, delta: Delta, piece: str, last: bool = False, special: bool = False) -> None:
        is_filtered = self._filters or special
        delta.content += self._filter.push(piece, last, special) if is_filtered else piece

    def _take_token(self, delta: Delta) -> None:
        delta.token_ids.append(token := self.sequence.tokens[self._position])
        self._position += 1
        if token in self._special:
            self._say(delta, self._special[token], special=True)
        elif token not in self.sequence.request.stop_tokens:
            self._say(delta, self._text.push(token))

    def _finish(self, delta: Delta) -> FinishReason:
        """After the last token. Lets go of the text that was held back."""
        self._say(delta, self._text.flush(), last=True)
        at_stop_token = self.sequence.tokens[-1] in self.sequence.request.stop_tokens
        return "stop" if self._filter.stopped or at_stop_token else "length"

    def read(self, most_tokens: int = sys.maxsize) -> Delta:
        """What is new, which may be nothing. It never waits.

        A stop string cancels the sequence. Its error is raised once its tokens have been read.
        """
        sequence, delta = self.sequence, Delta()
        if self.finish_reason:
            return delta
        has_ended = sequence.has_ended  # first, as another thread may be adding its last token
        end = min(len(sequence.tokens), self._position + most_tokens)
        while self._position < end and not self._filter.stopped:
            self._take_token(delta)
        if self._filter.stopped:
            sequence.cancel()
            delta.finish_reason = "stop"
        elif has_ended and self._position == len(sequence.tokens):
            if not sequence.error:
                delta.finish_reason = self._finish(delta) if sequence.is_complete else "cancelled"
            elif not delta.token_ids:
                raise sequence.error
        self.deltas.append(delta)
        self.finish_reason = delta.finish_reason
        return delta

    def generation(
        self, reason: FinishReason = "cancelled", began_s: float | None = None
    ) -> Generation:
        """Of what has been read. `reason` is for one that was not read to its end.

        Times count from `began_s`, by default from when the sequence began.
        """
        sequence, request, deltas = self.sequence, self.sequence.request, self.deltas
        ids = [token for delta in deltas for token in delta.token_ids]
        steps = len(ids) - 1
        first_s, last_s = (sequence.times_s[at] if ids else 0.0 for at in (0, steps))
        return Generation(
            text="".join(delta.content for delta in deltas),
            token_ids=ids,
            finish_reason=self.finish_reason or reason,
            device=self._device,
            prompt_tokens=len(request.prompt),
            first_token_ms=(first_s - (began_s or sequence.began_s)) * 1e3 if ids else 0.0,
            ms_per_token=(last_s - first_s) * 1e3 / steps if steps > 0 else None,
            reused_tokens=sequence.reused_tokens,
            seed=request.sampling.seed if request.sampling.temperature else None,
            reasoning="".join(delta.reasoning for delta in deltas),
        )
