"""Runs a list of prompts, and reports their text and results in the list's order."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from mpkspec.checkpoint.text import Codec
from mpkspec.errors import InputError, MpkspecError, RunError
from mpkspec.engine.scheduler import run_batch
from mpkspec.api.stream import Completion, Stream, read_all
from mpkspec.device.backend import Executor
from mpkspec.engine.request import NanError, Request
from mpkspec.api.transcript import Generation, Transcript
from mpkspec.trace.record import Recorder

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
        executor: Executor,
        requests: Sequence[Request],
        codec: Codec,
        stops: Sequence[str],
        on_text: Callable[[str], object] | None,
        on_done: Callable[[Generation], object] | None,
    ) -> None:
        self._executor, self._requests, self._codec, self._stops = executor, requests, codec, stops
        self._on_text, self._on_done = on_text, on_done
        self._errors: dict[int, MpkspecError] = {}
        self._reported: list[Generation] = []

    def run(self, rows: int, recorder: Recorder | None) -> list[Generation]:
        """A request that fails alone is raised only after the others have been reported."""
        if rows == 1:
            for number in range(len(self._requests)):
                self._report(self._alone(number, recorder))
        else:
            self._side_by_side(rows, recorder)
        if self._errors:
            raise _failure(self._errors)
        return self._reported

    def _transcript(self, number: int) -> Transcript:
        return Transcript(self._requests[number], self._codec, self._stops, self._executor.device)

    def _failed(self, number: int, partial: Generation, error: MpkspecError) -> Generation:
        self._errors[number] = error
        return replace(partial, finish_reason="error", error=str(error))

    def _report(self, result: Generation) -> None:
        self._reported.append(result)
        if self._on_done:
            self._on_done(result)

    def _alone(self, number: int, recorder: Recorder | None) -> Generation:
        request = self._requests[number]
        try:
            completion = Completion(self._executor, request, self._codec, self._stops, recorder)
        except InputError as error:
            return self._failed(number, self._transcript(number).generation("error", 0), error)
        stream = Stream(completion, self)
        try:
            return read_all(stream, self._on_text)
        except (InputError, NanError) as error:
            if error is not completion.error:  # it is the callback's
                raise
            return self._failed(number, stream.generation, error)

    def _side_by_side(self, rows: int, recorder: Recorder | None) -> None:
        transcripts: dict[int, Transcript] = {}  # from the first event until reported
        held: dict[int, Generation] = {}
        dropped: set[int] = set()
        batch = self._executor.open_batch(self._requests, rows, recorder)
        began, pieces_shown = time.perf_counter(), 0  # only now, as opening may compile
        with closing(run_batch(batch, self._requests, dropped)) as events:
            for number, event in events:
                own = transcripts[number] = transcripts.get(number) or self._transcript(number)
                if event is None:
                    held[number] = own.generation(own.finish(), began)
                elif isinstance(event, MpkspecError):
                    held[number] = self._failed(number, own.generation("error", began), event)
                else:
                    own.push(event)
                    if own.met_stop_string:
                        dropped.add(number)
                while earliest := transcripts.get(turn := len(self._reported)):
                    if self._on_text:
                        for piece in earliest.pieces[pieces_shown:]:
                            self._on_text(piece)
                    if turn not in held:
                        pieces_shown = len(earliest.pieces)
                        break
                    del transcripts[turn]
                    pieces_shown = 0
                    self._report(held.pop(turn))
