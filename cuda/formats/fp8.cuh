// A strip is WARP_DEPTH of a block of weights. A warp reads it from a tile, and turns it into A operands.
#pragma once
#include "formats/layout.cuh"

template <bool IS_FP8>
struct Strip {
  static constexpr int FRAGMENTS = WARP_DEPTH / 16;
  uint4 words[FRAGMENTS];

  INLINE void load(const uint4* tile, u32 number, u32 lane) {
#pragma unroll
    for (int i = 0; i < FRAGMENTS; i++) words[i] = tile[(number * FRAGMENTS + i) * 32 + lane];
  }
  INLINE uint4 fragment(int i) const { return words[i]; }
  INLINE u32 loaded() const { return words[0].x | words[1].x | words[2].x | words[3].x; }  // see Worker::free_tiles
};

// Two strips make a slice, and its scales lie between them. packing.cuh has the layout.
template <>
struct Strip<true> {
  static constexpr int FRAGMENTS = WARP_DEPTH / 16, CODES = FP8_HALF_BYTES / sizeof(uint4);
  static_assert(FP8_SCALES_BYTES == sizeof(uint4));
  uint4 words[2];
  uint2 scales;  // of the upper eight rows and the lower

  INLINE void load(const uint4* tile, u32 number, u32 lane) {
    const uint4* slice = tile + number / 2 * (FP8_SLICE_BYTES / 16);
    words[0] = slice[number % 2 * (CODES + 1) + lane], words[1] = slice[number % 2 * (CODES + 1) + 32 + lane];
    scales = *reinterpret_cast<const uint2*>(slice + CODES);
  }

  INLINE u32 loaded() const { return words[0].x | words[1].x | scales.x; }

  // Widens the two codes that BYTES selects, with their signs, and puts each one's exponent and mantissa where a
  // bfloat16 has its own. That is the code times 2^-120, subnormals too, and the scale makes up for it.
  template <u32 BYTES>
  INLINE static u32 widen(u32 codes, u32 scale) {
    u32 pair;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(codes), "n"(BYTES));
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(pair * 16 & 0x87F087F0u), "r"(scale), "r"(0x80008000u));
    return pair;
  }

  INLINE uint4 fragment(int i) const {
    constexpr u32 ODD_BYTES = 0xB391, EVEN_BYTES = 0xA280;
    const u32 first = i % 2 ? words[i / 2].z : words[i / 2].x, second = i % 2 ? words[i / 2].w : words[i / 2].y;
    return {widen<ODD_BYTES>(first, scales.x), widen<EVEN_BYTES>(first, scales.y),
            widen<ODD_BYTES>(second, scales.x), widen<EVEN_BYTES>(second, scales.y)};
  }
};
