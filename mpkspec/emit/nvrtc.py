"""Compiles CUDA source to a cubin with NVRTC, which needs no GPU, through a cache on disk."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from mpkspec.errors import RunError
from mpkspec.files import shipped, write_file
from mpkspec.ir.formats import FORMATS

_FLAGS = ("--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v")

log = logging.getLogger("mpkspec")


@dataclass(frozen=True)
class Cubin:
    image: bytes
    log: str
    cached: bool

    def _most(self, pattern: str) -> int:
        return max(map(int, re.findall(pattern, self.log)))

    @property
    def registers(self) -> int:
        return self._most(r"Used (\d+) registers")

    @property
    def spill_bytes(self) -> int:
        """Of local memory, for spilled registers and for arrays that never got any."""
        return self._most(r"(\d+) bytes (?:spill stores|stack frame)")


def cache_folder() -> Path:
    if chosen := os.environ.get("MPKSPEC_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mpkspec"


@cache
def _shipped_headers() -> dict[str, str]:
    paths = sorted((folder := shipped("cuda")).glob("*/*.cuh"))
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in paths}


def headers() -> dict[str, str]:
    """By the names under which they are included: ours, and those of formats kept elsewhere."""
    found = dict(_shipped_headers())
    for format in FORMATS.values():
        if format.header_folder:
            names = [format.header, *([format.kernels.header] if format.kernels else [])]
            found |= {name: (format.header_folder / name).read_text("utf-8") for name in names}
    return found


@cache
def _library() -> tuple[Any, tuple[int, ...]]:
    try:
        from cuda.bindings import nvrtc

        return nvrtc, tuple(nvrtc.nvrtcVersion()[1:])
    except (ImportError, RuntimeError, OSError) as error:
        advice = "install cuda-bindings and nvidia-cuda-nvrtc 13.0"
        raise RunError(f"cannot load NVRTC ({error}); {advice}") from None


def _compile(source: str, flags: list[str]) -> Cubin:
    nvrtc, _ = _library()
    names = [name.encode() for name in headers()]
    texts = [text.encode() for text in headers().values()]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
        written = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, written)
        report = written.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RunError(f"NVRTC could not compile the kernel ({status.name}):\n{report}")
        nvrtc.nvrtcGetCUBIN(program, image := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
        return Cubin(bytes(image), report, cached=False)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read_entry(path: Path) -> Cubin | None:
    """An entry is a digest of the rest, the log, a NUL, and the image. A damaged one is a miss."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(data[32:]).digest() != data[:32]:
        return None
    report, _, image = data[32:].partition(b"\0")
    return Cubin(image, report.decode(), cached=True)


def _write_entry(path: Path, cubin: Cubin) -> None:
    payload = cubin.log.encode() + b"\0" + cubin.image
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, hashlib.sha256(payload).digest() + payload)
    except (OSError, RunError):
        log.warning(
            "cannot write to %s, so the kernel is not cached; set MPKSPEC_CACHE", path.parent
        )


@contextmanager
def compile_pool(threads: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """Ctrl-C leaves at once. A compile cannot be stopped, so it runs on in its thread."""
    pool, interrupted = ThreadPoolExecutor(threads), False
    try:
        yield pool
    except KeyboardInterrupt:
        interrupted = True
        raise
    finally:
        pool.shutdown(wait=not interrupted, cancel_futures=interrupted)


def compile_cubins(sources: Iterable[str], arch: str) -> list[Cubin]:
    """Side by side, since NVRTC releases the interpreter's lock."""
    _library()  # loaded by one thread
    with compile_pool() as pool:
        return list(pool.map(lambda source: compile_cubin(source, arch), sources))


def start_compile(source: str, arch: str) -> Future[Cubin]:
    """In a thread of its own."""
    _library()
    pool = ThreadPoolExecutor(1)
    cubin = pool.submit(compile_cubin, source, arch)
    pool.shutdown(wait=False)
    return cubin


def _with_included(source: str) -> list[str]:
    """A source, and each header that it leads to."""
    unread, texts = headers(), [source]
    for text in texts:
        texts += [
            unread.pop(name) for name in re.findall(r'#include "(.*)"', text) if name in unread
        ]
    return texts


def compile_cubin(source: str, arch: str) -> Cubin:
    flags = [*_FLAGS, f"--gpu-architecture={arch}"]
    # Without comments, which cite a spec's lines, and so move with any edit.
    code = [re.sub(r"\s*//.*", "", text) for text in _with_included(source)]
    key = json.dumps([code, flags, _library()[1]])
    path = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.kernel"
    if (cubin := _read_entry(path)) is None:
        with compile_pool(1) as pool:  # a thread that is inside NVRTC cannot hear Ctrl-C
            cubin = pool.submit(_compile, source, flags).result()
        _write_entry(path, cubin)
    return cubin
