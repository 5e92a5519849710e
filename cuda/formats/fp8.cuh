// Weights in e4m3, with a scale for each 128 x 128 block.
#pragma once
#include "base/pairs.cuh"
#include "formats/layout.cuh"

// An FP8 matrix is [blocks of 16 rows][ceil(K / 128)] slices. A slice is the e4m3 codes of its first 64 of K,
// 16 bytes of scales, and the codes of its second 64, so that either half lies next to the scales.
constexpr int FP8_SLICE_K = 2 * STRIP_K;
constexpr int FP8_HALF_BYTES = BLOCK_ROWS * STRIP_K;
constexpr int FP8_SCALES_BYTES = 16;
constexpr int FP8_SLICE_BYTES = 2 * FP8_HALF_BYTES + FP8_SCALES_BYTES;

template <int SCALES_BYTES = FP8_SCALES_BYTES>
INLINE u64 fp8_slice_offset(u32 row, u32 k, u32 k_size) {
  return (u64(row / BLOCK_ROWS) * ceil_div(k_size, FP8_SLICE_K) + k / FP8_SLICE_K) *
         (2 * FP8_HALF_BYTES + SCALES_BYTES);
}

// A half is [2][32 lanes][16 bytes], and a lane's 16 bytes are two fragments of two words. A word holds two registers:
// the even one in bytes 1 and 3, where a bfloat16 pair has its signs, and the odd one in bytes 0 and 2.
template <int SCALES_BYTES = FP8_SCALES_BYTES>
INLINE u64 fp8_code_offset(u32 row, u32 k, u32 k_size) {
  const u32 half = k % FP8_SLICE_K / STRIP_K, fragment = k % STRIP_K / 16;
  const u32 index = fragment_index(row % BLOCK_ROWS, k % 16), lane = index / 8, reg = index % 8 / 2;
  const u32 word = fragment % 2 * 2 + reg / 2, byte = k % 2 * 2 + 1 - reg % 2;
  return fp8_slice_offset<SCALES_BYTES>(row, k, k_size) + half * (FP8_HALF_BYTES + SCALES_BYTES) +
         (fragment / 2 * 32 + lane) * 16 + word * 4 + byte;
}

// A word for rows 0 to 7 and one for rows 8 to 15. Each holds its scale twice, in bfloat16 and times 2^120, which makes
// up for e4m3's exponent bias once a code is shifted into a bfloat16's bits.
INLINE u64 fp8_scale_offset(u32 row, u32 k, u32 k_size) {
  return fp8_slice_offset(row, k, k_size) + FP8_HALF_BYTES + row % BLOCK_ROWS / 8 * 4;
}

// One strip; see formats/bf16.cuh. Two make a slice, whose scales lie between them.
struct Fp8 {
  static constexpr int SLICE_STRIPS = 2, CODES = FP8_HALF_BYTES / sizeof(uint4);
  static constexpr u32 ODD_BYTES = 0xB391, EVEN_BYTES = 0xA280;  // for widen()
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
    return fma_pairs(pick_bytes<BYTES>(codes) * 16 & 0x87F087F0u, scale);
  }

  INLINE uint4 fragment(int i) const {
    const u32 first = i % 2 ? words[i / 2].z : words[i / 2].x, second = i % 2 ? words[i / 2].w : words[i / 2].y;
    return {widen<ODD_BYTES>(first, scales.x), widen<EVEN_BYTES>(first, scales.y), widen<ODD_BYTES>(second, scales.x),
            widen<EVEN_BYTES>(second, scales.y)};
  }
};
