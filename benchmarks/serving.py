"""Speed through HTTP, with streaming and a real tokenizer, beside the engine's own."""

import asyncio
import json
import random
import statistics
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import uvloop

from benchmarks import kernels, many_rows
from benchmarks.subject import NEW_TOKENS, PROMPT_TOKENS, QWEN
from benchmarks.table import Stage, Table
from mpkspec.tools.bench import requests as bench_requests
from mpkspec.tools.bench import timing as bench
from tests.server.padded import write_padded_tokenizer
from tests.server.process import serving
from tests.server.wire import encoded, read_events, read_status, sent

CACHED_TOKENS, FRESH_TOKENS = 8000, 100
MOST_CACHED_MS = 25
ONE, SCHEMA, MIXED = MOST_TIMES = {
    "A token of one stream, beside the engine alone": 1.02,
    "A token with a JSON Schema, beside one without": 1.05,
    "The mixed load, beside the engine alone": 1.05,
}

# Each is one of SmolLM2's tokens.
_WORDS = [" the", " of", " and", " river", " stone", " light", " house", " under", " went", " old"]
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
_SCHEMA = {"type": "array", "items": _PERSON, "minItems": 100}  # too long to end within a run
_AS_JSON = {"type": "json_schema", "json_schema": {"name": "people", "schema": _SCHEMA}}


@dataclass(frozen=True)
class _Streamed:
    sent_s: float
    times_s: list[float]  # of each token
    usage: dict

    @property
    def token_ms(self):
        return (self.times_s[-1] - self.times_s[0]) * 1e3 / (len(self.times_s) - 1)

    @property
    def first_token_ms(self):
        return (self.times_s[0] - self.sent_s) * 1e3


async def _stream(port, request, new_tokens):
    sent_s = time.perf_counter()
    async with sent(port, request) as reader:
        assert await read_status(reader) == 200, await reader.read()
        *tokens, (last, _), _ = [event async for event in read_events(reader)]
    usage = json.loads(last)["usage"]
    assert usage["completion_tokens"] == new_tokens, usage
    return _Streamed(sent_s, [time_s for _, time_s in tokens[:new_tokens]], usage)


def _run(server, prompts, new_tokens, **fields):
    """All at once, each on a connection of its own. Greedy, and past any stop token."""
    fields = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True} | fields
    fields |= {"stream": True, "stream_options": {"include_usage": True}}
    requests = [encoded("/v1/completions", fields | {"prompt": prompt}) for prompt in prompts]

    async def together():
        return await asyncio.gather(*(_stream(server.port, own, new_tokens) for own in requests))

    return uvloop.run(together())


def _row(case, runs_ms, **more):
    return {"case": case, "ms": statistics.median(runs_ms), "runs_ms": runs_ms} | more


def _beside(case, runs_ms, beside_ms):
    ratio, target = statistics.median(runs_ms) / beside_ms, MOST_TIMES[case]
    return _row(case, runs_ms, beside_ms=beside_ms, ratio=ratio, target=target, met=ratio <= target)


def _token_runs_ms(server, prompt, **fields):
    runs = [_run(server, [prompt], NEW_TOKENS, **fields)[0] for _ in range(1 + bench.RUNS)]
    return [run.token_ms for run in runs[1:]]


def _mixed_runs_ms(server, prompts, vocabulary):
    """Each run has other tokens, or it would find its prompts in the cache."""
    for shift in range(1, 1 + bench_requests.RUNS):
        shifted = [[(token + shift) % vocabulary for token in prompt] for prompt in prompts]
        streams = _run(server, shifted, many_rows.NEW_TOKENS)
        assert not any(own.usage["prompt_tokens_details"]["cached_tokens"] for own in streams)
        yield (max(s.times_s[-1] for s in streams) - min(s.sent_s for s in streams)) * 1e3


def _cached(server, case, as_ids):
    draw = random.Random(case)
    opening, runs = draw.choices(_WORDS, k=CACHED_TOKENS), []
    for _ in range(1 + bench.RUNS):  # the first fills the cache
        prompt = "".join(opening + draw.choices(_WORDS, k=FRESH_TOKENS))
        if as_ids:
            prompt = server.ask("/tokenize", {"prompt": prompt})[1]["tokens"]
        runs += _run(server, [prompt], 1)
    for run in runs[1:]:
        assert run.usage["prompt_tokens"] == CACHED_TOKENS + FRESH_TOKENS, run.usage
        assert run.usage["prompt_tokens_details"]["cached_tokens"] == CACHED_TOKENS, run.usage
    row = _row(case, [run.first_token_ms for run in runs[1:]])
    return row | ({"most_ms": MOST_CACHED_MS, "met": row["ms"] <= MOST_CACHED_MS} if as_ids else {})


def measure(rig, subject):
    lowered = subject.lowered()
    prompt, vocabulary = bench.random_prompt(lowered, PROMPT_TOKENS), lowered.graph.vocabulary
    prompts = bench_requests.mixed_prompts(lowered, many_rows.PROMPT_LENGTHS, many_rows.REQUESTS)
    engine_ms = rig.time(subject, PROMPT_TOKENS, NEW_TOKENS).ms_per_step
    load = bench_requests.time_load(
        rig.model(subject), prompts, many_rows.NEW_TOKENS, rig.bandwidth
    )
    rig.unload()
    overrides = (f"--set={name}={value}" for name, value in subject.overrides)
    with tempfile.TemporaryDirectory() as folder:
        write_padded_tokenizer(Path(folder), vocabulary)
        flags = "--weights", "random", "--tokenizer", folder, "--device", rig.runs_on, *overrides
        with serving(subject.spec, *flags) as server:
            plain_ms = _token_runs_ms(server, prompt)
            yield _beside(ONE, plain_ms, engine_ms)
            schema_ms = _token_runs_ms(server, prompt, response_format=_AS_JSON, ignore_eos=False)
            yield _beside(SCHEMA, schema_ms, statistics.median(plain_ms))
            mixed_ms = list(_mixed_runs_ms(server, prompts, vocabulary))
            yield _beside(MIXED, mixed_ms, load.wall_s * 1e3)
            yield _cached(server, "The first token after a cached prefix, as ids", as_ids=True)
            yield _cached(server, "The same as text", as_ids=False)


SERVING = Table(
    "serving",
    (QWEN,),
    measure,
    partial(kernels.for_request, prompt_tokens=40_000),  # a server compiles every kernel
    stage=Stage.ALONE,
)
