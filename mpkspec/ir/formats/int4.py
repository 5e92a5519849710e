"""INT4: a weight is (code - zero point) * scale, with both for each group of a row."""

import numpy as np

from mpkspec.ir.formats.base import Array, Coded, PackingKernels, rounded_up_to_bf16
from mpkspec.ir.formats.nibbles import CODES_BYTES, SLICE_K, NibbleFormat

_MOST_CODE = 15


class Int4(NibbleFormat):
    """Scales are float32 [rows, groups, 2]: the scale, and the zero point."""

    def encode(self, name: str, matrix: Array) -> Coded:
        """To the nearest of 16 even steps that span the group, one of which is zero."""
        groups = self.in_groups(name, matrix)
        least, most = groups.min(axis=2, initial=0), groups.max(axis=2, initial=0)
        with np.errstate(over="ignore"):
            scales = rounded_up_to_bf16((most - least) / np.float32(_MOST_CODE))
        zeros = np.rint(-least / self.checked_scales(name, scales))
        codes = np.rint(groups / scales[..., None]) + zeros[..., None]
        codes = codes.clip(0, _MOST_CODE).astype(np.uint8)
        return Coded(self.in_rows(codes, matrix.shape[1]), np.stack([scales, zeros], axis=2))

    def decode(self, coded: Coded) -> Array:
        numbers = self.padded(coded.codes).astype(np.float32)
        numbers -= coded.scales[..., 1:]
        numbers *= coded.scales[..., :1]
        return self.in_rows(numbers, coded.codes.shape[1])

    def staged_scales(self, name: str, scales: Array) -> Array:
        return self.with_low_bytes(self.checked_scales(name, scales[..., 0]), scales[..., 1])

    @property
    def kernel_settings(self) -> tuple[np.uint32]:
        return (np.uint32(self.group[1]),)


def _int4(name: str, group: int) -> Int4:
    return Int4(
        name=name,
        group=(1, group),
        group_bytes=2.5,  # as checkpoints store them; a pack has four
        scale_limit=2.0**120,  # a scale is packed times 64
        header="formats/int4.cuh",
        device_type=f"Int4<{group}>",
        slice_bytes=CODES_BYTES + SLICE_K // group * 16 * 4,
        slice_registers=16 + SLICE_K // group * 2,
        kernels=PackingKernels("formats/int4_pack.cuh", "find_int4", "encode_int4", "pack_int4"),
    )


# By the size of a group.
INT4 = {128: _int4("int4", 128), 64: _int4("int4-g64", 64), 32: _int4("int4-g32", 32)}
