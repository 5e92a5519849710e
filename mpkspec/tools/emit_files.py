"""Writes a spec's kernels and task graphs to a folder."""

from collections.abc import Sequence
from pathlib import Path

from mpkspec.checkpoint.overwrite import check_output
from mpkspec.emit.kernel import Kernel, build_kernels
from mpkspec.emit.nvrtc import headers
from mpkspec.errors import InputError, printable, suggest
from mpkspec.files import write_files
from mpkspec.ir.gpu import Gpu
from mpkspec.lower.pipeline import Lowered


def emit_files(lowered: Lowered, folder: Path, gpu: Gpu, names: Sequence[str]) -> list[Kernel]:
    kinds = {kind.name: kind for kind in lowered.kinds(gpu.sms)}
    for name in set(names) - kinds.keys():
        raise InputError(f"this spec has no `{name}` step; {suggest(name, kinds, 'kinds')}")
    programs = [lowered.program(kinds[name]) for name in dict.fromkeys(names)]
    try:
        (folder / "include").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
    kernels = build_kernels(programs, gpu)
    files: dict[str, str | bytes] = {f"include/{name}": text for name, text in headers().items()}
    files |= {"values.txt": f"{lowered.graph}\n", "ops.txt": f"{lowered.plan}\n"}
    if lowered.plan.ranks > 1:
        files["rank_values.txt"] = f"{lowered.plan.graph.source}\n"
    for kernel in kernels:
        name = kernel.program.kind.name
        files[f"{name}.cu"] = kernel.source.listing.text
        files[f"{name}.cubin"] = kernel.cubin.image
        if kernel.program.plan is not lowered.plan:
            files[f"{name}.ops.txt"] = f"{kernel.program.plan}\n"
        files[f"{name}.tasks.txt"] = f"{kernel.program}\n"
    for name in files:
        check_output(folder / name, spec=lowered.spec)
    write_files({folder / n: printable(c) if isinstance(c, str) else c for n, c in files.items()})
    return kernels
