"""Runs cuda/support.cuh as host C++, on one thread, so that its logic is tested without a GPU."""

import ctypes
import shutil
import subprocess

import numpy as np

from mpkspec.device.cuda.support import Support
from mpkspec.emit.source import support_source
from mpkspec.files import shipped

_PTX = """\
#pragma once
#include <algorithm>
#define INLINE inline
#define __global__
using std::max, std::min;
using u32 = unsigned;
using u64 = unsigned long long;
struct bf16 { unsigned short bits; };
struct uint4 { u32 x, y, z, w; };
constexpr uint4 blockIdx{}, threadIdx{}, blockDim{1}, gridDim{1};
inline float __uint_as_float(u32 x) { return __builtin_bit_cast(float, x); }
inline u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
inline void atomicMax(u32* place, u32 x) { *place = max(*place, x); }
inline float to_float(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
inline void assign(bf16& x, float y) {
  x.bits = (__float_as_uint(y) + 0x7FFF + (__float_as_uint(y) >> 16 & 1)) >> 16;
}
inline u32 stamp_ns() { return 0; }
"""
_SHARED = ("constexpr int ceil_div", "constexpr int round_up", "INLINE u32 scramble")


def _definition(source, start):
    lines = source[source.index(start) :].splitlines(keepends=True)
    return "".join(lines[: next(i for i, line in enumerate(lines) if line.endswith("}\n")) + 1])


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

    def read(self, address, into):
        into.reshape(-1).view(np.uint8)[:] = self._bytes(address, into.nbytes)
        return into

    def synchronize(self):
        """Every kernel has ended by the time that its launch returns."""


class HostSupport(Support):
    def __init__(self, folder):
        for name in ("support.cuh", "packing.cuh"):
            shutil.copy(shipped("cuda") / name, folder)
        real = (shipped("cuda") / "ptx.cuh").read_text()
        (folder / "ptx.cuh").write_text(_PTX + "".join(_definition(real, s) for s in _SHARED))
        (folder / "support.cpp").write_text(support_source())
        command = [
            "g++",
            "-std=c++20",
            "-O1",
            "-shared",
            "-fPIC",
            "support.cpp",
            "-o",
            "support.so",
        ]
        subprocess.run(command, cwd=folder, check=True)
        self.device, self._library = HostDevice(), ctypes.CDLL(str(folder / "support.so"))

    def _run(self, name, *args, blocks=1, threads=1):
        self._library[name](*(np.ctypeslib.as_ctypes_type(a.dtype)(a.item()) for a in args))
