"""From qwen3-8b's spec to its cubins, in a new process, with an empty cache and a full one."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

MOST_COLD_S, MOST_CACHED_S = 15, 2


def emit_seconds(folder):
    command = [sys.executable, "-m", "mpkspec", "emit", "qwen3-8b", "-o", f"{folder}/out"]
    began = time.perf_counter()
    subprocess.run(
        command, env=os.environ | {"MPKSPEC_CACHE": folder}, check=True, stdout=subprocess.DEVNULL
    )
    return time.perf_counter() - began


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        cold = emit_seconds(cache)
        cached = statistics.median(emit_seconds(cache) for _ in range(3))
    print(f"{os.cpu_count()} cores: {cold:.1f} s cold, {cached:.2f} s cached")
    sys.exit(0 if cold < MOST_COLD_S and cached < MOST_CACHED_S else "a target was missed")
