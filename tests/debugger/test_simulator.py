"""The simulator's mechanics. benchmarks/simulator.py holds it to real runs."""

import pytest

from mpkspec import InputError
from mpkspec.api.drafter import with_draft
from mpkspec.ir.layout import TILE_BYTES
from mpkspec.lower.pipeline import lower
from mpkspec.tools.what_if.oracle import Answer, Oracle
from mpkspec.tools.what_if.simulate import simulate_spec
from mpkspec.tools.what_if.steps import Batch, batches_for
from mpkspec.trace.file import load_trace
from mpkspec.trace.format import ENDED, READY, STARVED
from mpkspec.trace.ledger.bound import mean_bound
from mpkspec.trace.loading.consistency import inconsistency
from mpkspec.trace.profile import CoreCost, load_profile
from mpkspec.trace.simulator import Changes, simulate
from mpkspec.trace.totals import Totals
from tests.debugger.small import small_trace
from tests.shapes import UNUSUAL

H100 = load_profile("h100")


def ideal(**figures):
    """Tasks of 100 ns and hand-offs of 10, with memory that is never the limit."""
    plain = {"latency_ns": 1, "bytes_a_second": 1e18, "handoff_ns": 10, "handoff_queues": 0}
    plain["counter_ns"] = 0
    return H100.model_copy(update={**plain, "cores": {"matmul": CoreCost(task_ns=100)}, **figures})


@pytest.mark.parametrize(
    ("changes", "ready", "ended"),
    [
        (Changes(), [10, 10, 120, 120, 230], [110, 110, 220, 220, 330]),
        (Changes(free_handoffs=True), [0, 0, 100, 100, 200], [100, 100, 200, 200, 300]),
        (Changes(speedups={"a": 2, "b": 4}), [10, 10, 70, 70, 180], [60, 60, 95, 170, 280]),
        (Changes(free_ops=frozenset("a")), [10, 10, 20, 20, 130], [10, 10, 120, 120, 230]),
        (Changes(delays_ns={0: 7}), [10, 10, 127, 120, 237], [117, 110, 227, 220, 337]),
    ],
)
def test_a_small_schedule(changes, ready, ended):
    (times,) = simulate(small_trace().timelines[0], ideal(), 0, changes).times
    assert (times[:, READY].tolist(), times[:, ENDED].tolist()) == (ready, ended)
    assert not times[:, STARVED].any()


def test_slow_memory_sets_the_pace():
    """Every SM's loader is busy all the time, so the step is its bytes over the bandwidth."""
    profile = H100.model_copy(update={"bytes_a_second": 1e10})
    totals = Totals(simulate_spec(lower("llama-3.2-1b"), profile).timelines[0])
    assert 0.97 < totals.step_ns / totals.floor_ns < 1.03


def test_one_sm_is_bound_by_its_tiles_in_flight():
    """Attention's heads, one after another, would outlast their tiles."""
    slow = H100.model_copy(update={"latency_ns": 1000})
    (timeline,) = simulate_spec(
        lower("llama-3.2-1b"), slow, what_if="sms=1,attention=free"
    ).timelines
    totals = Totals(timeline)
    assert totals.step_ns == pytest.approx(
        totals.bytes.sum() / (timeline.kind.tiles_in_flight * TILE_BYTES) * slow.latency_ns,
        rel=0.02,
    )


@pytest.mark.parametrize("sms", [1, 7, 300])
def test_a_simulation_is_a_valid_trace_that_says_what_it_is(sms):
    trace = simulate_spec(lower(UNUSUAL), H100, 0, f"sms={sms}")
    assert inconsistency(trace) is None and trace.manifest.provenance.startswith("SIMULATED")


def test_the_demo_is_predicted_from_its_own_schedule_and_sources(demo):
    totals = Totals(demo.timelines[0])
    oracle = Oracle(totals)
    assert oracle.before_ns == pytest.approx(totals.step_ns, rel=0.1)
    assert oracle.ask("logits=2x").change_ns == pytest.approx(-totals.folds[7].cost_ns / 2, rel=0.2)
    assert oracle.ask("sms=66").change_ns > 100_000 and oracle.ask("sms=132").change_ns == 0


