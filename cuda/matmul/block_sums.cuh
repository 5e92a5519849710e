// One warp's running sums of a block of weights times one row that is staged in shared memory.
#pragma once
#include "formats/traits.cuh"

// A warp's part of a tile.
template <class Format>
struct Slice {
  static constexpr int STRIPS = Format::SLICE_STRIPS, K = STRIPS * STRIP_K;
  Format strips[STRIPS];

  INLINE void load(const uint4* tile, u32 warp, u32 lane, const char* weights) {
#pragma unroll
    for (int s = 0; s < STRIPS; s++) load_strip(strips[s], tile, warp * STRIPS + s, lane, weights);
  }
  INLINE u32 loaded() const {
    u32 bits = 0;
#pragma unroll
    for (int s = 0; s < STRIPS; s++) bits |= strips[s].loaded();
    return bits;
  }
};

// Column i of the B operand is the input of a strip's fragment i. One small load then serves the strip,
// and none of its mmas waits for another.
template <class Format>
struct BlockSums {
  float sums[4][4] = {};
  float2 factors = {};

  INLINE static uint2 input_of(int strip, const bf16* staged, u32 lane) {
    return load_two_matrices(staged + strip * STRIP_K + lane % 4 * 16 + lane / 8 % 2 * 8);
  }

  // For formats with SCALES_SUMS: each group is summed unscaled, and then scaled and added. Only the sums that finish()
  // reads are kept.
  INLINE void add_groups(const Slice<Format>& slice, const bf16* staged, u32 lane) {
    constexpr int GROUP_STRIPS = ceil_div(Format::GROUP_K, STRIP_K);
#pragma unroll
    for (int first = 0; first < slice.STRIPS; first += GROUP_STRIPS) {
      float own[4][4] = {};
#pragma unroll
      for (int s = first; s < first + GROUP_STRIPS; s++) {
        const uint2 b = input_of(s, staged, lane);
#pragma unroll
        for (int i = 0; i < 4; i++) mma(own[i], slice.strips[s].unscaled(i), b.x, b.y);
      }
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float2 scales = slice.strips[first].scales(i);
        sums[i][i % 2] += scales.x * own[i][i % 2], sums[i][2 + i % 2] += scales.y * own[i][2 + i % 2];
      }
    }
  }

  INLINE void add(const Slice<Format>& slice, const bf16* staged, u32 lane) {
    if constexpr (HAS_FACTORS<Format>) factors = slice.strips[0].factors();
    if constexpr (SCALES_SUMS<Format>) add_groups(slice, staged, lane);
    else add_strips(slice, staged, lane);
  }

  INLINE void add_strips(const Slice<Format>& slice, const bf16* staged, u32 lane) {
#pragma unroll
    for (int s = 0; s < slice.STRIPS; s++) {
      const uint2 b = input_of(s, staged, lane);
#pragma unroll
      for (int i = 0; i < 4; i++) mma(sums[i], slice.strips[s].fragment(i), b.x, b.y);
    }
  }

  // Columns 0 and 1 lie in the first lane of each four, and 2 and 3 in the second. Each finishes half of the block, and
  // calls keep(column of the block, sum).
  template <class Keep>
  INLINE void finish(u32 lane, Keep keep) const {
    const float upper = lane % 2 ? sums[2][0] + sums[3][1] : sums[0][0] + sums[1][1];
    const float lower = lane % 2 ? sums[2][2] + sums[3][3] : sums[0][2] + sums[1][3];
    float whole = (lane % 2 ? lower : upper) + __shfl_xor_sync(ALL_LANES, lane % 2 ? upper : lower, 1);
    if constexpr (HAS_FACTORS<Format>) whole *= lane % 2 ? factors.y : factors.x;
    if (lane % 4 < 2) keep(lane % 2 * 8 + lane / 4, whole);
  }
};
