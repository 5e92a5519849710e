"""Turns one sequence's tokens into deltas as they come, and at their end into a Generation."""

import sys
from collections import deque

from mpkspec.api.prepared import Prepared
from mpkspec.api.results import Delta, DeltaLog, FinishReason, Generation, Logprob, ToolCallDelta
from mpkspec.engine.request import Sequence
from mpkspec.ir import sampling
from mpkspec.text.detokenize import TextStream
from mpkspec.text.reply import parts
from mpkspec.text.stop_strings import StopFilter


def _logprob(own: sampling.Logprob) -> Logprob:
    return Logprob(own.token, own.logprob, [Logprob(*other) for other in own.top])


def _whole_calls(deltas: list[Delta]) -> list[parts.ToolCall]:
    calls: dict[int, list[ToolCallDelta]] = {}
    for piece in (piece for delta in deltas for piece in delta.tool_calls):
        calls.setdefault(piece.index, []).append(piece)
    return [
        parts.ToolCall(own[0].id or "", own[0].name or "", "".join(p.arguments for p in own))
        for own in calls.values()
    ]


class Transcript:
    """One thread at a time may read it, which need not be the one that drives the engine.

    Tokens become text, and the parser divides that. Stop strings apply before the parser if the
    whole text is wanted, and otherwise after it, to the content alone.
    """

    def __init__(self, sequence: Sequence, prepared: Prepared, device: str) -> None:
        self.sequence, self._device, codec = sequence, device, prepared.codec
        self._position = len(prepared.prompt)  # of the next token to take
        self._text = TextStream(codec, sequence.tokens[: self._position])
        self._special, self._parser = codec.special_tokens, prepared.reply.parser()
        self._filter = StopFilter(prepared.stop_strings, self._special.values())
        self._armed_from = self._position + prepared.min_tokens  # for stop strings
        self._is_whole = prepared.whole_text
        self._unparsed: deque[tuple[str, bool]] = deque()  # held text, and whether it is special
        self._most_calls = sys.maxsize if prepared.reply.wanted.several_calls else 1
        self._calls = 0  # that the model has begun
        self.deltas = DeltaLog()  # all that `read` has given
        self.finish_reason: FinishReason | None = None

    @property
    def has_news(self) -> bool:
        return self._position < len(self.sequence.tokens) or self.sequence.has_ended

    @property
    def prompt_logprobs(self) -> list[Logprob]:
        """For each of the prompt's tokens but the first. All are there once it has any news."""
        return list(map(_logprob, self.sequence.scores))

    @property
    def _is_cut(self) -> bool:
        """Whether a stop string, or one tool call too many, has ended the reply."""
        return self._filter.stopped or self._calls > self._most_calls

    def _add_content(
        self, delta: Delta, piece: str, last: bool = False, special: bool = False
    ) -> None:
        if not self._is_whole:
            delta.text += (piece := self._filter.push(piece, last, special))
        delta.content += piece

    def _add_parts(self, delta: Delta, parsed: list[parts.Delta]) -> None:
        for part in parsed:
            if self._filter.stopped and not self._is_whole:
                return
            self._calls += part.kind == "call"
            if self._calls > self._most_calls:
                return
            if part.kind == "content":
                self._add_content(delta, part.text)
            elif part.kind == "reasoning":
                delta.reasoning += part.text
            elif part.kind == "call":
                self._add_content(delta, "", last=True)
                delta.tool_calls.append(ToolCallDelta(part.index, part.text, "", part.id))
            else:
                delta.tool_calls.append(ToolCallDelta(part.index, None, part.text))

    def _add(self, delta: Delta, piece: str, last: bool = False, special: bool = False) -> None:
        if not self._is_whole:
            self._add_parts(delta, self._parser.push(piece, special))
            if special:
                self._add_content(delta, piece, special=True)
            return
        delta.text += (safe := self._filter.push(piece, last, special))
        # A special token may be a marker, so it must not overtake the text that is held before it.
        self._unparsed.append((piece, special))
        while self._unparsed:
            piece, special = self._unparsed.popleft()
            count = len(piece) if special else min(len(piece), len(safe))
            self._add_parts(delta, self._parser.push(piece[:count], special))
            if count < len(piece):
                self._unparsed.appendleft((piece[count:], special))
                return
            safe = safe if special else safe[count:]

    def _take_token(self, delta: Delta) -> None:
        sequence, request = self.sequence, self.sequence.request
        delta.token_ids.append(token := sequence.tokens[self._position])
        if request.logprobs is not None:
            delta.logprobs.append(_logprob(sequence.logprobs[self._position - len(request.prompt)]))
        self._filter.is_armed = self._position >= self._armed_from
        self._position += 1
        if spelled := self._special.get(token):
            self._add(delta, spelled, special=True)
        elif token not in request.stop_tokens:
            self._add(delta, self._text.push(token))

    def _finish(self, delta: Delta) -> FinishReason:
        """After the last token. Lets go of the text that was held back."""
        self._add(delta, self._text.flush(), last=True)
        self._add_parts(delta, self._parser.finish())
        self._add_content(delta, "", last=True)
        request = self.sequence.request
        at_stop_token = request.new_tokens and self.sequence.tokens[-1] in request.stop_tokens
        if not (at_stop_token or self._is_cut):
            return "length"
        return "tool_calls" if self._calls and not self._filter.stopped else "stop"

    def read(self, most_tokens: int = sys.maxsize) -> Delta:
        """What is new, which may be nothing. It never waits.

        A stop string cancels the sequence. Its error is raised once its tokens have been read.
        """
        sequence, delta = self.sequence, Delta()
        if self.finish_reason:
            return delta
        has_ended = sequence.has_ended  # first, as another thread may be adding its last token
        end = min(len(sequence.tokens), self._position + most_tokens)
        while self._position < end and not self._is_cut:
            self._take_token(delta)
        if self._is_cut:
            sequence.cancel()
            delta.finish_reason = self._finish(delta)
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
        """The result so far. `reason` is its finish reason if it was not read to its end.

        Times count from `began_s`, by default from when the sequence began.
        """
        sequence, request, deltas = self.sequence, self.sequence.request, self.deltas.since(0)
        ids = [token for delta in deltas for token in delta.token_ids]
        logprobs, steps = [own for delta in deltas for own in delta.logprobs], len(ids) - 1
        first_s, last_s = (sequence.times_s[at] if ids else 0.0 for at in (0, steps))
        return Generation(
            text="".join(delta.text for delta in deltas),
            token_ids=ids,
            finish_reason=self.finish_reason or reason,
            device=self._device,
            prompt_tokens=len(request.prompt),
            first_token_ms=(first_s - (began_s or sequence.began_s)) * 1e3 if ids else 0.0,
            ms_per_token=(last_s - first_s) * 1e3 / steps if steps > 0 else None,
            reused_tokens=sequence.reused_tokens,
            rounds=len(set(sequence.times_s[1 : len(ids)])),  # a step's tokens have one time
            seed=request.sampling.seed if request.sampling.temperature else None,
            content="".join(delta.content for delta in deltas),
            reasoning="".join(delta.reasoning for delta in deltas),
            tool_calls=_whole_calls(deltas),
            logprobs=None if request.logprobs is None else logprobs,
        )
