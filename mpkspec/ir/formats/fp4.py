"""MXFP4 and NVFP4: weights in e2m1, with a byte of scale for each group of a row."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mpkspec.errors import InputError
from mpkspec.ir.formats.base import (
    MOST_E4M3,
    Array,
    Coded,
    PackingKernels,
    ml_dtype,
    rounded_up_to_bf16,
)
from mpkspec.ir.formats.nibbles import CODES_BYTES, NibbleFormat

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
E2M1 = np.concatenate([_MAGNITUDES, -_MAGNITUDES])  # by code
_MOST_E2M1 = np.float32(6)
_LEAST_MATRIX_SCALE = np.float32(2.0**-100)  # so that none of its groups' scales is subnormal


def _to_e2m1(numbers: Array) -> Array:
    return np.asarray(numbers.clip(-6, 6).astype(ml_dtype("float4_e2m1fn")).view(np.uint8))


class Mxfp4(NibbleFormat):
    """Scales are powers of two, in float32."""

    def encode(self, name: str, matrix: Array) -> Coded:
        """A group's largest number comes to lie between 3.5 and 7, as in compressed-tensors."""
        groups = self.in_groups(name, matrix)
        exponents = (np.abs(groups).max(axis=2).view(np.uint32) + (1 << 21)) >> 23
        scales = self.checked_scales(name, ((np.maximum(exponents, 3) - 2) << 23).view(np.float32))
        return Coded(self.in_rows(_to_e2m1(groups / scales[..., None]), matrix.shape[1]), scales)

    def decode(self, coded: Coded) -> Array:
        numbers = E2M1[self.padded(coded.codes)]
        with np.errstate(over="ignore"):
            numbers *= coded.scales[..., None]
        return self.in_rows(numbers, coded.codes.shape[1])

    @property
    def kernel_settings(self) -> tuple[np.uint32]:
        return (np.uint32(0),)


@dataclass(frozen=True, kw_only=True)
class Nvfp4(NibbleFormat):
    """Scales are float32 [rows, groups, 2]: the group's, which e4m3 holds, and the matrix's."""

    matrix_scale: float = 1.0  # to quantise with

    def fitted(self, find_largest: Callable[[], float]) -> Self:
        least = np.maximum(find_largest() / (_MOST_E2M1 * MOST_E4M3), [_LEAST_MATRIX_SCALE])
        return replace(self, matrix_scale=float(rounded_up_to_bf16(least)[0]))

    def encode(self, name: str, matrix: Array) -> Coded:
        groups, whole = self.in_groups(name, matrix), np.float32(self.matrix_scale)
        self.checked_scales(name, np.array(whole))
        wanted = np.minimum(np.abs(groups).max(axis=2) / (_MOST_E2M1 * whole), MOST_E4M3)
        own = wanted.astype(ml_dtype("float8_e4m3fn")).astype(np.float32)
        divisors = (own * whole)[..., None]
        numbers = np.divide(groups, divisors, out=np.zeros_like(groups), where=divisors > 0)
        scales = np.stack([own, np.full_like(own, whole)], axis=2)
        return Coded(self.in_rows(_to_e2m1(numbers), matrix.shape[1]), scales)

    def decode(self, coded: Coded) -> Array:
        numbers = E2M1[self.padded(coded.codes)]
        numbers *= coded.scales[..., :1] * coded.scales[..., 1:]
        return self.in_rows(numbers, coded.codes.shape[1])

    def staged_scales(self, name: str, scales: Array) -> Array:
        own, whole = scales[..., 0], self.checked_scales(name, scales[..., 1])
        if not own.min() >= 0:
            raise InputError(f"`{name}` has a group whose scale is negative or a NaN")
        return self.with_low_bytes(
            whole, own.astype(ml_dtype("float8_e4m3fn")).view(np.uint8) & 127
        )

    @property
    def kernel_settings(self) -> tuple[np.uint32]:
        return (np.float32(self.matrix_scale).view(np.uint32),)


def _kernels(name: str) -> PackingKernels:
    return PackingKernels("formats/fp4_pack.cuh", f"find_{name}", f"encode_{name}", f"pack_{name}")


MXFP4 = Mxfp4(
    name="mxfp4",
    group=(1, 32),
    group_bytes=1,
    scale_limit=2.0**34,  # a scale is packed times 2^94
    header="formats/fp4.cuh",
    device_type="Mxfp4",
    slice_bytes=CODES_BYTES + 128,
    slice_registers=20,
    kernels=_kernels("mxfp4"),
)
NVFP4 = Nvfp4(
    name="nvfp4",
    group=(1, 16),
    group_bytes=1,
    scale_limit=2.0**75,  # a matrix's scale is packed times 2^52
    header="formats/fp4.cuh",
    device_type="Nvfp4",
    slice_bytes=CODES_BYTES + 256 + 16,  # the codes, the groups' scales, and the matrices'
    slice_registers=26,
    kernels=_kernels("nvfp4"),
)
