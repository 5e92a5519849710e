"""What the GPU and the NumPy executors have in common."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from mpkspec.emit.source import KernelSource
from mpkspec.errors import InputError, format_bytes
from mpkspec.ir.program import LONG, Program, StepKind
from mpkspec.ir.spread import spread
from mpkspec.ir.values import Array
from mpkspec.lower.pipeline import Lowered
from mpkspec.engine.scheduler import Batch, pages_for, teacher_force_rows
from mpkspec.engine.request import Request
from mpkspec.schema import limits
from mpkspec.trace.record import RecordedKernel, Recorder

if TYPE_CHECKING:  # the debugger reads no weights, and importing ml_dtypes takes half a second
    from mpkspec.checkpoint.weights import Weights


class Executor(ABC):
    device: str  # "cuda" or "cpu"
    device_name: str

    def __init__(self, lowered: Lowered, kinds: Iterable[StepKind]) -> None:
        self.lowered, self.kinds = lowered, {kind.name: kind for kind in kinds}
        self._programs: dict[str, Program] = {}
        self.in_cache: Array = np.zeros(0, np.int64)  # the tokens whose KV the last call left

    def program(self, kind: str) -> Program:
        if kind not in self._programs:
            self._programs[kind] = self.lowered.program(self.kinds[kind])
        return self._programs[kind]

    def reusable(self, prompt: Array) -> int:
        """How much of the prompt is in the cache. The last token always runs, for its logits."""
        most = min(len(self.in_cache), len(prompt) - 1)
        return int(np.argmin([*(self.in_cache[:most] == prompt[:most]), False]))

    @abstractmethod
    def load(self, weights: "Weights") -> None: ...

    def prepare_for(self, request: Request) -> Request:
        """Compiles what it needs, so that no timing includes that. Gives the request to run."""
        return request

    @abstractmethod
    def generate(self, request: Request, recorder: Recorder | None) -> Generator[int, None, None]:
        """Yields each token as it is chosen. Closing the generator cancels the rest."""

    @abstractmethod
    def open_batch(
        self, requests: Sequence[Request], rows: int, recorder: Recorder | None
    ) -> Batch: ...

    @abstractmethod
    def force_sequence(self, tokens: Array, kind: str, after: int) -> tuple[Array, Array]: ...

    def teacher_force(self, tokens: Array, kind: str, after: int = 0) -> tuple[Array, Array]:
        """Logits [tokens, vocabulary] and experts [tokens, choices], from one kind of step.

        The first `after` tokens go through wide steps instead, and have neither.
        """
        if self.kinds[kind].rows_are != "batch":
            return self.force_sequence(tokens, kind, after)
        rows, requests = self.kinds[kind].rows, [Request(tokens[:0], len(tokens))]
        if (batch := self.open_batch(requests * rows, rows, None)).pages < rows * pages_for(
            *requests
        ):
            batch.close()
            raise InputError(f"{rows} rows of {len(tokens):,} tokens do not fit in memory")
        return teacher_force_rows(batch, tokens)

    def logits(self, tokens: Array, kind: str) -> Array:
        return self.teacher_force(tokens, kind)[0]

    @abstractmethod
    def recorder(self) -> Recorder: ...

    @abstractmethod
    def close(self) -> None: ...

    @property
    def long_from(self) -> int:
        """The position from which `long` steps take over from decode steps."""
        return self.kinds[LONG].long_from if LONG in self.kinds else limits.SIZE

    def kind_at(self, position: int, pending: int) -> str:
        return "prefill" if pending > 1 else LONG if position >= self.long_from else "decode"

    def batch_kind(self, rows: int) -> str:
        return next(k.name for k in self.kinds.values() if k.rows_are == "batch" and k.rows >= rows)

    def require_memory(self, what: str, needed: int, free: int | None) -> None:
        if free is not None and needed > free:
            each = " for each rank" * (self.device == "cuda" and self.lowered.plan.ranks > 1)
            raise InputError(
                f"{what} would take {format_bytes(needed)}{each}, "
                f"but {self.device_name} has {format_bytes(free)} free{each}"
            )


def describe_kernel(program: Program, source: KernelSource) -> RecordedKernel:
    return RecordedKernel(spread(program), source.listing, source.ring_slots)
