"""A token's time over a long context, and what sampling adds to it."""

import statistics

from benchmarks import kernels
from benchmarks.rig import against_floor
from benchmarks.subject import LLAMA, NEW_TOKENS, PROMPT_TOKENS, QWEN
from benchmarks.table import Table
from mpkspec.tools.bench import timing as bench

CACHED_TOKENS, MOST_TIMES_FLOOR = {LLAMA: 2048, QWEN: 32_768}, {LLAMA: 1.3, QWEN: 1.2}
SAMPLINGS = {  # the options, and the most µs that they may add
    "Top-k 50 and top-p 0.9": ({"top_k": 50, "top_p": 0.9}, 40),
    "Temperature alone": ({"temperature": 1}, 20),
    "Top-p 0.9 alone": ({"top_p": 0.9}, 50),
}


def long_context(rig, subject):
    yield against_floor(rig.time(subject, CACHED_TOKENS[subject]), MOST_TIMES_FLOOR[subject])


def long_sources(subject, gpu):
    return kernels.for_request(subject, gpu, CACHED_TOKENS[subject])


def sampling(rig, subject):
    model, prompt = rig.model(subject), bench.random_prompt(subject.lowered(), PROMPT_TOKENS)

    def step_ms(**options):
        runs = (
            model.generate(prompt, NEW_TOKENS, ignore_eos=True, **options)
            for _ in range(bench.RUNS)
        )
        return statistics.median(run.ms_per_token for run in runs)

    model.generate(prompt, 2)  # loads the kernels
    greedy_ms = step_ms()
    for settings, (options, most_us) in SAMPLINGS.items():
        more_us = (step_ms(seed=0, **options) - greedy_ms) * 1e3
        row = {"settings": settings, "greedy_ms": greedy_ms, "more_us": more_us}
        yield row | ({"met": more_us <= most_us} if most_us else {})


CONTEXTS = Table("contexts", (LLAMA, QWEN), long_context, long_sources)
SAMPLING = Table("sampling", (LLAMA, QWEN), sampling)
