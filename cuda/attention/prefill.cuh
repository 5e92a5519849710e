// Attention in a wide step. One op appends all its rows' keys and values, and another reads them back as history.
#pragma once
#include "attention/one_row.cuh"

// Shape gives head_dim, packet and packets, as for Attention, and the KV heads and lanes. A warp takes a head of a row.
template <class Shape, class Key, class Value>
INLINE void append(Worker& worker, u64 cache_bytes, Key key, Value value) {
  constexpr int DIMS = round_up(Shape::head_dim, 16);
  using HeadSpan = Span<32, Shape::packet, Shape::packets>;
  struct Scratch {
    float swap[WARPS][HeadSpan::COLUMNS];
  };
  worker.wait();
  worker.each_job(Shape::lanes, ceil_div(live_rows(), WARPS) * Shape::heads, [&](int job) INLINED {
    const int row = job / Shape::heads * WARPS + warp_id(), head = job % Shape::heads;
    if (row >= live_rows()) return;
    const HeadSpan span{row, head * Shape::head_dim, Shape::head_dim, worker.scratch<Scratch>().swap[warp_id()]};
    bf16* slab = slab_of_row(worker.launch, cache_bytes, DIMS, row, head);
    const auto values = value(span);
    const auto keys = key(span);
    const u32 slot = position_of(row) % SLAB_TOKENS;
#pragma unroll
    for (int i = 0; i < HeadSpan::N; i++)
      if (int dim = span.offset(i); dim < DIMS) {
        assign(slab[key_index(slot, dim)], span.masked(keys, i));
        assign(slab[value_index(slot, dim, DIMS)], span.masked(values, i));
      }
  });
  worker.publish();
}

// A job is one head of QUERY_ROWS rows. Each warp has eight of them, and folds every slab that they see.
// Shape is that of Attention, with the query heads and lanes.
template <class Shape, class Output, class Query, class Rate>
INLINE void wide_attention(Worker& worker, AttentionSettings settings, Output output, Query query, Rate rate) {
  constexpr int HEAD_DIM = Shape::head_dim, DIMS = round_up(HEAD_DIM, 16);
  using HeadSpan = Span<32, Shape::packet, Shape::packets>;
  static_assert(QUERY_ROWS == WARPS * 8);
  struct Scratch {
    bf16 queries[WARPS][8][DIMS + 8];
    float swap[WARPS][HeadSpan::COLUMNS];
  };
  auto exponent = [&](float product) INLINED { return rate(product * settings.scale) * LOG2_E; };
  worker.wait();
  worker.each_job(Shape::lanes, ceil_div(live_rows(), QUERY_ROWS) * Shape::heads, [&](int job) INLINED {
    const QueryRows rows(job, Shape::heads);
    const int head = job % Shape::heads, first_row = rows.first + warp_id() * 8, lane = lane_id();
    auto& queries = worker.scratch<Scratch>().queries[warp_id()];
    __syncwarp();  // the last queries have been read
#pragma unroll 1
    for (int row = first_row; row < min(first_row + 8, rows.last); row++) {
      const HeadSpan span{row, head * HEAD_DIM, HEAD_DIM, worker.scratch<Scratch>().swap[warp_id()]};
      const auto values = query(span);
#pragma unroll
      for (int i = 0; i < HeadSpan::N; i++)
        if (span.offset(i) < DIMS) assign(queries[row - first_row][span.offset(i)], span.masked(values, i));
    }
    __syncwarp();
    Softmax<DIMS, Shape::window, 8> softmax;
    softmax.begin(queries);
    const Slabs slabs = rows.slabs(Shape::window, Shape::tile_slabs);
#pragma unroll 1
    for (int first = slabs.first; first < slabs.last; first += Shape::tile_slabs) {
      const uint4* slab = worker.take_tile();
#pragma unroll 1
      for (int own = first; own < min(first + Shape::tile_slabs, slabs.last); own++, slab += 2 * SLAB_TOKENS * DIMS / 8)
        if (const int age = position_of(first_row) - own * SLAB_TOKENS; age > -8)
          softmax.fold(slab, position_of(rows.last) - own * SLAB_TOKENS, age, exponent);
      worker.free_tile();
    }
    const float sink = Shape::has_sinks ? settings.sinks[head] * LOG2_E : minus_infinity();
#pragma unroll
    for (int c = 0; c < 2; c++) {
      const float share = __fdividef(1.0f, softmax.whole_total(c) + fast_exp2(sink - softmax.top[c]));
      const int row = first_row + lane % 4 * 2 + c;
#pragma unroll
      for (int i = 0; i < DIMS / 8; i++)
        if (const int dim = i * 8 + lane / 4; dim < HEAD_DIM && row < rows.last)
          output.store(row, head * HEAD_DIM + dim, softmax.sums[i / 2][i % 2 * 2 + c] * share);
    }
  });
  worker.publish();
}
