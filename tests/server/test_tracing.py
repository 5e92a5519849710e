"""`serve --allow-tracing`, and `view URL` attached to it."""

import asyncio
import io
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import mpkspec
from mpkspec import InputError, RunError
from mpkspec.server.tracing import trace_file
from mpkspec.tools.attach import Attachment
from mpkspec.trace import remote
from mpkspec.trace.file import load_trace
from mpkspec.trace.run.requests import Histories
from mpkspec.trace.run.steps import RunSteps
from mpkspec.tui.live import Attached, Live, readings
from tests import shapes
from tests.debugger.test_viewer import in_a_loop, press
from tests.families import FAMILIES
from tests.server.process import wait_for
from tests.server.scripted import scripted

KEY = "sesame"


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("tiny"), api_key=KEY, allow_tracing=True) as running:
        yield running


def complete(server, prompt="Hello", tokens=3):
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    status, reply = server.ask("/v1/completions", body)
    assert status == 200 and reply["usage"]["completion_tokens"] == tokens
    return reply["choices"][0]["text"]


def test_the_routes_need_the_flag_and_the_key(server, traced, cli):
    for path, body in ((remote.LOAD_PATH, None), (remote.TRACE_PATH, b"")):
        assert server.ask(path, body)[0] == 404
        assert traced.ask(path, body, headers={})[0] == 401
    for arguments, words in {
        (server.url,): "`mpkspec serve --allow-tracing` does",
        (traced.url, "--api-key", "wrong"): "needs its API key",
        (f"{traced.url}/v1", "--api-key", KEY): "needs a terminal",
        (traced.url, "--set", "a=1"): "this is a server",
        ("--demo", "--api-key", KEY): "is for the URL of a server",
        ("http://",): "a server's URL is like",
    }.items():
        status, _, errors = cli("view", *arguments)
        assert status == 2 and words in errors


@pytest.mark.parametrize(
    "query", ["seconds=0", "seconds=11", "seconds=nan", "seconds=x", "steps=1"]
)
def test_a_wrong_length_is_refused(traced, query):
    status, reply = traced.ask(f"{remote.TRACE_PATH}?{query}", b"")
    assert status == 400 and reply["error"]["param"] == query.partition("=")[0]


def test_a_quiet_server_and_a_client_that_leaves_end_the_capture(traced, monkeypatch):
    attachment = Attachment(traced.url, KEY)
    with closing(traced.send(remote.TRACE_PATH, b"")):
        wait_for(lambda: traced.engine.backend.recorder)
        with pytest.raises(RunError, match="another capture is under way"):
            attachment.capture(1)
    wait_for(lambda: not traced.service.tracing._is_capturing)
    assert traced.engine.backend.recorder is None
    monkeypatch.setattr(remote, "FIRST_STEP_S", 0.02)
    with pytest.raises(RunError, match="ran no step"):
        attachment.capture(1)


def test_a_capture_in_the_middle_of_a_reply_does_not_change_it(traced):
    attachment, alone = Attachment(traced.url, KEY), complete(traced, tokens=120)
    traced.wait_until_idle()
    take, has_begun = traced.engine.scheduler.take, []

    def slowly(result):
        """The first step waits for the capture to be asked for."""
        has_begun.append(True)
        wait_for(lambda: len(has_begun) > 1 or traced.service.calls.driver._errands)
        take(result)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr(traced.engine.scheduler, "take", slowly)
        reply = pool.submit(complete, traced, tokens=120)
        wait_for(lambda: has_begun)
        trace = attachment.capture(0.01)
        assert reply.result() == alone
    (history,) = Histories(RunSteps(trace)).all
    assert history.queued_ns is None and history.decodes.all() and not history.cache_hits


def test_two_prompts_give_traces_that_differ_only_in_their_times(tmp_path):
    """With experts, whose choices follow from the tokens."""
    spec, files = shapes.write_spec(tmp_path, *FAMILIES["mixtral"]), []
    for prompt in ([1], [9]):
        with mpkspec.load(spec, device="cpu") as model:
            with model._engine.tracing() as recorder:
                model.generate(prompt, 3, ignore_eos=True)
            files.append(zipfile.ZipFile(io.BytesIO(trace_file(recorder))))
            assert np.any(recorder.finish().timelines[0].steps.experts)
    differ = {name for name in files[0].namelist() if files[0].read(name) != files[1].read(name)}
    assert differ == {"0/steps.times.npy", "0/log.host_ns.npy", "requests.host_ns.npy"}


@in_a_loop
async def test_the_live_screen_shows_the_load_and_captures(traced, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    attachment = Attachment(traced.url, KEY)
    attached = Attached(attachment, before := attachment.load())
    async with Live(attached).run_test() as pilot:
        await asyncio.to_thread(wait_for, lambda: attached.history)
        screen = await press(pilot, "minus minus minus minus")
        assert "LIVE   tiny" in screen and "new tokens/s" in screen and "capture 0.2 s" in screen
        await pilot.press("c")
        await asyncio.to_thread(wait_for, lambda: traced.engine.backend.recorder)
        await asyncio.to_thread(complete, traced, "Hello world")
        await asyncio.to_thread(wait_for, lambda: attached.capture)
    assert pilot.app.return_value is attached.capture
    (history,) = Histories(RunSteps(attached.capture)).all
    assert history.first_token_ns > 0
    load = readings(before, attachment.load().model_copy(update={"clock_s": before.clock_s + 2}))
    assert (load["prompt tokens/s"], load["new tokens/s"]) == pytest.approx((1, 1.5))
    async with Live(attached).run_test() as pilot:
        assert "Saved capture-2.mpktrace" in await press(pilot, "s s")
    assert load_trace(tmp_path / "capture-1.mpktrace").manifest == attached.capture.manifest


def test_a_key_that_no_header_can_hold_is_refused(traced):
    with pytest.raises(InputError, match="must be ASCII"):
        Attachment(traced.url, "two\nlines")
