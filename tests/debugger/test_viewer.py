"""Drives the viewer at 80 x 24. UPDATE_SNAPSHOTS=1 rewrites the screens that are kept."""

import asyncio
import functools
import os
import re
from pathlib import Path

import numpy as np
import pytest
from textual import events

from mpkspec.tools.report import make_report
from mpkspec.tools.subjects import DEMO, open_subject
from mpkspec.trace.analysis.layers import layer_spans
from mpkspec.trace.colours import COLOURS
from mpkspec.trace.step import Step
from mpkspec.tui.app import Viewer
from mpkspec.tui.look import DARK, LIGHT
from mpkspec.tui.painter import GUTTER
from mpkspec.tui.what_if_view import WhatIfView
from tests.compatibility.test_traces import TWO_RANKS
from tests.debugger.conftest import FIRST_DEMO, HANG, ONE_IN_FLIGHT
from tests.shapes import UNUSUAL

SNAPSHOTS = Path(__file__).with_name("snapshots")


def in_a_loop(test):
    @functools.wraps(test)
    def run(*args, **fixtures):
        asyncio.run(test(*args, **fixtures))

    return run


def strips(pilot):
    return pilot.app.screen._compositor.render_strips()


async def press(pilot, keys=""):
    """`=a_b` types "a b". Returns the screen, once all has settled."""
    for key in [*keys.split(), None]:
        if key:
            await pilot.press(*(key[1:].replace("_", " ") if key.startswith("=") else [key]))
        await pilot.pause()
        await pilot.app.workers.wait_for_complete()
        await pilot.pause()
    return "".join(strip.text.rstrip() + "\n" for strip in strips(pilot))


def assert_is_snapshot(name, screen):
    screen = "".join(line[:79].rstrip() + "\n" for line in screen.splitlines())  # no scroll bars
    if os.environ.get("UPDATE_SNAPSHOTS"):
        (SNAPSHOTS / f"{name}.txt").write_text(screen, encoding="utf-8")
    assert screen == (SNAPSHOTS / f"{name}.txt").read_text(encoding="utf-8")


def viewing(subject=FIRST_DEMO, other=None, size=(80, 24)):
    return Viewer(open_subject(str(subject)), other and open_subject(other)).run_test(size=size)


@pytest.mark.parametrize(
    ("name", "subject", "keys"),
    [
        ("overview", DEMO, ""),
        ("lanes", DEMO, "enter o"),
        ("critical", DEMO, "c"),
        ("findings", DEMO, "2"),
        ("stalls", DEMO, "4"),
        ("ledger", DEMO, "L"),
        ("help", DEMO, "question_mark"),
        ("hang", HANG, ""),
    ],
)
@in_a_loop
async def test_snapshots(name, subject, keys):
    async with viewing(subject) as pilot:
        assert_is_snapshot(name, await press(pilot, keys))


def test_the_layers_follow_each_other_through_a_step(demo):
    for timeline in (timeline for timeline in demo.timelines if len(timeline.steps)):
        step = Step(timeline, 0)
        layers, starts_ns, ends_ns = zip(*layer_spans(step), strict=True)
        assert [layer for layer in layers if layer is not None] == list(range(16))
        assert (0, *ends_ns) == (*starts_ns, step.length_ns)
        of_third = np.array([op.layer == 3 for op in timeline.manifest.ops])[timeline.tasks.op]
        assert ends_ns[layers.index(3)] == step.ended[of_third].max()


def test_an_op_has_one_colour_in_every_bucket_and_trace(demo):
    colours = {}
    for timeline in (*demo.timelines, *open_subject(str(TWO_RANKS)).timelines):
        for number, op in enumerate(timeline.manifest.ops):
            colour = timeline.colour[timeline.tasks.of_op(number).start]
            assert colours.setdefault(op.name, colour) == colour
    in_a_layer = {op.name for op in demo.manifest.ops if op.layer == 3}
    assert len({colours[name] for name in in_a_layer}) == len(in_a_layer) == 7
    assert len(set(DARK.ops)) == len(set(LIGHT.ops)) == COLOURS


@in_a_loop
async def test_the_ledger_leads_to_tasks_and_the_bandwidth_agrees_with_it():
    async with viewing() as pilot:
        app = pilot.app
        screen = await press(pilot, "m L s")
        account, busy = app.ledger.accounts[0], app.ledger.floor_ns / app.ledger.step_ns
        assert f"add up to {app.ledger.lost_ns / 1e3:.1f} µs" in screen
        assert re.search(rf"{account.cause.label} +{account.ns / 1e3:.1f} ", screen)
        screen = await press(pilot, "down down enter 0 R")
        assert (app.tab, app.view.selected) == ("Timeline", account.entries[1].task)
        assert int(re.search(r"mem (\d+)%", screen)[1]) == pytest.approx(100 * busy, abs=1.5)


