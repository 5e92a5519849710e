"""On a GPU: records the runs that benchmarks/simulator.py calibrates on and predicts.

python benchmarks/simulator_runs.py FOLDER
"""

import json
import statistics
import sys
from dataclasses import replace
from pathlib import Path

from mpkspec.lower.pipeline import lower
from mpkspec.runtime.model import load_lowered
from mpkspec.tools import bench
from mpkspec.trace.file import load_trace, save_trace
from mpkspec.trace.format import Steps

# The spec, its SMs (None for all), and whether the run is for calibration.
RUNS = [
    *((spec, sms, True) for spec in ("llama-3.2-1b", "qwen3-0.6b") for sms in (None, 33)),
    *((spec, None, False) for spec in ("smollm2-135m", "llama", "qwen3-8b", "qwen3-30b-a3b")),
    *((spec, 66, False) for spec in ("qwen3-0.6b", "llama-3.2-1b", "qwen3-8b")),
]
DELAYS = [("attention", 5, 50_000), ("down_proj", 9, 200_000)]  # the op, its layer, and ns
DELAYED = ("llama-3.2-1b", "qwen3-8b")


def step_ms(model, lowered):
    runs = bench.time_runs(model, bench.random_prompt(lowered, 192), 128)
    return statistics.median(run.ms_per_token for run in runs)


def record(model, lowered, path):
    """Keeps the last step of the prompt, and a few decode steps at the usual mean context."""
    model.generate(bench.random_prompt(lowered, 252), 6, trace=path)
    trace = load_trace(path)
    decode, *others = trace.timelines
    for number, steps in enumerate(timeline.steps for timeline in others):
        last = Steps(steps.position[-1:], steps.rows[-1:], steps.times[-1:])
        others[number] = replace(others[number], steps=last)
    save_trace(replace(trace, timelines=(decode, *others)), path)


def measure(spec, sms, calibrates, folder):
    lowered = lower(spec)
    with load_lowered(lowered, "random", "cuda", sms=sms) as model:
        kernel = model._executor.kernels["decode"]
        run = {"spec": spec, "sms": kernel.program.kind.sms, "calibrates": calibrates}
        name = f"{spec}-{run['sms']}"
        record(model, lowered, folder / f"{name}.mpktrace")
        yield run | {"trace": f"{name}.mpktrace", "ms": step_ms(model, lowered)}
        for op_name, layer, delay_ns in DELAYS if spec in DELAYED and sms is None else ():
            labels = [(op.name, op.main.origin.layer) for op in lowered.plan.ops]
            task = kernel.program.tasks.of_op(labels.index((op_name, layer))).start + 7
            kernel.inject_delay(task, delay_ns)
            record(model, lowered, path := folder / f"{name}-slow-{op_name}.mpktrace")
            delayed = {"calibrates": False, "task": task, "delay_ns": delay_ns, "trace": path.name}
            yield run | delayed | {"ms": step_ms(model, lowered)}


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    results = [result for run in RUNS for result in measure(*run, folder)]
    (folder / "runs.json").write_text(json.dumps(results, indent=1))
