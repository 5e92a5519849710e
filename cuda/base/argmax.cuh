// Finding the largest of many numbers, the same way every time.
#pragma once
#include "base/ptx.cuh"

constexpr u32 NAN_RANK = ~0u;

// A number's bits, ordered as an unsigned number. A NaN is above every other, so that it gets reported.
INLINE u32 rank_of(float logit) {
  const u32 bits = __float_as_uint(logit + 0.0f);  // the sum turns -0 into 0
  return logit != logit ? NAN_RANK : bits >> 31 ? ~bits : bits | 0x80000000u;
}

INLINE float logit_of(u32 rank) { return __uint_as_float(rank >> 31 ? rank & 0x7FFFFFFFu : ~rank); }

// The best token, or expert, seen. A tie goes to the lowest id.
struct Best {
  u32 rank = 0, token = ~0u;

  // Offer tokens in rising order.
  INLINE void offer(float logit, u32 candidate) {
    if (const u32 offered = rank_of(logit); offered > rank) rank = offered, token = candidate;
  }
  INLINE Best of_warp() const {
    const u32 highest = __reduce_max_sync(ALL_LANES, rank);
    return {highest, __reduce_min_sync(ALL_LANES, rank == highest ? token : ~0u)};
  }
  INLINE float logit() const { return logit_of(rank); }
};
