"""Gives each sequence its part of a step's results: tokens, log-probabilities and logits."""

import math
import time
from collections.abc import Callable

from mpkspec.device.commands import Order, StepResult
from mpkspec.engine.request import NanError, Sequence
from mpkspec.engine.speculation import Speculation
from mpkspec.ir.sampling import Logprob
from mpkspec.ir.step_tables import SCORES_PROMPT, TOKEN_DROPPED, TOKEN_NAN, TOKEN_NONE


class Results:
    def __init__(
        self,
        end: Callable[[Sequence, str, Exception | None], None],
        note: Callable[[Sequence, str], None],
        speculation: Speculation | None,
    ) -> None:
        self._end, self._note, self._speculation = end, note, speculation

    def _take_logprobs(self, sequence: Sequence, order: Order, logprobs: list[Logprob]) -> None:
        is_prompt = order.options & SCORES_PROMPT
        first = sequence.logits_end + 1 if is_prompt else len(sequence.tokens)
        if nans := [at for at, own in enumerate(logprobs, first) if math.isnan(own.logprob)]:
            self._end(sequence, "failed", NanError(nans[0]))
        elif is_prompt:
            sequence.scores += logprobs
            sequence.logits_end += len(logprobs)
        else:
            sequence.logprobs += logprobs

    def _take_token(self, sequence: Sequence, token: int, now_s: float) -> None:
        if token == TOKEN_NAN:
            self._end(sequence, "failed", NanError(len(sequence.tokens)))
        elif token != TOKEN_NONE:
            sequence.awaited -= 1
            sequence.times_s.append(now_s)
            sequence.tokens.append(token)
            if len(sequence.times_s) == 1:
                self._note(sequence, "first_token")
        if sequence.is_complete:
            self._end(sequence, "finished", None)

    def _take_run(self, sequence: Sequence, order: Order, result: StepResult, now_s: float) -> None:
        """The tokens of a round."""
        run, logprobs = result.runs[order.slot], result.logprobs.get(order.slot)
        sequence.planned -= order.rows - len(run)
        sequence.awaited -= order.rows - len(run)
        for at, token in enumerate(run):
            if logprobs and token != TOKEN_NAN and not sequence.has_ended:
                self._take_logprobs(sequence, order, logprobs[at : at + 1])
            if sequence.has_ended:
                return
            sequence.cached += 1
            self._take_token(sequence, token, now_s)
        if self._speculation and order.rows > 1:
            self._speculation.note_round(sequence, order.rows - 1, len(run) - 1)

    def take(self, sequences: list[Sequence], result: StepResult) -> None:
        """`sequences` are those of the command's orders."""
        now_s, first_output = time.perf_counter(), 0
        for sequence, order, token in zip(sequences, result.orders, result.tokens, strict=True):
            sequence.commands -= result.is_last
            if token == TOKEN_DROPPED:
                continue
            if result.runs:
                self._take_run(sequence, order, result, now_s)
                continue
            if order.returns_logits:
                sequence.experts.append(result.experts[order.slot])
                sequence.logits.append(result.logits[first_output:][: order.outputs])
                sequence.logits_end += order.outputs
            first_output += order.outputs
            if order.slot in result.logprobs and token != TOKEN_NAN and not sequence.has_ended:
                self._take_logprobs(sequence, order, result.logprobs[order.slot])
            if sequence.has_ended:
                continue
            sequence.cached += order.rows
            self._take_token(sequence, token, now_s)