@in_a_loop
async def test_keys_zoom_pan_and_scroll():
    async with viewing() as pilot:
        view = pilot.app.view
        assert view.row_edges[[0, -1]].tolist() == [0, 132]
        await press(pilot, "0 w w")
        start_ns, span_ns = view.start_ns, view.span_ns
        assert span_ns == pytest.approx(view.step.length_ns / 1.6**2)
        await press(pilot, "d right a")
        assert view.start_ns == pytest.approx(start_ns + 0.2 * span_ns)
        await press(pilot, "s s s down pagedown")
        assert (view.start_ns, view.span_ns) == (0, view.step.length_ns)
        assert view.row_edges.tolist() == list(range(10, 20))


@in_a_loop
async def test_the_mouse_selects_zooms_and_drags():
    async with viewing() as pilot:
        view = pilot.app.view
        await press(pilot, "o")
        at_ns = view.start_ns + 40.5 * view.span_ns / (80 - GUTTER)
        await pilot.click(view, (GUTTER + 40, 5))
        task = view.selected
        assert (
            view.step.timeline.tasks.sm[task] == 3
            and view.step.free[task] <= at_ns <= view.step.ended[task]
        )
        span_ns = view.span_ns
        view.post_message(events.MouseScrollUp(view, GUTTER + 40, 4, 0, 0, 0, False, False, False))
        await pilot.pause()
        assert view.span_ns < span_ns and view._time_at(GUTTER + 40) == pytest.approx(at_ns)
        await pilot.mouse_down(view, (GUTTER + 40, 6))
        await pilot.hover(view, (GUTTER + 30, 4))
        await pilot.mouse_up(view, (GUTTER + 30, 4))
        assert view._time_at(GUTTER + 30) == pytest.approx(at_ns) and (
            view.first_row,
            view.selected,
        ) == (2, task)


@in_a_loop
async def test_search_blame_and_source():
    async with viewing() as pilot:
        view = pilot.app.view
        screen = await press(pilot, "slash =llama.yaml:46_layer_5 enter")
        task = view.selected
        assert "`o_proj` of layer 5" in screen and "needs `attention` of layer 5" in screen
        await press(pilot, "b")
        assert view.selected == view.step.blamed[task]
        source = await press(pilot, "y")
        assert "{op: attention, q: q" in source and "namespace task_attention_0" in source
        await press(pilot, "escape backspace")
        assert view.selected == task
        assert "`gate_proj+up_proj` of layer 5" in await press(pilot, "full_stop")


@in_a_loop
async def test_tokens_step_back_into_the_prompt():
    async with viewing() as pilot:
        assert "decode 5/6, token 255" in await press(pilot, "enter left_square_bracket")
        screen = await press(pilot, "left_square_bracket " * 9 + "3")
        assert "wide 1/1: 1 prompt, 251 rows" in screen and "wide step 1 of 1" in screen
        assert re.search(r"layer 7 +▏8 +▏9", await press(pilot, "1"))


@in_a_loop
async def test_tables_sort_group_and_lead_to_tasks():
    async with viewing() as pilot:
        assert (await press(pilot, "3 s")).splitlines()[5].split()[0] == "gate_proj+up_proj"
        assert (await press(pilot, "r")).splitlines()[5].split()[0] == "sample"
        assert "`sample`, step 0" in await press(pilot, "enter")
        assert "`shortlist`" in await press(pilot, "3 down enter 3 enter")
        assert "llama.yaml:51" in await press(pilot, "3 g")
        assert "decode step 6 of 6" in await press(pilot, "5 m")


@in_a_loop
async def test_the_legend_keeps_each_swatch_with_its_name():
    async with viewing(TWO_RANKS) as pilot:
        for width, last in ((70, " …"), (120, "▇ sample")):
            await pilot.resize_terminal(width, 24)
            lines = (await press(pilot)).splitlines()[-8:-6]
            assert all(re.fullmatch(r"(▇ \S+ ?)+…?", line) for line in lines)
            assert lines[0].startswith("▇ x_put") and lines[1].endswith(last)


