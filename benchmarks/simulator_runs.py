"""Records the runs that benchmarks/simulator.py calibrates on and predicts."""

import json
from dataclasses import replace

from benchmarks import kernels
from benchmarks.subject import DENSE, EXPERTS, LLAMA, QWEN, QWEN_SMALL, SMOL, Subject
from benchmarks.table import Table
from mpkspec.ir.bucket import DECODE
from mpkspec.tools.bench import backend_of, random_prompt

CALIBRATING = (
    *(replace(subject, sms=sms) for subject in (LLAMA, QWEN_SMALL) for sms in (None, 33)),
    replace(QWEN_SMALL, schedule=(("handoff", "counters"),)),
    replace(EXPERTS, overrides=(("num_hidden_layers", 8),)),
)
PREDICTED = (SMOL, Subject("llama"), QWEN, EXPERTS, *(replace(each, sms=66) for each in DENSE))
DELAYS = [("attention", 5, 50_000), ("down_proj", 9, 200_000)]  # the op, its layer, and ns
DELAYED = (LLAMA, QWEN)


def record(model, lowered, path):
    """One step of prefill, and a few decode steps at the usual mean context."""
    model.generate(random_prompt(lowered, 252), 6, ignore_eos=True, trace=path)


def measure(rig, subject):
    from tests.gpu import injector  # which imports torch, and most tables do without it

    def recorded(name):
        record(model, subject.lowered(), path := rig.folder / f"{name}.mpktrace")
        return {"trace": path.name, "ms": rig.time_thrice(subject).ms_per_step}

    model = rig.model(subject)
    program, changed = backend_of(model).program(DECODE), subject.schedule + subject.overrides
    run = {"sms": program.bucket.sms, "calibrates": subject in CALIBRATING}
    run |= {"schedule": dict(subject.schedule)} if subject.schedule else {}
    run |= {"overrides": dict(subject.overrides)} if subject.overrides else {}
    name = "-".join([subject.spec, str(run["sms"]), *(f"{k}-{v}" for k, v in changed)])
    yield run | recorded(name)
    for op_name, layer, delay_ns in DELAYS if subject in DELAYED else ():
        task = injector.task_of(program, op_name, layer, 7)
        with injector.delayed(model._engine, DECODE, task, delay_ns):
            delayed = recorded(f"{name}-slow-{op_name}")
        yield run | {"calibrates": False, "task": task, "delay_ns": delay_ns} | delayed


def sources(subject, gpu):
    from tests.gpu import injector

    yield from kernels.for_request(subject, gpu)
    if subject in DELAYED:
        lowered = subject.lowered()
        decode = next(bucket for bucket in lowered.buckets(gpu.sms) if bucket.name == DECODE)
        yield injector.source_with_a_delay(lowered.program(decode), gpu).listing.text


def write_runs(folder, rows):
    (folder / "runs.json").write_text(json.dumps(rows, indent=1))


SIMULATOR = Table("simulator", CALIBRATING + PREDICTED, measure, sources, publish=write_runs)
