// Where an element lies in a packed matrix or a KV slab. mpkspec/ir/layout.py gives their sizes.
#pragma once
#include "ptx.cuh"

constexpr int FRAGMENT = 16 * 16;  // elements in one A operand of mma

// A fragment is stored lane by lane, so that one 16-byte load gives a lane its four registers.
INLINE int fragment_index(u32 m, u32 k) {
  u32 lane = m % 8 * 4 + k % 8 / 2, reg = m / 8 + k / 8 * 2;
  return lane * 8 + reg * 2 + k % 2;
}

// A matrix is [blocks of 16 rows][padded_depth / 16] fragments.
INLINE u64 matrix_index(u32 row, u32 k, u32 padded_depth) {
  return u64(row / BLOCK_ROWS) * BLOCK_ROWS * padded_depth + k / 16 * FRAGMENT + fragment_index(row % BLOCK_ROWS, k % 16);
}

// A slab holds 16 tokens of one KV head: the keys as [token, dim] fragments, then the values as
// [dim, token] fragments. Both are A operands as they stand.
INLINE int key_index(u32 token, u32 dim) { return dim / 16 * FRAGMENT + fragment_index(token, dim % 16); }

INLINE int value_index(u32 token, u32 dim, u32 padded_dims) {
  return SLAB_TOKENS * padded_dims + dim / 16 * FRAGMENT + fragment_index(dim % 16, token);
}
