// The device half of tests/toy_format.py.
//
// A slice is one strip: its int8 codes as [4 fragments][32 lanes][8], and then a word for each of the upper eight rows,
// which holds that row's scale and the scale of the row eight below, in bfloat16.
#pragma once
#include "formats/layout.cuh"

struct ToyInt8 {
  static constexpr int SLICE_STRIPS = 1, FRAGMENTS = STRIP_K / 16;
  static constexpr int CODES_BYTES = BLOCK_ROWS * STRIP_K, SLICE_BYTES = CODES_BYTES + BLOCK_ROWS * sizeof(bf16);
  uint2 codes[FRAGMENTS];
  u32 scales;

  INLINE void load(const uint4* tile, u32 number, u32 lane) {
    const uint4* slice = tile + number * (SLICE_BYTES / 16);
#pragma unroll
    for (int i = 0; i < FRAGMENTS; i++) codes[i] = reinterpret_cast<const uint2*>(slice)[i * 32 + lane];
    scales = reinterpret_cast<const u32*>(slice + CODES_BYTES / 16)[lane / 4];
  }

  // The two codes in the low half of `pair`. A scale is a power of two, so bfloat16 holds the products exactly.
  INLINE static u32 widen(u32 pair, float scale) {
    return pack_bf16(static_cast<signed char>(pair) * scale, static_cast<signed char>(pair >> 8) * scale);
  }

  INLINE uint4 fragment(int i) const {
    const float upper = __uint_as_float(scales << 16), lower = __uint_as_float(scales & 0xFFFF0000u);
    const uint2 own = codes[i];
    return {widen(own.x, upper), widen(own.x >> 16, lower), widen(own.y, upper), widen(own.y >> 16, lower)};
  }

  INLINE u32 loaded() const { return codes[0].x | codes[1].x | codes[2].x | codes[3].x | scales; }
};
