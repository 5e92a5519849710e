// Where an element lies in a packed matrix. mpkspec/ir/layout.py gives its size.
#pragma once
#include "base/ptx.cuh"

constexpr int FRAGMENT = 16 * 16;  // elements in one A operand of mma

// A fragment is stored lane by lane, so that one 16-byte load gives a lane its four registers.
INLINE int fragment_index(u32 m, u32 k) {
  u32 lane = m % 8 * 4 + k % 8 / 2, reg = m / 8 + k / 8 * 2;
  return lane * 8 + reg * 2 + k % 2;
}

// A matrix is [blocks of 16 rows][padded_k / 16] fragments.
INLINE u64 matrix_index(u32 row, u32 k, u32 padded_k) {
  return u64(row / BLOCK_ROWS) * BLOCK_ROWS * padded_k + k / 16 * FRAGMENT + fragment_index(row % BLOCK_ROWS, k % 16);
}
