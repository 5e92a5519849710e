"""A round's time with forced acceptance, and the acceptance that trained weights give."""

from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import mpkspec
from benchmarks.kernels import for_request
from benchmarks.subject import QWEN, SMOL_CHECKPOINT, Subject
from benchmarks.table import Stage, Table, no_kernels
from mpkspec.tools.bench.rounds import every_round_drafting, time_rounds
from mpkspec.tools.bench.timing import random_prompts

PROMPT_TOKENS, NEW_TOKENS = 128, 256  # a longer prompt would need one more kernel in each case
DFLASH = replace(QWEN, draft="qwen3-8b-dflash")


class Case(NamedTuple):
    accept: int
    limit: float
    of: str  # what the limit is on: "ms", or that over "floor_ms" or "plain_ms"


CASES = {
    DFLASH: Case(4, 6.6, "ms"),
    replace(DFLASH, quantize="fp8"): Case(4, 4.3, "ms"),
    replace(DFLASH, quantize="int4"): Case(4, 3.3, "ms"),
    Subject("qwen3.5-9b", draft="mtp"): Case(3, 1.2, "floor_ms"),
    replace(QWEN, draft="ngram"): Case(1, 1.02, "plain_ms"),
}


def rounds(rig, subject):
    model, case = rig.model(subject), CASES[subject]
    prompts = random_prompts(subject.lowered(), PROMPT_TOKENS, 1)
    timed = time_rounds(model, prompts, NEW_TOKENS, case.accept, rig.bandwidth)
    row = {"ms": timed.ms_per_round, "runs_ms": timed.runs_ms, "floor_ms": timed.floor_ms}
    row |= {"spec": subject.label, "drafting_share": timed.drafting_share}
    row |= {"ratio": timed.ratio_to_floor, "accept": case.accept, "drafts": timed.draft_tokens}
    if case.of == "plain_ms":
        with mock.patch.object(model._engine.scheduler, "speculation", None):
            row["plain_ms"] = rig.time(subject, PROMPT_TOKENS, NEW_TOKENS).ms_per_step
    most_ms = case.limit * (1 if case.of == "ms" else row[case.of])
    yield row | {"target": round(most_ms, 3), "met": row["ms"] <= most_ms}


def _sources(subject, gpu):
    return for_request(subject, gpu, PROMPT_TOKENS, NEW_TOKENS)


_FILE = '''import json


def load_scores(path):
    """Reads a mapping of names to scores."""
    with open(path) as handle:
        data = json.load(handle)
    return {name: float(score) for name, score in data.items()}


def best_player(path):
    """Gives the name with the highest score."""
    data = load_scores(path)
    if not data:
        raise ValueError("there are no scores")
    return max(data, key=data.get)
'''
TASKS = {
    "three questions": [
        "Why is the sky blue?",
        "Write a Python function that tests whether a number is prime.",
        "Give me three tips for a job interview.",
    ],
    "editing a file": [
        f"Rename `path` to `filename` in this file, and print all of it.\n\n```python\n{_FILE}```"
    ],
}
LARGER_SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_ANSWER_TOKENS = {"three questions": 64, "editing a file": 128}
# The drafter, the task and the temperature.
_RUNS = [
    (SMOL_CHECKPOINT, "three questions", 0),
    (SMOL_CHECKPOINT, "three questions", 0.7),
    ("ngram", "editing a file", 0),
    ("ngram", "three questions", 0),
]


def acceptance(rig, subject):
    """On the CPU, with every round drafting all that it may."""
    for draft, task, temperature in _RUNS:
        with mpkspec.load(subject.spec, device="cpu", draft=draft) as model:
            with every_round_drafting(model):
                how = {"temperature": temperature, "seed": 0} if temperature else {}
                results = model.generate(TASKS[task], _ANSWER_TOKENS[task], chat=True, **how)
            drafts = model._lowered.drafter.tokens
        tokens = sum(len(result.token_ids) - 1 for result in results)
        case = {"draft": draft.rpartition("/")[2], "task": task, "temperature": temperature}
        length = tokens / sum(result.rounds for result in results)
        yield case | {"drafts": drafts, "tokens": tokens, "accepted_length": length}


ROUNDS = Table("rounds", tuple(CASES), rounds, _sources)
ACCEPTANCE = Table(
    "acceptance",
    (Subject(LARGER_SMOL),),
    acceptance,
    no_kernels,
    stage=Stage.ALONE,
    needs_gpu=False,
)
