// Where an element lies in a packed matrix or a KV slab. mpkspec/ir/layout.py gives their sizes.
#pragma once
#include "base/ptx.cuh"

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

// An FP8 matrix is [blocks of 16 rows][ceil(depth / 128)] slices. A slice is the e4m3 codes of its first 64 of depth,
// 16 bytes of scales, and the codes of its second 64, so that either half lies next to the scales.
constexpr int FP8_SLICE_DEPTH = 2 * WARP_DEPTH;
constexpr int FP8_HALF_BYTES = BLOCK_ROWS * WARP_DEPTH;
constexpr int FP8_SCALES_BYTES = 16;
constexpr int FP8_SLICE_BYTES = 2 * FP8_HALF_BYTES + FP8_SCALES_BYTES;

INLINE u64 fp8_slice_offset(u32 row, u32 k, u32 depth) {
  return (u64(row / BLOCK_ROWS) * ceil_div(depth, FP8_SLICE_DEPTH) + k / FP8_SLICE_DEPTH) * FP8_SLICE_BYTES;
}

// A half is [2][32 lanes][16 bytes], and a lane's 16 bytes are two fragments of two words. A word holds two registers:
// the even one in bytes 1 and 3, where a bfloat16 pair has its signs, and the odd one in bytes 0 and 2.
INLINE u64 fp8_code_offset(u32 row, u32 k, u32 depth) {
  const u32 half = k % FP8_SLICE_DEPTH / WARP_DEPTH, fragment = k % WARP_DEPTH / 16;
  const u32 index = fragment_index(row % BLOCK_ROWS, k % 16), lane = index / 8, reg = index % 8 / 2;
  const u32 word = fragment % 2 * 2 + reg / 2, byte = k % 2 * 2 + 1 - reg % 2;
  return fp8_slice_offset(row, k, depth) + half * (FP8_HALF_BYTES + FP8_SCALES_BYTES) + (fragment / 2 * 32 + lane) * 16 +
         word * 4 + byte;
}

// A word for rows 0 to 7 and one for rows 8 to 15. Each holds its scale twice, in bfloat16 and times 2^120, which makes
// up for e4m3's exponent bias once a code is shifted into a bfloat16's bits.
INLINE u64 fp8_scale_offset(u32 row, u32 k, u32 depth) {
  return fp8_slice_offset(row, k, depth) + FP8_HALF_BYTES + row % BLOCK_ROWS / 8 * 4;
}

// A slab holds 16 tokens of one KV head: the keys as [token, dim] fragments, then the values as
// [dim, token] fragments. Both are A operands as they stand.
INLINE int key_index(u32 token, u32 dim) { return dim / 16 * FRAGMENT + fragment_index(token, dim % 16); }

INLINE int value_index(u32 token, u32 dim, u32 padded_dims) {
  return SLAB_TOKENS * padded_dims + dim / 16 * FRAGMENT + fragment_index(dim % 16, token);
}
