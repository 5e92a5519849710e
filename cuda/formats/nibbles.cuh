// What the 4-bit formats share.
//
// A slice is the codes of four strips, and then their scales. A strip is [32 lanes][4 words], so one load gives a lane
// all of its part. A word holds four registers of one row: two fragments, which are a run of 32 of K. The first and
// third words are of the lane's upper row. Even k lie in a word's low half.
#pragma once
#include "base/pairs.cuh"
#include "formats/layout.cuh"

constexpr int NIBBLE_STRIPS = 4, NIBBLE_SLICE_K = NIBBLE_STRIPS * STRIP_K, NIBBLE_WORD_K = 32;
constexpr int NIBBLE_CODES_BYTES = BLOCK_ROWS * NIBBLE_SLICE_K / 2;

// The index, within its slice, of the word with one lane's codes of `row` for the 32 of K around `k`.
INLINE u32 nibble_word_index(u32 row, u32 k, u32 lane_of_row) {
  const u32 strip = k % NIBBLE_SLICE_K / STRIP_K, lane = row % 8 * 4 + lane_of_row;
  return (strip * 32 + lane) * 4 + k % STRIP_K / NIBBLE_WORD_K * 2 + row % BLOCK_ROWS / 8;
}

template <int SCALES_BYTES>
struct NibbleStrip {
  static constexpr int SLICE_STRIPS = NIBBLE_STRIPS, SLICE_BYTES = NIBBLE_CODES_BYTES + SCALES_BYTES;
  uint4 words;

  // Returns where the slice's scales start.
  INLINE const uint4* load_codes(const uint4* tile, u32 number, u32 lane) {
    const uint4* slice = tile + number / SLICE_STRIPS * (SLICE_BYTES / 16);
    words = slice[number % SLICE_STRIPS * 32 + lane];
    return slice + NIBBLE_CODES_BYTES / 16;
  }

  // Fragment i. `decode(word, register of the word, is_lower_row)` gives one of its registers.
  template <class Decode>
  INLINE uint4 decoded(int i, Decode decode) const {
    const u32 upper = i / 2 ? words.z : words.x, lower = i / 2 ? words.w : words.y;
    const int first = i % 2 * 2;
    return {decode(upper, first, false), decode(lower, first, true), decode(upper, first + 1, false),
            decode(lower, first + 1, true)};
  }
};
