"""A step's time in each format, against a floor of its own, and the size of `lossless`."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.models import FIRST_TOKEN_AFTER, Case, prefill_sources, sources_for, time_cases
from benchmarks.results import Results
from benchmarks.rig import first_token_row
from benchmarks.subject import QWEN, QWEN_FP8, SMOL, SMOL_CHECKPOINT, Subject
from benchmarks.table import Stage, Table, no_kernels
from mpkspec.checkpoint.open import open_checkpoint
from mpkspec.device.cuda.lossless_packing import SPILLS
from mpkspec.ir.formats import BF16, LOSSLESS
from tests.host_device import HostSupport

INT4, MXFP4, NVFP4 = (replace(QWEN, quantize=name) for name in ("int4", "mxfp4", "nvfp4"))
QWEN_LOSSLESS = replace(QWEN, quantize="lossless", weights="random:heavy")
FP8_CACHE = replace(QWEN, kv_cache="fp8")

CASES = {
    INT4: (Case(1.42), Case(1.5, rows=8), Case(1.6, rows=32)),
    NVFP4: (Case(None),),
    QWEN_LOSSLESS: (Case(1.09),),
    FP8_CACHE: (Case(1.08, prompt_tokens=32_768),),
    Subject("gpt-oss-20b"): (Case(1.4),),
    Subject("gpt-oss-120b"): (Case(1.45),),
}
MOST_TIMES_BF16_FIRST_TOKEN = 1.25


def _format_of(subject):
    spec = subject.lowered().spec
    weights = spec.quantize.plain()["format"] if spec.quantize else BF16.name
    return {"format": f"`{weights}`" + ", with an FP8 cache" * spec.has_fp8_cache}


def measure(rig, subject):
    return (row | _format_of(subject) for row in time_cases(CASES, rig, subject))


def prefill(rig, subject):
    """The first subject is in bfloat16, and its saved row sets the target of the others."""
    rows = Results(rig.folder).rows(FORMATS_PREFILL)
    plain_ms = rows[0]["ms"] if rows and rows[0]["is_plain"] and subject != QWEN else None
    most_ms = plain_ms and MOST_TIMES_BF16_FIRST_TOKEN * plain_ms
    row = first_token_row(rig, subject, FIRST_TOKEN_AFTER, most_ms)
    yield row | _format_of(subject) | {"is_plain": subject == QWEN, "plain_ms": plain_ms}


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
FORMATS = Table("formats", tuple(CASES), measure, partial(sources_for, CASES))
FORMATS_PREFILL = Table(
    "formats-prefill",
    (QWEN, QWEN_FP8, INT4, MXFP4, NVFP4, QWEN_LOSSLESS, FP8_CACHE),
    prefill,
    prefill_sources,
)
