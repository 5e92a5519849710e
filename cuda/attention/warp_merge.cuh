// Combines the online softmaxes of an SM's warps, each of which has seen different slabs.
#pragma once
#include "attention/softmax.cuh"
#include "kernel/control.cuh"

// Shape gives head_dim, bundle (the queries), has_sinks, and merge_dims: how many dims are joined in one pass.
template <class Shape>
struct WarpMerge {
  static constexpr int QUERIES = Shape::bundle, MERGE_DIMS = Shape::merge_dims, DIMS = round_up(Shape::head_dim, 16);

  struct Partial {
    float sums[MERGE_DIMS], top, total, padding[2];  // the padding avoids bank conflicts
  } of[WARPS][QUERIES];

  template <bool MAY_BE_EMPTY, class Write>
  INLINE void finish(int query, int start, int dim, float sink, Write write) const {
    float best = sink, weight_sum = 0.0f, sum = 0.0f;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) best = fmaxf(best, of[warp][query].top);
    const bool is_empty = MAY_BE_EMPTY && best == minus_infinity();
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
      const float weight = fast_exp2(of[warp][query].top - best);
      weight_sum += weight * of[warp][query].total, sum += weight * of[warp][query].sums[dim];
    }
    if (Shape::has_sinks) weight_sum += fast_exp2(sink - best);
    write(query, start + dim, is_empty ? 0.0f : __fdividef(sum, weight_sum),
          is_empty ? best : best + __log2f(weight_sum));
  }

  // Calls write(query, dim, result, log2 of the softmax denominator) on some thread, for each query and dim.
  // MAY_BE_EMPTY allows for a part of a split context that has no tokens.
  template <bool MAY_BE_EMPTY, class OfWarp, class Sink, class Write>
  INLINE void run(const OfWarp& softmax, Sink sink_of, Write write) {
    const int lane = lane_id(), warp = warp_id(), pair = lane % 4 * 2;
#pragma unroll
    for (int c = 0; c < OfWarp::COLUMNS; c++) {
      const float whole = softmax.whole_total(c);
      if (lane < 4 && pair + c < QUERIES) of[warp][pair + c].top = softmax.top[c], of[warp][pair + c].total = whole;
    }
#pragma unroll
    for (int start = 0; start < DIMS; start += MERGE_DIMS) {
      if (start) sync_workers();  // the last pass has been read
#pragma unroll
      for (int dim = start; dim < smaller(start + MERGE_DIMS, DIMS); dim += 16)
#pragma unroll
        for (int i = 0; i < 4; i++)
          if (int query = pair + i % 2; query < QUERIES)
            of[warp][query].sums[dim - start + i / 2 * 8 + lane / 4] = softmax.sums[dim / 16][i];
      sync_workers();
#pragma unroll 1
      for (int i = thread_id(); i < QUERIES * MERGE_DIMS; i += WORKERS)
        if (int query = i / MERGE_DIMS, dim = i % MERGE_DIMS; start + dim < Shape::head_dim)
          finish<MAY_BE_EMPTY>(query, start, dim, sink_of(query) * LOG2_E, write);
    }
  }
};
