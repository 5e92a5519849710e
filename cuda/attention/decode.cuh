// A job of attention for one row: a bundle of heads against the cache that they share, or against a part of it. The
// warps take the slabs in turn.
#pragma once
#include "attention/warp_merge.cuh"
#include "kernel/worker.cuh"

// Where a context is split between SMs: for each part and head, the result and log2 of its weight. And for each bundle
// a count of the parts that have ended.
template <class Buffer>
struct SplitContexts {
  Buffer parts;
  u32* arrivals;
};

// The part that ends last joins them all, always in their order.
template <class Shape, class Splits, class Output>
INLINE void join_parts(Worker& worker, const Piece& piece, int first_head, Splits splits, Output output) {
  constexpr int PART = Shape::head_dim + 1, BUNDLES = Shape::heads / Shape::bundle;
  sync_workers();
  u32* arrivals = splits.arrivals + piece.first_part * BUNDLES + first_head / Shape::bundle;
  if (!barrier_any<1, WORKERS>(worker.leads() && count_arrival(arrivals, piece.parts - 1) == piece.parts - 1)) return;
#pragma unroll 1
  for (int i = thread_id(); i < Shape::bundle * Shape::head_dim; i += WORKERS) {
    const int head = first_head + i / Shape::head_dim, dim = i % Shape::head_dim;
    float top = -0x1p126f, total = 0.0f, sum = 0.0f;  // finite, since a part may have no tokens
#pragma unroll 4
    for (u32 part = 0; part < piece.parts; part++) {
      const float* own = splits.parts[piece.first_part + part] + head * PART;
      const float result = __ldcg(own + dim), log_weight = __ldcg(own + Shape::head_dim), best = fmaxf(top, log_weight);
      const float rescale = fast_exp2(top - best), weight = fast_exp2(log_weight - best);
      top = best, total = total * rescale + weight, sum = sum * rescale + weight * result;
    }
    output.store(piece.first_row, head * Shape::head_dim + dim, __fdividef(sum, total));
  }
}

template <class Shape, class QueryPair, class Splits, class Output, class Rate>
INLINE void decode_job(Worker& worker, const AttentionJob& job, AttentionSettings settings, QueryPair query_pair,
                       Splits splits, Output output, Rate rate) {
  constexpr int HEAD_DIM = Shape::head_dim, DIMS = round_up(HEAD_DIM, 16), SLAB = 2 * SLAB_TOKENS * DIMS;
  const Piece piece = job.piece;
  const int first_head = job.kv_head * Shape::group + job.batch * Shape::bundle, last = job.last_slab, warp = warp_id();
  auto exponent = [&](float product) INLINED { return rate(product * settings.scale) * LOG2_E; };
  Softmax<DIMS, Shape::window, Shape::bundle> softmax;
  softmax.begin([&](int query, int dim) INLINED { return query_pair(piece.first_row, first_head + query, dim); });
  // The next job's queries are pulled into L1 meanwhile, 16 bytes for each thread.
  u32 pulled = 0;
  if (const Job* next = worker.next_job();
      next && next->kind == Job::DECODE && thread_id() < Shape::bundle * DIMS / 8) {
    const AttentionJob& later = next->attention;
    const int head = later.kv_head * Shape::group + later.batch * Shape::bundle + thread_id() / (DIMS / 8);
    pulled = query_pair(later.piece.first_row, head, thread_id() % (DIMS / 8) * 8);
  }
  const int old_end = uniform(job.old_end());
#pragma unroll 1
  for (int first = job.first_slab; first < last; first += Shape::tile_slabs) {
    const bool is_old = first < old_end;
    const int own = first + u32(warp - first) % WARPS, age = piece.position - own * SLAB_TOKENS;
    const bf16* tile = reinterpret_cast<const bf16*>(is_old ? worker.take_tile() : worker.take_input(worker.inputs));
    if (own < min(first + Shape::tile_slabs, last)) softmax.fold(tile + (own - first) * SLAB, age + 1, age, exponent);
    if (is_old) worker.free_tile();
    else worker.free_input();
  }
  worker.missed |= pulled & worker.launch.zero;  // or ptxas would drop the load
  auto sink_of = [&](int query) INLINED {
    return Shape::has_sinks && !piece.part ? settings.sinks[first_head + query] : minus_infinity();
  };
  worker.scratch<WarpMerge<Shape>>().template run<true>(
      softmax, sink_of, [&](int query, int dim, float result, float log_weight) INLINED {
        if (piece.parts == 1) return output.store(piece.first_row, (first_head + query) * HEAD_DIM + dim, result);
        float* own = splits.parts[piece.first_part + piece.part] + (first_head + query) * (HEAD_DIM + 1);
        own[dim] = result;
        if (dim == 0) own[HEAD_DIM] = log_weight;
      });
  if (uniform(piece.parts) > 1) join_parts<Shape>(worker, piece, first_head, splits, output);
}
