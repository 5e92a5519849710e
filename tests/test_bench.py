"""What `bench` times, and the floor that it holds the time to. A made-up clock gives the times."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import mpkspec
from mpkspec.device.numpy.backend import NumpyBackend
from mpkspec.engine.request import Request, Sequence
from mpkspec.errors import InputError
from mpkspec.ir.cost import floor_bytes
from mpkspec.tools.bench import batch as bench_batch
from mpkspec.tools.bench import requests as bench_requests
from mpkspec.tools.bench import timing as bench
from tests.shapes import AWKWARD, write_spec

_, TINY = AWKWARD["tiny"]
TOKEN_BYTES = 2 * 2 * 32 * 4  # in the tiny model's cache, as float32
PAGE_GB = 64 * TOKEN_BYTES / 2**30
EXPERTS = {"moe_intermediate_size": 8, "num_experts": 16, "num_experts_per_tok": 2}


@pytest.fixture
def steps(monkeypatch):
    """Each step takes a millisecond for each of its rows. Gives the steps' orders and experts."""
    clock, log, next_result = SimpleNamespace(now_s=1.0), [], NumpyBackend.next_result

    def timed(backend):
        if result := next_result(backend):
            rows = sum(order.rows for order in result.orders)
            clock.now_s += rows / 1e3
            experts = backend._loaded[result.bucket].memory.experts[:rows].copy()
            log.append(SimpleNamespace(orders=result.orders, step=result.step, experts=experts))
        return result

    monkeypatch.setattr(NumpyBackend, "next_result", timed)
    fake = SimpleNamespace(perf_counter=lambda: clock.now_s)
    for module in ("engine.engine", "engine.results", "tools.bench.requests"):
        monkeypatch.setattr(f"mpkspec.{module}.time", fake)
    return log


@pytest.fixture
def run(cli, monkeypatch, tiny_spec):
    monkeypatch.setattr(bench, "_cpu_bytes_a_second", lambda: 1e9)
    return lambda *options: cli("bench", tiny_spec, "--device", "cpu", *options)


@pytest.fixture
def printed(run):
    def parse(*options):
        status, output, errors = run(*options, "--json")
        assert status == 0, errors
        return json.loads(output)

    return parse


def sequence_with(times_s):
    sequence = Sequence(0, Request(np.zeros(5, np.int64), len(times_s)))
    sequence.times_s = times_s
    return sequence


# ---- Batches


@pytest.mark.parametrize("batch", [1, 3, 256])
def test_a_batch_counts_every_sequence(steps, printed, batch):
    result = printed("--batch", batch, "--prompt-tokens", 1, "--new-tokens", 2)
    assert (result["batch"], result["context_tokens"]) == (batch, 1)
    assert result["runs_ms"] == pytest.approx([batch] * 5)
    assert result["tokens_per_second"] == pytest.approx(1000)


@pytest.mark.parametrize("new_tokens", [2, 6])
def test_steps_with_a_prompt_or_without_some_sequence_are_not_timed(steps, printed, new_tokens):
    """The prompts take several steps, so the first sequence would end before the last began."""
    result = printed("--batch", 5, "--prompt-tokens", 300, "--new-tokens", new_tokens)
    assert result["runs_ms"] == pytest.approx([5] * 5)
    last_run = steps[-(new_tokens - 1) :]
    assert all([order.rows for order in step.orders] == [1] * 5 for step in last_run)
    context = np.mean([order.position + step.step for step in last_run for order in step.orders])
    assert result["context_tokens"] == pytest.approx(context) and context > 300 + new_tokens / 2 - 1
    assert result["first_token_ms"] > 1500
    one = printed("--prompt-tokens", 1, "--new-tokens", 2)
    more_bytes = (5 * context - 1) * TOKEN_BYTES
    assert result["bytes_per_step"] - one["bytes_per_step"] == pytest.approx(more_bytes, abs=1)


def test_a_run_in_which_a_sequence_missed_a_step_is_refused():
    early, late = sequence_with([1, 2, 3, 4, 5]), sequence_with([3, 4, 5])
    assert bench_batch.shared_steps([early, late]) == ([7, 5], [3, 4, 5])
    with pytest.raises(InputError, match="do not fit in memory together"):
        bench_batch.shared_steps([early, sequence_with([3, 5, 6])])


@pytest.mark.parametrize(("pages", "new_tokens"), [(2, 4), (7, 130)])
def test_a_batch_that_does_not_fit_together_is_refused(run, pages, new_tokens):
    """The first cannot begin together, and the second runs out of pages on the way."""
    case = ("--batch", 3, "--prompt-tokens", 9, "--new-tokens", new_tokens)
    status, _, errors = run(*case, "--cache-gb", pages * PAGE_GB)
    assert status == 2 and "do not fit in memory together" in errors


