"""Two replicas on a local Ray cluster, one of which is killed under load."""

import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import openai
import pytest

from tests.server.process import HOST, Server, wait_for
from tests.server.scripted import CONTEXT, write_model

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs mpkspec[ray]")

CLIENTS = 4


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """On the loopback alone. Gives the port of its proxy."""
    # Without this file Ray asks each cloud's metadata address where it is, statistics or not.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system: use 127.0.0.1
    monkeypatch.setenv("MPKSPEC_API_KEY", "sesame")
    import ray
    from ray import serve

    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    ray.init("local", num_cpus=3, num_gpus=0, include_dashboard=False, object_store_memory=10**8)
    try:
        serve.start(http_options={"host": HOST, "port": port})
        yield port
    finally:
        serve.shutdown()
        ray.shutdown()


def replica_ids():
    """Of their processes."""
    import ray

    names = [own for own in ray.util.list_named_actors(True) if "#mpkspec#" in own["name"]]
    calls = [ray.get_actor(**own).__ray_call__.remote(lambda _: os.getpid()) for own in names]
    return set(ray.get(calls))


def test_requests_go_on_when_a_replica_is_killed(cluster, tmp_path):
    from ray import serve

    from mpkspec.server.ray_serve import build

    arguments = {"spec": str(write_model(tmp_path)), "tokenizer": str(tmp_path), "device": "cpu"}
    arguments |= {"replicas": "2", "max_context": CONTEXT, "cache_gb": 0.01}
    serve.run(build(arguments | {"served_model_name": "tiny"}))
    server, outcomes, is_over = Server(cluster, key="sesame"), [], threading.Event()
    assert server.ask("/health", headers={})[0] == 200
    assert server.ask("/v1/models", headers={})[0] == 401
    assert server.ask("/v1/completions", {"prompt": []})[1]["error"]["param"] == "prompt"

    def ask(client):
        request = {"prompt": "Hello", "max_tokens": 20, "temperature": 0, "stream": True}
        choices = [own.choices[0] for own in client.completions.create(model="tiny", **request)]
        is_whole = choices and choices[-1].finish_reason
        return "".join(choice.text for choice in choices) if is_whole else None

    def load():
        with server.client() as client:
            while not is_over.is_set():
                try:
                    outcomes.append(ask(client))
                except openai.APIError:
                    outcomes.append(None)

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(load) for _ in range(CLIENTS)]
        try:
            wait_for(lambda: len(outcomes) >= 3 * CLIENTS)
            killed, kept = replica_ids()
            os.kill(killed, signal.SIGKILL)
            before = len(outcomes)
            wait_for(lambda: len(outcomes) >= before + 10 * CLIENTS)
        finally:
            is_over.set()
    for own in clients:
        own.result()
    assert outcomes.count(None) <= CLIENTS  # only those that the replica had begun
    assert len(set(outcomes) - {None}) == 1
    wait_for(lambda: len(ids := replica_ids()) == 2 and kept in ids and killed not in ids)
