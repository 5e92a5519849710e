// Weights in e4m3, with a scale for each row.
//
// A slice is as in formats/fp8.cuh, but for its scales: a word for each of the upper eight rows, which holds that
// row's scale and the scale of the row eight below.
#pragma once
#include "formats/fp8.cuh"

constexpr int FP8_ROW_SCALES_BYTES = BLOCK_ROWS * sizeof(bf16);

struct Fp8Rows : Fp8 {
  static constexpr int SCALES = FP8_ROW_SCALES_BYTES / sizeof(uint4);

  INLINE void load(const uint4* tile, u32 number, u32 lane) {
    const uint4* slice = tile + number / 2 * (2 * CODES + SCALES);
    words[0] = slice[number % 2 * (CODES + SCALES) + lane], words[1] = slice[number % 2 * (CODES + SCALES) + 32 + lane];
    const u32 both = reinterpret_cast<const u32*>(slice + CODES)[lane / 4];
    scales = {half_twice(both, false), half_twice(both, true)};
  }
};
