"""The case that is tuned for, and the programs that a schedule would run in it."""

from dataclasses import dataclass, field

from mpkspec.emit.source import KernelSource, emit_source
from mpkspec.ir.bucket import DECODE, LONG
from mpkspec.ir.gpu import Gpu
from mpkspec.ir.program import Program
from mpkspec.lower.pipeline import Lowered
from mpkspec.lower.schedule.defaults import default_tuning
from mpkspec.schema import limits
from mpkspec.schema.tuning import Tuning

PACING = ("tiles_in_flight", "prefetch_tiles", "prefetch_gap_cycles")  # these need no new kernel


@dataclass(frozen=True)
class Case:
    prompt_tokens: int = 192
    new_tokens: int = 128

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.new_tokens

    @property
    def timed(self) -> range:
        """The positions of the steps between the first new token and the last."""
        return range(self.prompt_tokens, self.length - 1)

    def __str__(self) -> str:
        return f"{self.prompt_tokens:,} + {self.new_tokens:,} tokens"


@dataclass(frozen=True, eq=False)
class Stretch:
    """The timed steps that one bucket takes. There are none if it only gives the first token."""

    positions: range
    program: Program
    source: KernelSource


def paced_like(tuning: Tuning, other: Tuning) -> Tuning:
    return tuning.but(**{name: getattr(other, name) for name in PACING})


def changes(tuning: Tuning, base: Tuning) -> dict[str, int | str | None]:
    return {name: value for name, value in tuning if value != getattr(base, name)}


@dataclass
class Space:
    """The schedules of one model on one GPU. `lowered` has the spec's present one."""

    lowered: Lowered
    gpu: Gpu
    sms: int
    case: Case
    _stretches: dict[Tuning, list[Stretch]] = field(default_factory=dict, init=False)

    @property
    def present(self) -> Tuning:
        return self.lowered.tuning

    @property
    def defaults(self) -> Tuning:
        """With the spec's own choices where this case would never meet them."""
        defaults = default_tuning(self.lowered.plan).but()
        for name in ("long_from", "attention_parts"):
            kept = defaults.but(**{name: getattr(self.present, name)})
            if self.identity(kept) == self.identity(defaults) and (
                name == "long_from" or self._switch(kept) < self.case.prompt_tokens
            ):
                defaults = kept
        return defaults

    def _switch(self, tuning: Tuning) -> int:
        """The position from which `long` steps take over."""
        buckets = self.lowered.tuned(tuning).buckets(self.sms)
        return next((bucket.long_from for bucket in buckets if bucket.name == LONG), limits.SIZE)

    def stretches(self, tuning: Tuning) -> list[Stretch]:
        """The same objects for schedules that differ only in pacing."""
        if (key := paced_like(tuning, self.present)) not in self._stretches:
            lowered, switch, timed = self.lowered.tuned(key), self._switch(key), self.case.timed
            spans = {}
            if switch >= timed.start:
                spans[DECODE] = range(timed.start, min(switch, timed.stop))
            if switch < timed.stop:
                spans[LONG] = range(max(switch, timed.start), timed.stop)
            programs = [lowered.program(b) for b in lowered.buckets(self.sms) if b.name in spans]
            self._stretches[key] = [
                Stretch(spans[p.bucket.name], p, emit_source(p, self.gpu)) for p in programs
            ]
        return self._stretches[key]

    def identity(self, tuning: Tuning) -> tuple[object, ...]:
        """Equal for schedules that would run the same code in the same way."""
        code = ((s.positions, s.source.listing.text) for s in self.stretches(tuning))
        return (*code, *(getattr(tuning, name) for name in PACING))

    def ring_slots(self, tuning: Tuning) -> int:
        return min(stretch.source.resources.ring_slots for stretch in self.stretches(tuning))

    def other_buckets(self, tuning: Tuning) -> list[Tuning]:
        """With the whole case in one bucket, for each bucket that does not have it now."""
        switch, timed = self._switch(tuning), self.case.timed
        moves = [max(1, timed.start - 1)] * (switch > timed.start)
        moves += [min(self.case.length, limits.SIZE)] * (switch < timed.stop)
        return [tuning.but(long_from=position) for position in moves]
