"""Speed with many rows: a mixed load, the first token after a prompt, and batches."""

from dataclasses import asdict
from functools import partial

from benchmarks import kernels
from benchmarks.rig import against_floor, first_token_row
from benchmarks.subject import EXPERTS_9_GIB, LLAMA, QWEN, QWEN_FP8, QWEN_SMALL
from benchmarks.table import Table
from mpkspec.tools.bench.requests import mixed_prompts, time_load

# `bench --requests 128 --prompt-tokens 512:1536 --new-tokens 256`
REQUESTS, PROMPT_LENGTHS, NEW_TOKENS = 128, range(512, 1537), 256
LEAST_TOKENS_A_SECOND = {QWEN: 4900, EXPERTS_9_GIB: 2300}
MOST_GAP_P99_MS = {QWEN: 50}

MOST_FIRST_TOKEN_MS = {  # by the prompt's tokens
    QWEN: {192: 10, 2048: 55, 32_768: 1800},
    EXPERTS_9_GIB: {192: 26, 2048: 60, 32_768: None},
}
MOST_TIMES_FLOOR = {  # by the batch
    QWEN: {8: 1.08, 32: 1.12, 128: 1.25},
    EXPERTS_9_GIB: {8: 1.18, 32: 1.18, 128: 1.18},
    QWEN_SMALL: {8: 1.45},
    LLAMA: {8: 1.13},
    QWEN_FP8: {8: 1.15},
}


def mixed_load(rig, subject):
    prompts = mixed_prompts(subject.lowered(), PROMPT_LENGTHS, REQUESTS)
    timed = time_load(rig.model(subject), prompts, NEW_TOKENS, rig.bandwidth, share_gpu=True)
    target, most_gap_ms = LEAST_TOKENS_A_SECOND[subject], MOST_GAP_P99_MS.get(subject, float("inf"))
    met = timed.tokens_per_second >= target and timed.token_gap_p99_ms <= most_gap_ms
    yield asdict(timed) | {"cache_gb": subject.cache_gb, "target": target, "met": met}


def prefill(rig, subject):
    for tokens, target in MOST_FIRST_TOKEN_MS[subject].items():
        yield {"prompt_tokens": tokens} | first_token_row(rig, subject, tokens, target)


def prefill_sources(subject, gpu):
    return kernels.for_request(subject, gpu, max(MOST_FIRST_TOKEN_MS[subject]), 2)


def batches(rig, subject):
    for rows, target in MOST_TIMES_FLOOR[subject].items():
        yield against_floor(rig.time(subject, rows=rows), target)


MIXED_LOAD = Table(
    "mixed-load",
    tuple(LEAST_TOKENS_A_SECOND),
    mixed_load,
    partial(kernels.for_request, prompt_tokens=PROMPT_LENGTHS[-1], new_tokens=NEW_TOKENS),
)
PREFILL = Table("prefill", tuple(MOST_FIRST_TOKEN_MS), prefill, prefill_sources)
BATCHES = Table("batches", tuple(MOST_TIMES_FLOOR), batches)
