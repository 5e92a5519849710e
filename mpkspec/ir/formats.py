"""The formats in which a device holds matrices. cuda/formats/bf16.cuh describes their other half."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    name: str
    header: str  # under cuda/
    device_type: str  # which that defines
    slice_k: int  # the least K of a block that can be copied on its own
    slice_bytes: int
    slice_registers: int  # that a lane needs to hold one


BF16 = Format("bf16", "formats/bf16.cuh", "Bf16", 64, 2048, 16)
FP8 = Format("fp8", "formats/fp8.cuh", "Fp8", 128, 2048 + 16, 20)  # the codes, and their scales
