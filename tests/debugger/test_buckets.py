"""Traces of steps with many rows: what they hold, what they cost, and every view of them."""

import json

import numpy as np
import pytest

import mpkspec
from mpkspec import InputError
from mpkspec.engine.request import Request
from mpkspec.ir.cost import floor_bytes, row_flops
from mpkspec.lower.pipeline import lower
from mpkspec.trace.analysis.selection import choose_steps, choose_timeline, counterpart
from mpkspec.trace.file import load_trace
from mpkspec.trace.format import Hang, Wait
from mpkspec.trace.hang import explain_hang
from mpkspec.trace.log import REQUEST, REQUEST_EVENTS, Contents
from mpkspec.trace.step import Step
from mpkspec.trace.totals import Totals
from mpkspec.tui import captions
from mpkspec.tui.look import DARK
from tests import shapes
from tests.debugger.test_ranks import assert_adds_up
from tests.debugger.test_viewer import in_a_loop, press, viewing
from tests.families import FAMILIES

# Mixtral's sizes in FAMILIES.
LAYERS, HIDDEN, HEAD_DIM, HEADS, KV_HEADS, MLP, WINDOW, TOP = 2, 60, 10, 6, 2, 43, 21, 2


def record(spec, path, lengths=(3, 5, 4, 140, 9), new_tokens=(2, 7, 5, 3, 7), **options):
    """Three prompts, and two that join them as they decode."""
    requests = [Request(np.arange(n) % 50, new) for n, new in zip(lengths, new_tokens, strict=True)]
    with mpkspec.load(spec, device="cpu", sms=5, **options) as model, model._tracing(path):
        engine = model._engine
        first = engine.submit(requests[:3])
        engine.run_until(lambda: len(first[0].tokens) > lengths[0])
        engine.finish(first + engine.submit(requests[3:]))
    return path


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return shapes.write_spec(tmp_path_factory.mktemp("mixtral"), *FAMILIES["mixtral"])


@pytest.fixture(scope="module")
def path(spec):
    return record(spec, spec.with_name("t.mpktrace"), new_tokens=(2, 40, 40, 3, 12))


@pytest.fixture(scope="module")
def trace(path):
    return load_trace(path)


@pytest.fixture(scope="module")
def mixed(trace):
    (timeline,) = (t for t in trace.timelines if t.kind.name == "rows2048")
    assert timeline.contents == [Contents(2, 149, 2)]
    return timeline


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ((3, 1410, 126), "3 prompts, 1,410 rows; 126 decoding"),
        ((1, 1, 0), "1 prompt, 1 row"),
        ((0, 0, 12.4), "12 decoding"),
        ((0.5, 20.0, 2.25), "0.5 prompts, 20 rows; 2.2 decoding"),
    ],
)
def test_contents_in_words(contents, words):
    assert str(Contents(*contents)) == words


def test_the_log_orders_the_steps_of_all_buckets_and_places_the_events(trace):
    logs = [timeline.log for timeline in trace.timelines]
    steps = {int(n): log.chunks_of(entry) for log in logs for entry, n in enumerate(log.number)}
    ends = {int(n): t.end_ns(i) for t in trace.timelines for i, n in enumerate(t.steps.number)}
    assert sorted(ends, key=ends.get) == sorted(steps) == list(range(len(steps)))
    events = trace.requests
    for request, (length, new) in enumerate([(3, 2), (5, 40), (4, 40), (140, 3), (9, 12)]):
        own = {n: c.tolist()[1:] for n in sorted(steps) for c in steps[n] if c[REQUEST] == request}
        assert list(own.values()) == [[0, length, 1], *([length + i, 1, 1] for i in range(new - 1))]
        names = [REQUEST_EVENTS[event] for event in events.event[events.request == request]]
        queued, admitted, first_token, finished = events.steps_before[events.request == request]
        assert names == ["queued", "admitted", "first_token", "finished"]
        assert queued <= admitted < first_token == min(own) + 1 and finished == max(own) + 1


def test_preemption_cancelling_and_failure_are_events(tiny_spec, tmp_path):
    four_pages_gb = 4.5 * 2 * lower(tiny_spec).plan.page_bytes / 2**30
    model = mpkspec.load(tiny_spec, device="cpu", cache_gb=four_pages_gb, max_context=400)
    with model, model._tracing(tmp_path / "t"):
        requests = [Request(np.ones(n, int), 130) for n in (3, 3, 5, 260)]
        sequences = model._engine.submit(requests)
        sequences[2].cancel()
        model._engine.finish(sequences[:2])
    events = load_trace(tmp_path / "t").requests
    seen = {(int(r), REQUEST_EVENTS[e]) for r, e in zip(events.request, events.event, strict=True)}
    assert {(1, "preempted"), (1, "finished"), (2, "cancelled"), (3, "failed")} <= seen


