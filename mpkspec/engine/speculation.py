"""Decides who drafts in the next step, and how many tokens. No decision reads a clock.

A round costs more than a plain step. So a sequence whose drafts keep failing rests for a while,
and a round has only as many rows as are expected to pay for their time.
"""

import logging
from array import array
from dataclasses import dataclass, field
from statistics import fmean
from weakref import WeakKeyDictionary

from mpkspec.device.backend import Backend
from mpkspec.engine.costs import RoundCosts
from mpkspec.engine.request import Sequence
from mpkspec.ir.drafting import HISTORY_TOKENS

PLAIN_STEPS = 4  # the most in a command, so that drafting can soon begin again
_LEAST_GAIN = 1.08  # in tokens a second, for which a round takes the place of a plain step
_FIRST_RATE = 0.8  # at which a new sequence's drafts are taken to be accepted
_DECAY = 0.85  # of the evidence, with each round
_SHORTEST_REST, _LONGEST_REST = 8, 128  # in tokens
_PROMISING_TOKENS = 3  # the last so many must have come before, for a lookup to begin

log = logging.getLogger("mpkspec")


@dataclass
class _Record:
    """How one sequence's drafts have fared of late."""

    accepted: float
    rejected: float  # counts only the first of a round
    rests_until: int = 0  # it has so many tokens
    next_rest: int = _SHORTEST_REST
    is_drafting: bool = False  # in its latest order
    has_history: bool = False  # on the device, and up to date
    searched: "array[int]" = field(default_factory=lambda: array("I"))

    @property
    def rate(self) -> float:
        """The chance that a draft is accepted, if those before it are."""
        return self.accepted / (self.accepted + self.rejected)

    def has_match(self, tokens: list[int]) -> bool:
        self.searched.extend(tokens[len(self.searched) :])
        data, size = self.searched[-HISTORY_TOKENS:].tobytes(), self.searched.itemsize
        return data.rfind(data[-_PROMISING_TOKENS * size :], 0, -size) >= 0


@dataclass
class Totals:
    """Of all sequences, in the rounds in which they drafted."""

    rounds: int = 0
    drafted: int = 0
    accepted: int = 0


class Speculation:
    def __init__(self, backend: Backend) -> None:
        lowered, drafter = backend.lowered, backend.lowered.drafter
        assert drafter
        self._backend, self._drafter = backend, drafter
        graph, on_cpu = lowered.plan.graph.source, backend.device == "cpu"
        self._costs = RoundCosts(graph, lowered.draft_passes(), backend.rates, on_cpu)
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()
        self.totals = Totals()
        self.adapts = True  # or else every round has all the drafts that fit, as for a measurement
        rates = (percent / 100 for percent in range(15, 100, 5))
        self._least_rate = next((rate for rate in rates if self._best_drafts(1, 1, rate, 0)), 1)
        if self._least_rate == 1:
            log.warning(
                "%s costs more than it can save here, so it will not draft%s",
                drafter.name,
                "; it still slows every step, so leave it out" if drafter.model else "",
            )

    def _record(self, sequence: Sequence) -> _Record:
        if sequence not in self._records:
            rate = max(_FIRST_RATE, self._least_rate)
            self._records[sequence] = _Record(rate, 1 - rate)
        return self._records[sequence]

    def _most_drafts(self, sequences: int, drafting: int) -> int:
        return min(self._drafter.tokens, (self._backend.most_round_rows - sequences) // drafting)

    def _best_drafts(self, sequences: int, drafting: int, rate: float, context: int) -> int:
        """For each of those that draft. `context` counts the tokens of all."""
        best, tokens = 0, float(sequences)
        best_speed = _LEAST_GAIN * sequences / self._costs.step_s(sequences, context)
        for drafts in range(1, self._most_drafts(sequences, drafting) + 1):
            tokens += drafting * rate**drafts
            rows = sequences + drafting * drafts
            if (speed := tokens / self._costs.round_s(sequences, rows, context)) > best_speed:
                best, best_speed = drafts, speed
        return best

    def _may_draft(self, sequence: Sequence) -> bool:
        """A grammar's mask for a draft would need the host, which does not see drafts."""
        request = sequence.request
        is_midway = len(request.prompt) <= sequence.planned < sequence.cached_tokens - 1
        if request.grammar is not None or not is_midway:
            return False
        if not self.adapts:
            return True
        record = self._record(sequence)
        if len(sequence.tokens) < record.rests_until or self._least_rate == 1:
            return False
        return bool(self._drafter.model) or record.is_drafting or record.has_match(sequence.tokens)

    def rows(self, decoding: list[Sequence]) -> dict[Sequence, int]:
        """Of each in the next round. Empty where a plain step would be better."""
        if len(decoding) >= self._backend.most_round_rows:
            return {}
        if not (drafting := set(filter(self._may_draft, decoding))):
            return {}
        drafts = self._most_drafts(len(decoding), len(drafting))
        if self.adapts:
            rate = fmean(self._record(sequence).rate for sequence in drafting)
            context = sum(sequence.planned for sequence in decoding)
            drafts = self._best_drafts(len(decoding), len(drafting), rate, context)
        if not drafts:
            return {}
        return {s: min(1 + drafts * (s in drafting), s.cached_tokens - s.planned) for s in decoding}

    def lacks_history(self, rows: dict[Sequence, int]) -> bool:
        """For a lookup. Only rounds keep it up to date."""
        if self._drafter.model:
            return False
        drafting = (sequence for sequence, own in rows.items() if own > 1)
        return not all(s.is_on_device and self._record(s).has_history for s in drafting)

    def send_histories(self, sequences: list[Sequence]) -> None:
        """No command may be unfinished."""
        for sequence in sequences:
            assert sequence.slot is not None
            self._backend.write_history(sequence.slot, sequence.tokens)
            self._record(sequence).has_history = True

    def note_order(self, sequence: Sequence, rows: int, is_round: bool) -> None:
        record = self._record(sequence)
        record.is_drafting = is_round and rows > 1
        record.has_history &= is_round and sequence.is_on_device

    def note_round(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        totals, record = self.totals, self._record(sequence)
        totals.rounds += 1
        totals.drafted += drafted
        totals.accepted += accepted
        is_resting = len(sequence.tokens) < record.rests_until
        if is_resting and not accepted:  # the round was ordered before the rest began
            return
        record.accepted = _DECAY * record.accepted + accepted
        record.rejected = _DECAY * record.rejected + (accepted < drafted)
        if record.rate >= max(_FIRST_RATE, self._least_rate):
            record.next_rest, record.rests_until = _SHORTEST_REST, 0
        elif record.rate < self._least_rate:
            record.rests_until = len(sequence.tokens) + record.next_rest
            record.next_rest = min(2 * record.next_rest, _LONGEST_REST)
            record.accepted = min(self._least_rate + 0.1, 1)  # enough for one more try
            record.rejected = 1 - record.accepted
