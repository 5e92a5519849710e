"""The view of a whole run: on a run small enough to work out on paper, and on a recorded one."""

from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest

import mpkspec
from mpkspec.engine.request import Request
from mpkspec.lower.pipeline import lower
from mpkspec.trace.file import load_trace, save_trace
from mpkspec.trace.format import STAMPS
from mpkspec.trace.log import REQUEST_EVENTS, Log, Requests, empty
from mpkspec.trace.run.requests import Delay, Histories, Phase
from mpkspec.trace.run.steps import RunSteps
from mpkspec.trace.views.first_token import delay_parts, request_text, run_text, step_text
from mpkspec.tui.app import Viewer
from mpkspec.tui.run_view import GUTTER
from tests import shapes
from tests.debugger.small import TIMES, small_trace
from tests.debugger.test_viewer import assert_is_snapshot, in_a_loop, press, viewing

MS = 10**6
MIXED = Path(__file__).parents[1] / "compatibility" / "v2-mixed.mpktrace"

# When the host read each step, in ms, and its chunks: request, position, rows, outputs.
STEPS = [
    (30, [(0, 0, 100, 0)]),
    (50, [(0, 100, 20, 1)]),
    (60, [(0, 120, 1, 1)]),
    (70, [(0, 121, 1, 1)]),
    (100, [(0, 122, 1, 1), (1, 64, 30, 1)]),  # it takes 20 ms, so the host took 10 before it
    (110, [(0, 123, 1, 1)]),
    (130, [(1, 0, 95, 1)]),
    (220, [(3, 64, 1, 1)]),  # after a quiet spell
]
TIMED = 4
EVENTS = [
    *[(0, 0, "queued"), (0, 0, "admitted"), (10, 1, "queued"), (12, 1, "no_slot")],
    *[(20, 2, "queued"), (30, 1, "no_pages"), (40, 1, "admitted"), (45, 2, "cancelled")],
    *[(50, 0, "first_token"), (100, 1, "first_token"), (100, 1, "preempted")],
    *[(110, 0, "finished"), (110, 1, "admitted"), (130, 1, "finished")],
    *[(200, 3, "queued"), (200, 3, "admitted"), (220, 3, "first_token"), (220, 3, "finished")],
]


