"""On a GPU: batches against their floor, and claimed jobs against dealt ones."""

import sys
from unittest import mock

import numpy as np

from mpkspec.ir.records import CLAIMS_ATTENTION, CLAIMS_EXPERTS
from mpkspec.lower.pipeline import lower
from mpkspec.runtime.gpu_batch import GpuBatch
from mpkspec.runtime.model import load_lowered
from mpkspec.tools import bench

PROMPT_TOKENS, NEW_TOKENS = 192, 128
MOST_TIMES_FLOOR = {("qwen3-8b", 8): 1.15, ("qwen3-8b", 32): 1.3}
CONTEXTS = {
    "32 rows of 192": [192] * 32,
    "32 rows of 64 to 512": np.geomspace(64, 512, 32).astype(int).tolist(),
    "32 rows of 64 to 4,096": np.geomspace(64, 4096, 32).astype(int).tolist(),
}


def against_the_floor(model, lowered, rows, bandwidth):
    prompts = bench.random_prompts(lowered, PROMPT_TOKENS, rows)
    runs = bench.time_batches(model, prompts, NEW_TOKENS)
    result = bench.summarise_batches(lowered, runs, bandwidth)
    times = f"{result.ms_per_step:.3f} ms, floor {result.floor_ms:.3f}"
    print(f"{result.spec}, batch {rows}: {times}, {result.ratio_to_floor:.3f} x")
    return result.ratio_to_floor <= MOST_TIMES_FLOOR[result.spec, rows]


def dealt_and_claimed(model, lowered, label, contexts, kind):
    """One run of each, since taking the prompts in is most of its time."""
    prompts, times = bench.random_prompts(lowered, max(contexts), len(contexts)), []
    prompts = [prompt[:tokens] for prompt, tokens in zip(prompts, contexts, strict=True)]
    for claims in (0, kind):
        with mock.patch.object(GpuBatch, "claims_jobs", return_value=claims):
            rows = model.generate(prompts, 64)
        begun_ms = max(row.first_token_ms for row in rows)
        times.append((max(row.last_token_ms for row in rows) - begun_ms) / 63)
    print(f"{lowered.spec.name}, {label}: dealt {times[0]:.3f} ms, claimed {times[1]:.3f} ms")


def main():
    bandwidth, lowered = bench.measure_bandwidth("cuda"), lower("qwen3-8b")
    print(f"{bandwidth.device_name}, {bandwidth.bytes_a_second / 1e9:,.0f} GB/s")
    with load_lowered(lowered, "random", "cuda") as model:
        met = [against_the_floor(model, lowered, rows, bandwidth) for _, rows in MOST_TIMES_FLOOR]
        for label, contexts in CONTEXTS.items():
            dealt_and_claimed(model, lowered, label, contexts, CLAIMS_ATTENTION)
    with load_lowered(lowered := lower("qwen3-30b-a3b"), "random", "cuda") as model:
        for rows in (8, 32):
            dealt_and_claimed(model, lowered, f"{rows} rows of 32", [32] * rows, CLAIMS_EXPERTS)
    if bandwidth.is_suspect:
        sys.exit("void: the card reads too slowly")
    sys.exit(0 if all(met) else "a target was missed")


if __name__ == "__main__":
    main()
