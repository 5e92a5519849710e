"""Reads packs back as the matmuls do, through each format's own header, on the host."""

import ctypes

import ml_dtypes
import numpy as np

from mpkspec.checkpoint.weights import Weights
from mpkspec.emit.prelude import layout_constants
from tests import fp8
from tests.host_device import build_for_host

_BITS = np.arange(1 << 16, dtype=np.uint16)
EVERY_FINITE = _BITS[_BITS & 0x7F80 != 0x7F80].view(ml_dtypes.bfloat16)
_READ_BACK = """
#include "formats/traits.cuh"

// With `in_parts`, as one row does.
template <class Format>
void read_back(float* matrix, const char* weights, const uint4* pack, u32 blocks, u32 strips,
               u32 in_parts) {
  struct Halves { bf16 at[8]; };
  for (u32 i = 0; i < blocks * strips * 32 * 4; i++) {
    const u32 block = i / 128 / strips, number = i / 128 % strips, lane = i / 4 % 32, own = i % 4;
    Format strip;
    load_strip(strip, pack, block * round_up(strips, Format::SLICE_STRIPS) + number, lane, weights);
    uint4 fragment = strip.fragment(own);
    float2 factors{1, 1};
    if constexpr (HAS_FACTORS<Format>) factors = strip.factors();
    if constexpr (SCALES_SUMS<Format>)
      if (in_parts) fragment = strip.unscaled(own), factors = strip.scales(own);
    for (u32 j = 0; j < 8; j++) {
      const u32 row = block * 16 + j / 2 % 2 * 8 + lane / 4;
      const u32 k = own * 16 + j / 4 * 8 + lane % 4 * 2 + j % 2;
      const float number_read = to_float(__builtin_bit_cast(Halves, fragment).at[j]);
      const float factor = j / 2 % 2 ? factors.y : factors.x;
      matrix[(row * strips + number) * STRIP_K + k] = number_read * factor;
    }
  }
}
"""
_OF_A_FORMAT = """
#include "{header}"
extern "C" void read_{number}(float* to, const char* all, const uint4* pack, u32 a, u32 b, u32 c) {{
  read_back<{device_type}>(to, all, pack, a, b, c);
}}
"""


class PackReader:
    def __init__(self, formats, folder):
        self._formats = list(formats)
        own = (_OF_A_FORMAT.format(number=n, **vars(f)) for n, f in enumerate(self._formats))
        self._library = build_for_host("\n".join([*layout_constants(), _READ_BACK, *own]), folder)

    def read(self, pack, base, address, in_parts=False):
        """One copy, as [blocks, 16, padded K]."""
        found = np.empty((pack.blocks, 16, pack.padded_k), np.float32)
        pointers = map(ctypes.c_void_p, (found.ctypes.data, base, address))
        function = self._library[f"read_{self._formats.index(pack.format)}"]
        function(*pointers, pack.blocks, pack.padded_k // 64, in_parts)
        return found

    def each_copy(self, support, plan, weights, rank=0, in_parts=False):
        """Loads the weights, and gives each copy's name, what it holds, and what it should."""
        base = support.load_weights(plan, weights, rank)
        for pack in (pack for pack in plan.weight_offsets if pack.format in self._formats):
            for copy, panes in enumerate(zip(*(t.copies for t in pack.tensors), strict=True)):
                address = base + plan.weight_offsets[pack] + copy * pack.copy_bytes
                k, found = panes[0].shape[1], self.read(pack, base, address, in_parts)
                numbers = [weights.read(pane.of_rank(rank), 0, pane.shape[0]) for pane in panes]
                expected = fp8.in_blocks([x.astype(np.float32) for x in numbers], pack.blocks, k)
                yield panes[0].stored[0].name.removesuffix(".weight"), found[..., :k], expected


class Given(Weights):
    """`make(tensor)` gives each whole tensor."""

    def __init__(self, graph, make):
        self.tensors = {name: make(tensor) for name, tensor in graph.tensors.items()}

    def rows(self, tensor, first, last):
        return self.tensors[tensor.name][first:last]


def uneven(graph, dtype=ml_dtypes.bfloat16):
    """Rows and columns differ widely in size. Some are zero, of one sign, or full of ties."""
    random = np.random.default_rng(0)

    def make(tensor):
        rows, columns = (2.0 ** random.integers(-4, 1, side) for side in tensor.shape)
        matrix = random.normal(size=tensor.shape) * rows[:, None] * columns
        matrix[1::7], matrix[2::7] = np.abs(matrix[1::7]), np.round(matrix[2::7] * 16) / 8
        matrix[:33, :33] = 0
        return matrix.astype(dtype)

    return Given(graph, make)


def awkward(graph):
    """For `lossless`: each finite bfloat16, and from none to many weights that need a patch."""
    random = np.random.default_rng(0)

    def make(tensor):
        matrix = random.normal(size=tensor.shape).astype(ml_dtypes.bfloat16)
        is_odd = random.random(tensor.shape) < np.linspace(0, 0.01, tensor.shape[0])[:, None]
        matrix[is_odd] = random.choice(EVERY_FINITE, is_odd.sum()) * (
            random.random(is_odd.sum()) < 0.8
        )
        return np.resize(EVERY_FINITE, tensor.shape) if tensor.name == "woven.weight" else matrix

    return Given(graph, make)
