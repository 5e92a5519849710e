// Puts the key and the value of each of a step's rows in the cache, for attention to read back with the earlier ones.
#pragma once
#include "attention/cache.cuh"
#include "kernel/rowwise.cuh"

// A team takes one head of one row. Shape gives head_dim, kv_heads and prefill_slabs, and the rest as for Cached and
// rowwise().
template <class Shape, class Key, class Value>
INLINE void append(Worker& worker, CachePlace cache, CacheScales scales, Key key, Value value) {
  using Kv = Cached<Shape>;
  constexpr int DIMS = round_up(Shape::head_dim, 16);
  using HeadSpan = Span<Shape::team, Shape::packet, Shape::packets>;
  static_assert(HeadSpan::COLUMNS >= DIMS);
  auto run = [&](u32 item, bool is_real, float* scratch) INLINED {
    const int number = item / Shape::kv_heads, head = item % Shape::kv_heads;
    const Row row = worker.row(number);
    const HeadSpan span{number, head * Shape::head_dim, Shape::head_dim, scratch};
    if (const int later = item + WORKERS / Shape::team * Shape::workers;
        !IS_MEMORY_BOUND && later < live_rows() * Shape::kv_heads) {
      const Prefetching<HeadSpan> ahead{
          {later / Shape::kv_heads, later % Shape::kv_heads * Shape::head_dim, Shape::head_dim, scratch}};
      value(ahead), key(ahead);
    }
    bf16* page = cache.page_of<Shape>(worker.launch, row, head);
    const auto values = value(span);
    const auto keys = key(span);
    const u32 token = row.position % PAGE_TOKENS;
#pragma unroll
    for (int i = 0; i < HeadSpan::N; i += Shape::packet)
      if (const int dim = span.offset(i); is_real && dim < DIMS)
        Kv::put_both(page + Kv::key_index(token, dim), page + Kv::value_index(token, dim), span, keys, values, i,
                     scales);
    if (Kv::HOLDS_NAN && is_real && row.ends_prefill)
      Kv::template clear_values_after<DIMS, Shape::team>(page, token, span.member);
  };
  worker.wait();
  const int first = worker.task().first * larger(1, 32 / Shape::team);
  each_item<HeadSpan, Shape::team, Shape::swaps>(worker, first, live_rows() * Shape::kv_heads, Shape::workers, run);
  worker.publish();
}
