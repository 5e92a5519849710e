"""On a GPU: the time of a token against its floor, the cost of tracing, and device memory."""

import statistics
import sys
import tempfile
from contextlib import closing

from mpkspec.lower.pipeline import lower
from mpkspec.runtime.driver import Device
from mpkspec.runtime.model import load_lowered
from mpkspec.tools import bench

PROMPT_TOKENS, NEW_TOKENS = 192, 128
MOST_TIMES_FLOOR = {"qwen3-0.6b": 2.2, "llama-3.2-1b": 1.25, "qwen3-8b": 1.12}
MOST_TRACING_COST = 0.03


def measure(name, bandwidth, device):
    lowered, free_bytes = lower(name), device.free_bytes()
    prompt = bench.random_prompt(lowered, PROMPT_TOKENS)
    with load_lowered(lowered, "random", "cuda") as model, tempfile.TemporaryDirectory() as folder:
        result = bench.summarise(lowered, bench.time_runs(model, prompt, NEW_TOKENS), bandwidth)
        used_bytes = free_bytes - device.free_bytes()
        traced = bench.time_runs(model, prompt, NEW_TOKENS, trace=f"{folder}/trace")
    tracing_cost = statistics.median(run.ms_per_token for run in traced) / result.ms_per_step - 1
    kv_bytes = sum(4 * cache.size for cache in lowered.plan.cache_offsets) * (
        PROMPT_TOKENS + NEW_TOKENS
    )
    needed_bytes = 2 * lowered.graph.parameters + kv_bytes
    times = f"{result.ms_per_step:.3f} | {result.floor_ms:.3f} | {result.ratio_to_floor:.3f}"
    extra_bytes = used_bytes - needed_bytes
    costs = f"{result.first_token_ms:.0f} | {tracing_cost:.1%} | {extra_bytes / 1e6:.0f}"
    print(f"| {name} | {times} | {costs} |")
    return (
        result.ratio_to_floor <= MOST_TIMES_FLOOR[name]
        and tracing_cost <= MOST_TRACING_COST
        and extra_bytes <= max(0.1 * needed_bytes, 1e9)
    )


def main():
    with closing(Device()) as device:
        bandwidth = bench.measure_bandwidth("cuda")
        total_bytes = int(device.call("cuMemGetInfo")[1])
        print(f"{bandwidth.device_name}, {bandwidth.bytes_a_second / 1e9:,.0f} GB/s")
        print(f"in use with an empty context: {(total_bytes - device.free_bytes()) / 1e6:.0f} MB")
        print("| Spec | ms a token | Floor, ms | Ratio | First token, ms | Tracing | Extra MB |")
        met = [measure(name, bandwidth, device) for name in MOST_TIMES_FLOOR]
    if bandwidth.is_suspect:
        sys.exit("void: the card reads too slowly")
    sys.exit(0 if all(met) else "a target was missed")


if __name__ == "__main__":
    main()
