"""vLLM's figures beside ours. docs/performance.md says how they were measured, on another card."""

from typing import NamedTuple

from benchmarks.chart import Group, draw
from benchmarks.decode import SPEED
from benchmarks.many_rows import BATCHES, MIXED_LOAD, NEW_TOKENS, PREFILL, REQUESTS
from benchmarks.subject import EXPERTS, QWEN

NEEDS = tuple(table.name for table in (SPEED, BATCHES, PREFILL, MIXED_LOAD))


class Figures(NamedTuple):
    step_ms: dict[int, float]  # by the batch
    first_token_ms: dict[int, float]  # by the prompt's tokens
    tokens_a_second: float  # under the mixed load


VLLM = {
    QWEN.spec: Figures({1: 6.60, 8: 6.95, 32: 7.29, 128: 9.17}, {192: 19.6, 2048: 55.8}, 4882),
    EXPERTS.spec: Figures({1: 4.71, 8: 10.9, 32: 20.7, 128: 25.5}, {192: 31.6, 2048: 84.7}, 2135),
}


class Pair(NamedTuple):
    case: str
    ours: float
    theirs: float


def _pairs(results, spec):
    """All are times, so less is better."""
    theirs, load_tokens = VLLM[spec], REQUESTS * NEW_TOKENS

    def rows(*tables):
        return (row for table in tables for row in results.rows(table) if row["spec"] == spec)

    for row in rows(SPEED, BATCHES):
        yield Pair(f"Batch {row['rows']}, ms a step", row["ms"], theirs.step_ms[row["rows"]])
    for row in rows(PREFILL):
        if their_ms := theirs.first_token_ms.get(row["prompt_tokens"]):
            yield Pair(f"First token after {row['prompt_tokens']:,}, ms", row["ms"], their_ms)
    for row in rows(MIXED_LOAD):
        rates = row["tokens_per_second"], theirs.tokens_a_second
        yield Pair("The mixed load, s", *(load_tokens / rate for rate in rates))


def table(results):
    yield "Spec", "Case", "vLLM", "mpkspec's time, beside that"
    for spec in VLLM:
        for case, ours, theirs in _pairs(results, spec):
            yield spec, case, f"{theirs:.2f}", f"{ours / theirs - 1:+.0%}"


def chart(results):
    pairs = _pairs(results, QWEN.spec)
    groups = [Group(case, {"mpkspec": ours, "vLLM": theirs}) for case, ours, theirs in pairs]
    title = "Qwen3-8B on an H100; shorter is better, and each pair has its own scale"
    return draw(title, groups, ["mpkspec", "vLLM"], share_scale=False)
