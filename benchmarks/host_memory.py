"""On a GPU, under Linux: the host's peak memory while it loads checkpoints of two sizes."""

import subprocess
import sys
import tempfile

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from mpkspec.lower.pipeline import lower

SPEC, MOST_GROWTH = "llama-3.2-1b", 0.1  # in bytes of peak for each byte of checkpoint


def measure(layers):
    override = f"num_hidden_layers={layers}"
    graph = lower(SPEC, [override]).graph
    with tempfile.TemporaryDirectory() as folder:
        tensors = {name: np.ones(t.shape, ml_dtypes.bfloat16) for name, t in graph.tensors.items()}
        save_file(tensors, f"{folder}/model.safetensors")
        script = (
            f"import mpkspec; mpkspec.load({SPEC!r}, {folder!r}, 'cuda', overrides=[{override!r}]);"
            "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
        )
        output = subprocess.check_output([sys.executable, "-c", script])
    stored_bytes, peak_bytes = 2 * graph.parameters, int(output) * 1024
    print(f"a checkpoint of {stored_bytes / 1e9:.2f} GB: peak {peak_bytes / 1e9:.2f} GB")
    return np.array([stored_bytes, peak_bytes])


if __name__ == "__main__":
    more_stored, more_peak = measure(32) - measure(4)
    sys.exit(0 if more_peak < MOST_GROWTH * more_stored else "the peak grows with the checkpoint")
