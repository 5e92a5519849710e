"""What the engine needs of a device. CUDA and NumPy read the same commands and tables behind it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from mpkspec.device.commands import Command, Order, Rings, StepResult
from mpkspec.device.sampling_rings import LogprobRing, MaskRing
from mpkspec.errors import InputError, format_bytes
from mpkspec.ir.bucket import LONG, Bucket, choose_bucket
from mpkspec.ir.program import Program
from mpkspec.ir.step_tables import HAS_MASK, RETURNS_LOGPROBS, TOKEN_DROPPED, TOP_SHIFT
from mpkspec.ir.values import Array
from mpkspec.lower.pipeline import Lowered
from mpkspec.lower.schedule.defaults import most_thin_rows
from mpkspec.schema import limits
from mpkspec.trace.record import Recorder

if TYPE_CHECKING:  # the debugger reads no weights, and importing ml_dtypes takes half a second
    from mpkspec.checkpoint.weights import Weights


def chunks_of(orders: Iterable[Order], step: int) -> Array:
    """For the trace: the request, position, rows and outputs of each, in a step of its command."""
    return np.array([(o.request, o.position + step, o.rows, o.outputs) for o in orders], np.int64)


class Backend(ABC):
    """One thread calls it at a time. Without work the device stops. It waits only for masks."""

    device: str  # "cuda" or "cpu"
    device_name: str
    rates: tuple[float, float]  # roughly, for a rank: the bytes and the FLOPs of a second
    page_bytes: int  # on a rank

    def __init__(
        self,
        lowered: Lowered,
        sms: int,
        cache_bytes: int | None,
        allocate: Callable[[int, Any], Array],
    ) -> None:
        """`cache_bytes` limits the pages of a rank. `allocate` gives memory for the rings."""
        self.lowered, self.cache_bytes = lowered, cache_bytes
        self.buckets = {bucket.name: bucket for bucket in lowered.buckets(sms)}
        self.rings = Rings(lowered.plan.page_groups, allocate)
        self.vocabulary, self._allocate = lowered.graph.logits.size, allocate
        self._most_thin_rows = most_thin_rows(lowered.plan)
        self.recorder: Recorder | None = None
        self._programs: dict[str, Program] = {}

    def program(self, bucket: str) -> Program:
        if bucket not in self._programs:
            self._programs[bucket] = self.lowered.program(self.buckets[bucket])
        return self._programs[bucket]

    @property
    def most_rows(self) -> int:
        return max(bucket.rows for bucket in self.buckets.values() if not bucket.verifies)

    @property
    def long_from(self) -> int:
        """The position from which a single row runs in the `long` bucket."""
        return self.buckets[LONG].long_from if LONG in self.buckets else limits.SIZE

    @property
    def most_round_rows(self) -> int:
        return max((bucket.rows for bucket in self.buckets.values() if bucket.verifies), default=0)

    def bucket_for(self, rows: int, position: int = 0) -> Bucket:
        return self._choose(rows, position, is_round=False)

    def round_bucket(self, rows: int) -> Bucket:
        return self._choose(rows, 0, is_round=True)

    def _choose(self, rows: int, position: int, is_round: bool) -> Bucket:
        return choose_bucket(
            self.buckets,
            rows,
            position,
            is_round=is_round,
            most_thin_rows=self._most_thin_rows,
            has_draft_model=self.lowered.has_draft_model,
        )

    def buckets_within(self, context: int) -> list[str]:
        """Those that sequences of up to so many tokens can reach."""
        return [name for name, bucket in self.buckets.items() if bucket.long_from < context]

    def activate(self) -> None:  # noqa: B027
        """Called by each thread that takes the backend over."""

    def anticipate(self, *buckets: str) -> None:  # noqa: B027
        """Starts to ready these, which may go on while the weights load."""

    @abstractmethod
    def load(self, weights: "Weights", of_drafter: "Weights | None" = None) -> None:
        """A drafter's tensors come from `of_drafter`, if it is given."""

    @abstractmethod
    def prepare(self, *buckets: str, logits: bool = False) -> None:
        """Readies these side by side, and with `logits` the room to return them.

        A command may name any other, which is then readied first.
        """

    def prepare_options(self, options: int) -> None:
        """Allocates what orders with these options need, but for the logits that they return."""
        if options & HAS_MASK and not self.rings.masks:
            self.rings.masks = MaskRing(self.vocabulary, self._allocate)
        if options & RETURNS_LOGPROBS and not self.rings.logprobs:
            self.rings.logprobs = LogprobRing(self._allocate)

    @abstractmethod
    def close(self) -> None: ...

    # ---- Pages

    @abstractmethod
    def _pages_that_fit(self) -> int:
        """Those that the pool has, and those that free memory would hold."""

    def most_pages(self) -> int:
        if self.cache_bytes is None or not self.page_bytes:
            return self._pages_that_fit()
        return min(self._pages_that_fit(), self.cache_bytes // self.page_bytes)

    @abstractmethod
    def reserve(self, pages: int, tokens: int) -> int:
        """Grows the pool to at least `pages`, and each page table to `tokens`. Gives its pages."""

    @abstractmethod
    def copy_pages(self, targets: list[int], sources: list[int]) -> None:
        """No command may be unfinished."""

    def describe_room(self, free: str) -> str:
        each = " for each rank" * (self.device == "cuda" and self.lowered.plan.ranks > 1)
        if self.most_pages() < self._pages_that_fit():
            return f"`--cache-gb` allows {free}{each}"
        return f"{self.device_name} has {free} free{each}"

    def require_memory(self, what: str, needed: int, free: int | None) -> None:
        if free is not None and needed > free:
            each = " for each rank" * (self.device == "cuda" and self.lowered.plan.ranks > 1)
            raise InputError(
                f"{what} would take {format_bytes(needed)}{each}, "
                f"but {self.device_name} has {format_bytes(free)} free{each}"
            )

    # ---- Rounds. No command may be unfinished.

    @abstractmethod
    def write_history(self, slot: int, tokens: list[int]) -> None:
        """All that a sequence has, for the `ngram` drafter."""

    @abstractmethod
    def force_tokens(self, count: int) -> None:
        """For a benchmark: each round gives so many, whatever its drafts. 0 ends that."""

    # ---- Steps

    @abstractmethod
    def submit(self, command: Command) -> None:
        """Returns at once."""

    @abstractmethod
    def _make_progress(self) -> None:
        """Runs a step, or waits a moment for one. Raises the error of a step that has failed."""

    @abstractmethod
    def _returned(self, result: StepResult, rows: int, outputs: int) -> tuple[Array, Array]:
        """The step's logits [outputs, vocabulary], and its experts [rows, choices]."""

    @abstractmethod
    def _count_step(self, bucket: str) -> None:
        """The results of that bucket's next step have been read."""

    @staticmethod
    def _read_logprobs(ring: LogprobRing, result: StepResult, ran: list[Order]) -> None:
        first = 0
        for order in ran:
            if order.options & RETURNS_LOGPROBS:
                outputs, top = slice(first, first + order.outputs), order.options >> TOP_SHIFT
                result.logprobs[order.slot] = ring.read(result.command, result.step, outputs, top)
            first += order.outputs

    def next_result(self) -> StepResult | None:
        """Of the oldest unfinished command, if its next step has ended. It may wait a moment."""
        if not (result := self.rings.read()):
            self._make_progress()
            return None
        ran = [o for o, t in zip(result.orders, result.tokens, strict=True) if t != TOKEN_DROPPED]
        if any(order.returns_logits for order in ran):
            ends = np.cumsum([order.rows for order in ran])
            result.logits, experts = self._returned(result, ends[-1], sum(o.outputs for o in ran))
            result.experts = dict(
                zip((o.slot for o in ran), np.split(experts, ends[:-1]), strict=True)
            )
        if self.rings.logprobs:
            self._read_logprobs(self.rings.logprobs, result, ran)
        if ran:
            if self.recorder:
                self.recorder.count_step(result.bucket, chunks_of(ran, result.step))
                for order in ran if result.runs else ():
                    self.rings.move_back(order.slot, order.rows - len(result.runs[order.slot]))
            self._count_step(result.bucket)
        return result

    @abstractmethod
    def reset(self) -> None:
        """Abandons the unfinished commands. The sequences on the device then count for nothing."""

    # ---- Traces. No command may be unfinished.

    @abstractmethod
    def start_trace(self) -> Recorder: ...

    @abstractmethod
    def stop_trace(self) -> None:
        """Leaves all the steps since the start in the recorder."""