@pytest.mark.parametrize(
    ("question", "words"),
    [
        ("atention=2x", "`attention`"),
        ("attention=0x", "OP=2x"),
        ("sms=0", "from 1"),
        ("fast", "OP=2x"),
        ("attention_part=4", "did you mean `attention_parts`"),
        ("quantise=fp8", "did you mean `quantize`"),
        ("schedule: {parts: 4}", "no key `parts`"),
        ("", "empty"),
        ("accept=3", "need a drafter"),
        ("draft=mtp", "no multi-token head"),
        ("kv_cache=int4", "bf16 or fp8"),
        ("up_proj=2x", "fused into"),
    ],
)
def test_bad_questions(demo, question, words):
    with pytest.raises(InputError, match=words):
        Oracle(Totals(demo.timelines[0])).ask(question)


def test_a_question_builds_on_the_profile_and_the_changes_of_its_trace():
    lowered, slow = (
        lower("smollm2-135m"),
        H100.model_copy(update={"device": "Slow", "handoff_ns": 9000}),
    )
    before, after = (
        Totals(simulate_spec(lowered, slow, what_if=f"attention={times}x").timelines[0])
        for times in (4, 8)
    )
    answer = Oracle(before).ask("attention=2x")
    assert (answer.before_ns, answer.after_ns, before.floor_ns) == (
        before.step_ns,
        after.step_ns,
        None,
    )


SHORT = ["num_hidden_layers=2", "vocab_size=2048"]


def simulated(lowered, sequences=None, prompt_tokens=None, context=256, what_if="", profile=H100):
    batches = batches_for(lowered, sequences, context, prompt_tokens)
    trace = simulate_spec(lowered, profile, what_if=what_if, batches=batches)
    assert inconsistency(trace) is None
    return trace


@pytest.fixture(scope="module")
def dense():
    return lower("qwen3-8b", SHORT)


def test_more_rows_take_larger_buckets_and_never_beat_their_bound(dense):
    cases = [(8, None), (100, None), (None, 1024), (8, 1024)]
    steps = [Totals(simulated(dense, *case).timelines[0]) for case in cases]
    assert [own.timeline.kind.name for own in steps] == ["rows32", "rows128", *["rows2048"] * 2]
    assert [tuple(own.contents) for own in steps[2:]] == [(1, 1024, 0), (1, 1024, 8)]
    assert steps[0].step_ns < steps[1].step_ns < steps[2].step_ns
    assert all(1 < own.step_ns / mean_bound(own).ns < 2.5 for own in steps)


def test_slow_memory_sets_the_pace_of_a_batch_with_experts():
    unshared = H100.many_rows.model_copy(update={"bandwidth_share": 1})
    slow = H100.model_copy(update={"bytes_a_second": 1e10, "many_rows": unshared})
    trace = simulated(lower("qwen3-30b-a3b", SHORT), 16, profile=slow)
    totals = Totals(timeline := trace.timelines[0])
    assert 1 < totals.step_ns / totals.floor_ns < 1.03
    # With every row on the same experts, they are read once.
    batch = Batch.of(timeline, 0)
    alike = batch._replace(experts=batch.experts[[0] * 16])
    (same,) = simulate_spec(lower("qwen3-30b-a3b", SHORT), slow, batches=[alike]).timelines
    assert Totals(same).step_ns < totals.step_ns / 4


def test_what_ifs_on_a_batch(dense):
    oracle = Oracle(totals := Totals(simulated(dense, 8, context=8000).timelines[0]))
    assert oracle.before_ns == totals.step_ns
    for question in ("handoffs=free", "attention=2x", "quantize=fp8", "kv_cache=fp8"):
        assert -totals.step_ns / 2 < oracle.ask(question).change_ns < -totals.step_ns / 100
    assert oracle.ask("quantize=bf16").change_ns == 0


def test_dequantising_costs_what_the_profile_says(dense):
    tasks = {name: costs | {"decoding µs": 1000} for name, costs in H100.many_rows.tasks.items()}
    extras = {"int4": CoreCost(task_ns=0, tile_ns=5000)}
    many_rows = H100.many_rows.model_copy(update={"tasks": tasks})
    slow = H100.model_copy(update={"extras": extras, "many_rows": many_rows})
    for sequences in (1, 8):
        usual, slower = (
            simulated(dense, sequences, what_if="quantize=int4-g64", profile=own).timelines[0]
            for own in (H100, slow)
        )
        assert slower.end_ns(0) > 2 * usual.end_ns(0)


