// Attention of wide heads in a step of many rows. As in attention/paged.cuh, one op appends to the cache and another
// takes jobs. A job of a prompt and one of a decoding row differ only in what their queries are.
#pragma once
#include "attention/join.cuh"
#include "attention/wide_softmax.cuh"

// A warp takes one part of one head of one row. Shape gives what WideHead needs, kv_heads and workers.
template <class Shape, class Key, class SecondKey, class Value>
INLINE void wide_append(Worker& worker, CachePlace cache, CacheScales scales, Key key, SecondKey second_key,
                        Value value) {
  using Head = WideHead<Shape>;
  float* swap = worker.scratch<float[WARPS][Shape::swap_columns]>()[warp_id()];
  worker.wait();
  const u32 items = live_rows() * Shape::kv_heads * Head::KEPT;
#pragma unroll 1
  for (u32 item = uniform(warp_id()) * Shape::workers + worker.task().first; item < items;
       item += WARPS * Shape::workers) {
    const int number = item / Head::KEPT / Shape::kv_heads, head = item / Head::KEPT % Shape::kv_heads;
    const Row row = worker.row(number);
    bf16* page = cache.page_of<Shape>(worker.launch, row, head);
    Head::keep(item % Head::KEPT, key, second_key, value, number, head, swap, scales,
               [&](auto put) INLINED { put(page, row.position % PAGE_TOKENS); });
  }
  worker.publish();
}

// Shape is that of wide_attention(), with `heads`.
template <class Shape, class Queries, class SecondQueries, class Parts, class Output, class Rate>
INLINE void wide_paged_attention(Worker& worker, AttentionSettings settings, Queries queries,
                                 SecondQueries second_queries, Parts parts, u32 first_arrival, Output output,
                                 Rate rate) {
  using Sums = WideSoftmax<Shape, WIDE_QUERIES>;
  constexpr int FIRST_DIMS = WideHead<Shape>::FIRST_DIMS, JOINED_AT_ONCE = 16;
  worker.begin_jobs();
  worker.each_job([&](const Job& given) INLINED {
    const AttentionJob& job = given.attention;
    const Piece& piece = job.piece;
    const SplitContexts<Parts> splits{parts, worker.launch.arrivals + first_arrival};
    // The queries are a run of the piece's (row, head of the group) pairs. Any past its end repeat the last.
    const bool decodes = uniform(given.kind) == Job::DECODE;
    const u32 most = decodes ? Shape::bundle : WIDE_QUERIES, first = job.batch * most;
    const int count = uniform(min(most, piece.rows * Shape::group - first));
    auto row_of = [&](int query) INLINED { return (first + min(query, count - 1)) / Shape::group; };
    auto head_of = [&](int query)
                       INLINED { return job.kv_head * Shape::group + (first + min(query, count - 1)) % Shape::group; };
    auto pair_of = [&](int query, int dim) INLINED {
      const int row = piece.first_row + row_of(query);
      if constexpr (Shape::second_dim > 0)
        if (dim >= FIRST_DIMS)
          return second_queries.template pair<Shape::second_dim>(row, head_of(query), dim - FIRST_DIMS);
      return queries.template pair<Shape::first_dim>(row, head_of(query), dim);
    };
    Sums sums{worker, worker.scratch<typename Sums::Scratch>()};
    sums.begin(pair_of, [&](int query) INLINED { return piece.position + row_of(query); });
    const int old_end = uniform(decodes ? job.old_end() : 0), end = piece.position + row_of(count - 1) + 1;
#pragma unroll 1
    for (int slab = uniform(job.first_slab), last = uniform(job.last_slab); slab < last; slab++)
      sums.fold({{slab * SLAB_TOKENS, end, slab >= old_end, false}},
                [&](float product) INLINED { return rate(product * settings.product_scale()) * LOG2_E; });
    auto sink_of = [&](int query)
                       INLINED { return piece.part ? minus_infinity() : settings.sinks[head_of(query)] * LOG2_E; };
    const Piece whole = piece;
    sums.finish(count, settings.scales.value, sink_of, [&](int query, int dim, float result, float log_weight) INLINED {
      Piece own = whole;
      own.first_row += row_of(query);
      write_part<Shape>(own, head_of(query), dim, result, log_weight, splits, output);
    });
    if (uniform(piece.parts) > 1) join_parts<Shape, JOINED_AT_ONCE>(worker, piece, head_of(0), splits, output);
  });
  worker.publish();
}
