"""How long the viewer takes to open a million task records, and to draw a frame. Needs no GPU."""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

RECORDS, SIZE = 1_000_000, (200, 60)
MOST_OPEN_S, MOST_FRAME_MS = 2, 50


def write_trace(path):
    """A simulated step of qwen3-8b, repeated, with noise so that it does not just compress away."""
    import numpy as np

    from mpkspec.tools.subjects import open_subject
    from mpkspec.trace.file import save_trace
    from mpkspec.trace.format import BEGAN, ENDED, READY, STAMPS, Steps

    trace = open_subject("qwen3-8b")
    (timeline,) = trace.timelines
    count = -(-RECORDS // len(timeline.tasks))
    times = timeline.steps.times.repeat(count, axis=0)
    times[..., READY] -= np.random.default_rng(0).integers(500, size=times.shape[:2])
    times[..., READY] = np.maximum(times[..., READY], times[..., BEGAN])
    times[..., STAMPS] += np.arange(count)[:, None, None] * times[0, -1, ENDED]
    steps = Steps(256 + np.arange(count), np.ones(count, int), times)
    save_trace(replace(trace, timelines=(replace(timeline, steps=steps),)), path)
    return times.shape[0] * times.shape[1]


async def measure(path, launched):
    """In a process of its own, so that opening includes starting Python and all imports."""
    from mpkspec.tools.subjects import open_subject
    from mpkspec.tui.app import Viewer

    app = Viewer(open_subject(path))
    async with app.run_test(size=SIZE):
        app.screen._compositor.render_strips()
        open_s = time.time() - launched
        await app.workers.wait_for_complete()
        frames_ms = []
        for overview in (True, False):
            app.view.overview = overview
            app.view.action_whole_step()
            for _ in range(15):
                began = time.perf_counter()
                app.view.action_zoom(1)
                app.screen._compositor.render_strips()
                frames_ms.append((time.perf_counter() - began) * 1e3)
    frame = f"{statistics.median(frames_ms):.0f} ms, at worst {max(frames_ms):.0f}"
    print(f"opens in {open_s:.2f} s; a frame takes {frame}")
    return open_s < MOST_OPEN_S and max(frames_ms) < MOST_FRAME_MS


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(
            0 if asyncio.run(measure(sys.argv[1], float(sys.argv[2]))) else "a target was missed"
        )
    with tempfile.TemporaryDirectory() as folder:
        records = write_trace(path := Path(folder, "large.mpktrace"))
        print(
            f"{os.cpu_count()} cores, {records:,} records, {SIZE[0]} x {SIZE[1]}:",
            end=" ",
            flush=True,
        )
        sys.exit(subprocess.call([sys.executable, __file__, path, str(time.time())]))
