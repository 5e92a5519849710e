// Decode attention in a step of many rows. A job is one row's bundle of query heads against their shared KV head, or
// against a part of its context. The warps take the slabs in turn.
#pragma once
#include "attention/join.cuh"
#include "attention/warp_merge.cuh"

template <class Shape, class QueryPair, class Splits, class Output, class Rate>
INLINE void decode_job(Worker& worker, const AttentionJob& job, AttentionSettings settings, QueryPair query_pair,
                       Splits splits, Output output, Rate rate) {
  constexpr int DIMS = round_up(Shape::head_dim, 16), SLAB = Cached<Shape>::SLAB_WORDS;
  const Piece piece = job.piece;
  const int first_head = job.kv_head * Shape::group + job.batch * Shape::bundle, last = job.last_slab, warp = warp_id();
  auto exponent = [&](float product) INLINED { return rate(product * settings.product_scale()) * LOG2_E; };
  if (!worker.begin_jobs()) return;
  Softmax<Shape> softmax;
  softmax.begin(piece.position,
                [&](int query, int dim) INLINED { return query_pair(piece.first_row, first_head + query, dim); });
  // The next job's queries are pulled into L1 meanwhile, 16 bytes for each thread.
  u32 pulled = 0;
  if (const Job* next = worker.next_job();
      next && next->kind == Job::DECODE && thread_id() < Shape::bundle * DIMS / 8) {
    const AttentionJob& later = next->attention;
    const int head = later.kv_head * Shape::group + later.batch * Shape::bundle + thread_id() / (DIMS / 8);
    pulled = query_pair(later.piece.first_row, head, thread_id() % (DIMS / 8) * 8);
  }
  const int old_end = uniform(job.old_end());
  // Each turn takes enough tiles to give every warp a slab, if the ring has room for that many and for the next.
  constexpr u32 TILE_SLABS = Shape::tile_slabs, TILES = smaller(WARPS / TILE_SLABS, RING_SLOTS / 2);
#pragma unroll 1
  for (int first = job.first_slab, end; first < last; first = end) {
    const u32 old_tiles = min(TILES, ceil_div(u32(max(old_end - first, 0)), TILE_SLABS));
    const bool has_new = old_tiles < TILES && first + old_tiles * TILE_SLABS < last;
    end = min(last, first + int((old_tiles + has_new) * TILE_SLABS));
    const u32 slab = u32(warp - first) % WARPS, tile = slab / TILE_SLABS;
    const int age = piece.position - (first + slab) * SLAB_TOKENS;
    worker.await_tiles(old_tiles, lane_id());
    if (has_new) worker.take_input(worker.inputs);
    __syncwarp();
    const uint4* own = tile < old_tiles ? worker.tile_at(worker.ring.after(tile)) : worker.tile_at(worker.inputs);
    if (first + slab < end)
      softmax.fold(reinterpret_cast<const bf16*>(own) + slab % TILE_SLABS * SLAB, age + 1, age, exponent);
    worker.free_tiles(old_tiles, lane_id(), 0);
    if (has_new) worker.free_input();
  }
  worker.missed |= pulled & worker.launch.zero;  // or ptxas would drop the load
  auto sink_of = [&](int query) INLINED {
    return Shape::has_sinks && !piece.part ? settings.sinks[first_head + query] : minus_infinity();
  };
  worker.scratch<WarpMerge<Shape>>().template run<true>(
      softmax, sink_of, [&](int query, int dim, float result, float log_weight) INLINED {
        write_part<Shape>(piece, first_head + query, dim, result * settings.scales.value, log_weight, splits, output);
      });
  if (uniform(piece.parts) > 1) join_parts<Shape, 1>(worker, piece, first_head, splits, output);
}
