"""What the engine is asked to do, and where each request stands."""

from dataclasses import dataclass, field
from typing import Protocol

from mpkspec.errors import RunError
from mpkspec.ir import step_tables
from mpkspec.ir.sampling import MOST_BIASES, TOP_LOGPROBS, Logprob, Sampling
from mpkspec.ir.values import Array


class Grammar(Protocol):
    """Limits one request's new tokens. Anything that it raises ends that request alone.

    Whichever thread drives the engine calls it, while the device waits.
    """

    def allowed(self) -> Array | None:
        """The tokens that may come next, or None while any may. It can be asked more than once.

        Token `t` is bit `t % 32` of word `t // 32`, in int32s or uint32s. No token past the last
        word is allowed. A finished grammar allows the request's stop tokens.
        """

    def accept(self, token: int) -> None:
        """Gets each new token once and in order, except the request's last."""


@dataclass(frozen=True)
class Logits:
    """Asks for a prompt's logits in place of new tokens."""

    first: int  # the position from which they are wanted
    rows: int  # of those, the most in one step
    bucket: str  # the smallest to run them in


@dataclass(frozen=True, eq=False)
class PartialPage:
    """The last page of a turn. This object is its key in the prefix cache."""

    index: int
    before: list[bytes]  # the key of the page before it, if there is one
    tokens: list[int]


@dataclass(eq=False)
class Turns:
    """What the requests of one conversation have in common. The engine fills it in."""

    partial_page: PartialPage | None = None


@dataclass(frozen=True)
class Request:
    prompt: Array
    new_tokens: int  # at most
    stop_tokens: frozenset[int] = frozenset()
    sampling: Sampling = field(default_factory=Sampling)
    logits: Logits | None = None
    shares_prefix: bool = False  # it takes whole pages from the prefix cache, and adds its own
    conversation: Turns | None = None  # with that, it also takes the last turn's partial page
    grammar: Grammar | None = None  # its own: no other request may have the same object
    logprobs: int | None = None  # fills `Sequence.logprobs`, with so many top tokens (0 to 20)
    scores_from: int | None = None  # fills `Sequence.scores` from this position, which is 1 or more

    def problem(self, vocabulary: int) -> str | None:
        """Why a device could not run it."""
        biased = [token for token, _ in self.sampling.logit_bias]
        if len(biased) > MOST_BIASES:
            return f"logit_bias takes at most {MOST_BIASES:,} tokens, not {len(biased):,}"
        if outside := [token for token in biased if not 0 <= token < vocabulary]:
            return f"logit_bias names token {outside[0]}, but the model has {vocabulary:,} tokens"
        if not 0 <= (self.logprobs or 0) <= TOP_LOGPROBS:
            return f"logprobs takes from 0 to {TOP_LOGPROBS} top tokens, not {self.logprobs}"
        if self.scores_from is not None and self.scores_from < 1:
            return "a prompt's first token has no log-probability"
        return None

    @property
    def forced(self) -> range:
        """The positions whose logits are returned or scored, and not sampled from."""
        if self.logits:
            return range(self.logits.first, len(self.prompt))
        if self.scores_from is not None and self.scores_from < len(self.prompt):
            return range(self.scores_from - 1, len(self.prompt) - 1)
        return range(0)

    def options(self, vocabulary: int) -> tuple[int, int]:
        """Of its orders whose outputs are sampled, and of those at forced positions."""
        if self.logits:
            return 0, step_tables.RETURNS_LOGITS
        top = min(self.logprobs or 0, vocabulary)
        logprobs = step_tables.RETURNS_LOGPROBS | top << step_tables.TOP_SHIFT
        sampled = (
            logprobs * (self.logprobs is not None)
            | step_tables.HAS_PENALTIES * self.sampling.has_penalties
            | step_tables.HAS_MASK * (self.grammar is not None)
        )
        return sampled, (step_tables.SCORES_PROMPT | logprobs) * bool(self.forced)

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.new_tokens

    @property
    def cached_tokens(self) -> int:
        """The most that it can have in the cache. The last new token takes no step."""
        return self.max_length - (not self.logits)


class RequestError(RunError):
    """It ends one request, and the others in its steps go on."""


class NanError(RequestError):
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
        self.logprobs: list[Logprob] = []  # likewise; each is there before its token is
        self.scores: list[Logprob] = []  # of the prompt's tokens, with as many top ones
        self.logits: list[Array] = []  # step by step, where the request asks for them
        self.experts: list[Array] = []
        self.logits_end = request.forced.start  # the position after the logits, or those scored
        self.reused_tokens = 0  # of the prompt, that the prefix cache had
        self.error: Exception | None = None
        self.has_ended = False
        self.is_cancelled = False

        # What follows is the scheduler's own.
        self.cached_tokens = request.cached_tokens
        self.forced_end = request.forced.stop
        self.options = 0, 0  # as its request gives them
        self.accepted, self.is_accepting = len(self.tokens), False  # by the grammar
        self.page_keys: list[bytes] = []  # in the prefix cache, as far as they have been needed
        self.was_preempted = False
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
        if self.has_ended:
            return 0
        return min(len(self.tokens) + self.awaited, self.cached_tokens) - self.planned

    @property
    def next_logits(self) -> int:
        """The first position whose logits have yet to be ordered."""
        return max(self.planned, self.logits_end)

    @property
    def is_forced(self) -> bool:
        """Whether some of its forced positions have yet to be ordered."""
        return self.planned < self.forced_end and self.logits_end < self.forced_end

    @property
    def most_reused(self) -> int:
        """The tokens that need no step if they are cached. The rest are run for their logits."""
        needs_logits = self.request.logits or self.logits_end < self.forced_end
        return self.logits_end if needs_logits else len(self.tokens) - 1

    @property
    def is_complete(self) -> bool:
        request = self.request
        if request.logits or not request.new_tokens:
            return self.logits_end == self.forced_end
        has_new = len(self.tokens) > len(request.prompt)
        return has_new and (
            len(self.tokens) > self.cached_tokens or self.tokens[-1] in request.stop_tokens
        )

    def mend(self) -> None:
        """Drops the half of a step's results that an interruption may have left."""
        del self.times_s[len(self.tokens) - len(self.request.prompt) :]
        del self.logprobs[len(self.tokens) - len(self.request.prompt) :]
        del self.experts[len(self.logits) :]
        taken = sum(map(len, self.logits)) + len(self.scores)
        self.logits_end = self.request.forced.start + taken
