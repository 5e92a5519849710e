"""What the loaders and rings of other cards cost on an H100, for llama-3.2-1b."""

from dataclasses import replace
from functools import partial

from benchmarks import kernels
from benchmarks.rig import against_floor
from benchmarks.subject import LLAMA
from benchmarks.table import Table
from mpkspec.ir.gpu import CARDS, H100
from mpkspec.tools.bench.timing import backend_of

LONG_PROMPT = {"prompt_tokens": 2048, "new_tokens": 2}
IMITATED = (
    None,
    CARDS["rtx5090"],
    replace(CARDS["rtx3090"], shared_bytes=H100.shared_bytes),
    CARDS["rtx3090"],
)


def measure(rig, subject):
    short, long = rig.time(subject), rig.time(subject, **LONG_PROMPT)
    backend = backend_of(rig.model(subject))
    features = backend.cuda.gpu.features
    yield against_floor(short) | {
        "loader": "Bulk copies" if features.bulk_copies else "`cp.async`",
        "ring_tiles": backend.kernels["decode"].kernel.source.resources.ring_slots,
        "matmuls": "wgmma" if features.wgmma else "mma",
        "long_prompt_ms": long.first_token_ms,
    }


LOADERS = Table(
    "loaders",
    tuple(replace(LLAMA, imitating=gpu) for gpu in IMITATED),
    measure,
    partial(kernels.for_request, **LONG_PROMPT),
)
