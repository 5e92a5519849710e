"""Checks what compiling and running a kernel need: the driver, the GPUs, NVRTC and the cache."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from importlib import import_module
from itertools import combinations
from typing import TYPE_CHECKING

from mpkspec.errors import format_bytes
from mpkspec.ir.gpu import ARCHITECTURES, H100
from mpkspec.tools.doctor.finding import Finding

if TYPE_CHECKING:
    from mpkspec.device.cuda.driver import Card

_CUDA = 13  # that the driver must be for
_TINY_KERNEL = 'extern "C" __global__ void store_one(int* where) { *where = 1; }'

MEND_DRIVER = "install an NVIDIA driver of release 580 or later; no CUDA toolkit is needed"
MEND_NVRTC = "pip install --force-reinstall 'cuda-bindings==13.*' 'nvidia-cuda-nvrtc==13.0.*'"
MEND_CACHE = "set MPKSPEC_CACHE to a folder that you can write to"
_MEND_GPU = (
    "models run on the CPU without one. See that `nvidia-smi` lists a card from Ampere on, that "
    "CUDA_VISIBLE_DEVICES does not hide it, and that a container was started with `--gpus all`"
)


def check_driver() -> Iterator[Finding]:
    """Asks without `cuInit`, so a driver that is too old or has no GPU still gives its version."""
    try:
        from cuda.bindings import driver

        version = driver.cuDriverGetVersion()[1]
    except ImportError:
        yield Finding("driver", "missing", "cannot ask without cuda-bindings", MEND_NVRTC)
        return
    except (RuntimeError, OSError):
        version = None
    if not version:
        yield Finding("driver", "missing", "no NVIDIA driver was found", MEND_DRIVER)
        return
    details = {"cuda": f"{version // 1000}.{version % 1000 // 10}"}
    found = f"for CUDA {details['cuda']}"
    if version // 1000 >= _CUDA:
        yield Finding("driver", "ok", found, None, details)
    else:
        found += f", and the kernel needs {_CUDA}"
        yield Finding("driver", "missing", found, MEND_DRIVER, details)


def _gpu_finding(card: "Card") -> Finding:
    from mpkspec.device.cuda.driver import Device

    (major, minor), sms = card.capability, card.sms
    found = f"{card.ordinal}: {card.name}, compute capability {major}.{minor}, {sms} SMs"
    details = {"index": card.ordinal, "name": card.name, "capability": [major, minor], "sms": sms}
    if card.capability not in ARCHITECTURES:
        known = ", ".join("{}.{}".format(*capability) for capability in ARCHITECTURES)
        help = (
            f"choose a card of capability {known} with CUDA_VISIBLE_DEVICES, or use `--device cpu`"
        )
        details |= {"free_bytes": None, "arch": None}
        return Finding("gpu", "missing", f"{found}; no kernel is built for it", help, details)
    with closing(Device(ordinal=card.ordinal)) as device:
        free_bytes, arch = device.free_bytes(), ARCHITECTURES[card.capability][0]
    found += f", {format_bytes(free_bytes)} free; kernels are built for it as {arch}"
    return Finding("gpu", "ok", found, None, details | {"free_bytes": free_bytes, "arch": arch})


def _pair_finding(one: "Card", other: "Card") -> Finding:
    """What two GPUs can do with each other's memory, in both directions."""
    access = one.has_access_to(other) and other.has_access_to(one)
    atomics = access and one.has_atomics_on(other) and other.has_atomics_on(one)
    found = (
        f"{one.ordinal} and {other.ordinal}: {'no ' * (not access)}peer access, "
        f"{'no ' * (not atomics)}native peer atomics"
    )
    indices = [one.ordinal, other.ordinal]
    details = {"indices": indices, "peer_access": access, "native_atomics": atomics}
    if atomics:
        return Finding("peers", "ok", found, None, details)
    help = (
        "tensor parallelism needs both; with CUDA_VISIBLE_DEVICES, choose GPUs that "
        "`nvidia-smi topo -m` shows joined by NVLink"
    )
    return Finding("peers", "missing", found, help, details)


def check_gpus() -> Iterator[Finding]:
    from mpkspec.device.cuda.driver import Card, NoGpuError

    try:
        cards = [Card(ordinal) for ordinal in range(Card().gpu_count())]
        gpus = [_gpu_finding(card) for card in cards]
    except NoGpuError as error:
        yield Finding("gpu", "missing", f"none is usable: {error}", _MEND_GPU)
    else:
        yield from gpus
        yield from (_pair_finding(*pair) for pair in combinations(cards, 2))


def check_nvrtc() -> Iterator[Finding]:
    if sys.platform == "darwin":
        help = "`emit` and GPU runs need Linux or Windows; the rest works here"
        yield Finding("nvrtc", "missing", "there is none for macOS", help)
        return
    from mpkspec.emit.nvrtc import compile_cubin

    with tempfile.TemporaryDirectory() as empty:
        os.environ["MPKSPEC_CACHE"] = empty  # a cached kernel would prove nothing
        compile_cubin(_TINY_KERNEL, H100.arch)
    version = "{1}.{2}".format(*import_module("cuda.bindings.nvrtc").nvrtcVersion())
    found = f"{version}, which compiled a kernel for {H100.arch}"
    yield Finding("nvrtc", "ok", found, None, {"version": version})


def check_cache() -> Iterator[Finding]:
    from mpkspec.emit.nvrtc import cache_folder

    folder = cache_folder().absolute()
    sizes = [path.stat().st_size for path in folder.glob("*.kernel") if path.is_file()]
    details = {"path": str(folder), "kernels": len(sizes), "bytes": sum(sizes), "writable": True}
    found = f"{folder}, with {len(sizes):,} kernel{'s' * (len(sizes) != 1)}"
    found += f" in {format_bytes(sum(sizes))}" * bool(sizes)
    try:
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(b"\0")  # a full disk still lets a file be made
    except OSError as error:
        found += f"; not writable ({error.strerror}), so each run compiles again"
        yield Finding("cache", "broken", found, MEND_CACHE, details | {"writable": False})
    else:
        yield Finding("cache", "ok", f"{found}; writable", None, details)
