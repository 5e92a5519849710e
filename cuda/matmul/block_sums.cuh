// One warp's running sums of a block of weights times up to eight rows that are staged in shared memory.
#pragma once
#include "formats/fp8.cuh"

// A warp's part of a tile: one strip of bfloat16, or two of FP8.
template <bool IS_FP8>
struct Share {
  static constexpr int STRIPS = IS_FP8 ? 2 : 1, DEPTH = STRIPS * WARP_DEPTH;
  Strip<IS_FP8> strips[STRIPS];

  INLINE void load(const uint4* tile, u32 warp, u32 lane) {
#pragma unroll
    for (int s = 0; s < STRIPS; s++) strips[s].load(tile, warp * STRIPS + s, lane);
  }
  INLINE u32 loaded() const { return strips[0].loaded() | strips[STRIPS - 1].loaded(); }
};

// The rows are the columns of mma. Those of `staged` lie STRIDE apart.
template <bool IS_FP8, int STRIDE, int COUNT = ROWS>
struct BlockSums {
  float even[4] = {}, odd[4] = {};

  INLINE void add(const Share<IS_FP8>& share, const bf16* staged, u32 lane) {
#pragma unroll
    for (int i = 0; i < share.STRIPS * 2; i++) {
      const uint4 b = load_matrices(staged + lane % 8 % COUNT * STRIDE + i * 32 + lane / 8 * 8);
      mma(even, share.strips[i / 2].fragment(i % 2 * 2), b.x, b.y);
      mma(odd, share.strips[i / 2].fragment(i % 2 * 2 + 1), b.z, b.w);
    }
  }

  // Calls keep(row, column of the block, sum) for each of this lane's.
  template <class Keep>
  INLINE void finish(u32 lane, Keep keep) const {
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (int row = lane % 4 * 2 + i % 2; row < COUNT) keep(row, i / 2 * 8 + lane / 4, even[i] + odd[i]);
  }
};

// With one row, column i of the B operand is the input of a strip's fragment i. One small load then serves the strip,
// and none of its mmas waits for another.
template <bool IS_FP8, int STRIDE>
struct BlockSums<IS_FP8, STRIDE, 1> {
  float sums[4][4] = {};

  INLINE void add(const Share<IS_FP8>& share, const bf16* staged, u32 lane) {
#pragma unroll
    for (int s = 0; s < share.STRIPS; s++) {
      const uint2 b = load_two_matrices(staged + s * WARP_DEPTH + lane % 4 * 16 + lane / 8 % 2 * 8);
#pragma unroll
      for (int i = 0; i < 4; i++) mma(sums[i], share.strips[s].fragment(i), b.x, b.y);
    }
  }

  // Columns 0 and 1 lie in the first lane of each four, and 2 and 3 in the second. Each finishes half of the block.
  template <class Keep>
  INLINE void finish(u32 lane, Keep keep) const {
    const float upper = lane % 2 ? sums[2][0] + sums[3][1] : sums[0][0] + sums[1][1];
    const float lower = lane % 2 ? sums[2][2] + sums[3][3] : sums[0][2] + sums[1][3];
    const float whole = (lane % 2 ? lower : upper) + __shfl_xor_sync(ALL_LANES, lane % 2 ? upper : lower, 1);
    if (lane % 4 < 2) keep(0, lane % 2 * 8 + lane / 4, whole);
  }
};
