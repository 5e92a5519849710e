"""Writes a spec's kernels and task graphs to a folder."""

from pathlib import Path

from mpkspec.emit.kernel import Kernel, build_kernels
from mpkspec.emit.nvrtc import headers
from mpkspec.errors import InputError
from mpkspec.files import write_file
from mpkspec.ir.gpu import H100
from mpkspec.lower.pipeline import Lowered


def emit_files(lowered: Lowered, folder: Path, sms: int) -> list[Kernel]:
    programs = [lowered.program(kind) for kind in lowered.kinds(sms)]
    try:
        (folder / "include").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
    kernels = build_kernels(programs, H100)
    files: dict[str, str | bytes] = {f"include/{name}": text for name, text in headers().items()}
    files |= {"values.txt": f"{lowered.graph}\n", "ops.txt": f"{lowered.plan}\n"}
    for kernel in kernels:
        name = kernel.program.kind.name
        files[f"{name}.cu"] = kernel.source.listing.text
        files[f"{name}.cubin"] = kernel.cubin.image
        files[f"{name}.tasks.txt"] = f"{kernel.program}\n"
    for name, content in files.items():
        write_file(folder / name, content)
    return kernels
