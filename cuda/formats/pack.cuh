// Kernels that make random weights, and pack weights as they are loaded.
#pragma once
#include "base/grid.cuh"
#include "formats/layout.cuh"

constexpr u32 NO_ROW = 0xFFFFFFFFu;  // in a table: the view leaves this stored row out

// A pack of several panes gives each pane an equal share of every block.
INLINE u32 packed_row(u32 row, u32 pane, u32 panes) {
  const u32 share = BLOCK_ROWS / panes;
  return row / share * BLOCK_ROWS + pane * share + row % share;
}

// Copies `rows` plain rows of a matrix to their packed places.
extern "C" __global__ void pack_rows(bf16* pack, const bf16* plain, u32 first_row, u32 rows, u32 depth, u32 pane,
                                     u32 panes) {
  for (u32 i = grid_thread(); i < rows * depth; i += grid_threads())
    pack[matrix_index(packed_row(first_row + i / depth, pane, panes), i % depth, round_up(depth, STRIP_K))] = plain[i];
}

// The same bits as RandomWeights in mpkspec/checkpoint/random_weights.py. A view has a `table` of the rows that it
// takes from the stored tensor, or from its transpose, and takes `depth` of each from `first_k`.
extern "C" __global__ void random_rows(bf16* plain, const u32* table, u32 first_row, u32 rows, u32 first_k, u32 depth,
                                       u32 transposed, u32 key, float step) {
  for (u32 i = grid_thread(); i < rows * depth; i += grid_threads()) {
    const u32 row = table ? table[i / depth] : first_row + i / depth, k = first_k + i % depth;
    const u32 bits = transposed ? scramble(scramble(key + k) ^ row) : scramble(scramble(key + row) ^ k);
    assign(plain[i], float(int(bits) >> 8) * step);
  }
}
