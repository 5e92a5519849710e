"""Records the runs that the simulator's profile is fitted to, and those that it must predict.

Which are which was fixed before the first fit. A run that is held out keeps no trace, but only
its step's chunks and experts, and is simulated from its spec.
"""

import json
import re
import traceback
import zipfile
from dataclasses import replace

import numpy as np

from benchmarks import kernels
from benchmarks.formats import FP8_CACHE, INT4, MXFP4, NVFP4, QWEN_LOSSLESS
from benchmarks.recording import Load, op_ends_ns, record, time_untraced, trace_of
from benchmarks.speculation import DFLASH
from benchmarks.subject import EXPERTS, LLAMA, QWEN, QWEN_FP8, QWEN_SMALL, Subject
from benchmarks.table import Table
from mpkspec.emit.source import emit_source
from mpkspec.errors import InputError
from mpkspec.ir.bucket import DECODE
from mpkspec.tools.bench.timing import backend_of
from mpkspec.trace.file import save_trace


def batch(sequences, context=240):
    return Load("decode", sequences, context)


def prompt(tokens):
    return Load("prompt", 1, tokens)


def rounds(sequences):
    return Load("round", sequences, 128 // sequences)  # the prompts need no kernel of 2,048 rows


ONE, MIXED = batch(1), Load("mixed", 24, 150)
SHORT = batch(1, 128)  # its prompt needs no kernel of 2,048 rows
FORMATS = QWEN_FP8, INT4, MXFP4, NVFP4, QWEN_LOSSLESS
RECURRENT, LATENT = Subject("qwen3.5-9b"), Subject("glm-4.7-flash")
MTP = replace(RECURRENT, draft="mtp")

FITTED = {
    LLAMA: (
        *(ONE, batch(8), batch(32), batch(128), batch(16, 1000)),
        *(prompt(100), prompt(512), prompt(2048), prompt(8192), MIXED),
    ),
    QWEN_SMALL: (ONE, batch(4), batch(64), prompt(24), prompt(2048)),
    replace(LLAMA, sms=33): (SHORT,),
    replace(QWEN_SMALL, schedule=(("handoff", "counters"),)): (SHORT,),
    QWEN: (batch(1, 12_000),),
    **dict.fromkeys(FORMATS[1:], (ONE, batch(32, 60), prompt(2048))),
    QWEN_FP8: (ONE, batch(32, 60), batch(48, 60), prompt(2048)),
    FP8_CACHE: (batch(1, 12_000), batch(16, 1000)),
    EXPERTS: (ONE, batch(8), batch(128, 60), prompt(2048)),
    RECURRENT: (ONE, batch(32, 60), prompt(2048)),
    LATENT: (ONE, batch(32), prompt(1024)),
    DFLASH: (rounds(1), rounds(8)),
    MTP: (rounds(1),),
}
HELD_OUT = {
    QWEN_SMALL: (batch(16, 1000), prompt(512)),
    QWEN: (ONE, batch(1, 24_000), batch(8), batch(128, 60), prompt(192), prompt(2048), MIXED),
    replace(QWEN, sms=66): (SHORT, batch(2, 60)),
    **dict.fromkeys(FORMATS, (batch(8), batch(64, 60), prompt(512))),
    FP8_CACHE: (batch(1, 24_000), batch(48, 120)),
    EXPERTS: (batch(32), prompt(512)),
    Subject("gpt-oss-20b"): (ONE, batch(16), prompt(2048)),
    Subject("gpt-oss-120b"): (ONE,),
    RECURRENT: (batch(8), batch(64, 60), prompt(512)),
    Subject("qwen3.5-27b"): (ONE, batch(16, 60), prompt(1024)),
    Subject("qwen3.5-35b-a3b"): (ONE, batch(16), MIXED),
    Subject("nemotron-3-nano"): (ONE, batch(16), prompt(1024)),
    Subject("gemma-4-31b"): (ONE, prompt(1024)),
    Subject("gemma-4-26b-a4b"): (ONE, batch(64, 60)),
    LATENT: (batch(1, 12_000), batch(8), prompt(2048)),
    replace(DFLASH, quantize="int4"): (rounds(1), rounds(4)),
    MTP: (rounds(16),),
    replace(QWEN, draft="ngram"): (rounds(1),),
}
DELAYS = [("attention", 5, 50_000), ("down_proj", 9, 200_000)]  # the op, its layer, and ns
DELAYED = (LLAMA, QWEN)  # these are held out too


def _file_name(subject):
    return re.sub(r"[^\w.-]", "-", subject.label)


def _save_small(trace, path):
    save_trace(trace, path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=4) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def _timed(model, loads):
    """A load that is refused, or that ends too soon to be timed, costs only itself."""
    timed = {}
    for load in loads:
        try:
            timed[load] = time_untraced(model, load)
        except (InputError, IndexError, ValueError):
            traceback.print_exc()
    return timed


def _runs(folder, model, name, fitted, held_out):
    timed = _timed(model, (*fitted, *held_out))
    recorder, found = record(model, {load: new_tokens for load, (_, new_tokens) in timed.items()})
    rows, numbers, arrays = [], set(), {}
    for load, (bucket, steps) in ((load, own) for load, own in found.items() if own):
        ends_ns = op_ends_ns(recorder, bucket, steps[0])
        row = {"load": load._asdict(), "bucket": bucket, "calibrates": load in fitted}
        row["traced_ms"] = int(ends_ns.max()) / 1e6
        row["ms"] = timed[load][0] or row["traced_ms"]
        if load in fitted:
            row |= {"trace": f"{name}.mpktrace", "steps": [step.number for step in steps]}
            numbers |= set(row["steps"])
        else:
            row |= {"arrays": f"{name}.npz", "steps": [number := steps[0].number]}
            own = {"chunks": steps[0].chunks, "experts": steps[0].experts, "op_ends_ns": ends_ns}
            arrays |= {f"{key}-{number}": array.astype(np.int32) for key, array in own.items()}
        rows.append(row)
    if arrays:
        np.savez_compressed(folder / f"{name}.npz", **arrays)
    if numbers:
        _save_small(trace_of(recorder, numbers), folder / f"{name}.mpktrace")
    return rows


def _delayed(folder, model, name):
    from tests.gpu import injector  # which imports torch, and most tables do without it

    program = backend_of(model).program(DECODE)
    for op_name, layer, delay_ns in DELAYS:
        task, plain_ms = injector.task_of(program, op_name, layer, 7), time_untraced(model, ONE)[0]
        with injector.delayed(model._engine, DECODE, task, delay_ns):
            (row,) = _runs(folder, model, f"{name}-slow-{op_name}", (ONE,), ())
        yield row | {"calibrates": False, "task": task, "delay_ns": delay_ns, "plain_ms": plain_ms}


def measure(rig, subject):
    model, name = rig.model(subject), _file_name(subject)
    fitted, held_out = FITTED.get(subject, ()), HELD_OUT.get(subject, ())
    rows = _runs(rig.folder, model, name, fitted, held_out)
    yield from (row | {"subject": subject.label} for row in rows)
    if subject in DELAYED:
        yield from (row | {"subject": subject.label} for row in _delayed(rig.folder, model, name))
    for load in (
        load for load in fitted + held_out if load._asdict() not in [r["load"] for r in rows]
    ):
        yield {"subject": subject.label, "load": load._asdict(), "met": False}  # it gave no step


def sources(subject, gpu):
    from tests.gpu import injector

    loads = FITTED.get(subject, ()) + HELD_OUT.get(subject, ())
    for load in loads:
        if load.runs_one_row:
            yield from kernels.for_request(subject, gpu, load.prompt_tokens, 64)
        else:
            yield from kernels.for_request(subject, gpu, 1, 1, load.sequences * load.prompt_tokens)
    lowered = subject.lowered()
    decode = next(bucket for bucket in lowered.buckets(gpu.sms) if bucket.name == DECODE)
    if lowered.has_draft_model:  # which never runs that kernel, but a trace describes it
        yield emit_source(lowered.program(decode), gpu).listing.text
    if subject in DELAYED:
        yield injector.source_with_a_delay(lowered.program(decode), gpu).listing.text


def write_runs(folder, rows):
    (folder / "runs.json").write_text(json.dumps([row for row in rows if "ms" in row], indent=1))


SIMULATOR = Table("simulator", tuple(FITTED | HELD_OUT), measure, sources, publish=write_runs)
