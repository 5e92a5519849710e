"""On a GPU: a token's time over a long context, and what sampling adds to it.

The prompt goes in once, and each timed run carries on from its cache.
"""

import statistics
import sys
import time

import numpy as np

from mpkspec.ir.cost import floor_bytes
from mpkspec.ir.sampling import Sampling
from mpkspec.lower.pipeline import lower
from mpkspec.runtime.model import load_lowered
from mpkspec.runtime.request import Request
from mpkspec.tools import bench

NEW_TOKENS = 128
MOST_TIMES_FLOOR = {("llama-3.2-1b", 2048): 1.3, ("qwen3-8b", 32_768): 1.2}
SAMPLINGS = {
    "top-k 50, top-p 0.9": Sampling(1, 50, 0.9),
    "temperature alone": Sampling(1),
    "top-p 0.9 alone": Sampling(1, 0, 0.9),
}
MOST_SAMPLING_US = 40  # for the first


def step_ms(executor, prompt, sampling):
    runs = []
    for _ in range(bench.RUNS + 1):
        request = Request(prompt, NEW_TOKENS, sampling=sampling, cached=executor.reusable(prompt))
        stamps = [time.perf_counter() for _ in executor.generate(request, None)]
        runs.append((stamps[-1] - stamps[0]) * 1e3 / (NEW_TOKENS - 1))
    return statistics.median(runs[1:])


def measure(name, cached, bandwidth):
    lowered = lower(name)
    prompt = np.array(bench.random_prompt(lowered, cached))
    with load_lowered(lowered, "random", "cuda") as model:
        greedy_ms = step_ms(model._executor, prompt[:192], Sampling())
        more_us = [
            (step_ms(model._executor, prompt[:192], sampling) - greedy_ms) * 1e3
            for sampling in SAMPLINGS.values()
        ]
        ms = step_ms(model._executor, prompt, Sampling())
    step_bytes = floor_bytes(lowered.plan.graph.source, cached + (NEW_TOKENS - 2) / 2)
    floor_ms = step_bytes / bandwidth.bytes_a_second * 1e3
    print(f"{name}, {cached:,} cached: {ms:.3f} ms, floor {floor_ms:.3f}, {ms / floor_ms:.3f} x")
    for label, us in zip(SAMPLINGS, more_us, strict=True):
        print(f"  {label}: {us:.0f} µs more than greedy's {greedy_ms:.3f} ms")
    return ms / floor_ms <= MOST_TIMES_FLOOR[name, cached] and more_us[0] <= MOST_SAMPLING_US


def main():
    bandwidth = bench.measure_bandwidth("cuda")
    print(f"{bandwidth.device_name}, {bandwidth.bytes_a_second / 1e9:,.0f} GB/s")
    met = [measure(*case, bandwidth) for case in MOST_TIMES_FLOOR]
    if bandwidth.is_suspect:
        sys.exit("void: the card reads too slowly")
    sys.exit(0 if all(met) else "a target was missed")


if __name__ == "__main__":
    main()
