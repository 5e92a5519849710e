"""On a GPU: a token's time over a long context, and what sampling adds to it."""

import statistics
import sys

from mpkspec.lower.pipeline import lower
from mpkspec.runtime.model import load_lowered
from mpkspec.tools import bench

PROMPT_TOKENS, NEW_TOKENS = 192, 128
MOST_TIMES_FLOOR = {("llama-3.2-1b", 2048): 1.3, ("qwen3-8b", 32_768): 1.2}
SAMPLINGS = [{"top_k": 50, "top_p": 0.9}, {"temperature": 1}, {"top_p": 0.9}]
MOST_SAMPLING_US = 40  # for the first


def step_ms(model, prompt, **options):
    runs = [model.generate(prompt, NEW_TOKENS, **options) for _ in range(bench.RUNS)]
    return statistics.median(run.ms_per_token for run in runs)


def measure(name, cached, bandwidth):
    lowered = lower(name)
    prompt = bench.random_prompt(lowered, cached)
    with load_lowered(lowered, "random", "cuda") as model:
        result = bench.summarise(lowered, bench.time_runs(model, prompt, NEW_TOKENS), bandwidth)
        short = prompt[:PROMPT_TOKENS]
        greedy_ms = step_ms(model, short)
        more_us = [(step_ms(model, short, seed=0, **how) - greedy_ms) * 1e3 for how in SAMPLINGS]
    times = f"{result.ms_per_step:.3f} ms, floor {result.floor_ms:.3f}"
    first = f"first token {result.first_token_ms:.0f} ms"
    print(f"{name}, {cached:,} cached: {times}, {result.ratio_to_floor:.3f} x; {first}")
    for how, us in zip(SAMPLINGS, more_us, strict=True):
        print(f"  {how}: {us:.0f} µs more than greedy's {greedy_ms:.3f} ms")
    return (
        result.ratio_to_floor <= MOST_TIMES_FLOOR[name, cached] and more_us[0] <= MOST_SAMPLING_US
    )


def main():
    bandwidth = bench.measure_bandwidth("cuda")
    print(f"{bandwidth.device_name}, {bandwidth.bytes_a_second / 1e9:,.0f} GB/s")
    met = [measure(*case, bandwidth) for case in MOST_TIMES_FLOOR]
    if bandwidth.is_suspect:
        sys.exit("void: the card reads too slowly")
    sys.exit(0 if all(met) else "a target was missed")


if __name__ == "__main__":
    main()
