"""The runs that the debugger is tested on: planted problems, and loads whose ledger must close."""

from dataclasses import dataclass, replace

from benchmarks.subject import EXPERTS, LLAMA, QWEN, QWEN_SMALL, Subject
from mpkspec.ir.bucket import DECODE, LONG


@dataclass(frozen=True)
class Run:
    """Requests that all arrive at once, and what is changed for them."""

    name: str  # of its trace
    subject: Subject
    bucket: str = DECODE  # whose steps are judged
    prompt_lengths: range = range(120, 121)
    requests: int = 1
    new_tokens: int = 5
    repeats: int = 1
    timed_steps: int = 4  # that its trace keeps of that bucket
    also_timed: tuple[str, ...] = ()  # and of these
    schedule: tuple[tuple[str, object], ...] = ()
    delay: tuple[str, int, int] | None = None  # of one task: its op, its layer, and ns
    mask_s: float | None = None  # that the first request's grammar takes for each token


@dataclass(frozen=True)
class Problem:
    """The first finding must have each of `cause`, `op` and `key` that is given."""

    title: str
    planted: Run
    healthy: Run
    cause: str | None = None
    op: str | None = None
    key: str | None = None  # of `schedule:`, that it says to try


def _tokens(count):
    return range(count, count + 1)


def _changed(healthy, name, **changes):
    return replace(healthy, name=name, **changes), healthy


_EIGHT_LAYERS = (("num_hidden_layers", 8),)
_DECODE = Run("llama", LLAMA)
_SMALL = Run("qwen3-0.6b", QWEN_SMALL, prompt_lengths=_tokens(252))
_LONG = Run("long", LLAMA, LONG, _tokens(8192))
_PROMPT = Run("prompt", LLAMA, "rows32", _tokens(24), new_tokens=1, repeats=4)
_EARLY = Run("early-router", Subject("benchmarks/early_router.yaml", _EIGHT_LAYERS))
_LOAD = Run("load", LLAMA, "rows32", range(64, 513), requests=16, new_tokens=12)

PROBLEMS = (
    Problem(
        "Decoding: one task delayed by 30 µs",
        *_changed(_DECODE, "slow-task", delay=("down_proj", 9, 30_000)),
        cause="slow task",
        op="down_proj",
    ),
    Problem(
        "Decoding: `handoff: counters`",
        *_changed(_SMALL, "counters", schedule=(("handoff", "counters"),)),
        cause="hand-offs",
        key="handoff",
    ),
    Problem(
        "Decoding: `tiles_in_flight: 1`",
        *_changed(_DECODE, "one-in-flight", schedule=(("tiles_in_flight", 1),)),
        key="tiles_in_flight",
    ),
    Problem(
        "Decoding: 8,192 tokens of context, with `long_from` above that",
        *_changed(_LONG, "late-long", bucket=DECODE, schedule=(("long_from", 100_000),)),
        cause="too few jobs",
        op="attention",
        key="long_from",
    ),
    Problem(
        "A prompt's last 24 rows, which attend to 8,192 tokens on a few SMs",
        *_changed(_PROMPT, "prompt-tail", prompt_lengths=_tokens(8192 + 24)),
        cause="too few jobs",
        op="attention",
    ),
    Problem(
        "Experts: a router just before its experts, and not before attention",
        *_changed(_EARLY, "late-router", subject=replace(EXPERTS, overrides=_EIGHT_LAYERS)),
        cause="unchosen expert",
    ),
    Problem(
        "Mixed load: one request's grammar takes 2 ms a token",
        replace(_LOAD, name="slow-mask", mask_s=2e-3),
        replace(_LOAD, name="quick-mask", mask_s=0),
        cause="sampling",
    ),
    Problem(
        "Mixed load: one worker delayed by 100 µs",
        *_changed(_LOAD, "slow-worker", delay=("down_proj", 9, 100_000)),
        cause="slow task",
        op="down_proj",
    ),
)

# As `bench --requests 128 --prompt-tokens 512:1536 --new-tokens 256`.
MIXED_LOAD = Run(
    "mixed-load", QWEN, "rows128", range(512, 1537), 128, 256, also_timed=("rows2048",)
)
LEDGERS = (
    _SMALL,
    Run("qwen3-30b-a3b", EXPERTS, prompt_lengths=_tokens(252), timed_steps=3),
    Run("qwen3.5-9b", Subject("qwen3.5-9b"), prompt_lengths=_tokens(252)),
    MIXED_LOAD,
)
MOST_UNEXPLAINED = 0.1
