"""The ledger's data: named causes, each with its time and the ops that it lies in."""

from dataclasses import dataclass
from enum import IntEnum

from mpkspec.trace.format import Op

_ENTRIES_LISTED = 3
_LEAST_LISTED_NS = 50  # less would print as 0.0 µs


class Cause(IntEnum):
    """Why memory stood idle. docs/debugger.md says how each is measured."""

    SLOW_TASK = 0
    HANDOFFS = 1
    COMMUNICATION = 2
    UNCHOSEN_EXPERT = 3
    TOO_FEW_JOBS = 4
    IMBALANCE = 5
    PEAK_FLOPS = 6
    COMPUTE = 7
    FORMAT = 8
    PADDING = 9
    REREADS = 10
    LATENCY = 11
    SAMPLING = 12
    HOST = 13
    UNEXPLAINED = 14

    @property
    def label(self) -> str:
        return _WORDS[self][0]

    @property
    def meaning(self) -> str:
        return _WORDS[self][1]


_WORDS = {
    Cause.SLOW_TASK: ("slow task", "one task runs far longer than similar ones"),
    Cause.HANDOFFS: ("hand-offs", "results are on their way between SMs"),
    Cause.COMMUNICATION: ("communication", "a task waits to hear from other ranks"),
    Cause.UNCHOSEN_EXPERT: ("unchosen expert", "weights cannot load until they are chosen"),
    Cause.TOO_FEW_JOBS: ("too few jobs", "some SMs have no part of the op"),
    Cause.IMBALANCE: ("imbalance", "some SMs end their part before others"),
    Cause.PEAK_FLOPS: ("peak FLOPs", "even at their peak, the tensor cores are slower than memory"),
    Cause.COMPUTE: ("compute", "SMs work for longer than their bytes take to load"),
    Cause.FORMAT: ("decoding a format", "SMs turn quantised weights into bf16"),
    Cause.PADDING: ("padding", "rows and weights are rounded up to whole tiles"),
    Cause.REREADS: ("rereads", "SMs wait for tiles that other SMs read too"),
    Cause.LATENCY: ("load latency", "SMs have too few tiles in flight to keep memory busy"),
    Cause.SAMPLING: ("sampling", "the next token is being chosen"),
    Cause.HOST: ("host", "the next step is planned from the host's command"),
    Cause.UNEXPLAINED: ("unexplained", "what is left, such as memory below its streaming rate"),
}


@dataclass(frozen=True)
class Entry:
    """One cause's time in one op, with layers folded."""

    cause: Cause
    op: Op
    ns: float
    task: int  # to look at


@dataclass(frozen=True)
class Account:
    """All of one cause's time."""

    cause: Cause
    ns: float
    entries: tuple[Entry, ...]  # the largest first. They add up to `ns`, unless it is unexplained

    @property
    def largest(self) -> list[Entry]:
        """The entries to list under the cause."""
        return [entry for entry in self.entries[:_ENTRIES_LISTED] if entry.ns >= _LEAST_LISTED_NS]


@dataclass(frozen=True)
class Ledger:
    """Of the mean step."""

    step_ns: float
    floor_ns: float
    accounts: tuple[Account, ...]  # the largest first, and then always `unexplained`

    @property
    def lost_ns(self) -> float:
        """What the accounts add up to."""
        return self.step_ns - self.floor_ns

    @property
    def shown(self) -> tuple[Account, ...]:
        """Without the named causes whose share rounds to 0.0%."""
        *named, rest = self.accounts
        return *(own for own in named if abs(self.share(own.ns)) >= 0.0005), rest

    def ns(self, cause: Cause) -> float:
        return sum(account.ns for account in self.accounts if account.cause == cause)

    def share(self, ns: float) -> float:
        return ns / self.lost_ns if self.lost_ns else 0
