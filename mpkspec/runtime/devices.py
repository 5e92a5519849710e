"""Chooses where a model runs."""

import logging

from mpkspec.errors import InputError
from mpkspec.lower.pipeline import Lowered
from mpkspec.runtime.cpu import CpuExecutor
from mpkspec.runtime.driver import Device, NoGpuError
from mpkspec.runtime.executor import Executor
from mpkspec.runtime.gpu import GpuExecutor
from mpkspec.runtime.requests import check_count
from mpkspec.schema import limits

_LONGEST_DEADLINE_S = 1e6

log = logging.getLogger("mpkspec")


def open_device(choice: str) -> Device | None:
    """None stands for the CPU."""
    if choice not in ("auto", "cuda", "cpu"):
        raise InputError(f"the device must be auto, cuda or cpu, not `{choice}`")
    try:
        return None if choice == "cpu" else Device()
    except NoGpuError as error:
        if choice == "cuda":
            raise NoGpuError(f"there is no usable GPU: {error}; try `--device cpu`") from None
        log.warning("no usable GPU (%s): running on the CPU with NumPy", error)
        return None


def open_executor(lowered: Lowered, choice: str, sms: int | None, deadline_s: float) -> Executor:
    if not 0 < deadline_s <= _LONGEST_DEADLINE_S:
        raise InputError(
            f"the deadline must be above 0 and at most {_LONGEST_DEADLINE_S:,.0f} seconds"
        )
    if (device := open_device(choice)) is None:
        return CpuExecutor(lowered, 1 if sms is None else check_count("the SMs", sms, limits.SMS))
    try:
        sms = device.gpu.sms if sms is None else check_count("the SMs", sms, device.gpu.sms)
        return GpuExecutor(lowered, device, sms, deadline_s)
    except BaseException:
        device.close()
        raise