def test_the_work_and_the_floor_of_a_mixed_step(spec, mixed):
    graph, chunks, ops = lower(spec).plan.graph.source, mixed.log.chunks_of(0), mixed.manifest.ops
    seen = sum(min(at + row + 1, WINDOW) for _, at, rows, _ in chunks for row in range(rows))
    cached = sum(min(at, WINDOW - 1) for _, at, _, _ in chunks)
    chosen = sum(len(np.unique(mixed.experts(0, op))) for op in ops if op.core == "router")
    more_experts = (chosen - LAYERS * TOP) * 3 * HIDDEN * MLP * 2
    kv_bytes = cached * LAYERS * 2 * KV_HEADS * HEAD_DIM * 2
    assert more_experts and kv_bytes
    assert mixed.log.floor_bytes[0] == floor_bytes(graph, 0) + more_experts + kv_bytes

    (matmul_flops, _), logits_flops = row_flops(graph), 2 * HIDDEN * graph.vocabulary
    attention_flops = LAYERS * 4 * HEADS * HEAD_DIM * seen
    assert mixed.log.op_flops.sum() == 151 * matmul_flops + 4 * logits_flops + attention_flops
    for of_ops, of_tasks in (
        (mixed.log.op_flops, mixed.steps.flops),
        (mixed.log.op_bytes, mixed.steps.memory_bytes),
    ):
        assert np.allclose(np.bincount(mixed.tasks.op, of_tasks[0]), of_ops[0], rtol=0, atol=3)
    assert (mixed.steps.streamed_bytes >= mixed.steps.memory_bytes).all()


def test_one_row_has_the_work_that_its_ops_state(spec, trace):
    graph, timeline = lower(spec).plan.graph.source, choose_timeline(trace, "rows32")
    one_row = load_trace(record(spec, spec.with_name("one"), (30,), (3,))).timelines[0]
    assert one_row.log.floor_bytes.tolist() == [floor_bytes(graph, n) for n in (30, 31)]
    assert np.allclose(one_row.steps.memory_bytes[0], one_row.memory_bytes(30), rtol=0, atol=1)
    # The last step of many rows is of two sequences, both past the window.
    assert timeline.log.op_flops[-1].sum() == 2 * one_row.log.op_flops[0].sum()


def test_a_step_without_outputs_reads_no_head(tiny_spec, tmp_path):
    with mpkspec.load(tiny_spec, device="cpu", max_context=600) as model:
        model.generate([1] * 514, 1, trace=tmp_path / "t")
    first, last = (choose_timeline(load_trace(tmp_path / "t"), k) for k in ("rows2048", "rows32"))
    graph = lower(tiny_spec).plan.graph.source
    assert last.log.floor_bytes.tolist() == [floor_bytes(graph, 512)]
    # All that follows the last attention: o_proj, the MLP, two norms and the head.
    unread_bytes = 2 * 48 * (64 + 3 * 100 + 2 + 301)
    assert first.log.floor_bytes.tolist() == [floor_bytes(graph, 0) - unread_bytes]
    head = [op.name for op in first.manifest.ops].index("lm_head")
    assert first.log.op_flops[0, head] == first.log.op_bytes[0, head] == 0


def test_an_expert_s_matmul_knows_its_route(mixed):
    ops = mixed.manifest.ops
    routes = {op.layer: op.choices for op in ops if op.core == "router"}
    running = [(number, op) for number, op in enumerate(ops) if op.runs_an_expert]
    assert len(running) == 2 * LAYERS and all(op.choices == routes[op.layer] for _, op in running)
    task = mixed.tasks.of_op(running[0][0]).start
    details = captions.task_details(Step(mixed, 0), task, DARK).plain
    assert "shares experts" in details and "MFLOP" in details


def test_steps_without_times_are_still_logged(spec, trace, cli, monkeypatch, tmp_path):
    monkeypatch.setattr("mpkspec.trace.record._MOST_RECORDS", 1)
    short = load_trace(record(spec, tmp_path / "t", (3, 5, 4, 2, 6), (2, 40, 40, 3, 12)))
    ours, whole = (choose_timeline(each, "rows32") for each in (short, trace))
    assert len(ours.steps) == 1 and ours.log.contents[0] == Contents(3, 12, 0)
    assert np.array_equal(ours.log.op_flops[0], whole.log.op_flops[0])
    text, logged = " ".join(cli("report", tmp_path / "t")[1].split()), len(ours.log)
    assert "The fullest holds 2 prompts, 8 rows; 2 decoding" in text
    assert f"No times were kept for {logged - 1} of the {logged} rows32 steps, 2 of them" in text
    untimed = {"kind": "rows32", "logged": logged, "steps": logged - 1, "with_prompts": 2}
    assert untimed in json.loads(cli("report", tmp_path / "t", "--json")[1])["untimed"]
    with pytest.raises(InputError, match="none holds a prompt"):
        choose_timeline(short, "prefill")