def test_a_head_start_may_not_pass_the_learned_positions(cli, tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 50}
    spec = write_spec(tmp_path, "gpt2", sizes | {"max_position_embeddings": 302})
    case = ("--batch", 5, "--prompt-tokens", 300, "--new-tokens", 2)
    status, _, errors = cli("bench", spec, "--device", "cpu", *case)
    assert status == 2 and "would pass the model's 302 positions" in errors


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_floor_counts_the_experts_that_each_layer_chose(steps, tmp_path, ranks):
    spec = write_spec(tmp_path, "qwen3_moe", TINY | EXPERTS)
    with mpkspec.load(spec, "random", "cpu", tensor_parallel=ranks) as model:
        lowered = model._lowered
        timing = bench_batch.time_batch(model, bench.random_prompts(lowered, 3, 6), 4)
    timed = [step.experts for step in steps if [o.rows for o in step.orders] == [1] * 6][-3:]
    by_layer = [np.mean([len(set(e[:, at : at + 2].flat)) for e in timed]) for at in (0, 2)]
    assert list(timing.experts.values()) == pytest.approx(by_layer) and len(set(by_layer)) == 2
    result = bench.beside_floor(lowered, timing, bench.Bandwidth("cuda", "", 1))
    one_row = floor_bytes(lowered.undivided, 0) + 6 * 4 * TOKEN_BYTES / 2
    more_bytes = (sum(by_layer) - 4) * 3 * 48 * 8 * 2
    assert result.bytes_per_step == pytest.approx(one_row + more_bytes, abs=1)


# ---- Requests


def test_requests_are_timed_from_their_arrival(steps, printed):
    result = printed("--requests", 6, "--prompt-tokens", "100:200", "--new-tokens", 3)
    assert 100 <= result["shortest_prompt"] < result["longest_prompt"] <= 200
    wall_s = (result["all_prompt_tokens"] + 6 * 2) / 1e3
    assert result["runs_s"] == pytest.approx([wall_s] * 3)
    assert result["tokens_per_second"] == pytest.approx(6 * 3 / wall_s)
    assert result["token_gap_p99_ms"] > 100  # a step that also held a prompt


def test_up_to_256_requests_run_together(steps, run):
    status, output, _ = run("--requests", 300, "--prompt-tokens", 1, "--new-tokens", 2)
    assert status == 0 and "300 requests of 1 + 2 tokens" in output
    assert max(len(step.orders) for step in steps) == 256


def test_gaps_lie_between_the_tokens_of_one_request():
    steady = sequence_with(list(range(20, 170)))
    run = bench_requests.Run.of([steady, sequence_with([50, 57, 66, 67])], arrived_s=10)
    assert run == bench_requests.Run(wall_s=159, gap_p50_s=1, gap_p99_s=7, first_token_p50_s=25)


def test_mixed_prompts_repeat_and_share_no_prefix(tiny):
    prompts = bench_requests.mixed_prompts(tiny._lowered, range(2, 5), 200)
    assert prompts == bench_requests.mixed_prompts(tiny._lowered, range(2, 5), 200)
    assert set(map(len, prompts)) == {2, 3, 4} and len({prompt[0] for prompt in prompts}) == 200


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (("--batch", 257), "256"),
        (("--requests", 0), "--requests"),
        (("--requests", 2, "--batch", 2), "neither `--batch`"),
        (("--requests", 2, "--baseline"), "nor `--baseline`"),
        (("--prompt-tokens", "2:4"), "needs `--requests`"),
        *((("--requests", 2, "--prompt-tokens", t), "512:1536") for t in ("4:2", "0", "1:", "x")),
        (("--cache-gb", 0), "above 0"),
        (("--requests", 2, "--cache-gb", PAGE_GB), "`--cache-gb` allows"),
    ],
)
def test_a_case_that_cannot_be_timed_is_refused(run, options, complaint):
    status, output, errors = run(*options)
    assert (status, output) == (2, "") and complaint in errors


@pytest.mark.parametrize("case", [("--batch", 20), ("--requests", 20)])
def test_both_run_on_a_card(cli, card, monkeypatch, tiny_spec, case):
    monkeypatch.setattr("mpkspec.device.cuda.support.Support.bandwidth", lambda *_: 3e12)
    status, _, errors = cli("bench", tiny_spec, "--device", "cuda", *case, "--new-tokens", 4)
    assert status == 0, errors
    assert {name for name, _, _ in card.launches} >= {"mpk_rows2048", "mpk_rows32"}
