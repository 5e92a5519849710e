"""On a GPU: every family at a real size, against its floor. Run as `python -m benchmarks.families`.

Names on the command line pick models by a part of their own.
"""

import sys
import tempfile
from pathlib import Path

from mpkspec.lower.pipeline import lower
from mpkspec.runtime.model import load_lowered
from mpkspec.tools import bench
from tests.shapes import REAL, write_spec

PROMPT_TOKENS, NEW_TOKENS = 192, 128
MOST_FOR_DENSE, LEAST_DENSE_PARAMETERS = 1.5, 2e9
MOST_FOR_EXPERTS = {"Qwen3-30B-A3B": 1.8}


def measure(name, bandwidth):
    with tempfile.TemporaryDirectory() as folder:
        lowered = lower(write_spec(Path(folder), *REAL[name]))
    with load_lowered(lowered, "random", "cuda") as model:
        runs = bench.time_runs(model, bench.random_prompt(lowered, PROMPT_TOKENS), NEW_TOKENS)
    result, parameters = bench.summarise(lowered, runs, bandwidth), lowered.graph.parameters
    times = f"{result.ms_per_step:.3f} | {result.floor_ms:.3f} | {result.ratio_to_floor:.2f}"
    size = f"{parameters / 1e9:.1f}"
    print(f"| {REAL[name][0]} | {name} | {size} | {times} | {result.first_token_ms:.0f} |")
    if lowered.plan.choices:
        return result.ratio_to_floor <= MOST_FOR_EXPERTS.get(name, float("inf"))
    return parameters < LEAST_DENSE_PARAMETERS or result.ratio_to_floor <= MOST_FOR_DENSE


def main():
    bandwidth = bench.measure_bandwidth("cuda")
    print(f"{bandwidth.device_name}, {bandwidth.bytes_a_second / 1e9:,.0f} GB/s")
    print("| Family | Shape | Billions | ms a token | Floor, ms | Ratio | First token, ms |")
    names = [name for name in REAL if any(part in name for part in sys.argv[1:] or [""])]
    met = [measure(name, bandwidth) for name in names]
    if bandwidth.is_suspect:
        sys.exit("void: the card reads too slowly")
    sys.exit(0 if all(met) else "a target was missed")


if __name__ == "__main__":
    main()
