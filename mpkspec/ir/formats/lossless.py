"""Every bit of bfloat16 in fewer bytes. The numbers do not change, so only a GPU has work to do."""

from mpkspec.ir.formats.base import Format

_STRIP_WEIGHTS = 16 * 64


class Lossless(Format):
    """cuda/formats/lossless.cuh has the layout."""

    @property
    def packing_header(self) -> str:
        return "formats/lossless_pack.cuh"

    def element_bytes(self, shape: tuple[int, ...]) -> float:
        return self.slice_bytes / _STRIP_WEIGHTS


LOSSLESS = Lossless(
    name="lossless",
    bits=12,
    header="formats/lossless.cuh",
    device_type="Lossless",
    slice_k=64,
    slice_bytes=1536 + 16 + 16,  # the codes, the rows' exponents, and the patches
    slice_registers=16,
)
