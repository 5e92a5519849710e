"""Models with recurrent state, latent attention or very wide heads, against their floors."""

from functools import partial
from typing import NamedTuple

from benchmarks import kernels
from benchmarks.rig import against_floor, first_token_row
from benchmarks.subject import PROMPT_TOKENS, Subject
from benchmarks.table import Table
from mpkspec.tools.bench.timing import RUNS

FIRST_TOKEN_AFTER = 2048


class Case(NamedTuple):
    most_times_floor: float | None
    rows: int = 1
    prompt_tokens: int = PROMPT_TOKENS


_WITH_EXPERTS = "qwen3.5-35b-a3b", "gemma-4-26b-a4b", "glm-4.7-flash", "nemotron-3-nano"
CASES = {
    Subject("qwen3.5-9b"): (Case(1.08), Case(1.25, rows=32)),
    Subject("qwen3.5-27b"): (Case(1.07),),
    Subject("gemma-4-31b"): (Case(1.07),),
    Subject("qwen3.5-35b-a3b"): (Case(1.35),),
    Subject("gemma-4-26b-a4b"): (Case(1.35),),
    Subject("glm-4.7-flash"): (Case(1.35), Case(1.25, rows=32), Case(1.4, prompt_tokens=32_768)),
    Subject("nemotron-3-nano"): (Case(1.35),),
}
MOST_FIRST_TOKEN_MS = {
    Subject("qwen3.5-9b"): 80,
    **dict.fromkeys(map(Subject, _WITH_EXPERTS), 90),
}


def time_cases(cases, rig, subject):
    for case in cases[subject]:
        if case.rows == 1 and case.prompt_tokens > FIRST_TOKEN_AFTER:
            timed = rig.time_alone(subject, case.prompt_tokens, RUNS, prefix_cache=True)
        else:
            timed = rig.time(subject, case.prompt_tokens, rows=case.rows)
        yield against_floor(timed, case.most_times_floor)


def sources_for(cases, subject, gpu):
    return kernels.for_request(subject, gpu, max(case.prompt_tokens for case in cases[subject]))


def prefill(rig, subject):
    yield first_token_row(rig, subject, FIRST_TOKEN_AFTER, MOST_FIRST_TOKEN_MS[subject])


prefill_sources = partial(kernels.for_request, prompt_tokens=FIRST_TOKEN_AFTER)

MODELS = Table("models", tuple(CASES), partial(time_cases, CASES), partial(sources_for, CASES))
MODELS_PREFILL = Table("models-prefill", tuple(MOST_FIRST_TOKEN_MS), prefill, prefill_sources)
