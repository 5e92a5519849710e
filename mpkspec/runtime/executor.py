"""What the GPU and the NumPy executors have in common."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass

from mpkspec.checkpoint.weights import Weights
from mpkspec.emit.source import KernelSource
from mpkspec.errors import InputError, RunError, format_bytes
from mpkspec.ir.gpu import Pacing
from mpkspec.ir.program import Program
from mpkspec.ir.values import Array
from mpkspec.trace.record import RecordedKernel, Recorder


@dataclass(frozen=True)
class Request:
    prompt: Array
    new_tokens: int  # at most
    stop_tokens: frozenset[int] = frozenset()

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.new_tokens


class Executor(ABC):
    device: str  # "cuda" or "cpu"
    device_name: str
    programs: dict[str, Program]  # by kind of step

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

    def program_for(self, pending: int) -> Program:
        return self.programs["prefill" if pending > 1 else "decode"]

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