@in_a_loop
async def test_compare_and_what_if():
    async with viewing(other="llama-3.2-1b") as pilot:
        screen = await press(pilot, "6")
        assert "The other is llama-3.2-1b, SIMULATED" in screen and "change" in screen
        screen = await press(pilot, "7 enter =logits=4x enter")
        assert all(part in screen for part in ("SIMULATED", "handoffs=free", "sms=66", "logits=4x"))


@in_a_loop
async def test_compare_shows_how_the_specs_differ(tiny_spec, spec_file):
    other = spec_file(f"extends: {tiny_spec.name}\nschedule: {{ring_tiles: 4}}  # [/red]")
    async with viewing(tiny_spec, str(other)) as pilot:
        assert "\n- schedule: {ring_tiles: 4}  # [/red]\n" in await press(pilot, "6")


@in_a_loop
async def test_a_prompt_s_step_is_held_to_its_bound():
    async with viewing(DEMO, size=(120, 30)) as pilot:
        assert "To lower it, try `quantize" in await press(pilot, "2")
        title, _, findings = (await press(pilot, "R enter 2")).partition("\n")
        assert "2.06 x bound" in title and "its FLOPs 4,030.0 µs" in findings


@pytest.mark.parametrize(("subject", "is_advised"), [(FIRST_DEMO, False), (ONE_IN_FLIGHT, True)])
@in_a_loop
async def test_the_findings_tab_gives_only_the_advice_that_the_report_does(subject, is_advised):
    async with viewing(subject, size=(120, 50)) as pilot:
        assert "Try `schedule" not in await press(pilot)
        shown = " ".join((await press(pilot, "2")).split())
        report = make_report(pilot.app.totals, (), None)
        assert any(report.trials) and ("Try `schedule" in shown) == is_advised
        assert all(text in shown for text in (*report.finding_texts(), *report.notes()))


@in_a_loop
async def test_the_arrow_keys_reach_all_of_the_findings_tab():
    async with viewing(DEMO) as pilot:
        assert "Where an SM's time goes" not in await press(pilot, "2")
        screen = await press(pilot, "down down")
        assert "3. Too few jobs" in screen and "\nidle " in screen
        assert "1. Hand-offs" in await press(pilot, "up up")


@in_a_loop
async def test_what_ifs_are_for_the_step_that_is_shown(cli, tiny_spec, tmp_path):
    cli("simulate", tiny_spec, "--prompt-tokens", 2048 + 300, "-o", tmp_path / "t")
    async with viewing(tmp_path / "t") as pilot:
        for keys, rows in (("m 7", 300), ("left_square_bracket", 2048)):
            assert f"1 prompt, {rows:,} rows" in await press(pilot, keys)
            answer = pilot.app.query_one(WhatIfView).table.as_json()[0]
            before_ns = 1e3 * (answer["after_us"] - answer["change_us"])
            assert before_ns == pytest.approx(pilot.app.step.length_ns)


@in_a_loop
async def test_light_terminals_and_no_colour(monkeypatch):
    monkeypatch.setenv("COLORFGBG", "0;15")
    async with viewing() as pilot:
        coloured = await press(pilot)
        assert pilot.app.view.palette is LIGHT
        await press(pilot, "t")
        assert pilot.app.view.palette is not LIGHT
    monkeypatch.setenv("NO_COLOR", "1")
    async with viewing() as pilot:
        assert await press(pilot) == coloured and set("▇░·»") <= set(coloured.splitlines()[6])
        colours = {
            s.style.color.triplet
            for strip in strips(pilot)
            for s in strip
            if s.style and s.style.color
        }
        assert all(len(set(colour)) == 1 for colour in colours if colour)


@pytest.mark.parametrize("subject", ["hostile", "cpu", "hang"])
@in_a_loop
async def test_every_tab_says_where_its_trace_is_from(cli, hostile_spec, tmp_path, subject):
    cli("run", UNUSUAL, "--device", "cpu", "--max-new-tokens", 2, "--trace", tmp_path / "t")
    path, badge = {
        "hostile": (hostile_spec, "SIMULATED"),
        "cpu": (tmp_path / "t", "CPU-measured"),
        "hang": (HANG, "GPU-measured"),
    }[subject]
    async with viewing(path) as pilot:
        for keys in ("enter b f c o down", "2", "3 g", "4", "5", "6 s", "L s", "R", "7"):
            screen = await press(pilot, keys)
            assert screen.startswith(f" {badge}") and "\x1b" not in screen
        assert "\x1b" not in await press(pilot, "y")
        await pilot.resize_terminal(12, 5)
        await press(pilot, "escape 1 w")
