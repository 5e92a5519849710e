"""Uses an installed mpkspec as a newcomer would: from another folder, and without torch.

Run it with the Python of a new environment that holds nothing else. It needs the Hub and `dot`.
"""

import json
import os
import pty
import select
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import files
from importlib.util import find_spec
from pathlib import Path
from urllib.request import urlopen

CHECKOUT = Path(__file__).resolve().parents[1]
PROGRAM = Path(sys.executable).with_name("mpkspec")


def mpkspec(*arguments):
    return subprocess.run(
        [PROGRAM, *arguments], stdout=subprocess.PIPE, text=True, check=True, timeout=300
    ).stdout


def the_package_holds_the_checkouts_files():
    expected = {
        Path("mpkspec", path.relative_to(CHECKOUT).as_posix().removeprefix("mpkspec/"))
        for folder in ("mpkspec", "cuda", "specs")
        for path in (CHECKOUT / folder).rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    installed = {
        Path(f) for f in files("mpkspec") if f.parts[0] == "mpkspec" and f.suffix != ".pyc"
    }
    assert installed == expected, installed ^ expected


def run():
    question = "What is the capital of France?"
    assert "Paris" in mpkspec("run", "smollm2-135m", "--chat", "--prompt", question)


def serve():
    question = {"role": "user", "content": "What is the capital of France?"}
    schema = {"schema": {"enum": ["Paris", "Rome"]}}
    request = {"messages": [question], "temperature": 0}
    request["response_format"] = {"type": "json_schema", "json_schema": schema}
    command = [PROGRAM, "serve", "smollm2-135m", "--port", "0", "--cache-gb", "0.05"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("serving")).split()[-1]
            with urlopen(f"{url}/chat/completions", json.dumps(request).encode(), 300) as reply:
                assert json.load(reply)["choices"][0]["message"]["content"] == '"Paris"'
        finally:
            server.terminate()
    assert server.returncode == 0


def emit():
    mpkspec("emit", "smollm2-135m", "--kind", "decode", "-o", "build")
    assert Path("build/decode.cubin").read_bytes().startswith(b"\x7fELF")


def simulate_and_report():
    mpkspec("simulate", "smollm2-135m", "-o", "step.mpktrace")
    assert "down_proj" in mpkspec("report", "step.mpktrace")


def graph():
    mpkspec("graph", "smollm2-135m", "-o", "layer.svg")
    assert "down_proj" in Path("layer.svg").read_text("utf-8")


def _view(subject, title):
    ours, theirs = pty.openpty()
    viewer = subprocess.Popen(
        [PROGRAM, "view", subject],
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        env=os.environ | {"TERM": "xterm-256color", "COLUMNS": "120", "LINES": "40"},
    )
    seen, has_quit = b"", False
    try:
        for _ in range(5000):
            if select.select([ours], [], [], 0.02)[0]:
                seen += os.read(ours, 1 << 16)
            elif viewer.poll() is not None:
                break
            if title.encode() in seen and not has_quit:
                has_quit = os.write(ours, b"q")
        assert has_quit and viewer.poll() == 0, seen[-2000:].decode(errors="replace")
    finally:
        viewer.kill()
        os.close(ours)
        os.close(theirs)


def view():
    _view("smollm2-135m", "smollm2-135m")
    _view("--demo", "H100")


def doctor():
    found = {each["name"]: each for each in json.loads(mpkspec("doctor", "--json"))["findings"]}
    assert found["nvrtc"]["details"] == {"version": "13.0"}, found
    assert found["verify"]["status"] == "missing", found


if __name__ == "__main__":
    assert find_spec("torch") is None
    the_package_holds_the_checkouts_files()
    with tempfile.TemporaryDirectory() as elsewhere, ThreadPoolExecutor(2) as pool:
        os.chdir(elsewhere)
        os.environ["MPKSPEC_CACHE"] = str(Path(elsewhere, "kernels"))
        for name in ("PYTHONPATH", "CUDA_HOME", "CUDA_PATH"):
            os.environ.pop(name, None)
        uses = (emit, run, serve, simulate_and_report, graph, view, doctor)
        for use, outcome in [(use, pool.submit(use)) for use in uses]:
            outcome.result()
            print(f"{use.__name__}: ok")
