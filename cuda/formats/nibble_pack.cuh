// Quantising and packing for the 4-bit formats, whose groups are runs of a row. Between the kernels, a group's scales
// are one word: a float32, of which the format may use the lowest byte for something else.
//
// A Codec gives:
//   group                            its K
//   scales_of(least, most)           the word, from the extremes of a group, which include zero
//   code_of(number, scales)
//   placed(code, reg, scales)        its bits in half of a packed word
//   slice_bytes()
//   store(slice, row, k, scales)
#pragma once
#include "formats/nibbles.cuh"
#include "formats/pack.cuh"

INLINE float float_part(u32 scales) { return __uint_as_float(scales & ~0xFFu); }

// A thread takes a group. A NaN or an infinity gives an infinity, which the host refuses.
template <class Codec>
INLINE void find_group_scales(Codec codec, u32* found, const void* plain, u32 rows, u32 columns, u32 is_float32) {
  const u32 row_groups = ceil_div(columns, codec.group);
  for (u32 i = grid_thread(); i < rows * row_groups; i += grid_threads()) {
    const u32 first = i % row_groups * codec.group;
    float least = 0.0f, most = 0.0f;
    bool is_finite = true;
    for (u32 column = first; column < min(first + codec.group, columns); column++) {
      const float number = plain_number(plain, i / row_groups * columns + column, is_float32);
      least = number < least ? number : least, most = number > most ? number : most;
      is_finite &= (__float_as_uint(number) & MAGNITUDE_BITS) < INFINITY_BITS;
    }
    found[i] = is_finite ? codec.scales_of(least, most) : INFINITY_BITS;
  }
}

template <class Codec>
INLINE void encode_groups(Codec codec, unsigned char* codes, u32* scales, const u32* found, const void* plain, u32 rows,
                          u32 columns, u32 is_float32) {
  for (u32 i = grid_thread(); i < rows * columns; i += grid_threads()) {
    const u32 column = i % columns, group = i / columns * ceil_div(columns, codec.group) + column / codec.group;
    codes[i] = codec.code_of(plain_number(plain, i, is_float32), found[group]);
    if (column % codec.group == 0) scales[group] = found[group];
  }
}

// A thread takes a word. Another run of the matrix's columns may have filled some of it.
template <class Codec>
INLINE void pack_nibbles(Codec codec, unsigned char* pack, const unsigned char* codes, const u32* scales,
                         const u32* table, u32 first_row, u32 rows, u32 columns, u32 first_k, u32 k_size, u32 pane,
                         u32 panes) {
  const u32 row_words = ceil_div(k_size, NIBBLE_WORD_K) * 4, row_groups = ceil_div(columns, codec.group);
  for (u32 i = grid_thread(); i < rows * row_words; i += grid_threads()) {
    const u32 staged_row = i / row_words, start = i % row_words / 4 * NIBBLE_WORD_K, lane_of_row = i % 4;
    const u32 own_row = table ? table[first_row + staged_row] : first_row + staged_row;
    if (own_row == NO_ROW) continue;
    const u32 row = packed_row(own_row, pane, panes);
    const u64 slice_number = u64(row / BLOCK_ROWS) * ceil_div(k_size, NIBBLE_SLICE_K) + start / NIBBLE_SLICE_K;
    unsigned char* slice = pack + slice_number * codec.slice_bytes();
    u32 word = 0;
    for (u32 j = 0; j < 8; j++) {
      const u32 reg = j / 2, k = start + reg * 8 + lane_of_row * 2 + j % 2, column = first_k + k;
      if (k >= k_size || column >= columns) continue;
      const u32 own_scales = scales[staged_row * row_groups + column / codec.group];
      word |= codec.placed(codes[staged_row * columns + column], reg, own_scales) << j % 2 * 16;
      if (k % codec.group == 0) codec.store(slice, row, k, own_scales);
    }
    reinterpret_cast<u32*>(slice)[nibble_word_index(row, start, lane_of_row)] |= word;
  }
}

// The three kernels of formats/fp8_pack.cuh, for a format. Its codec is made from one more argument, its `setting`.
#define NIBBLE_KERNELS(name, Codec)                                                                                   \
  extern "C" __global__ void find_##name(u32* found, const void* plain, u32 rows, u32 columns, u32 is_float32,        \
                                         u32 setting) {                                                               \
    find_group_scales(Codec{setting}, found, plain, rows, columns, is_float32);                                       \
  }                                                                                                                   \
  extern "C" __global__ void encode_##name(unsigned char* codes, u32* scales, const u32* found, const void* plain,    \
                                           u32 rows, u32 columns, u32 is_float32, u32 setting) {                      \
    encode_groups(Codec{setting}, codes, scales, found, plain, rows, columns, is_float32);                            \
  }                                                                                                                   \
  extern "C" __global__ void pack_##name(unsigned char* pack, const unsigned char* codes, const u32* scales,          \
                                         const u32* table, u32 first_row, u32 rows, u32 columns, u32, u32 first_k,    \
                                         u32 k_size, u32 pane, u32 panes, u32 setting) {                              \
    pack_nibbles(Codec{setting}, pack, codes, scales, table, first_row, rows, columns, first_k, k_size, pane, panes); \
  }
