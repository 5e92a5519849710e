// Weights in bfloat16. This also documents the interface that every format gives the matmuls.
//
// A format is a type that holds one strip in a warp's registers: BLOCK_ROWS rows by STRIP_K of K. A slice is the
// shortest run of strips that can be copied on its own, and a tile of the ring holds a slice for each warp.
#pragma once
#include "formats/layout.cuh"

struct Bf16 {
  static constexpr int SLICE_STRIPS = 1, FRAGMENTS = STRIP_K / 16;
  uint4 words[FRAGMENTS];

  // Reads this lane's part of a tile's strip `number`.
  INLINE void load(const uint4* tile, u32 number, u32 lane) {
#pragma unroll
    for (int i = 0; i < FRAGMENTS; i++) words[i] = tile[(number * FRAGMENTS + i) * 32 + lane];
  }
  // The A operand of mma for 16 of K, in bfloat16.
  INLINE uint4 fragment(int i) const { return words[i]; }
  // The OR of a word from each load, so that freeing the tile depends on them all. See Worker::free_tiles.
  INLINE u32 loaded() const { return words[0].x | words[1].x | words[2].x | words[3].x; }
};
