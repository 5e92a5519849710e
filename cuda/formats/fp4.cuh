// Weights in e2m1, with a byte of scale for each group of a row: MXFP4 and NVFP4.
//
// A code is decoded by moving its bits into a bfloat16's sign, lowest two exponent bits and highest mantissa bit, which
// gives its value times 2^-126. The stored scales undo part of that, as far as their range allows, and factors() undoes
// the rest. A code times its scale is exact in bfloat16.
//
// A slice's scales are [4 strips][8 rows][words]. A word is the bytes of two groups for the upper row, and then for the
// lower.
#pragma once
#include "formats/nibbles.cuh"

constexpr int fp4_scales_bytes(int group) { return NIBBLE_SLICE_K / group * BLOCK_ROWS; }

INLINE u32 fp4_scale_offset(u32 row, u32 k, u32 group) {
  const u32 own = k % STRIP_K / group, words = STRIP_K / group / 2;
  const u32 word = (k % NIBBLE_SLICE_K / STRIP_K * 8 + row % 8) * words + own / 2;
  return NIBBLE_CODES_BYTES + word * 4 + row % BLOCK_ROWS / 8 * 2 + own % 2;
}

// Where a code's bits go in a 16-bit half of a packed word. Registers 0 to 2 are decoded by a shift and a mask.
// Register 3 gets the bits left over: the sign in bit 11, the exponent in 10 and 14, and the mantissa in 13.
INLINE u32 place_e2m1(u32 code, int reg) {
  if (reg < 3) return (code >> 3 << 15 | (code & 7) << 6) >> 3 * reg;
  return (code >> 2) << 10 | (code & 3) << 13;
}

// Nine instructions for a word's four registers. The multiply makes three shifted copies that do not overlap.
INLINE u32 take_e2m1(u32 word, int reg) {
  return (reg < 3 ? word << 3 * reg : (word >> 7 & 0x00D800D8u) * (1 + (1 << 5) + (1 << 11))) & 0x81C081C0u;
}

template <int SCALES_BYTES>
struct Fp4Strip : NibbleStrip<SCALES_BYTES> {
  // `scales` are the upper row's and the lower's.
  INLINE uint4 scaled(int i, u32 scales) const {
    return this->decoded(i, [&](u32 word, int reg, bool is_lower)
                                INLINED { return fma_pairs(take_e2m1(word, reg), half_twice(scales, is_lower)); });
  }
};

// A scale's byte is the exponent field of the scale times 2^94.
struct Mxfp4 : Fp4Strip<fp4_scales_bytes(32)> {
  static constexpr int GROUP_K = 32, SCALE_EXPONENT = 94;
  u32 bytes;

  INLINE void load(const uint4* tile, u32 number, u32 lane) {
    bytes = reinterpret_cast<const u32*>(load_codes(tile, number, lane))[number % SLICE_STRIPS * 8 + lane / 4];
  }
  INLINE u32 loaded() const { return words.x | bytes; }
  INLINE uint4 fragment(int i) const { return scaled(i, (i / 2 ? bytes >> 1 : bytes << 7) & 0x7F807F80u); }
  INLINE float2 factors() const { return {0x1p32f, 0x1p32f}; }
};

// A scale's byte has five bits of exponent and three of mantissa, so that none is subnormal. ORed with SCALE_TOP, they
// are the scale times 2^74. After the scales come the factors of the upper and lower eight rows: the per-tensor scale
// of their matrix, times 2^52.
struct Nvfp4 : Fp4Strip<fp4_scales_bytes(16) + 16> {
  static constexpr int GROUP_K = 16, FACTORS_OFFSET = NIBBLE_CODES_BYTES + fp4_scales_bytes(GROUP_K);
  static constexpr u32 SCALE_TOP = 0x60006000u;
  uint2 bytes;
  float2 of_matrices;

  INLINE void load(const uint4* tile, u32 number, u32 lane) {
    const uint4* scales = load_codes(tile, number, lane);
    bytes = reinterpret_cast<const uint2*>(scales)[number % SLICE_STRIPS * 8 + lane / 4];
    of_matrices = *reinterpret_cast<const float2*>(scales + fp4_scales_bytes(GROUP_K) / 16);
  }
  INLINE u32 loaded() const { return words.x | bytes.x | __float_as_uint(of_matrices.x); }
  INLINE uint4 fragment(int i) const {
    const u32 word = i / 2 ? bytes.y : bytes.x;
    return scaled(i, (i % 2 ? word >> 4 : word << 4) & 0x0FF00FF0u | SCALE_TOP);
  }
  INLINE float2 factors() const { return of_matrices; }
};
