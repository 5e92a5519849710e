"""Runs the kernels that pack weights as host C++, on one thread, to test them without a GPU."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

from mpkspec.device.cuda.support import Support
from mpkspec.emit.nvrtc import headers
from mpkspec.emit.source import support_source

_PTX = """\
#pragma once
#include <algorithm>
#include <math.h>
#define INLINED
#define INLINE inline
#define __global__
using std::max, std::min;
using u32 = unsigned;
using u64 = unsigned long long;
struct bf16 { unsigned short bits; };
struct float2 { float x, y; };
struct uint2 { u32 x, y; };
struct uint4 { u32 x, y, z, w; };
constexpr uint4 blockIdx{}, threadIdx{}, blockDim{1}, gridDim{1};
inline float __uint_as_float(u32 x) { return __builtin_bit_cast(float, x); }
inline u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
inline void atomicMax(u32* place, u32 x) { *place = max(*place, x); }
inline u32 atomicAdd(u32* place, u32 x) { return (*place += x) - x; }
inline float to_float(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
inline void assign(bf16& x, float y) {
  x.bits = (__float_as_uint(y) + 0x7FFF + (__float_as_uint(y) >> 16 & 1)) >> 16;
}
inline u32 pack_bf16(float low, float high) {
  bf16 pair[2];
  assign(pair[0], low), assign(pair[1], high);
  return u32(pair[1].bits) << 16 | pair[0].bits;
}
inline u32 stamp_ns() { return 0; }
"""
_PAIRS = """\
#pragma once
#include "base/ptx.cuh"
template <u32 BYTES>
u32 pick_bytes(u32 low, u32 high = 0) {
  u32 picked = 0;
  for (int i = 0; i < 4; i++) {
    const u32 digit = BYTES >> 4 * i, byte = (u64(high) << 32 | low) >> digit % 8 * 8 & 0xFF;
    picked |= (digit & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
  return picked;
}
inline u32 fma_pairs(u32 a, u32 b, u32 term = 0x80008000u) {
  auto low = [](u32 pair) { return __uint_as_float(pair << 16); };
  auto one = [&](int by) { return fmaf(low(a >> by), low(b >> by), low(term >> by)); };
  return pack_bf16(one(0), one(16));
}
inline u32 half_twice(u32 pair, bool is_high) { return (pair >> 16 * is_high & 0xFFFF) * 0x10001; }
"""
_SHARED = ("constexpr int ceil_div", "constexpr int round_up", "INLINE u32 scramble")


def _definition(source, start):
    lines = source[source.index(start) :].splitlines(keepends=True)
    return "".join(lines[: next(i for i, line in enumerate(lines) if line.endswith("}\n")) + 1])


def build_for_host(source, folder):
    """A library, built against the real headers but for stand-ins for those that hold PTX."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    files = headers()
    ptx = _PTX + "".join(_definition(files["base/ptx.cuh"], start) for start in _SHARED)
    own = {"base/ptx.cuh": ptx, "base/pairs.cuh": _PAIRS, "source.cpp": source}
    for name, text in (files | own).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    flags = ["-std=c++20", "-O1", "-fno-strict-aliasing", "-I.", "-shared", "-fPIC"]
    subprocess.run(["g++", *flags, "source.cpp", "-o", "library.so"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "library.so"))


class HostDevice:
    """Memory starts as 0xFF, and every copy is checked to lie in an allocation."""

    def __init__(self):
        self.memory = {}

    def allocate(self, size_bytes):
        block = np.full(max(size_bytes, 1), 0xFF, np.uint8)
        self.memory[block.ctypes.data] = block
        return block.ctypes.data

    def _bytes(self, address, count):
        start = max(start for start in self.memory if start <= address)
        assert address + count <= start + self.memory[start].size
        return self.memory[start][address - start :][:count]

    def free(self, address):
        del self.memory[address]

    def fill(self, address, size_bytes, byte):
        self._bytes(address, size_bytes)[:] = byte

    def write(self, address, data):
        self._bytes(address, data.nbytes)[:] = data.ravel().view(np.uint8)

    def copy(self, target, source, size_bytes):
        self._bytes(target, size_bytes)[:] = self._bytes(source, size_bytes)

    def read(self, address, into):
        into.reshape(-1).view(np.uint8)[:] = self._bytes(address, into.nbytes)
        return into

    def synchronize(self):
        """Every kernel has ended by the time that its launch returns."""


class HostSupport(Support):
    def __init__(self, folder):
        self.device, self._library = HostDevice(), build_for_host(support_source(), folder)

    def _run(self, name, *args, blocks=1, threads=1):
        self._library[name](*(np.ctypeslib.as_ctypes_type(a.dtype)(a.item()) for a in args))
