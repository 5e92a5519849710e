"""What each request of a run did when, and what its first token waited for."""

from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from mpkspec.ir.bucket import ROUNDS
from mpkspec.ir.values import Array
from mpkspec.trace.log import OUTPUTS, POSITION, REQUEST, REQUEST_EVENTS, ROWS
from mpkspec.trace.run.steps import STEP, RunSteps, time_before


class Phase(IntEnum):
    QUEUED = 0
    WAITING = 1  # it has a slot, but no rows in a running step
    PROMPT = 2  # or after a preemption, all its tokens again
    DECODING = 3
    PREEMPTED = 4


_LEADS_TO = {"queued": Phase.QUEUED, "admitted": Phase.WAITING, "preempted": Phase.PREEMPTED}
_ENDINGS = ("finished", "cancelled", "failed")
_REFUSALS = ("no_slot", "no_pages")


@dataclass(frozen=True, eq=False)
class History:
    """Of one request."""

    run: RunSteps
    number: int
    events: list[tuple[str, int]]  # each with its time, which is below 0 before the run's steps
    chunks: Array  # its rows of `RunSteps.chunks`

    def when(self, *names: str) -> int | None:
        return next((at_ns for name, at_ns in self.events if name in names), None)

    @property
    def queued_ns(self) -> int | None:
        """None if it came before the run's steps."""
        at_ns = self.when("queued")
        return None if at_ns is None or at_ns < 0 else at_ns

    @property
    def first_token_ns(self) -> int | None:
        """From when it was queued."""
        queued_ns, token_ns = self.queued_ns, self.when("first_token")
        return None if queued_ns is None or token_ns is None else token_ns - queued_ns

    @property
    def ending(self) -> str | None:
        return next((name for name, _ in self.events if name in _ENDINGS), None)

    @property
    def span_ns(self) -> tuple[int, int]:
        ended_ns, start_ns = self.when(*_ENDINGS), self.queued_ns or 0
        return start_ns, self.run.length_ns if ended_ns is None else max(ended_ns, start_ns)

    @property
    def wait_ns(self) -> tuple[int, int]:
        """Until its first token, or its end if it had none."""
        start_ns, end_ns = self.span_ns
        token_ns = self.when("first_token")
        return start_ns, end_ns if token_ns is None else max(token_ns, start_ns)

    @cached_property
    def is_before_first_token(self) -> Array:
        """For each of its chunks, whether the step had ended by the time of its first token."""
        is_known = self.queued_ns is not None or self.when("first_token") is not None
        return np.asarray((self.run.end_ns[self.chunks[:, STEP]] <= self.wait_ns[1]) & is_known)

    @cached_property
    def decodes(self) -> Array:
        """For each of its chunks, whether it is decoding rather than prefill."""
        is_one_row = (self.chunks[:, ROWS] == 1) & (self.chunks[:, OUTPUTS] == 1)
        is_round = np.array([own.kind.name in ROUNDS for own in self.run.trace.timelines])
        drafts = is_round[self.run.bucket[self.chunks[:, STEP]]]
        return np.asarray((is_one_row | drafts) & ~self.is_before_first_token)

    @cached_property
    def cache_hits(self) -> list[tuple[int, int]]:
        """The step and the cached tokens, for each admission that resumed past position 0."""
        steps, positions = self.chunks[:, STEP], self.chunks[:, POSITION]
        admitted_ns = [at_ns for name, at_ns in self.events if name == "admitted" and at_ns >= 0]
        firsts = np.unique(np.searchsorted(self.run.end_ns[steps], admitted_ns, side="right"))
        return [
            (int(steps[n]), int(positions[n])) for n in firsts if n < len(steps) and positions[n]
        ]

    @cached_property
    def _phases(self) -> tuple[Array, Array]:
        """The instants at which its phase may change, and the phase after each but the last."""
        steps = self.chunks[:, STEP]
        starts_ns, ends_ns = self.run.start_ns[steps], self.run.end_ns[steps]
        changes = [(at_ns, _LEADS_TO[name]) for name, at_ns in self.events if name in _LEADS_TO]
        # Without a `queued` event, it was in the queue only if it was next admitted.
        at_first = Phase.QUEUED if changes and changes[0][1] == Phase.WAITING else Phase.WAITING
        changed_ns, changed_to = np.array([(-1 << 62, at_first), *changes]).T
        edges_ns = np.concatenate([self.span_ns, changed_ns, starts_ns, ends_ns])
        edges_ns = np.unique(np.clip(edges_ns, *self.span_ns))
        phases = changed_to[np.searchsorted(changed_ns, edges_ns[:-1], side="right") - 1]
        if len(steps):
            chunk = np.maximum(np.searchsorted(starts_ns, edges_ns[:-1], side="right") - 1, 0)
            runs = (starts_ns[chunk] <= edges_ns[:-1]) & (edges_ns[:-1] < ends_ns[chunk])
            phases[runs] = np.where(self.decodes[chunk[runs]], Phase.DECODING, Phase.PROMPT)
        return edges_ns, phases

    def spans(self, phase: Phase) -> tuple[Array, Array]:
        """The starts and the ends of its times in that phase."""
        edges_ns, phases = self._phases
        return edges_ns[:-1][phases == phase], edges_ns[1:][phases == phase]

    @cached_property
    def _so_far(self) -> Array:
        """[phases, instants]: its time in each, up to each instant of `_phases`."""
        edges_ns, phases = self._phases
        lengths_ns = (phases == np.arange(len(Phase))[:, None]) * np.diff(edges_ns)
        return np.pad(lengths_ns.cumsum(axis=1), ((0, 0), (1, 0))).astype(float)

    def spent(self, edges_ns: Array) -> Array:
        """[phases, windows], in ns."""
        return np.diff([np.interp(edges_ns, self._phases[0], own) for own in self._so_far])


