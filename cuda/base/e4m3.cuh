// Rounding to FP8.
#pragma once
#include "base/ptx.cuh"

constexpr u32 MAGNITUDE_BITS = 0x7FFFFFFFu;

// Rounds to nearest, ties to even. Anything above 448 saturates, infinities and NaNs too. sm_80 has no instruction for
// it.
INLINE u32 to_e4m3(float x) {
  const u32 bits = __float_as_uint(x) & MAGNITUDE_BITS, sign = __float_as_uint(x) >> 31 << 7;
  // Subnormal codes are 2^-9 apart, like the floats just above 2^14, so adding that does the rounding.
  if (bits < __float_as_uint(0x1p-6f)) return sign | (__float_as_uint(__uint_as_float(bits) + 0x1p14f) & 0xFu);
  const u32 rounded = (bits + 0x7FFFFu + (bits >> 20 & 1)) >> 20;  // the exponent, and three bits of mantissa
  return sign | min(rounded - ((127 - 7) << 3), 0x7Eu);
}
