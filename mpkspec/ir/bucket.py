"""Buckets of rows. A kernel is compiled for each, and what its rows mean is data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mpkspec.ir.layout import MAX_SEQUENCES, THIN_ROWS, round_up
from mpkspec.ir.values import RowSet
from mpkspec.schema.tuning import Tuning

DECODE = "decode"  # one row
LONG = "long"  # one row, with attention divided for a long context
MANY_ROWS = {"rows32": THIN_ROWS, "rows128": 128, "rows2048": 2048}
MOST_ROWS = max(MANY_ROWS.values())
ROUNDS = {"round32": THIN_ROWS, "round128": 128}  # these draft tokens and verify them
BUCKET_NAMES = (DECODE, LONG, *MANY_ROWS, *ROUNDS)  # a command has the number of one

# The names of the first release's kinds of step, and the bucket that each selects.
ALIASES = {"batch8": "rows32", "batch32": "rows32", "prefill": "rows128", "wide": "rows2048"}


def bucket_named(name: str) -> str:
    return ALIASES.get(name, name)


class Pacing(NamedTuple):
    """How hard an SM's loader drives the memory. These are arguments of a launch."""

    tiles_in_flight: int
    prefetch_tiles: int
    prefetch_gap_cycles: int


_PACING = {
    THIN_ROWS: Pacing(4, 16, 1500),
    128: Pacing(4, 0, 1500),  # prefetching slowed both dense models and experts
    2048: Pacing(5, 12, 1500),
}


@dataclass(frozen=True)
class Bucket:
    name: str
    rows: int  # the most in a step
    sms: int
    long_from: int = 0  # the context from which a bucket that splits its attention takes over
    tuning: Tuning = field(default_factory=Tuning)

    @property
    def verifies(self) -> bool:
        """Whether its steps are rounds: a chunk is a last token and drafts, all of them outputs."""
        return self.name in ROUNDS

    @property
    def chunks(self) -> int:
        """The most sequences in a step, and the most outputs."""
        return min(self.rows, MAX_SEQUENCES)

    @property
    def polls(self) -> bool:
        """Whether tasks wait on their inputs themselves, in place of counters."""
        return self.rows == 1 and self.tuning.handoff == "data"

    def capacity(self, rows: RowSet) -> int:
        """The most rows that a value can have."""
        if rows.kind == "pairs":  # each expert's begin at a multiple of 8
            pairs = self.rows * rows.top
            return round_up(pairs + 7 * min(pairs, rows.experts), 8)
        return {"step": self.rows, "outputs": self.chunks, "fixed": rows.count}[rows.kind]

    def pacing(self, tuning: Tuning, ring_slots: int) -> Pacing:
        """`tuning` is for one row, whose hand-offs differ too much from those of many."""
        own = _PACING.get(self.rows) or Pacing(*(getattr(tuning, key) for key in Pacing._fields))
        return own._replace(tiles_in_flight=min(own.tiles_in_flight, ring_slots))


def choose_bucket(
    buckets: Mapping[str, Bucket],
    rows: int,
    position: int,
    *,
    is_round: bool,
    most_thin_rows: int,
    has_draft_model: bool,
) -> Bucket:
    """The fastest that holds a step of so many rows, or else the largest.

    `position` matters only for a single row. The buckets of one row cannot run a draft model.
    """
    if not is_round:
        if rows <= 1 and not has_draft_model:
            is_long = LONG in buckets and position >= buckets[LONG].long_from
            return buckets[LONG if is_long else DECODE]
        rows = max(rows, 2 if rows <= most_thin_rows else THIN_ROWS + 1)
    by_size = sorted((b for b in buckets.values() if b.verifies == is_round), key=lambda b: b.rows)
    return next((bucket for bucket in by_size if bucket.rows >= rows), by_size[-1])
