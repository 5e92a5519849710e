"""Events allow only orders that give one result, and the verifier rejects programs that do not."""

import random
from dataclasses import replace

import numpy as np
import pytest

import mpkspec
from mpkspec.ir.records import STEP_EVENT
from mpkspec.lower.pipeline import lower
from mpkspec.lower.schedule.verify import VerifyError, verify
from mpkspec.schema.tuning import Tuning
from tests.buckets import program_of
from tests.families import FAMILIES
from tests.shapes import AWKWARD, REAL, UNUSUAL, some_tokens, write_spec

COUNTERS = Tuning(handoff="counters")


def any_allowed_order(seed, latest_first):
    """Ignores the SMs' queues, so that only the events keep tasks in order."""
    rng = random.Random(seed)

    def order(program):
        events = program.events
        missing = events.count.copy()
        ready = np.flatnonzero(events.wait == STEP_EVENT).tolist()
        while ready:
            task = max(ready) if latest_first else rng.choice(ready)
            ready.remove(task)
            yield task
            for event in events.signals(task):
                missing[event] -= 1
                if not missing[event] and event != STEP_EVENT:
                    ready += np.flatnonzero(events.wait == event).tolist()
        assert not missing.any()

    return order


def without_signal(program, signal):
    events = program.events
    kept = np.arange(len(events.signal_task)) != signal
    count = np.bincount(events.signal_event[kept], minlength=len(events.count))
    fewer = replace(
        events,
        count=count,
        signal_task=events.signal_task[kept],
        signal_event=events.signal_event[kept],
    )
    return replace(program, events=fewer)


@pytest.fixture
def deep_spec(tmp_path):
    family, params = AWKWARD["head-128"]
    return write_spec(tmp_path, family, params | {"num_hidden_layers": 4})


@pytest.fixture
def program(deep_spec):
    return program_of(lower(deep_spec), "decode", 12, tuning=COUNTERS)


@pytest.fixture
def polled(deep_spec):
    return program_of(lower(deep_spec), "decode", 12, tuning=Tuning())


@pytest.mark.parametrize("handoff", ["data", "counters"])
@pytest.mark.parametrize("unusual", [False, True])
def test_any_order_gives_the_same_bits(deep_spec, spec_file, unusual, handoff):
    tokens = some_tokens(4, 700)
    text = f"extends: {UNUSUAL if unusual else deep_spec}\nschedule: {{handoff: {handoff}}}"
    with mpkspec.load(spec_file(text, "scheduled.yaml"), device="cpu", sms=11) as model:
        buffers = model._engine.backend.program("decode").plan.buffers
        assert (len(set(buffers.values())) < len(buffers)) == (handoff == "counters")
        expected = model.logits(tokens, kind="decode")
        assert np.isfinite(expected).all()
        for seed in range(6):
            model._engine.backend.order = any_allowed_order(seed, latest_first=seed == 0)
            assert np.array_equal(model.logits(tokens, kind="decode"), expected)


def test_an_order_that_events_forbid_gives_another_result(tiny):
    expected = tiny.logits([1, 2])
    tiny.logits([3, 4])  # or the buffers would hold the right values already

    def backwards(program):  # but for the last, which needs the next step to have been planned
        return [*reversed(range(len(program.tasks) - 1)), len(program.tasks) - 1]

    tiny._engine.backend.order = backwards
    assert not np.array_equal(tiny.logits([1, 2]), expected)


def test_a_task_cannot_leave_its_regions(tiny):
    (backend := tiny._engine.backend).prepare("rows128")
    task = backend._loaded["rows128"].tasks[3]
    read = next(key for key in task.regions if key[0] == "read")
    task.regions[read] = [(0, 1)]
    with pytest.raises(mpkspec.RunError, match="did not declare its read"):
        tiny.logits([1, 2])


def test_removing_an_edge_is_rejected(program):
    """Save where the producer comes earlier on the very SM that waits."""
    tasks, events = program.tasks, program.events
    tried = 0
    for signal in range(0, len(events.signal_task), 3):
        waiters = np.flatnonzero(events.wait == events.signal_event[signal])
        if (tasks.sm[waiters] == tasks.sm[events.signal_task[signal]]).all():
            continue
        tried += 1
        with pytest.raises(VerifyError, match=r"race|end of the step"):
            verify(without_signal(program, signal))
    assert tried > 50


def test_a_wrong_count_is_rejected(program):
    count = program.events.count.copy()
    count[5] -= 1
    with pytest.raises(VerifyError, match="event 5 expects"):
        verify(replace(program, events=replace(program.events, count=count)))


def test_a_queue_reordered_into_a_cycle_is_rejected(program):
    queue, end = program.tasks.queue.copy(), program.tasks.queue_start[1]
    queue[:end] = queue[:end][::-1]
    with pytest.raises(VerifyError, match=r"deadlock.*\.yaml:\d+"):
        verify(replace(program, tasks=replace(program.tasks, queue=queue)))


def sharing_a_buffer(program, first, second):
    """The first value of one name, and the first or last of another."""
    buffers = dict(program.plan.buffers)
    named = [[value for value in buffers if value.name == name] for name in (first, second)]
    buffers[named[1][-(first == second)]] = buffers[named[0][0]]
    return replace(program, plan=replace(program.plan, buffers=buffers))


