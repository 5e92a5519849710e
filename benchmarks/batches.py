"""Batches against their floor, and claimed jobs against dealt ones."""

from functools import partial
from unittest import mock

import numpy as np
from mpkspec.runtime.gpu_batch import GpuBatch

from benchmarks import kernels
from benchmarks.rig import against_floor
from benchmarks.subject import EXPERTS, QWEN
from benchmarks.table import Table
from mpkspec.ir.records import CLAIMS_ATTENTION, CLAIMS_EXPERTS
from mpkspec.tools import bench

MOST_TIMES_FLOOR = {8: 1.15, 32: 1.3}  # by rows
CLAIMED_STEPS = 63
JOBS = {QWEN: ("Attention", CLAIMS_ATTENTION), EXPERTS: ("Experts", CLAIMS_EXPERTS)}
CONTEXTS = {
    QWEN: {
        "32 rows of 192 tokens": [192] * 32,
        "32 rows of 64 to 512": np.geomspace(64, 512, 32).astype(int).tolist(),
        "32 rows of 64 to 4,096": np.geomspace(64, 4096, 32).astype(int).tolist(),
    },
    EXPERTS: {f"{rows} rows": [32] * rows for rows in (8, 32)},
}


def against_the_floor(rig, subject):
    for rows, target in MOST_TIMES_FLOOR.items():
        yield against_floor(rig.time(subject, rows=rows), target)


def _step_ms(model, prompts, claims):
    with mock.patch.object(GpuBatch, "claims_jobs", return_value=claims):
        rows = model.generate(prompts, CLAIMED_STEPS + 1, ignore_eos=True)
    begun_ms = max(row.first_token_ms for row in rows)
    return (max(row.last_token_ms for row in rows) - begun_ms) / CLAIMED_STEPS


def dealt_and_claimed(rig, subject):
    """One run of each, since taking the prompts in is most of its time."""
    model, (jobs, claims) = rig.model(subject), JOBS[subject]
    for label, contexts in CONTEXTS[subject].items():
        prompts = bench.random_prompts(subject.lowered(), max(contexts), len(contexts))
        prompts = [prompt[:tokens] for prompt, tokens in zip(prompts, contexts, strict=True)]
        model.generate([prompt[:1] for prompt in prompts], 2)  # so neither has the first launch
        dealt_ms, claimed_ms = (_step_ms(model, prompts, how) for how in (0, claims))
        yield {"jobs": jobs, "batch": label, "dealt_ms": dealt_ms, "claimed_ms": claimed_ms}


def claims_sources(subject, gpu):
    for contexts in CONTEXTS[subject].values():
        yield from kernels.for_request(subject, gpu, max(contexts), 1, [f"batch{len(contexts)}"])


BATCHES = Table(
    "batches",
    (QWEN,),
    against_the_floor,
    partial(kernels.for_request, more=[f"batch{rows}" for rows in MOST_TIMES_FLOOR]),
)
CLAIMS = Table("claims", tuple(JOBS), dealt_and_claimed, claims_sources)
