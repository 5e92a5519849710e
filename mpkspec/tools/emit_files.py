"""Writes a spec's kernels and task graphs to a folder."""

from collections.abc import Sequence
from pathlib import Path

from mpkspec.checkpoint.overwrite import check_output
from mpkspec.emit.kernel import Kernel, build_kernels
from mpkspec.emit.nvrtc import headers
from mpkspec.errors import InputError, printable, suggest
from mpkspec.files import write_files
from mpkspec.ir.bucket import ALIASES, Bucket, bucket_named
from mpkspec.ir.gpu import Gpu
from mpkspec.lower.pipeline import Lowered


def _buckets_named(lowered: Lowered, sms: int, names: Sequence[str]) -> dict[str, Bucket]:
    buckets = {bucket.name: bucket for bucket in lowered.buckets(sms)}
    for name in (name for name in names if bucket_named(name) not in buckets):
        hint = suggest(name, [*buckets, *ALIASES], "kinds")
        raise InputError(f"this spec has no `{name}` step; {hint}")
    return {name: buckets[bucket_named(name)] for name in names}


def emit_files(lowered: Lowered, folder: Path, gpu: Gpu, names: Sequence[str]) -> dict[str, Kernel]:
    """A kernel's files take the name that it was asked for by, which may be an alias."""
    asked = _buckets_named(lowered, gpu.sms, names)
    programs = {bucket: lowered.program(bucket) for bucket in dict.fromkeys(asked.values())}
    files: dict[str, str | bytes] = {f"include/{name}": text for name, text in headers().items()}
    try:
        for subfolder in {(folder / name).parent for name in files}:
            subfolder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
    built = dict(zip(programs, build_kernels(programs.values(), gpu), strict=True))
    kernels = {name: built[bucket] for name, bucket in asked.items()}
    files |= {"values.txt": f"{lowered.graph}\n", "ops.txt": f"{lowered.plan}\n"}
    if lowered.plan.ranks > 1:
        files["rank_values.txt"] = f"{lowered.plan.graph.source}\n"
    for name, kernel in kernels.items():
        files[f"{name}.cu"] = kernel.source.listing.text
        files[f"{name}.cubin"] = kernel.cubin.image
        if kernel.program.plan is not lowered.plan:
            files[f"{name}.ops.txt"] = f"{kernel.program.plan}\n"
        files[f"{name}.tasks.txt"] = f"{kernel.program}\n"
    for name in files:
        check_output(folder / name, spec=lowered.with_drafters_sources)
    write_files({folder / n: printable(c) if isinstance(c, str) else c for n, c in files.items()})
    return kernels
