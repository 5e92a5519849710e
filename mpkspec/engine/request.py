"""What the engine is asked to do, and where each request stands."""

from dataclasses import dataclass, field

from mpkspec.errors import RunError
from mpkspec.ir.sampling import Sampling
from mpkspec.ir.values import Array


@dataclass(frozen=True)
class Logits:
    """Asks for a prompt's logits in place of new tokens."""

    first: int  # the position from which they are wanted
    rows: int  # of those, the most in one step
    bucket: str  # the smallest to run them in


@dataclass(frozen=True)
class Request:
    prompt: Array
    new_tokens: int  # at most
    stop_tokens: frozenset[int] = frozenset()
    sampling: Sampling = field(default_factory=Sampling)
    logits: Logits | None = None
    keeps_pages: bool = False  # once it ends, for as long as nothing else needs them
    continues: "Sequence | None" = None  # one that kept its pages, and may share a beginning

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.new_tokens

    @property
    def cached_tokens(self) -> int:
        """The most that it can have in the cache. The last new token takes no step."""
        return self.max_length - (not self.logits)


class NanError(RunError):
    def __init__(self, position: int) -> None:
        super().__init__(
            f"the logits for the token at position {position} are NaN; "
            "the weights may hold a NaN, or a step of the spec may overflow or divide by zero"
        )


class Sequence:
    """Only the thread that drives the engine changes it. Any may read it, or cancel it."""

    def __init__(self, number: int, request: Request) -> None:
        self.number, self.request = number, request
        self.tokens: list[int] = request.prompt.tolist()  # and then the new ones
        self.began_s = 0.0  # these times are by time.perf_counter
        self.times_s: list[float] = []  # of each new token
        self.logits: list[Array] = []  # step by step, where the request asks for them
        self.experts: list[Array] = []
        self.logits_end = request.logits.first if request.logits else 0  # the position after them
        self.reused_tokens = 0
        self.error: Exception | None = None
        self.has_ended = False
        self.is_cancelled = False

        # What follows is the scheduler's own.
        self.cached_tokens = request.cached_tokens
        self.slot: int | None = None  # on the device
        self.is_on_device = False  # or else its next command must admit it
        self.planned = 0  # tokens whose rows have been ordered
        self.cached = 0  # and whose steps are known to have run
        self.awaited = 0  # tokens that ordered steps will choose
        self.commands = 0  # unfinished ones that have an order for it

    def cancel(self) -> None:
        """Safe from any thread, a signal handler or the garbage collector."""
        self.is_cancelled = True

    @property
    def rows_left(self) -> int:
        """That could be ordered now: what is left of the prompt, or the one token that is next."""
        if self.has_ended or self.planned == self.cached_tokens:
            return 0
        return len(self.tokens) + self.awaited - self.planned

    @property
    def next_logits(self) -> int:
        """The first position whose logits have yet to be ordered."""
        return max(self.planned, self.logits_end)

    @property
    def most_reused(self) -> int:
        """The tokens that need no step if they are cached. The rest are run for their logits."""
        return self.logits_end if self.request.logits else len(self.tokens) - 1

    @property
    def is_complete(self) -> bool:
        request = self.request
        if request.logits:
            return self.logits_end == len(self.tokens)
        has_new = len(self.tokens) > len(request.prompt)
        return has_new and (
            len(self.tokens) > self.cached_tokens or self.tokens[-1] in request.stop_tokens
        )

    def mend(self) -> None:
        """Drops the half of a step's results that an interruption may have left."""
        del self.times_s[len(self.tokens) - len(self.request.prompt) :]
        del self.experts[len(self.logits) :]
        if self.request.logits:
            self.logits_end = self.request.logits.first + sum(map(len, self.logits))
