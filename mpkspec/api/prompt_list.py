"""Runs a list of prompts, and reports their text and results in the list's order."""

from collections.abc import Callable, Collection
from dataclasses import replace

from mpkspec.api.transcript import Generation, Transcript
from mpkspec.engine.engine import Engine
from mpkspec.engine.request import NanError, Request, Sequence
from mpkspec.errors import InputError, MpkspecError, RunError
from mpkspec.text.tokenizer import Codec

_FAILURES_NAMED = 10


def _failure(errors: dict[int, MpkspecError]) -> MpkspecError:
    lines = [f"prompt {number + 1}: {errors[number]}" for number in sorted(errors)]
    if more := lines[_FAILURES_NAMED:]:
        lines[_FAILURES_NAMED:] = [f"and {len(more):,} more"]
    all_refused = all(isinstance(error, InputError) for error in errors.values())
    return (InputError if all_refused else RunError)("\n".join(lines))


class PromptList:
    """The earliest unfinished prompt streams. Those after it are held until their turn."""

    def __init__(
        self,
        engine: Engine,
        requests: list[Request],
        codec: Codec,
        stops: Collection[str],
        on_text: Callable[[str], object] | None,
        on_done: Callable[[Generation], object] | None,
    ) -> None:
        self._engine, self._requests, self._codec, self._stops = engine, requests, codec, stops
        self._on_text, self._on_done = on_text, on_done
        self._sequences: list[Sequence] = []  # so far
        self._live: dict[int, Transcript] = {}  # by place in the list
        self._held: dict[int, tuple[Transcript, Generation]] = {}
        self._errors: dict[int, MpkspecError] = {}
        self._reported: list[Generation] = []
        self._pieces_shown = 0  # of the first that is not reported

    def run(self, batch: int) -> list[Generation]:
        """A request that fails alone is raised only after the others have been reported."""
        try:
            while len(self._reported) < len(self._requests):
                self._submit(batch - len(self._live))
                self._engine.run_until(self._has_news)
                self._read(side_by_side=batch > 1)
                self._report()
        finally:
            for sequence in self._sequences:
                sequence.cancel()
        if self._errors:
            raise _failure(self._errors)
        return self._reported

    def _submit(self, count: int) -> None:
        if requests := self._requests[len(self._sequences) : len(self._sequences) + count]:
            for sequence in self._engine.submit(requests):
                own = Transcript(sequence, self._codec, self._stops, self._engine.backend.device)
                self._live[len(self._sequences)] = own
                self._sequences.append(sequence)

    def _has_news(self) -> bool:
        return any(own.is_behind or self._sequences[n].has_ended for n, own in self._live.items())

    def _read(self, side_by_side: bool) -> None:
        began_s = self._sequences[0].began_s if side_by_side else None
        for number, own in list(self._live.items()):
            sequence = self._sequences[number]
            has_ended = sequence.has_ended  # first, as another thread may be adding its last token
            while own.is_behind and not own.met_stop_string:
                own.take_token()
            if not (has_ended or own.met_stop_string):
                continue
            sequence.cancel()
            if own.met_stop_string or not (error := sequence.error):
                result = own.generation(own.finish(), began_s)
            elif isinstance(error, InputError | NanError):
                self._errors[number] = error
                result = replace(own.generation("error", began_s), error=str(error))
            else:
                raise error
            self._held[number] = self._live.pop(number), result

    def _report(self) -> None:
        while (turn := len(self._reported)) < len(self._sequences):
            own, result = self._held.pop(turn, None) or (self._live[turn], None)
            for piece in own.pieces[self._pieces_shown :] if self._on_text else ():
                self._on_text(piece)  # type: ignore[misc]
            self._pieces_shown = 0 if result else len(own.pieces)
            if not result:
                return
            self._reported.append(result)
            if self._on_done:
                self._on_done(result)
