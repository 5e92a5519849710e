"""Lists of prompts, run side by side."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

import mpkspec
from mpkspec import InputError, RunError
from mpkspec.engine.request import Request
from mpkspec.errors import format_bytes
from mpkspec.ir.cost import floor_bytes
from mpkspec.ir.layout import PAGE_TOKENS
from mpkspec.lower.pipeline import lower
from mpkspec.trace.file import load_trace
from mpkspec.trace.step import Step
from mpkspec.tui import captions
from tests import shapes
from tests.engine.scripts import assert_nothing_leaks, new_tokens
from tests.engine.watch import commands_of
from tests.families import FAMILIES

SAMPLED = {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "seed": 7}
GPT2 = {"vocab_size": 331, "hidden_size": 57, "num_attention_heads": 3, "num_hidden_layers": 2}
TOKEN_BYTES = 2 * 2 * 32 * 4  # of the tiny model's KV, in float32
PAGE_BYTES = TOKEN_BYTES * PAGE_TOKENS
NAN_TOKEN, STOP_TOKEN = 9, 5


def prompts_of(*lengths):
    random = np.random.default_rng(0)
    return [random.integers(300, size=length).tolist() for length in lengths]


def outcomes(results):
    return [(r.text, r.token_ids, r.finish_reason, r.prompt_tokens, r.seed) for r in results]


def write_prompts(folder, prompts):
    (path := folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    return path


@pytest.fixture
def leave_pages(monkeypatch):
    def leave(pages):
        name = "mpkspec.device.numpy.backend.free_host_bytes"
        monkeypatch.setattr(name, lambda: pages * PAGE_BYTES)

    return leave


@pytest.fixture
def counter(tmp_path):
    """A spec in which each token is followed by the next, except that one gives NaN."""
    table = np.eye(16, dtype=np.float32)
    head = np.roll(table, 1, axis=0)
    table[NAN_TOKEN] = np.nan
    save_file({"table.weight": table, "head.weight": head}, tmp_path / "model.safetensors")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": STOP_TOKEN}))
    (tmp_path / "counter.yaml").write_text(
        "checkpoint: .\nmodel:\n"
        "  - x: {op: embed, in: tokens, weight: table, rows: 16, size: 16}\n"
        "  - logits: {op: linear, in: x, weight: head, size: 16}\n"
    )
    return tmp_path / "counter.yaml"


@pytest.fixture
def counting(counter):
    with mpkspec.load(counter, device="cpu") as model:
        yield model


@pytest.mark.parametrize("family", [FAMILIES["qwen3"], FAMILIES["mixtral"], ("gpt2", GPT2)])
def test_mixed_lengths_give_what_they_give_alone(tmp_path, family):
    prompts = prompts_of(3, 70, 1, 62, 17)
    with mpkspec.load(shapes.write_spec(tmp_path, *family), device="cpu") as model:
        in_rows = model.logits(prompts[-1], kind="rows32")
        np.testing.assert_allclose(in_rows, model.logits(prompts[-1]), atol=1e-4)
        for options in ({}, SAMPLED):
            seeds = ({"seed": options["seed"] + n} if options else {} for n in range(5))
            alone = [model.generate(prompt, 5, **options | next(seeds)) for prompt in prompts]
            assert outcomes(model.generate(prompts, 5, batch=3, **options)) == outcomes(alone)
    assert len({result.text for result in alone}) == len(prompts)


@pytest.mark.parametrize(("batch", "most"), [(None, 32), (5, 5), (256, 33)])
def test_no_more_prompts_share_a_step_than_the_batch(tiny, batch, most):
    prompts = prompts_of(*[1, 2, 3] * 11)
    in_turn, commands = tiny.generate(prompts, 2, batch=1, **SAMPLED), commands_of(tiny._engine)
    assert outcomes(tiny.generate(prompts, 2, batch=batch, **SAMPLED)) == outcomes(in_turn)
    assert max(len(command.orders) for command in commands) == most


def test_one_prompt_decodes_in_steps_of_one_row(tiny):
    commands = commands_of(tiny._engine)
    assert len(tiny.generate([[1]], 2, batch=8)) == 1
    assert {command.bucket for command in commands} == {"decode"}


def test_pages_are_reused_and_all_come_back(tiny, leave_pages):
    sizes = [(PAGE_TOKENS, 6), (2, 2), (PAGE_TOKENS - 2, 3), (1, 1), (5, 4)]
    requests, engine = [Request(np.arange(length), new) for length, new in sizes], tiny._engine
    leave_pages(3)
    engine.finish(sequences := engine.submit(requests))
    assert engine.scheduler.pool.size == 3
    assert_nothing_leaks(engine)
    alone = [tiny.generate(request.prompt, request.new_tokens).token_ids for request in requests]
    assert list(map(new_tokens, sequences)) == alone


def test_requests_wait_for_pages_in_order(tiny, leave_pages):
    prompts = prompts_of(PAGE_TOKENS, PAGE_TOKENS, 1)
    alone = tiny.generate(prompts, 3, batch=1)
    leave_pages(3)
    first, second, small = results = tiny.generate(prompts, 3)
    assert outcomes(results) == outcomes(alone)
    assert first.last_token_ms < second.first_token_ms <= small.first_token_ms
    assert small.first_token_ms < second.last_token_ms


@pytest.mark.parametrize("batch", [3, 1])
def test_one_that_can_never_fit_is_refused_and_the_others_finish(tiny, leave_pages, batch):
    prompts, done = prompts_of(2, PAGE_TOKENS, 4), []
    alone = tiny.generate(prompts[::2], 3, batch=1)
    leave_pages(1)
    needed, free = format_bytes(2 * PAGE_BYTES), format_bytes(PAGE_BYTES)
    with pytest.raises(InputError, match=f"^prompt 2: .*would take {needed}, but .*{free}"):
        tiny.generate(prompts, 3, batch=batch, on_done=done.append)
    assert outcomes(done[::2]) == outcomes(alone)
    assert (done[1].finish_reason, done[1].token_ids) == ("error", []) and needed in done[1].error


@pytest.mark.parametrize("batch", [1, 2])
def test_nan_ends_only_its_own_request(counting, batch):
    done = []
    with pytest.raises(RunError, match=r"^prompt 2: .*position 3 are NaN.*\nprompt 3: .*NaN"):
        counting.generate([[0], [7], [NAN_TOKEN], [10]], 4, batch=batch, on_done=done.append)
    assert [r.token_ids for r in done] == [[1, 2, 3, 4], [8, 9], [], [11, 12, 13, 14]]
    assert [r.finish_reason for r in done] == ["length", "error", "error", "length"]


def test_many_failures_make_a_short_message(counting):
    with pytest.raises(RunError, match=r"prompt 10: .*\nand 3 more$"):
        counting.generate([[NAN_TOKEN]] * 13, 2)


@pytest.mark.parametrize("batch", [1, 3])
def test_stop_strings_and_stop_tokens(counting, batch):
    prompts, stops = [[10], [3], [11], [15], [4]], ["12 13", "3 x"]
    results = counting.generate(prompts, 4, batch=batch, stop=stops)
    assert outcomes(results) == outcomes(counting.generate(p, 4, stop=stops) for p in prompts)
    assert [r.token_ids for r in results] == [[11, 12, 13], [4, 5], [12, 13], [0, 1, 2, 3], [5]]
    assert [r.text.strip() for r in results] == ["11", "4", "", "0 1 2 3", ""]
    assert [r.finish_reason for r in results] == ["stop", "stop", "stop", "length", "stop"]


def test_callbacks_keep_the_order_of_the_prompts(counting):
    heard, steps = [], []
    counting._engine.backend.order = lambda program: steps.append(0) or range(len(program.tasks))
    results = counting.generate(
        [[10], [3], [15]],
        3,
        on_text=lambda piece: heard.append((int(piece), len(steps))),
        on_done=heard.append,
    )
    assert results[1].last_token_ms < results[0].last_token_ms
    assert heard == [
        *[(11, 1), (12, 2), (13, 3), results[0]],
        *[(4, 3), results[1]],
        *[(0, 3), (1, 3), (2, 3), results[2]],
    ]


def test_an_interrupt_cancels_the_rest_and_keeps_the_trace(tiny, tmp_path):
    def interrupt(result):
        raise KeyboardInterrupt

    prompts = prompts_of(1, 2, 3)
    with pytest.raises(KeyboardInterrupt):
        tiny.generate(prompts, 3, batch=2, on_done=interrupt, trace=tmp_path / "t")
    assert sum(len(timeline.steps) for timeline in load_trace(tmp_path / "t").timelines) == 3
    assert_nothing_leaks(tiny._engine)
    assert outcomes(tiny.generate(prompts, 3)) == outcomes(tiny.generate(prompts, 3, batch=1))


@pytest.mark.parametrize("batch", [0, 257, 1.5, True, "2"])
def test_a_wrong_batch(tiny, batch):
    with pytest.raises(InputError, match="batch must be a whole number from 1 to 256"):
        tiny.generate([[1], [2]], batch=batch)


@pytest.mark.parametrize("command", ["run", "bench"])
def test_the_batch_is_checked_before_the_spec_is_read(cli, command):
    status, _, errors = cli(command, "absent.yaml", "--batch", 257)
    assert status == 2 and "from 1 to 256" in errors


def test_run_prints_in_order_and_counts_the_wall_time(cli, counter, tmp_path):
    prompts = write_prompts(tmp_path, [[10], [3], [1, 15]])
    run = ("run", counter, "--device", "cpu", "--prompts", prompts, "--max-new-tokens", 3)
    status, output, _ = cli(*run, "--batch", 2)
    assert status == 0 and output == cli(*run, "--batch", 1)[1]
    assert [line.strip() for line in output.splitlines()] == ["11 12 13", "4", "0 1 2"]
    _, output, errors = cli(*run, "--batch", 2, "--json")
    last = json.loads(output.splitlines()[-1])
    wall_ms = last["first_token_ms"] + 2 * last["ms_per_token"]
    assert "3 prompts, up to 2 at a time: 4 prompt tokens and 8 new" in errors
    speed = re.search(r"\(([\d,.]+) new tokens/s\)", errors)[1]
    assert float(speed.replace(",", "")) == pytest.approx(8e3 / wall_ms, abs=0.06)


def test_run_keeps_a_line_for_a_prompt_that_fails(cli, counter, tiny_spec, tmp_path):
    def run(spec, prompts, *more):
        options = ("--device", "cpu", "--max-new-tokens", 2, "--json", *more)
        status, output, errors = cli(
            "run", spec, "--prompts", write_prompts(tmp_path, prompts), *options
        )
        reasons = [json.loads(line)["finish_reason"] for line in output.splitlines()]
        assert reasons == ["length", "error", "length"] and "error: prompt 2: " in errors
        return status

    assert run(counter, [[0], [NAN_TOKEN], [1]]) == 1
    assert run(tiny_spec, prompts_of(1, PAGE_TOKENS, 1), "--cache-gb", PAGE_BYTES / 2**30) == 2


@pytest.mark.parametrize("name", ["qwen3", "mixtral"])
def test_the_debugger_reads_batch_steps(cli, tmp_path, name):
    spec, path = shapes.write_spec(tmp_path, *FAMILIES[name]), tmp_path / "t.mpktrace"
    with mpkspec.load(spec, device="cpu", sms=3) as model:
        model.generate(prompts_of(2, 5, 4), 3, batch=2, trace=path)
    timeline = next(t for t in load_trace(path).timelines if t.kind.name == "rows32")
    assert timeline.steps.position.tolist() == [0, 7, 9, 0]
    assert timeline.steps.rows.tolist() == [7, 2, 2, 4]
    for kind in ((), ("--kind", "batch8")):
        status, text, _ = cli("report", path, *kind)
        assert status == 0 and "down_proj" in text
        for level in ("op", "task"):
            assert cli("graph", path, "-o", tmp_path / "g.dot", "--level", level, *kind)[0] == 0
            assert "down_proj" in (tmp_path / "g.dot").read_text()
    step = Step(timeline, 1)
    assert "rows32 2/4" in captions.title(step).plain
    regions = [captions._region(step, task) for task in range(len(timeline.tasks))]
    assert any("streams" in region for region in regions)
    assert any("expert" in region for region in regions) == (name == "mixtral")


def test_the_floor_counts_the_experts_that_rows_are_expected_to_choose():
    graph = lower("qwen3-30b-a3b", ["num_hidden_layers=1"]).plan.graph.source
    more_experts = 128 * (1 - (1 - 8 / 128) ** 32) - 8
    more_bytes = floor_bytes(graph, 0, 32) - floor_bytes(graph, 0)
    assert more_bytes == pytest.approx(more_experts * 3 * 768 * 2048 * 2)