def test_a_drafter_is_compared_by_the_token():
    lowered = lower("qwen3.5-9b", ["num_hidden_layers=4", "vocab_size=2048"])
    plain = Totals(simulated(lowered).timelines[0])
    rounds = Totals(simulated(with_draft(lowered, "mtp")).timelines[0])
    assert rounds.timeline.kind.name == "round32" and rounds.timeline.steps.rows.tolist() == [4]
    answer = Oracle(plain).ask("draft=mtp")
    assert answer == Answer("draft=mtp,accept=2.5", plain.step_ns, rounds.step_ns / 2.5, True)
    assert answer.text.startswith("Simulated with draft=mtp,accept=2.5, a token is ")
    assert answer.text.endswith(
        f"{answer.after_ns / 1e3:,.1f} µs, from {plain.step_ns / 1e3:,.1f} µs."
    )
    oracle = Oracle(rounds)
    answer = oracle.ask("draft=none,accept=2")
    assert (answer.before_ns, answer.after_ns) == pytest.approx(
        (rounds.step_ns / 2, plain.step_ns), rel=0.01
    )
    with pytest.raises(InputError, match="at most 4 tokens"):
        oracle.ask("draft=none,accept=5")


@pytest.mark.parametrize(
    ("as_yaml", "question"),
    [
        ("schedule: {ring_tiles: 4, handoff: counters}", "ring_tiles=4,handoff=counters"),
        ("quantize: {format: fp8}, kv_cache: fp8", "quantize=fp8,kv_cache=fp8"),
        ("draft: {model: ngram, tokens: 2}", "draft=ngram,draft_tokens=2"),
    ],
)
def test_a_what_if_may_be_written_as_the_findings_write_it(dense, as_yaml, question):
    oracle = Oracle(Totals(simulated(dense).timelines[0]))
    assert oracle.ask(as_yaml).change_ns == oracle.ask(question).change_ns != 0


@pytest.mark.parametrize(
    ("prompt_tokens", "question", "words"),
    [
        (100, "draft=ngram", "drafts nothing if it holds a prompt"),
        (100, "attention_parts=4", "only to steps of one row"),
        (None, "prefetch_gap_cycles=0", "does not model"),
    ],
)
def test_a_change_that_is_ignored_is_said_to_be(dense, prompt_tokens, question, words):
    oracle = Oracle(Totals(simulated(dense, None, prompt_tokens).timelines[0]))
    text = oracle.ask(question).text
    assert "a step takes as long." in text and words in text
    assert not oracle.ask("ring_tiles=4").caveat


def test_a_later_drafter_replaces_an_earlier_one_with_its_drafts(dense):
    rounds = Totals(simulated(dense, what_if="draft=ngram,draft_tokens=3").timelines[0])
    assert rounds.timeline.steps.rows.tolist() == [4]
    assert Oracle(rounds).ask("draft=none").question == "draft=none,accept=2.5"


def test_a_long_prompt_is_simulated_step_by_step(cli, tiny_spec, tmp_path):
    status, out, _ = cli("simulate", tiny_spec, "--prompt-tokens", 4100, "-o", tmp_path / "t")
    assert status == 0 and "in 3 steps" in out
    large, small = load_trace(tmp_path / "t").timelines
    assert (large.steps.rows.tolist(), small.steps.rows.tolist()) == ([2048, 2048], [4])
    status, out, _ = cli("report", tmp_path / "t", "--kind", "rows32", "--against", tiny_spec)
    assert status == 0 and "comparing" not in out


def test_a_profile_without_costs_for_many_rows_says_so(dense):
    with pytest.raises(InputError, match="no costs for steps of many rows"):
        simulated(dense, 2, profile=H100.model_copy(update={"many_rows": None}))


def test_a_profile_without_a_class_of_matmul_charges_for_the_most_similar(dense):
    tasks = H100.many_rows.tasks
    lacking = {name: costs for name, costs in tasks.items() if name != "narrow matmul"}
    steps_ns = []
    for own in lacking, lacking | {"narrow matmul": tasks["matmul"]}:
        profile = H100.model_copy(
            update={"many_rows": H100.many_rows.model_copy(update={"tasks": own})}
        )
        steps_ns.append(simulated(dense, 48, profile=profile).timelines[0].end_ns(0))
    assert steps_ns[0] == steps_ns[1]