def test_a_buffer_reused_too_early_is_rejected(program):
    with pytest.raises(VerifyError, match="race: the write of `v`"):
        verify(sharing_a_buffer(program, "k", "v"))


def test_a_polled_buffer_may_not_be_reused_however_late(polled):
    with pytest.raises(VerifyError, match="race: a poll for `k` may find `k`"):
        verify(sharing_a_buffer(polled, "k", "k"))


def test_only_the_end_of_a_polled_step_has_counters(polled):
    waiters = {polled.plan.ops[op].name for op in polled.tasks.op[polled.counted.wait > 0]}
    assert waiters == {"shortlist", "sample"}
    assert polled.counted.count.sum() < polled.events.count.sum() / 4


def test_polls_alone_do_not_end_a_step(last_token_wins):
    """Data would order the SMs that have no share of the logits, but not their other stores."""
    text = last_token_wins.read_text() + "  - logits: {op: linear, in: logits, weight: w, size: 5}"
    last_token_wins.write_text(text)
    program = program_of(lower(last_token_wins), "decode", 12)
    tasks, events = program.tasks, program.events
    closing = events.signal_event == events.wait[-1]
    (signal, *_) = np.flatnonzero(closing & (tasks.op[events.signal_task] < tasks.op[-1] - 2))
    with pytest.raises(VerifyError, match="race: the next step may begin during"):
        verify(without_signal(program, signal))


def test_a_gap_between_tasks_is_rejected(program):
    last = program.tasks.last.copy()
    last[0] -= 1
    with pytest.raises(VerifyError, match="cover each unit"):
        verify(replace(program, tasks=replace(program.tasks, last=last)))


def test_attention_waits_only_for_its_own_head():
    program = program_of(lower("llama-3.2-1b"), "decode", 132)
    op = next(n for n, op in enumerate(program.plan.ops) if op.name == "attention")
    waits = program.events.wait[program.tasks.of_op(op)]
    assert len(set(waits)) == 32 and program.events.count[waits].max() < 16


@pytest.mark.parametrize("waves", [1, 2])
def test_write_after_read_gets_its_own_edges(monkeypatch, waves):
    """With buffers reused at once, the data edges alone would not keep writers behind readers."""
    tokens = some_tokens(3, 700)
    with mpkspec.load(UNUSUAL, device="cpu", sms=11) as model:
        expected = model.logits(tokens)
    monkeypatch.setattr("mpkspec.lower.schedule.place._WAVES_BEFORE_REUSE", waves)
    with mpkspec.load(UNUSUAL, device="cpu", sms=11) as model:
        model._engine.backend.order = any_allowed_order(0, latest_first=True)
        assert np.array_equal(model.logits(tokens), expected)


def test_attention_beside_a_matmul_is_whole_and_has_sms_enough(tmp_path):
    family, params = REAL["Pythia-2.8B"]
    lowered = lower(write_spec(tmp_path, family, params | {"num_hidden_layers": 1}))
    program = program_of(lowered, "decode", 132)
    names = [op.name for op in program.plan.ops]
    own = program.tasks.of_op(names.index("attention"))
    assert lowered.buckets(132)[-1].name == "long"
    assert "merge" not in names and (program.tasks.last - program.tasks.first)[own].max() <= 4


@pytest.mark.parametrize(
    ("bucket", "appender"), [("rows32", "append"), ("rows2048", "k_proj"), ("rows2048", "v_proj")]
)
def test_a_cache_read_that_may_pass_the_same_steps_append_is_rejected(bucket, appender):
    program = program_of(lower("qwen3-0.6b", {"num_hidden_layers": 1}), bucket, 12)
    names = [op.name for op in program.plan.ops]
    append, attention = names.index(appender), names.index("attention")
    tasks, events = program.tasks, program.events
    awaited = np.isin(events.signal_event, events.wait[tasks.of_op(attention)])
    signals = np.flatnonzero(awaited & (tasks.op[events.signal_task] == append))
    assert len(signals)
    for signal in signals:
        with pytest.raises(
            VerifyError, match=r"race: the read of .* may come before the append of"
        ):
            verify(without_signal(program, signal))


def test_partial_sums_that_may_be_overwritten_while_in_use_are_rejected(deep_spec):
    """Two matmuls of one wave have slots of their own, and nothing orders them."""
    program = program_of(lower(deep_spec), "rows128", 12)
    ops = list(program.plan.ops)
    first, second = [n for n, op in enumerate(ops) if op.core.uses_partial_sums][:2]
    assert ops[first].wave == ops[second].wave
    ops[second] = replace(ops[second], wave=ops[second].wave + 1)
    graph = replace(program.plan.graph, ops=tuple(ops))
    with pytest.raises(VerifyError, match=f"may overwrite the sums of `{ops[first].name}`"):
        verify(replace(program, plan=replace(program.plan, graph=graph)))


@pytest.mark.parametrize("bucket", ["rows32", "rows2048"])
def test_any_order_of_workers_gives_the_same_bits(tmp_path, bucket):
    tokens = some_tokens(21, 331)
    with mpkspec.load(write_spec(tmp_path, *FAMILIES["gpt_oss"]), device="cpu", sms=5) as model:
        expected = model.logits(tokens, kind=bucket)
        assert np.isfinite(expected).all()
        for seed in range(3):
            model._engine.backend.order = any_allowed_order(seed, latest_first=seed == 0)
            assert np.array_equal(model.logits(tokens, kind=bucket), expected)
