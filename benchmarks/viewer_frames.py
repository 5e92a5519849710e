"""Times the viewer in a process of its own, so that opening includes starting Python.

Its arguments are a trace, and the time at which it was launched. It prints JSON.
"""

import asyncio
import json
import statistics
import sys
import time

from mpkspec.tools.subjects import open_subject
from mpkspec.tui.app import Viewer

SIZE = (200, 60)


async def measure(path, launched):
    app = Viewer(open_subject(path))
    async with app.run_test(size=SIZE):
        app.screen._compositor.render_strips()
        open_s = time.time() - launched
        await app.workers.wait_for_complete()
        frames_ms = []
        for overview in (True, False):
            app.view.overview = overview
            app.view.action_whole()
            for _ in range(15):
                began = time.perf_counter()
                app.view.action_zoom(1)
                app.screen._compositor.render_strips()
                frames_ms.append((time.perf_counter() - began) * 1e3)
    frames = {"frame_ms": statistics.median(frames_ms), "worst_frame_ms": max(frames_ms)}
    return {"size": SIZE, "open_s": open_s} | frames


if __name__ == "__main__":
    print(json.dumps(asyncio.run(measure(sys.argv[1], float(sys.argv[2])))))
