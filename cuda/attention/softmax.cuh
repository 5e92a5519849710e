// The inner loop of attention for one row, on tensor cores.
#pragma once
#include "attention/cache.cuh"

// One warp's online softmax over its share of the slabs. The queries are a bundle of the row's heads, and are mma's N
// dimension.
template <class Shape>
struct Softmax {
  using Kv = Cached<Shape>;
  static constexpr int DIMS = round_up(Shape::head_dim, 16), WINDOW = Shape::window, QUERIES = Shape::bundle;
  static constexpr int STEPS = DIMS / 16, COLUMNS = QUERIES > 1 ? 2 : 1;  // queries that a lane follows
  u32 query[STEPS][2];
  float top[COLUMNS], total[COLUMNS];  // the largest score, and this lane's share of the weights' sum
  float sums[STEPS][4];                // [dim, query]
  int reach;

  // `pair_of(query, dim)` gives two adjacent dims of a query, in bfloat16.
  template <class PairOf>
  INLINE void begin(int position, PairOf pair_of) {
    reach = reach_of<Shape>(position);
    const int own = lane_id() / 4 % QUERIES, dim = lane_id() % 4 * 2;
#pragma unroll
    for (int s = 0; s < STEPS; s++) {
      query[s][0] = pair_of(own, s * 16 + dim), query[s][1] = pair_of(own, s * 16 + 8 + dim);
      sums[s][0] = sums[s][1] = sums[s][2] = sums[s][3] = 0.0f;
    }
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) top[c] = minus_infinity(), total[c] = 0.0f;
  }

  // Adds a slab of `tokens` tokens, whose later slots hold anything. Its first token is `age` positions before the row.
  // `exponent_of` turns q . k into a score in base 2.
  template <class ExponentOf>
  INLINE void fold(const bf16* slab, int tokens, int age, ExponentOf exponent_of) {
    const int lane = lane_id(), pair = lane % 4 * 2;
    // Keys [token, dim] and values [dim, token] are both A operands.
    const int matrix = lane / 8;
    const bf16* keys = slab + Kv::key_index(matrix % 2 * 8 + lane % 8, matrix / 2 * 8);
    const bf16* values_start = slab + Kv::value_index(matrix / 2 * 8 + lane % 8, matrix % 2 * 8);
    float even[4] = {}, odd[4] = {};
#pragma unroll
    for (int s = 0; s < STEPS; s++)
      mma(s % 2 ? odd : even, Kv::keys(load_matrices(keys + Kv::key_index(0, s * 16))), query[s][0], query[s][1]);

    float weights[4] = {}, rescale[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      auto sees = [&](int token) { return token < tokens && (!WINDOW || age - token < reach); };
      const float low = sees(lane / 4) ? exponent_of(even[c] + odd[c]) : minus_infinity();
      const float high = sees(lane / 4 + 8) ? exponent_of(even[c + 2] + odd[c + 2]) : minus_infinity();
      float best = fmaxf(top[c], fmaxf(low, high));
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2)
        best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, distance));
      const float base = WINDOW && best == minus_infinity() ? 0.0f : best;  // a window may hide a whole slab
      weights[c] = fast_exp2(low - base), weights[c + 2] = fast_exp2(high - base);
      rescale[c] = fast_exp2(top[c] - base);
      top[c] = best, total[c] = total[c] * rescale[c] + weights[c] + weights[c + 2];
    }

    const u32 low = transpose_8x8(pack_bf16(weights[0], weights[1])),
              high = transpose_8x8(pack_bf16(weights[2], weights[3]));
    const u32 low_mask = token_pair_mask(pair, tokens), high_mask = token_pair_mask(pair + 8, tokens);
#pragma unroll
    for (int s = 0; s < STEPS; s++) {
      uint4 values = Kv::values(load_transposed_matrices(values_start + Kv::key_index(0, s * 16)));
      if (Kv::HOLDS_NAN) values.x &= low_mask, values.y &= low_mask, values.z &= high_mask, values.w &= high_mask;
#pragma unroll
      for (int c = 0; c < COLUMNS; c++) sums[s][c] *= rescale[c], sums[s][c + 2] *= rescale[c];
      mma(sums[s], values, low, high);
    }
  }

  INLINE float whole_total(int c) const {
    float sum = total[c];
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    return sum;
  }
};
