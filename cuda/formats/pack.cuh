// What all the packing kernels share, and the kernels that pack bfloat16 weights and make random ones.
#pragma once
#include "base/e4m3.cuh"
#include "base/grid.cuh"
#include "formats/layout.cuh"

constexpr u32 NO_ROW = 0xFFFFFFFFu;  // in a table: the view leaves this stored row out

constexpr u32 INFINITY_BITS = 0x7F800000u, LEAST_NORMAL_BITS = 0x00800000u;

INLINE float plain_number(const void* plain, u32 i, u32 is_float32) {
  return is_float32 ? static_cast<const float*>(plain)[i] : to_float(static_cast<const bf16*>(plain)[i]);
}

// Rounds a scale up to a bfloat16 that is neither zero nor subnormal.
INLINE float round_up_to_bf16(float scale) {
  return __uint_as_float((max(__float_as_uint(scale), LEAST_NORMAL_BITS) + 0xFFFFu) & 0xFFFF0000u);
}

// A pack may interleave several matrices (panes), such as a gate and its up projection. Each has an equal share of
// every block's rows.
INLINE u32 packed_row(u32 row, u32 pane, u32 panes) {
  const u32 share = BLOCK_ROWS / panes;
  return row / share * BLOCK_ROWS + pane * share + row % share;
}

// Copies `rows` plain rows of a matrix to their packed places.
extern "C" __global__ void pack_rows(bf16* pack, const bf16* plain, u32 rows, u32 k_size, u32 pane, u32 panes) {
  for (u32 i = grid_thread(); i < rows * k_size; i += grid_threads())
    pack[matrix_index(packed_row(i / k_size, pane, panes), i % k_size, round_up(k_size, STRIP_K))] = plain[i];
}

// [rows, columns] into [columns, rows], in float32.
extern "C" __global__ void transpose_rows(float* transposed, const void* plain, u32 rows, u32 columns, u32 is_float32) {
  for (u32 i = grid_thread(); i < rows * columns; i += grid_threads())
    transposed[i] = plain_number(plain, i % rows * columns + i / rows, is_float32);
}

// The same bits as RandomWeights in mpkspec/checkpoint/random_weights.py. A view has a `table` of the rows that it
// takes from the stored tensor, or from its transpose, and takes `k_size` columns of each from `first_k`.
extern "C" __global__ void random_rows(bf16* plain, const u32* table, u32 first_row, u32 rows, u32 first_k, u32 k_size,
                                       u32 transposed, u32 key, float step, u32 has_tails) {
  for (u32 i = grid_thread(); i < rows * k_size; i += grid_threads()) {
    const u32 row = table ? table[i / k_size] : first_row + i / k_size, k = first_k + i % k_size;
    const u32 bits = transposed ? scramble(scramble(key + k) ^ row) : scramble(scramble(key + row) ^ k);
    const u32 tail = (bits & 0xFFu) ? (bits & 0xFu) ? (bits & 3u) ? 1 : 2 : (bits & 0x3Fu) ? 4 : 8 : 16;
    assign(plain[i], float(int(bits) >> 8) * step * (has_tails ? tail * 0.5f : 1.0f));
  }
}
