// Split-KV decoding in a step of many rows: combines the parts of a context that was split between SMs.
#pragma once
#include "kernel/worker.cuh"

// `parts` has, for each part and head, the result and then log2 of its softmax denominator. `arrivals` counts the
// finished parts of each bundle.
template <class Buffer>
struct SplitContexts {
  Buffer parts;
  u32* arrivals;
};

// Stores one dim of a head's result: to the output if the context is not split, and otherwise to splits.parts.
template <class Shape, class Splits, class Output>
INLINE void write_part(const Piece& piece, int head, int dim, float result, float log_weight, Splits splits,
                       Output output) {
  if (piece.parts == 1) return output.store(piece.first_row, head * Shape::value_dim + dim, result);
  float* own = splits.parts[piece.first_part + piece.part] + head * (Shape::value_dim + 1);
  own[dim] = result;
  if (dim == 0) own[Shape::value_dim] = log_weight;
}

// The last part to finish combines them all, in a fixed order. A thread takes EACH dims of a head at once.
template <class Shape, int EACH, class Splits, class Output>
INLINE void join_parts(Worker& worker, const Piece& piece, int first_head, Splits splits, Output output) {
  constexpr int DIM = Shape::value_dim, TEAM = ceil_div(DIM, EACH), BUNDLES = Shape::heads / Shape::bundle;
  sync_workers();
  u32* arrivals = splits.arrivals + piece.first_part * BUNDLES + first_head / Shape::bundle;
  if (!barrier_any<1, WORKERS>(worker.leads() && count_arrival(arrivals, piece.parts - 1) == piece.parts - 1)) return;
#pragma unroll 1
  for (int i = thread_id(); i < Shape::bundle * TEAM; i += WORKERS) {
    const int head = first_head + i / TEAM, dim = i % TEAM;
    auto has = [&](int j) INLINED { return DIM % EACH == 0 || dim + j * TEAM < DIM; };
    float top = -0x1p126f, total = 0.0f, sums[EACH] = {};  // finite, since a part may have no tokens
#pragma unroll 4
    for (u32 part = 0; part < piece.parts; part++) {
      const float* own = splits.parts[piece.first_part + part] + head * (DIM + 1);
      float results[EACH];
#pragma unroll
      for (int j = 0; j < EACH; j++) results[j] = has(j) ? __ldcg(own + dim + j * TEAM) : 0.0f;
      const float log_weight = __ldcg(own + DIM), best = fmaxf(top, log_weight);
      const float rescale = fast_exp2(top - best), weight = fast_exp2(log_weight - best);
      top = best, total = total * rescale + weight;
#pragma unroll
      for (int j = 0; j < EACH; j++) sums[j] = sums[j] * rescale + weight * results[j];
    }
#pragma unroll
    for (int j = 0; j < EACH; j++)
      if (has(j)) output.store(piece.first_row, head * DIM + dim + j * TEAM, __fdividef(sums[j], total));
  }
}