@dataclass(frozen=True)
class Delay:
    """The parts of the wait for a first token, in ns. They add up to it."""

    no_slot: int
    no_pages: int
    queued: int  # with no refusal on record
    other_prompts: int  # admitted, while steps ran the prompts of others
    other_decoding: int  # admitted, while steps that had been ordered before only decoded
    no_step: int  # admitted, while no step ran
    own_prompt: int
    preempted: int


class Histories:
    """Of the requests that were there during a run's steps, in their order of arrival."""

    def __init__(self, run: RunSteps) -> None:
        self.run, recorded = run, run.trace.requests
        events: dict[int, list[tuple[str, int]]] = defaultdict(list)
        self._refused: list[tuple[str, int]] = []  # what the queue was stopped for, from when
        columns = recorded.request.tolist(), recorded.event.tolist(), run.events_ns.tolist()
        for request, event, at_ns in zip(*columns, strict=True):
            events[request].append(entry := (REQUEST_EVENTS[event], at_ns))
            if entry[0] in (*_REFUSALS, "admitted", "cancelled"):
                self._refused.append(entry)
        chunks = run.chunks[np.argsort(run.chunks[:, REQUEST], kind="stable")]
        numbers = np.union1d(chunks[:, REQUEST], recorded.request)
        own = np.split(chunks, np.searchsorted(chunks[:, REQUEST], numbers[1:]))
        histories = (
            History(run, n, events[n], c) for n, c in zip(numbers.tolist(), own, strict=True)
        )
        self.all = [h for h in histories if len(h.chunks) or (h.when(*_ENDINGS) or 0) >= 0]

    @cached_property
    def slowest_first(self) -> list[int]:
        """Places in `all`, by the time to the first token, of those that have one."""
        waits = {at: history.first_token_ns for at, history in enumerate(self.all)}
        known = {at: ns for at, ns in waits.items() if ns is not None}
        return sorted(known, key=lambda at: -known[at])

    def _refusals(self, reason: str) -> tuple[Array, Array]:
        times_ns = np.array([*(at_ns for _, at_ns in self._refused), self.run.length_ns])
        own = np.array([name == reason for name, _ in self._refused], bool)
        return times_ns[:-1][own], times_ns[1:][own]

    def delay(self, history: History) -> Delay:
        run = self.run

        def during(phase: Phase, spans: tuple[Array, Array] | None = None) -> int:
            starts_ns, ends_ns = np.clip(history.spans(phase), *history.wait_ns)
            if spans:
                starts_ns, ends_ns = time_before(*spans, starts_ns), time_before(*spans, ends_ns)
            return int((ends_ns - starts_ns).sum())

        no_slot, no_pages = (during(Phase.QUEUED, self._refusals(why)) for why in _REFUSALS)
        prompts, decoding = (
            during(Phase.WAITING, (run.start_ns[own], run.end_ns[own]))
            for own in (run.prompts > 0, run.prompts == 0)
        )
        return Delay(
            no_slot=no_slot,
            no_pages=no_pages,
            queued=during(Phase.QUEUED) - no_slot - no_pages,
            other_prompts=prompts,
            other_decoding=decoding,
            no_step=during(Phase.WAITING) - prompts - decoding,
            own_prompt=during(Phase.PROMPT),
            preempted=during(Phase.PREEMPTED),
        )
