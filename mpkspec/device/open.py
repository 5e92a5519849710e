"""Chooses where a model runs."""

import logging
import re
from contextlib import ExitStack
from numbers import Real
from typing import TypeGuard, cast

from mpkspec.arguments import check_count, shown
from mpkspec.device.backend import Backend
from mpkspec.device.cuda.backend import CudaBackend
from mpkspec.device.cuda.driver import Device, NoGpuError
from mpkspec.device.cuda.ranks import Ranks, connect, require_gpus
from mpkspec.device.numpy.backend import NumpyBackend
from mpkspec.errors import InputError
from mpkspec.lower.pipeline import Lowered
from mpkspec.schema import limits

_LONGEST_DEADLINE_S = 1e6
_MOST_CACHE_GB = 1e6

log = logging.getLogger("mpkspec")


def open_device(named: object) -> Device | None:
    """`named` is text, or prints as such, as a `torch.device` does. None stands for the CPU."""
    choice = str(named).removesuffix(":0")
    if numbered := re.fullmatch(r"cuda:(\d+)", choice):
        raise InputError(
            f"mpkspec runs on the first visible GPU; for `{choice}`, "
            f"set CUDA_VISIBLE_DEVICES={numbered[1]} and give `cuda`"
        )
    if choice not in ("auto", "cuda", "cpu"):
        raise InputError(f"the device must be auto, cuda or cpu, not `{choice}`")
    try:
        return None if choice == "cpu" else Device()
    except NoGpuError as error:
        if choice == "cuda":
            raise NoGpuError(f"there is no usable GPU: {error}; try `--device cpu`") from None
        log.warning("no usable GPU (%s): running on the CPU with NumPy", error)
        return None


def _is_positive(number: object, most: float) -> TypeGuard[float]:
    is_real = isinstance(number, Real) and not isinstance(number, bool)
    return is_real and 0 < cast("float", number) <= most


def _cache_bytes(cache_gb: object) -> int | None:
    if cache_gb is None:
        return None
    if not _is_positive(cache_gb, _MOST_CACHE_GB):
        raise InputError(f"the cache's size must be a number of GiB above 0, not {shown(cache_gb)}")
    return int(float(cache_gb) * 2**30)


def open_backend(
    lowered: Lowered,
    choice: object,
    sms: int | None = None,
    deadline_s: float = limits.DEADLINE_S,
    share_gpu: bool = False,
    cache_gb: float | None = None,
) -> Backend:
    """`sms` are those of one GPU, which the ranks that share it divide between them."""
    if not _is_positive(deadline_s, _LONGEST_DEADLINE_S):
        raise InputError(
            f"the deadline must be above 0 and at most {_LONGEST_DEADLINE_S:,.0f} seconds, "
            f"not {shown(deadline_s)}"
        )
    cache_bytes = _cache_bytes(cache_gb)
    if (device := open_device(choice)) is None:
        return NumpyBackend(
            lowered, 1 if sms is None else check_count("the SMs", sms, limits.SMS), cache_bytes
        )
    with ExitStack() as undo:
        undo.callback(device.close)
        devices = [device] * lowered.plan.ranks
        if len(devices) > 1 and not share_gpu:
            require_gpus(device, len(devices))
            for ordinal in range(1, len(devices)):
                devices[ordinal] = Device(ordinal=ordinal)
                undo.callback(devices[ordinal].close)
            connect(devices)
        cuda = Ranks(devices)
        sms = cuda.gpu.sms if sms is None else check_count("the SMs", sms, cuda.gpu.sms)
        if sms < cuda.on_a_card:
            raise InputError(f"{cuda.on_a_card} ranks cannot share {sms} SMs")
        backend = CudaBackend(lowered, cuda, sms // cuda.on_a_card, float(deadline_s), cache_bytes)
        undo.pop_all()
    return backend
