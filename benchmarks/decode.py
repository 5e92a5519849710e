"""A token's time against its floor and its rivals, the cost of tracing, and device memory."""

import tempfile
from dataclasses import asdict
from functools import partial
from unittest import mock

from benchmarks import kernels
from benchmarks.rig import against_floor
from benchmarks.subject import (
    DENSE,
    EXPERTS,
    LLAMA,
    NEW_TOKENS,
    PROMPT_TOKENS,
    QWEN,
    QWEN_FP8,
    QWEN_SMALL,
)
from benchmarks.table import Stage, Table, no_kernels
from mpkspec.tools.bench.baseline import time_baseline
from mpkspec.tools.bench.timing import random_prompt, time_runs, timing_of

MOST_TIMES_FLOOR = {QWEN_SMALL: 1.15, LLAMA: 1.13, QWEN: 1.05, QWEN_FP8: 1.15, EXPERTS: 1.19}
MOST_TRACING_COST = 0.03
LONG_ANSWER_TOKENS = {"prompt_tokens": 64, "new_tokens": 1024}


def _needed_bytes(lowered):
    """The weights, unpadded, and the KV cache of the usual case."""
    weight_bytes = sum(t.elements * (2 - t.is_quantised) for t in lowered.graph.tensors.values())
    token_bytes = sum(state.token_bytes for state in lowered.plan.state_places)
    return weight_bytes + token_bytes * (PROMPT_TOKENS + NEW_TOKENS)


def _traced_ms(rig, subject):
    """A trace is saved after the last token, so leaving that out changes no time."""
    unsaved = mock.patch("mpkspec.api.model.save_trace", lambda trace, path: None)
    with tempfile.TemporaryDirectory() as folder, unsaved:
        prompt = random_prompt(subject.lowered(), PROMPT_TOKENS)
        runs = time_runs(rig.model(subject), prompt, NEW_TOKENS, f"{folder}/trace")
    return rig.beside_floor(subject, timing_of(runs)).ms_per_step


def speed(rig, subject):
    row = against_floor(rig.time(subject), MOST_TIMES_FLOOR[subject])
    extra_bytes = rig.used_bytes() - (needed_bytes := _needed_bytes(subject.lowered()))
    tracing_cost = _traced_ms(rig, subject) / row["ms"] - 1
    is_cheap = tracing_cost <= MOST_TRACING_COST and extra_bytes <= max(0.1 * needed_bytes, 1e9)
    costs = {"tracing_cost": tracing_cost, "extra_mb": extra_bytes / 1e6}
    yield row | costs | {"met": row["met"] and is_cheap}


def long_answer(rig, subject):
    yield against_floor(rig.time(subject, **LONG_ANSWER_TOKENS))


def baseline(rig, subject):
    model, lowered = rig.model(subject), subject.lowered()
    prompt = random_prompt(lowered, PROMPT_TOKENS)
    row = asdict(time_baseline(model, lowered, prompt, NEW_TOKENS, rig.bandwidth))
    yield {"ms": row.pop("ms_per_step")} | row


def _in_torch(timer, rig, subject):
    from benchmarks import rivals  # only these tables need torch, which is slow to import

    timing = getattr(rivals, timer)(subject.lowered())
    yield {"ms": timing.ms_per_step, "runs_ms": timing.runs_ms}


SPEED = Table("speed", tuple(MOST_TIMES_FLOOR), speed)
LONG_ANSWER = Table(
    "long-answer", (QWEN, QWEN_FP8), long_answer, partial(kernels.for_request, **LONG_ANSWER_TOKENS)
)
BASELINE = Table("baseline", SPEED.subjects, baseline, kernels.for_baseline)
TRANSFORMERS = Table(
    "transformers", DENSE, partial(_in_torch, "time_transformers"), no_kernels, stage=Stage.TORCH
)
TORCH_COMPILE = Table(
    "torch-compile",
    DENSE,
    partial(_in_torch, "time_torch_compile"),
    no_kernels,
    stage=Stage.TORCH_COMPILE,
)
