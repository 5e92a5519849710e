"""The formats in which a device holds matrices. docs/formats.md says how to add one."""

from mpkspec.ir.formats.base import CodedFormat, Format
from mpkspec.ir.formats.fp4 import MXFP4, NVFP4
from mpkspec.ir.formats.fp8 import FP8, FP8_ROWS
from mpkspec.ir.formats.int4 import INT4
from mpkspec.ir.formats.lossless import LOSSLESS

BF16 = Format(
    name="bf16",
    bits=16,
    header="formats/bf16.cuh",
    device_type="Bf16",
    slice_k=64,
    slice_bytes=2048,
    slice_registers=16,
    gains_from_register_tiles=True,
)
# By the names that `quantize: format` takes.
FORMATS: dict[str, Format] = {
    format.name: format for format in (FP8, FP8_ROWS, *INT4.values(), MXFP4, NVFP4, LOSSLESS)
}

__all__ = [
    "BF16",
    "FORMATS",
    "FP8",
    "FP8_ROWS",
    "INT4",
    "LOSSLESS",
    "MXFP4",
    "NVFP4",
    "CodedFormat",
    "Format",
]
