// Kernels that quantise to FP8 and pack it. They take some rows of a stored matrix, from the start of a block of
// scales, and give the same bits as `encode` in mpkspec/ir/formats/fp8.py.
#pragma once
#include "formats/fp8.cuh"
#include "formats/pack.cuh"

INLINE u32 scale_index(u32 row, u32 column, u32 columns) {
  return row / FP8_SLICE_K * ceil_div(columns, FP8_SLICE_K) + column / FP8_SLICE_K;
}

// Rounded up to a bfloat16, so that nothing saturates. A NaN or an infinity gives an infinity, which the host refuses.
INLINE float block_scale(u32 largest_bits) {
  if (largest_bits >= INFINITY_BITS) return __uint_as_float(INFINITY_BITS);
  return round_up_to_bf16(__uint_as_float(largest_bits) / 448.0f);
}

// A thread takes one column of a block. Magnitudes order as their bits do, with NaN on top. `maxima` starts as zeros.
extern "C" __global__ void find_maxima(u32* maxima, const void* plain, u32 rows, u32 columns, u32 is_float32) {
  for (u32 i = grid_thread(); i < ceil_div(rows, FP8_SLICE_K) * columns; i += grid_threads()) {
    const u32 first = i / columns * FP8_SLICE_K, column = i % columns;
    u32 largest = 0;
    for (u32 row = first; row < min(first + FP8_SLICE_K, rows); row++)
      largest = max(largest, __float_as_uint(plain_number(plain, row * columns + column, is_float32)) & MAGNITUDE_BITS);
    atomicMax(maxima + scale_index(first, column, columns), largest);
  }
}

extern "C" __global__ void encode_rows(unsigned char* codes, float* scales, const u32* maxima, const void* plain,
                                       u32 rows, u32 columns, u32 is_float32) {
  for (u32 i = grid_thread(); i < rows * columns; i += grid_threads()) {
    const u32 row = i / columns, column = i % columns, block = scale_index(row, column, columns);
    const float scale = block_scale(maxima[block]);
    codes[i] = to_e4m3(plain_number(plain, i, is_float32) / scale);
    if (row % FP8_SLICE_K == 0 && column % FP8_SLICE_K == 0) scales[block] = scale;
  }
}

// A view's `table` maps each stored row, or if `transposed` each stored column, to a row of the view. Scales are exact
// in bfloat16.
extern "C" __global__ void pack_codes(unsigned char* pack, const unsigned char* codes, const float* scales,
                                      const u32* table, u32 first_row, u32 rows, u32 columns, u32 transposed,
                                      u32 first_k, u32 k_size, u32 pane, u32 panes) {
  for (u32 i = grid_thread(); i < rows * columns; i += grid_threads()) {
    const u32 stored_row = first_row + i / columns, column = i % columns;
    const u32 across = transposed ? column : stored_row, k = (transposed ? stored_row : column) - first_k;
    const u32 own_row = table ? table[across] : across;
    if (own_row == NO_ROW || k >= k_size) continue;
    const u32 row = packed_row(own_row, pane, panes);
    pack[fp8_code_offset(row, k, k_size)] = codes[i];
    if (row % 8 || k % FP8_SLICE_K) continue;
    const u32 scale = __float_as_uint(scales[scale_index(i / columns, column, columns)] * 0x1p120f) >> 16;
    *reinterpret_cast<u32*>(pack + fp8_scale_offset(row, k, k_size)) = scale << 16 | scale;
  }
}
