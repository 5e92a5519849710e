// A deterministic argmax over a warp, for logits and router scores.
#pragma once
#include "base/ptx.cuh"

constexpr u32 NAN_KEY = ~0u;

// Maps a float to an unsigned integer with the same order. A NaN sorts highest, so that it gets reported. No float maps
// to 0, which callers use for "none".
INLINE u32 sort_key(float logit) {
  const u32 bits = __float_as_uint(logit + 0.0f);  // the sum turns -0 into 0
  return logit != logit ? NAN_KEY : bits >> 31 ? ~bits : bits | 0x80000000u;
}

// The inverse of sort_key().
INLINE float logit_of(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7FFFFFFFu : ~key); }

// The best token, or expert, seen. A tie goes to the lowest id.
struct Best {
  u32 key = 0, token = ~0u;

  // A lane must offer its tokens in ascending order.
  INLINE void offer(float logit, u32 candidate) {
    if (const u32 offered = sort_key(logit); offered > key) key = offered, token = candidate;
  }
  INLINE Best of_warp() const {
    const u32 highest = __reduce_max_sync(ALL_LANES, key);
    return {highest, __reduce_min_sync(ALL_LANES, key == highest ? token : ~0u)};
  }
  INLINE float logit() const { return logit_of(key); }
};
