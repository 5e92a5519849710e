"""The first token after a long prompt, beside transformers in the same run."""

import statistics
from functools import partial

from benchmarks import kernels
from benchmarks.subject import LLAMA, QWEN
from benchmarks.table import Stage, Table
from mpkspec.tools.bench import timing as bench

PROMPT_TOKENS = 2048
MOST_TIMES_TRANSFORMERS = {LLAMA: None, QWEN: 1.3}


def measure(rig, subject):
    from benchmarks import rivals  # torch is slow to import, and most tables do without it

    lowered, target = subject.lowered(), MOST_TIMES_TRANSFORMERS[subject]
    prompt = bench.random_prompt(lowered, PROMPT_TOKENS)
    ours_ms = statistics.median(rig.first_token_runs_ms(subject, prompt))
    rig.unload()
    theirs_ms = rivals.time_first_token(lowered, PROMPT_TOKENS).ms_per_step
    row = {"ms": ours_ms, "transformers_ms": theirs_ms, "ratio": ours_ms / theirs_ms}
    yield row | ({"met": row["ratio"] <= target} if target else {})


FIRST_TOKEN = Table(
    "first-token",
    tuple(MOST_TIMES_TRANSFORMERS),
    measure,
    partial(kernels.for_request, prompt_tokens=PROMPT_TOKENS, new_tokens=1),
    stage=Stage.TORCH,
)
