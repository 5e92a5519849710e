"""A real `mpkspec serve` on a free port of the loopback, and plain HTTP to it."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

HOST = "127.0.0.1"
PATIENCE_S = 90  # before a wait counts as a hang
_START_S = 500  # kernels may have to be compiled


def wait_for(condition, patience_s=PATIENCE_S):
    deadline = time.monotonic() + patience_s
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found


@dataclass
class Server:
    port: int
    process: subprocess.Popen | None = None
    log: Path | None = None
    key: str | None = None

    @property
    def url(self):
        return f"http://{HOST}:{self.port}"

    def client(self, key=None):
        import openai

        key = key or self.key or "none"
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE_S
        )

    def send(self, path, body=None, headers=None):
        """Gives the connection, before any reply."""
        connection = http.client.HTTPConnection(HOST, self.port, timeout=PATIENCE_S)
        if headers is None:
            headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        sent = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, sent, headers)
        return connection

    def ask(self, path, body=None, headers=None):
        """The status, and the reply as JSON if it is that, or else as text."""
        with closing(self.send(path, body, headers)) as connection:
            reply = connection.getresponse()
            text = reply.read().decode()
        is_json = reply.getheader("content-type") == "application/json"
        return reply.status, json.loads(text) if is_json else text

    def metrics(self):
        """By name, less `mpkspec_`, and then the value of any label, as in `a_total:stop`."""
        return {
            ":".join([sample.name.removeprefix("mpkspec_"), *sample.labels.values()]): sample.value
            for family in text_string_to_metric_families(self.ask("/metrics")[1])
            for sample in family.samples
        }

    def wait_until_idle(self, patience_s=PATIENCE_S):
        """With every slot and page given back."""
        names = "sequences_waiting", "sequences_running", "kv_pages_used"
        wait_for(lambda: not any(map(self.metrics().__getitem__, names)), patience_s)


@contextmanager
def serving(*arguments, environment=None, key=None):
    command = [sys.executable, "-m", "mpkspec", "serve", *map(str, arguments), "--port", "0"]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as output:
        log = Path(output.name)
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(rf"at http://{HOST}:(\d+)/v1\n", log.read_text())

        try:
            yield Server(int(wait_for(address, _START_S)[1]), process, log, key)
            assert "Traceback" not in log.read_text(), log.read_text()[-5000:]
        finally:
            process.kill()
            process.wait()
