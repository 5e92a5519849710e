"""A step's time in each format, against a floor of its own, and the size of `lossless`."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.rig import against_floor
from benchmarks.subject import SMOL, SMOL_CHECKPOINT, Subject
from benchmarks.table import Stage, Table, no_kernels
from mpkspec.checkpoint.open import open_checkpoint
from mpkspec.device.cuda.lossless_packing import SPILLS
from mpkspec.ir.formats import BF16, LOSSLESS
from tests.host_device import HostSupport

MOST_TIMES_FLOOR = {  # by the batch
    Subject("qwen3-8b", quantize="int4"): {1: 1.42, 8: 1.5, 32: 1.6},
    Subject("qwen3-8b", quantize="nvfp4"): {1: None},
    Subject("qwen3-8b", quantize="lossless", weights="random:heavy"): {1: 1.09},
    Subject("gpt-oss-20b"): {1: 1.4},
    Subject("gpt-oss-120b"): {1: 1.45},
}


def measure(rig, subject):
    format = subject.lowered().spec.quantize.plain()["format"]
    for rows, target in MOST_TIMES_FLOOR[subject].items():
        yield against_floor(rig.time(subject, rows=rows), target) | {"format": format}


def lossless_size(rig, subject):
    """With the kernel that packs, run on the host."""
    lowered = subject.lowered()
    packs = {p: at for p, at in lowered.plan.weight_offsets.items() if p.format is LOSSLESS}
    with tempfile.TemporaryDirectory() as folder:
        support = HostSupport(Path(folder))
    for source in (SMOL_CHECKPOINT, "random:heavy", "random"):
        weights = open_checkpoint(source, lowered.spec, lowered.graph).weights
        base = support.load_weights(lowered.plan, weights)
        held = support.device.read(base, np.empty(lowered.plan.weight_bytes // 4, np.uint32))
        spilt = int(held[:4].view(SPILLS)["count"][0])
        sizes = {at: p.blocks * p.block_bytes for p, at in packs.items()}
        strips = (held[at // 4 : (at + size) // 4] for at, size in sizes.items())
        patches = np.concatenate(
            [own.reshape(-1, LOSSLESS.slice_bytes // 4)[:, -4] for own in strips]
        )
        strip_bytes = LOSSLESS.slice_bytes + BF16.slice_bytes * spilt / len(patches)
        yield {
            "weights": source,
            "bits": BF16.bits * strip_bytes / BF16.slice_bytes,
            "patched": (np.count_nonzero(patches) - spilt) / len(patches),
            "spilt": spilt / len(patches),
        }


LOSSLESS_SIZE = Table(
    "lossless-size",
    (Subject(SMOL.spec, quantize="lossless"),),
    lossless_size,
    no_kernels,
    stage=Stage.ALONE,
    needs_gpu=False,
)
FORMATS = Table("formats", tuple(MOST_TIMES_FLOOR), measure)
