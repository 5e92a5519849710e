// Weights in 4-bit integers: (code - zero point) * scale, with both for each GROUP of a row.
//
// A slice's scales are [groups][8 rows][upper, lower] words. Each is a float32 of 64 times the scale, whose lowest byte
// is the zero point.
#pragma once
#include "formats/nibbles.cuh"

constexpr int int4_scales_bytes(int group) { return NIBBLE_SLICE_K / group * BLOCK_ROWS * sizeof(u32); }

template <int GROUP>
struct Int4 : NibbleStrip<int4_scales_bytes(GROUP)> {
  static constexpr int GROUP_K = GROUP, GROUPS = ceil_div(STRIP_K, GROUP);
  static constexpr u32 TWO_TO_127 = 0x7F007F00u, TWO_TO_123 = 0x7D007D00u, SIGNS = 0x80008000u;
  uint2 groups[GROUPS];

  INLINE void load(const uint4* tile, u32 number, u32 lane) {
    const uint2* all = reinterpret_cast<const uint2*>(this->load_codes(tile, number, lane));
#pragma unroll
    for (int g = 0; g < GROUPS; g++) groups[g] = all[(number % NIBBLE_STRIPS * STRIP_K / GROUP + g) * 8 + lane / 4];
  }

  INLINE u32 loaded() const { return this->words.x | groups[0].x | groups[GROUPS - 1].x; }

  // (code - zero point) / 64, exactly. A bfloat16 whose high byte is zero is its low byte times 2^-133, so a code needs
  // only a mask, in either half of that byte. That makes nine instructions for eight weights.
  INLINE uint4 unscaled(int i) const {
    const uint2 group = groups[i * GROUPS / 4];
    return this->decoded(i, [&](u32 word, int reg, bool is_lower) INLINED {
      const u32 less_zero = fma_pairs(pick_bytes<0x4040>(is_lower ? group.y : group.x), TWO_TO_127 | SIGNS);
      const u32 codes = word >> reg / 2 * 8 & 0x000F000Fu << reg % 2 * 4;
      return fma_pairs(codes, reg % 2 ? TWO_TO_123 : TWO_TO_127, less_zero);
    });
  }

  // The zero point is not masked out of the low byte, as it changes a scale by less than 2^-19 of itself.
  INLINE float2 scales(int i) const {
    return {__uint_as_float(groups[i * GROUPS / 4].x), __uint_as_float(groups[i * GROUPS / 4].y)};
  }

  INLINE uint4 fragment(int i) const {
    const uint4 own = unscaled(i);
    const u32 both = pack_bf16(scales(i).x, scales(i).y);
    const u32 upper = half_twice(both, false), lower = half_twice(both, true);
    return {fma_pairs(own.x, upper), fma_pairs(own.y, lower), fma_pairs(own.z, upper), fma_pairs(own.w, lower)};
  }
};