def paper_trace(logged=(0, 1, 2, 3, 4, 5, 6, 7)):
    trace = small_trace(np.array(TIMES) * MS // 10)
    (timeline,), ends = trace.timelines, [end for end, _ in STEPS]
    chunks, nothing = [STEPS[number][1] for number in logged], np.zeros((len(logged), 4), int)
    log = Log(
        *(np.array(logged), np.array([*map(len, chunks)]), np.concatenate(chunks)),
        *(nothing[:, 0], nothing, nothing, np.array(ends)[list(logged)] * MS),
    )
    work = dict.fromkeys(("memory_bytes", "streamed_bytes", "flops"), np.ones((1, 5), int))
    held = {"position": np.array([186]), "rows": np.array([31]), "number": np.array([TIMED])}
    timeline = replace(timeline, steps=replace(timeline.steps, **held, **work), log=log)
    events = [
        (request, REQUEST_EVENTS.index(name), np.searchsorted(ends, at, "right"), at * MS)
        for at, request, name in EVENTS
    ]
    return replace(trace, timelines=(timeline,), requests=Requests(*np.array(events).T))


def in_ms(*arrays):
    return [tuple(own) for own in (np.column_stack(arrays) / MS).tolist()]


def test_the_wait_for_a_first_token_is_divided_among_its_causes():
    histories = Histories(RunSteps(paper_trace()))
    first, second, cancelled, last = histories.all
    parts = {"no_slot": 18, "no_pages": 10, "queued": 2, "other_prompts": 10}
    parts |= {"other_decoding": 20, "no_step": 10, "own_prompt": 20, "preempted": 0}
    assert histories.delay(second) == Delay(**{name: ms * MS for name, ms in parts.items()})
    assert [own.first_token_ns for own in histories.all] == [50 * MS, 90 * MS, None, 20 * MS]
    assert histories.slowest_first == [1, 0, 3]
    assert delay_parts(histories, first) == [(50 * MS, "its prompt: 120 rows in 2 steps")]
    assert delay_parts(histories, last) == [
        (20 * MS, "its prompt: 1 row in 1 step, after 64 cached")
    ]
    assert request_text(cancelled) == "Request 2: no token in 25.0 ms, cancelled"


def test_a_preempted_request_runs_its_prompt_twice():
    second = Histories(RunSteps(paper_trace())).all[1]
    assert in_ms(*second.spans(Phase.PROMPT)) == [(80, 100), (110, 130)]
    assert in_ms(*second.spans(Phase.PREEMPTED)) == [(100, 110)]
    assert second.cache_hits == [(TIMED, 64)]


def test_a_run_begins_after_the_last_step_that_the_log_dropped():
    histories = Histories(RunSteps(paper_trace([0, 3, 4, 5, 6, 7])))
    assert histories.run.number.tolist() == [3, 4, 5, 6, 7]
    assert [own.number for own in histories.all] == [0, 1, 3]
    assert "3 requests, the last 5 steps" in run_text(histories)
    assert request_text(histories.all[0]).startswith("Request 0: came before these steps")
    assert not delay_parts(histories, histories.all[1]) and histories.slowest_first == [2]


def test_without_the_hosts_clock_steps_share_the_time_between_those_that_have_times():
    trace = paper_trace()
    (timeline,) = trace.timelines
    times = np.repeat(timeline.steps.times, 2, axis=0)
    times[1][:, STAMPS] += 90 * MS
    steps = replace(timeline.steps, times=times, number=np.array([1, 4]))
    timeline = replace(timeline, steps=steps, log=replace(timeline.log, host_ns=empty()))
    run = RunSteps(replace(trace, timelines=(timeline,)))
    assert (run.end_ns // MS).tolist() == [20, 40, 70, 100, 130, 150, 170, 190]
    assert step_text(run, 2).endswith("about 30.0 ms") and step_text(run, 1).endswith("; 20.0 ms")


def test_the_hosts_clock_is_saved_and_checked(tmp_path):
    trace, path = paper_trace(), tmp_path / "t"
    save_trace(trace, path)
    assert RunSteps(load_trace(path)).end_ns.tolist() == [end * MS for end, _ in STEPS]
    for wrong in (trace.requests.host_ns[::-1], trace.requests.host_ns[1:]):
        save_trace(replace(trace, requests=replace(trace.requests, host_ns=wrong)), path)
        with pytest.raises(mpkspec.InputError, match="the host's times are out of order"):
            load_trace(path)


def test_a_recorded_run_agrees_with_the_engine(tmp_path):
    spec = shapes.write_spec(tmp_path, *shapes.AWKWARD["tiny"])
    seven_pages_gb = 7.5 * 2 * lower(spec).plan.page_bytes / 2**30
    shared, path = np.arange(70) % 50, tmp_path / "t"
    prompts = shared, np.ones(9, int), np.append(shared, 3), np.full(400, 2)
    with mpkspec.load(spec, device="cpu", cache_gb=seven_pages_gb, max_context=512) as model:
        model._engine.scheduler.residents.most_running = 2
        with model._tracing(path):
            requests = zip(prompts, (3, 3, 9, 2), strict=True)
            sequences = model._engine.submit(Request(*own, shares_prefix=True) for own in requests)
            model._engine.finish(sequences)
    histories = Histories(RunSteps(load_trace(path)))
    delays = [histories.delay(history) for history in histories.all]
    assert [sum(astuple(own)) for own in delays] == [own.first_token_ns for own in histories.all]
    reasons = [(own.no_slot > 0, own.no_pages > 0) for own in delays]
    assert reasons == [(False, False), (False, False), (True, False), (True, True)]
    hits = [sum(tokens for _, tokens in history.cache_hits) for history in histories.all]
    assert hits == [sequence.reused_tokens for sequence in sequences] == [0, 0, 64, 0]


@in_a_loop
async def test_the_tab_opens_on_the_slowest_request_and_leads_to_its_sms():
    async with Viewer(paper_trace()).run_test(size=(80, 24)) as pilot:
        assert_is_snapshot("run", await press(pilot, "R"))
        view = pilot.app.run_tab.view
        await press(pilot, "f")
        assert (view.start_ns, view.span_ns) == pytest.approx((1 * MS, 108 * MS))
        assert "decode 1/1" in await press(pilot, "enter") and pilot.app.tab == "Timeline"
        assert "Request 0: first token after 50.0 ms" in await press(pilot, "R n")
        view.notify = (notices := []).append
        await press(pilot, "enter")
        assert notices == ["The trace has no times for step 1.\nThis is step 5, most like it."]
        await press(pilot, "R 0")
        await pilot.click(view, (GUTTER + 34, 3))
        assert (view.history.number, view.step) == (2, 6)
        assert "cache hit    the prefix cache" in await press(pilot, "question_mark")
        await pilot.resize_terminal(12, 5)
        await press(pilot, "escape w down pagedown full_stop")


@in_a_loop
async def test_the_tab_comes_back_after_it_scrolled_while_hidden():
    async with Viewer(paper_trace()).run_test(size=(80, 24)) as pilot:
        await press(pilot, "R 1")
        pilot.app.run_tab.view.select(3)  # with no height, it has room for only that row
        assert "Request 3:" in await press(pilot, "R")


@in_a_loop
async def test_the_tab_of_older_traces():
    async with viewing(MIXED) as pilot:
        assert "5 requests, 38 steps" in await press(pilot, "R")
        view = pilot.app.run_tab.view
        step = view.step
        await press(pilot, "enter right_square_bracket")
        assert view.step == step + 1 == pilot.app.step.timeline.steps.number[pilot.app.step.index]
