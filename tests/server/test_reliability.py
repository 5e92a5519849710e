"""Clients that leave or lag, a full queue, a small cache, and steps that fail."""

import socket
import threading
from contextlib import ExitStack, closing, contextmanager

import openai
import pytest

from mpkspec.errors import RunError
from mpkspec.ir.step_tables import COMMAND_STEPS
from tests.server.process import HOST, PATIENCE_S, wait_for
from tests.server.scripted import CONTEXT, scripted
from tests.server.wire import encoded

TEXT = "/v1/completions"
SHORT = {"prompt": "?", "max_tokens": 2, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": CONTEXT - 1}


@contextmanager
def held(server, after_steps=3):
    """The device stops after a few steps, until the end of this."""
    backend, scheduler, gate = server.engine.backend, server.engine.scheduler, threading.Event()
    last_step, progress = scheduler.steps + after_steps, backend._make_progress
    backend._make_progress = lambda: (scheduler.steps < last_step or gate.wait()) and progress()
    try:
        yield lambda: wait_for(lambda: scheduler.steps >= last_step)
    finally:
        del backend._make_progress
        gate.set()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_sequences(server, stream):
    with held(server) as wait_for_steps:
        with closing(server.send(TEXT, ENDLESS | {"stream": stream, "n": 2})):
            wait_for_steps()
            assert server.metrics()["kv_pages_used"] == server.metrics()["sequences_running"] == 2
        wait_for(lambda: all(own.is_cancelled for own in server.sequences[-2:]))
        steps = server.engine.scheduler.steps
    server.wait_until_idle()
    assert server.engine.scheduler.steps <= steps + 2 * COMMAND_STEPS  # those already ordered


def test_a_client_that_does_not_read_delays_nobody(server):
    """Its reply is several times what the sockets' buffers hold."""
    request = {"prompt": "a" * 400, "max_tokens": 70, "n": 2, "echo": True, "logprobs": 20}
    count = len(server.sequences)
    with socket.socket() as slow:
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        slow.connect((HOST, server.port))
        slow.sendall(encoded(TEXT, request | {"stream": True, "ignore_eos": True}))
        wait_for(lambda: len(server.sequences) == count + 2)
        assert server.ask(TEXT, SHORT)[0] == 200
        server.wait_until_idle()
        assert all(own.is_complete for own in server.sequences[count:])
        assert server.service.calls._live, "the reply should still be waiting to be sent"
        slow.settimeout(PATIENCE_S)
        assert slow.makefile("rb").read().count(b'"finish_reason":"length"') == 2


def test_an_idle_server_does_not_touch_the_device(server, monkeypatch):
    assert server.ask(TEXT, SHORT)[0] == 200
    server.wait_until_idle()
    calls = []
    monkeypatch.setattr(server.engine.backend, "next_result", lambda: calls.append(1))
    for path in ("/health", "/metrics", "/v1/models"):
        assert server.ask(path)[0] == 200
    assert not calls and not server.engine.scheduler.unfinished


def test_a_full_queue_is_refused_at_once_and_the_rest_are_served(tmp_path):
    with scripted(tmp_path, max_sequences=1, max_queue=1) as server, ExitStack() as stack:
        with held(server) as wait_for_steps:
            first = stack.enter_context(
                closing(server.send(TEXT, SHORT | {"n": 2, "max_tokens": 9}))
            )
            wait_for_steps()
            metrics = server.metrics()
            assert (metrics["sequences_running"], metrics["sequences_waiting"]) == (1, 1)
            with pytest.raises(openai.RateLimitError) as refused, server.client() as client:
                client.completions.create(model="tiny", prompt="?", stream=True)
            assert refused.value.response.headers["retry-after"] == "1"
        assert first.getresponse().status == 200
        assert server.ask(TEXT, SHORT | {"n": 5})[0] == 200  # alone, it may pass the limit


def test_a_small_cache_limits_the_context_and_harms_no_other_request(tmp_path):
    with scripted(tmp_path, cache_gb=0.0003, prefix_cache=False) as server:
        context = server.ask("/v1/models")[1]["data"][0]["max_model_len"]
        assert 64 <= context < CONTEXT
        assert server.ask(TEXT, SHORT | {"prompt": [1] * context})[0] == 400
        for _ in range(2):
            status, reply = server.ask(TEXT, SHORT | {"prompt": [1] * (context - 2), "n": 2})
            assert (status, reply["usage"]["prompt_tokens_details"]) == (200, {"cached_tokens": 0})


@pytest.mark.parametrize("failure", [RunError("it broke"), KeyError("a bug")])
def test_a_failed_step_fails_its_requests_and_health_while_it_lasts(server, monkeypatch, failure):
    def fail():
        raise failure

    with monkeypatch.context() as patch:
        patch.setattr(server.engine.backend, "_make_progress", fail)
        status, reply = server.ask(TEXT, SHORT | {"stream": True})
        assert (status, reply["error"]["type"]) == (500, "server_error")
        wait_for(lambda: server.ask("/health")[0] == 503)
    assert server.ask(TEXT, SHORT)[0] == 200
    wait_for(lambda: server.ask("/health")[0] == 200)
    server.wait_until_idle()


def test_a_failure_within_a_stream_reaches_the_client(server, client):
    with held(server, after_steps=1):
        server.will_say("[1,2,x")
        text = {"format": {"type": "json_schema", "name": "a", "schema": {"type": "array"}}}
        events = client.responses.create(model="tiny", input="?", text=text, stream=True)
    assert list(events)[-1].response.error.code == "server_error"
    with held(server, after_steps=1):
        server.will_say("[1,2,x")
        body = {"response_format": {"type": "json_schema", "json_schema": text["format"]}}
        chunks = client.completions.create(model="tiny", prompt="?", stream=True, extra_body=body)
    with pytest.raises(openai.APIError, match="grammar"):
        list(chunks)
