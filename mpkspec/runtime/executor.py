"""What the GPU and the NumPy executors have in common."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass, field

import numpy as np

from mpkspec.checkpoint.weights import Weights
from mpkspec.emit.source import KernelSource
from mpkspec.errors import InputError, RunError, format_bytes
from mpkspec.ir.gpu import Pacing
from mpkspec.ir.program import LONG, Program
from mpkspec.ir.sampling import Sampling
from mpkspec.ir.values import Array
from mpkspec.schema import limits
from mpkspec.trace.record import RecordedKernel, Recorder


@dataclass(frozen=True)
class Request:
    prompt: Array
    new_tokens: int  # at most
    stop_tokens: frozenset[int] = frozenset()
    sampling: Sampling = field(default_factory=Sampling)
    cached: int = 0  # tokens of the prompt whose keys and values to keep; at most `reusable` says

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.new_tokens


class Executor(ABC):
    device: str  # "cuda" or "cpu"
    device_name: str
    programs: dict[str, Program]  # by kind of step
    in_cache: Array = np.zeros(0, np.int64)  # the tokens whose keys and values the last call left

    def reusable(self, prompt: Array) -> int:
        """How much of the prompt is in the cache. The last token always runs, for its logits."""
        most = min(len(self.in_cache), len(prompt) - 1)
        return int(np.argmin([*(self.in_cache[:most] == prompt[:most]), False]))

    @abstractmethod
    def load(self, weights: Weights) -> None: ...

    @abstractmethod
    def generate(self, request: Request, recorder: Recorder | None) -> Generator[int, None, None]:
        """Yields each token as it is chosen. Closing the generator cancels the rest."""

    @abstractmethod
    def teacher_force(self, tokens: Array, kind: str) -> tuple[Array, Array]:
        """Logits [tokens, vocabulary] and experts [tokens, choices], from one kind of step."""

    def logits(self, tokens: Array, kind: str) -> Array:
        return self.teacher_force(tokens, kind)[0]

    @abstractmethod
    def recorder(self) -> Recorder: ...

    @abstractmethod
    def close(self) -> None: ...

    @property
    def long_from(self) -> int:
        """The position from which decode steps split their attention."""
        return self.programs[LONG].kind.long_from if LONG in self.programs else limits.SIZE

    def kinds_for(self, request: Request) -> list[str]:
        """Those that it may need. The last new token takes no step."""
        return ["decode", "prefill", *[LONG] * (request.max_length - 2 >= self.long_from)]

    def program_for(self, position: int, pending: int) -> Program:
        if pending > 1:
            return self.programs["prefill"]
        return self.programs[LONG if position >= self.long_from else "decode"]

    def require_memory(self, what: str, needed: int, free: int | None) -> None:
        if free is not None and needed > free:
            raise InputError(
                f"{what} would take {format_bytes(needed)}, "
                f"but {self.device_name} has {format_bytes(free)} free"
            )


def describe_kernel(program: Program, source: KernelSource) -> RecordedKernel:
    pacing = Pacing.suited_to(program.plan.weight_bytes)
    return RecordedKernel(program, source.listing, source.ring_slots, pacing)


def nan_logits(position: int) -> RunError:
    return RunError(
        f"the logits for the token at position {position} are NaN; "
        "the weights may hold a NaN, or a step of the spec may overflow or divide by zero"
    )
