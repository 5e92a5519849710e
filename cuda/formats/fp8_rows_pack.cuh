// The three kernels of formats/fp8_pack.cuh, for FP8 with per-row scales.
#pragma once
#include "formats/fp8_pack.cuh"
#include "formats/fp8_rows.cuh"

// A thread takes a slice's worth of a row.
extern "C" __global__ void find_row_maxima(u32* maxima, const void* plain, u32 rows, u32 columns, u32 is_float32) {
  const u32 slices = ceil_div(columns, FP8_SLICE_K);
  for (u32 i = grid_thread(); i < rows * slices; i += grid_threads()) {
    const u32 row = i / slices, first = i % slices * FP8_SLICE_K;
    u32 largest = 0;
    for (u32 column = first; column < min(first + FP8_SLICE_K, columns); column++)
      largest = max(largest, __float_as_uint(plain_number(plain, row * columns + column, is_float32)) & MAGNITUDE_BITS);
    atomicMax(maxima + row, largest);
  }
}

extern "C" __global__ void encode_by_row(unsigned char* codes, float* scales, const u32* maxima, const void* plain,
                                         u32 rows, u32 columns, u32 is_float32) {
  for (u32 i = grid_thread(); i < rows * columns; i += grid_threads()) {
    const float scale = block_scale(maxima[i / columns]);
    codes[i] = to_e4m3(plain_number(plain, i, is_float32) / scale);
    if (i % columns == 0) scales[i / columns] = scale;
  }
}

extern "C" __global__ void pack_by_row(unsigned char* pack, const unsigned char* codes, const float* scales,
                                       const u32* table, u32 first_row, u32 rows, u32 columns, u32, u32 first_k,
                                       u32 k_size, u32 pane, u32 panes) {
  for (u32 i = grid_thread(); i < rows * columns; i += grid_threads()) {
    const u32 stored_row = first_row + i / columns, k = i % columns - first_k;
    const u32 own_row = table ? table[stored_row] : stored_row;
    if (own_row == NO_ROW || k >= k_size) continue;
    const u32 row = packed_row(own_row, pane, panes);
    pack[fp8_code_offset<FP8_ROW_SCALES_BYTES>(row, k, k_size)] = codes[i];
    if (k % FP8_SLICE_K) continue;
    bf16* own = reinterpret_cast<bf16*>(pack + fp8_slice_offset<FP8_ROW_SCALES_BYTES>(row, k, k_size) + FP8_HALF_BYTES);
    own[row % 8 * 2 + row % BLOCK_ROWS / 8].bits = __float_as_uint(scales[i / columns] * 0x1p120f) >> 16;
  }
}
