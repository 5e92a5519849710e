"""Runs a list of prompts, and reports their text and results in the list's order."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace

from mpkspec.checkpoint.text import Codec
from mpkspec.errors import InputError, MpkspecError, RunError
from mpkspec.runtime.batch import Event, run_batch
from mpkspec.runtime.executor import Executor
from mpkspec.runtime.request import NanError, Request
from mpkspec.runtime.transcript import Generation, Transcript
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
        self._transcripts: dict[int, Transcript] = {}  # from the first event until reported
        self._held: dict[int, Generation] = {}
        self._errors: dict[int, MpkspecError] = {}
        self._dropped: set[int] = set()
        self._reported: list[Generation] = []
        self._pieces_shown, self._began = 0, 0.0

    def run(self, rows: int, recorder: Recorder | None) -> list[Generation]:
        """A request that fails alone is raised only after the others have been reported."""
        events = self._in_turn(recorder) if rows == 1 else self._side_by_side(rows, recorder)
        with closing(events):
            for number, event in events:
                self._take(number, event)
                self._report()
        if self._errors:
            raise _failure(self._errors)
        return self._reported

    def _side_by_side(self, rows: int, recorder: Recorder | None) -> Generator[Event, None, None]:
        batch = self._executor.open_batch(self._requests, rows, recorder)
        self._began = time.perf_counter()  # only now, as opening may compile
        yield from run_batch(batch, self._requests, self._dropped)

    def _in_turn(self, recorder: Recorder | None) -> Generator[Event, None, None]:
        for number, request in enumerate(self._requests):
            try:
                self._executor.prepare_for(request)
                self._began = time.perf_counter()
                with closing(self._executor.generate(request, recorder)) as tokens:
                    for token in tokens:
                        yield number, token
                        if number in self._dropped:
                            break
            except (InputError, NanError) as error:
                yield number, error
            else:
                yield number, None

    def _take(self, number: int, event: int | MpkspecError | None) -> None:
        if number not in self._transcripts:
            request, device = self._requests[number], self._executor.device
            self._transcripts[number] = Transcript(request, self._codec, self._stops, device)
        transcript = self._transcripts[number]
        if event is None:
            self._held[number] = transcript.generation(transcript.finish(), self._began)
        elif isinstance(event, MpkspecError):
            self._errors[number] = event
            partial = transcript.generation("error", self._began)
            self._held[number] = replace(partial, error=str(event))
        else:
            transcript.push(event)
            if transcript.met_stop_string:
                self._dropped.add(number)

    def _report(self) -> None:
        while transcript := self._transcripts.get(number := len(self._reported)):
            if self._on_text:
                for piece in transcript.pieces[self._pieces_shown :]:
                    self._on_text(piece)
            self._pieces_shown = len(transcript.pieces)
            if number not in self._held:
                return
            del self._transcripts[number]
            self._reported.append(self._held.pop(number))
            self._pieces_shown = 0
            if self._on_done:
                self._on_done(self._reported[-1])
