"""What an executor is asked to do."""

from dataclasses import dataclass, field

from mpkspec.errors import RunError
from mpkspec.ir.sampling import Sampling
from mpkspec.ir.values import Array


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


class NanError(RunError):
    def __init__(self, position: int) -> None:
        super().__init__(
            f"the logits for the token at position {position} are NaN; "
            "the weights may hold a NaN, or a step of the spec may overflow or divide by zero"
        )
