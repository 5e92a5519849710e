// The optional members of a format. formats/bf16.cuh describes the required ones.
#pragma once
#include "base/ptx.cuh"

// float2 factors(): what the whole sums of this lane's upper and lower row must be multiplied by. It is the same in
// every strip of a block.
template <class Format, class = void>
constexpr bool HAS_FACTORS = false;
template <class Format>
constexpr bool HAS_FACTORS<Format, decltype(void(&Format::factors))> = true;

// uint4 unscaled(i) and float2 scales(i): fragment(i) without its scales, and those scales, which are constant over
// GROUP_K of K. With few rows there are fewer sums than weights, so it is cheaper to scale the sums.
template <class Format, class = void>
constexpr bool SCALES_SUMS = false;
template <class Format>
constexpr bool SCALES_SUMS<Format, decltype(void(&Format::unscaled))> = true;

// apply_patches(...), and a `load` that also takes the start of the weights: a strip may be stored outside its tile.
template <class Format, class = void>
constexpr bool HAS_SPILLS = false;
template <class Format>
constexpr bool HAS_SPILLS<Format, decltype(void(&Format::apply_patches))> = true;

template <class Format>
INLINE void load_strip(Format& strip, const uint4* tile, u32 number, u32 lane, const char* weights) {
  if constexpr (HAS_SPILLS<Format>) strip.load(tile, number, lane, weights);
  else strip.load(tile, number, lane);
}

// Scales the four sums of one mma by factors().
INLINE void apply_factors(float* sums, float2 factors) {
  sums[0] *= factors.x, sums[1] *= factors.x, sums[2] *= factors.y, sums[3] *= factors.y;
}