def test_decode_finds_the_steps_of_a_batch_that_never_had_one_row(spec, tmp_path):
    with mpkspec.load(spec, device="cpu") as model:
        model.generate([[1, 2], [3]], 3, trace=(path := tmp_path / "t.mpktrace"))
    timeline = choose_timeline(load_trace(path), "decode")
    assert [timeline.contents[step].decoding for step in timeline.shown] == [2, 2]


def test_the_old_kinds_find_their_steps(trace, demo):
    def held(kind):
        totals = Totals(choose_timeline(trace, kind))
        return totals.timeline.kind.name, {totals.timeline.contents[i] for i in totals.steps}

    assert held("wide") == held("rows2048") == ("rows2048", {(2, 149, 2)})
    assert held("prefill") == ("rows32", {(3, 12, 0)})
    decoding = ("rows32", {(0, 0, count) for count in (2, 3, 4)})
    assert held("batch8") == held("batch32") == held(None) == decoding
    assert choose_steps(choose_timeline(trace, "batch8"), 1) == [1]
    assert counterpart(demo, "rows2048").kind.name == "wide" and not counterpart(trace, "rows128")
    with pytest.raises(InputError, match="no rows128 steps, only rows32 and rows2048"):
        choose_timeline(trace, "rows128")


def test_the_report_says_what_a_step_holds(cli, path, mixed):
    assert_adds_up(Totals(mixed))
    text = cli("report", path, "--kind", "wide")[1]
    assert "2 prompts, 149 rows; 2 decoding" in text.splitlines()[1] and "TFLOP/s" in text
    facts = json.loads(cli("report", path, "--kind", "wide", "--against", path, "--json")[1])
    held = {"prompts": 2, "prompt_rows": 149, "decoding": 2}
    assert facts["holds"] == facts["against"]["holds"] == held
    assert facts["untimed"] == facts["ledger"] == facts["against"]["differences"] == []
    assert facts["run"] == {"steps": 40, "mixed_steps": 1, "fullest_mixed_step": held}
    assert facts["contents"][0].items() >= held.items() and len(facts["experts"]) == LAYERS


def test_pictures_and_perfetto(cli, path, tmp_path):
    for level in ("op", "task"):
        assert (
            cli("graph", path, "--kind", "wide", "--level", level, "-o", tmp_path / "g.dot")[0] == 0
        )
        assert "2 prompts, 149 rows; 2 decoding" in (tmp_path / "g.dot").read_text()
    cli("report", path, "--kind", "prefill", "--perfetto", tmp_path / "p.json")
    events = json.loads((tmp_path / "p.json").read_text())["traceEvents"]
    tasks = [event["args"] for event in events if event.get("cat") == "task"]
    assert {facts["step_holds"] for facts in tasks} == {"3 prompts, 12 rows"}
    flops = choose_timeline(load_trace(path), "rows32").steps.flops[0].sum()
    assert sum(facts.get("flops", 0) for facts in tasks) == flops > 0


def test_a_hang_names_the_worker(mixed):
    task = mixed.tasks.of_op([op.runs_an_expert for op in mixed.manifest.ops].index(True)).start
    wait = Wait(task=task, awaited="tile", event=int(mixed.events.wait[task]), seen=0)
    hang = Hang(kind="rows2048", deadline_ns=10**9, waits=[wait], silent_sms=[])
    text = "\n".join(explain_hang(hang, mixed.tasks, mixed.events, mixed.describe))
    assert "a rows2048 step" in text and "partial sums" in text and "layer 0, worker 0" in text


@in_a_loop
async def test_the_viewer_steps_from_bucket_to_bucket(path, mixed):
    async with viewing(path, size=(120, 24)) as pilot:
        assert "rows32 39/39: 2 decoding" in await press(pilot)
        for _ in range(39 - mixed.steps.number[0]):
            pilot.app.action_step(-1)
        for keys in ("enter b f c", "2", "3", "4", "5", "7"):
            assert "rows2048 1/1: 2 prompts, 149 rows; 2 decoding" in await press(pilot, keys)
