"""Redraws the pictures in this folder from recorded traces. Needs Graphviz and rsvg-convert."""

import asyncio
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import mpkspec
from mpkspec.engine.request import Request
from mpkspec.tools.subjects import DEMO, open_subject
from mpkspec.tui.app import Viewer

FOLDER = Path(__file__).parent
TWO_RANKS = FOLDER.parent / "tests" / "compatibility" / "v1-two-ranks.mpktrace"


def record_arrivals(path):
    """On the CPU: requests that come in threes, some with a shared start, and too few slots."""
    small = {"num_hidden_layers": 1, "vocab_size": 256, "intermediate_size": 256}
    random, sequences = np.random.default_rng(0), []
    with mpkspec.load("smollm2-135m", "random", "cpu", overrides=small) as model:
        engine, scheduler = model._engine, model._engine.scheduler
        scheduler.residents.most_running = 6
        with model._tracing(path):
            for _ in range(6):
                for shared in (0, 130, 0):
                    own = random.integers(256, size=random.integers(20, 400))
                    prompt, new_tokens = (
                        np.append(np.ones(shared, int), own),
                        int(random.integers(10, 60)),
                    )
                    sequences += engine.submit([Request(prompt, new_tokens, shares_prefix=True)])
                until = scheduler.steps + 10
                engine.run_until(lambda: scheduler.steps > until)  # noqa: B023
            engine.finish(sequences)


async def screenshot(name, size, keys, trace=DEMO):
    app = Viewer(open_subject(str(trace)))
    async with app.run_test(size=size) as pilot:
        await app.workers.wait_for_complete()
        await pilot.press(*keys)
        await pilot.pause()
        svg = app.export_screenshot().replace("Fira Code", "DejaVu Sans Mono")
    svg = svg.replace("<svg ", '<svg xml:space="preserve" ', 1)
    subprocess.run(["rsvg-convert", "-o", FOLDER / name], input=svg.encode(), check=True)


if __name__ == "__main__":
    asyncio.run(screenshot("timeline.png", (120, 34), ["enter", "b", "b"]))
    keys = ["slash", *"down_proj layer 18", "enter", "o", "w", "d", "w"]
    asyncio.run(screenshot("ranks.png", (120, 44), keys, TWO_RANKS))
    with tempfile.TemporaryDirectory() as folder:
        record_arrivals(trace := Path(folder, "run.mpktrace"))
        asyncio.run(screenshot("run.png", (120, 35), ["R"], trace))
    graph = ["graph", DEMO, "-o", FOLDER / "layer.png"]
    subprocess.run([sys.executable, "-m", "mpkspec", *graph], check=True)
