"""The command: its flags, its signals, and a short soak."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import closing

import openai
import pytest

from tests.server.process import HOST, serving, wait_for
from tests.server.scripted import flags
from tests.server.soak import soak


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, server.port)) != 0


def stream(client, tokens):
    more = {"stream": True, "extra_body": {"ignore_eos": True}}
    return client.completions.create(model="m", prompt="?", max_tokens=tokens, **more)


def test_sigterm_lets_requests_finish(tmp_path):
    more = "--served-model-name", "m", "--drain-timeout", 1000, "--cache-gb", 0.01
    environment = os.environ | {"MPKSPEC_API_KEY": "sesame"}
    with (
        serving(*flags(tmp_path), *more, environment=environment) as server,
        server.client("sesame") as client,
    ):
        assert server.ask("/v1/models")[0] == 401
        chunks = stream(client, 150)
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: refuses_connections(server))
        assert list(chunks)[-1].choices[0].finish_reason == "length"
        assert server.process.wait() == 0


def test_a_request_that_outlasts_the_drain_timeout_is_told(tmp_path):
    more = "--served-model-name", "m", "--drain-timeout", 0, "--max-context", 20_001
    with serving(*flags(tmp_path), *more, "--cache-gb", 0.02) as server, server.client() as client:
        chunks = stream(client, 20_000)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chunks)
        assert server.process.wait() == 0


@pytest.fixture
def in_the_background():
    """A shell's background job ignores SIGINT, and so do the processes that it starts."""
    usual = signal.signal(signal.SIGINT, signal.SIG_IGN)
    yield
    signal.signal(signal.SIGINT, usual)


def test_a_short_soak_and_then_ctrl_c_twice(tmp_path, in_the_background):
    more = "--max-context", 512, "--cache-gb", 0.001, "--max-sequences", 32, "--max-queue", 32
    with serving(*flags(tmp_path), *more, "--drain-timeout", 1000) as server:
        soak(server, seconds=1, most_words=40, most_tokens=8, also={"queue_full"})
        with closing(server.send("/v1/completions", b"{", {"Content-Length": "2"})) as unfinished:
            assert server.ask("/health")[0] == 200  # so the unfinished request has been seen
            server.process.send_signal(signal.SIGINT)
            wait_for(lambda: refuses_connections(server))
            server.process.send_signal(signal.SIGINT)
            with pytest.raises(ConnectionError):  # to wait for the body would end in status 408
                unfinished.getresponse()
        assert server.process.wait() == 130


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (("--api-key", ""), "the API key must be"),
        (("--max-sequences", 257), "from 1 to 256"),
        (("--cache-gb", 1e-6), "the smallest KV cache"),
        (("--tokenizer", "/no/such/folder"), "no folder"),
    ],
)
def test_a_wrong_flag_is_refused(cli, tiny_spec, wrong, message):
    status, _, errors = cli("serve", tiny_spec, "--device", "cpu", "--port", 0, *wrong)
    assert status == 2 and message in errors


def test_a_port_that_is_taken_is_refused_before_the_model_is_read(cli):
    with socket.create_server((HOST, 0)) as taken:
        status, _, errors = cli("serve", "no-such-spec", "--port", taken.getsockname()[1])
    assert status == 2 and f"cannot listen on {HOST}" in errors


def test_the_command_line_starts_without_the_servers_libraries():
    code = (
        "import sys, mpkspec.cli.app; sys.exit(bool({'fastapi', 'uvicorn'} & sys.modules.keys()))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
