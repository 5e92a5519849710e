// Attention in a step of one row, with fused q, k and v expressions. A unit is one query head, or else, over a long
// context, a bundle of heads against a part of the cache that they share.
//
// Earlier steps' keys and values arrive through the ring. Each task computes this step's key and value itself, and uses
// them from shared memory. The first head of a group also appends them to the cache.
#pragma once
#include "attention/warp_merge.cuh"
#include "kernel/columns.cuh"

// Shape gives what Cached needs, and:
//   head_dim
//   group            query heads to a KV head
//   bundle, splits   heads in a unit, and parts of the context; both 1 unless split
//   window           tokens that one sees, or 0 for all; and is_chunked, for reach_of()
//   appends          whether this op writes the cache, or only reads another layer's
//   has_sinks        each head has one more score, whose value is zero
//   tile_slabs       slabs in a tile of the ring
//   merge_dims       see WarpMerge
//   packet, packets  how a lane holds a head's columns (see Span)
template <class Shape>
struct OneRowAttention {
  static constexpr int HEAD_DIM = Shape::head_dim, DIMS = round_up(HEAD_DIM, 16);
  using Kv = Cached<Shape>;
  static constexpr int SLAB = Kv::SLAB_WORDS;
  static constexpr int BUNDLE = Shape::bundle, SPLITS = Shape::splits;
  using HeadSpan = Span<32, Shape::packet, Shape::packets, true>;
  static_assert(ROWS == 1 && BUNDLE <= 8);
  static_assert(HeadSpan::COLUMNS >= DIMS && Shape::tile_slabs * SLAB * sizeof(bf16) <= TILE_BYTES);

  struct Scratch {
    bf16 fresh[SLAB];  // this step's key and value
    bf16 queries[BUNDLE][DIMS + 8];
    float swap[WARPS][HeadSpan::COLUMNS];
    WarpMerge<Shape> merge;
  };

  Worker& worker;
  Scratch& scratch;
  CachePlace cache;
  AttentionSettings settings;
  Softmax<Shape> softmax;

  // Evaluates this step's key, or value, into scratch.fresh, and into the cache if this head appends.
  template <bool ARE_VALUES, class Expression>
  INLINE void keep(int head, Expression expression) {
    constexpr u32 START = ARE_VALUES ? Kv::value_index(0, 0) : 0;
    const Row& row = control.first_row;
    bf16* cached = Shape::appends && head % Shape::group == 0
                       ? cache.page_of<Shape>(worker.launch, row, head / Shape::group)
                       : nullptr;
    const HeadSpan span{0, head / Shape::group * HEAD_DIM, HEAD_DIM, scratch.swap[warp_id()]};
    const auto values = expression(span);
#pragma unroll
    for (int i = 0; i < HeadSpan::N; i += Shape::packet)
      if (int dim = span.offset(i); dim < DIMS) {
        auto put = [&](bf16* slab, u32 token) INLINED {
          Kv::template put<ARE_VALUES>(slab + START + Kv::key_index(token, dim), span, values, i, settings.scales);
        };
        put(scratch.fresh, 0);
        if (cached) put(cached, row.position % PAGE_TOKENS);
      }
  }

  // A warp evaluates each query, the key and the value. Only the context's first part needs the last two.
  template <class Query, class Key, class Value>
  INLINE void prepare(int head, int part, Query query, Key key, Value value) {
#pragma unroll 1
    for (int item = warp_id(); item < BUNDLE + (part ? 0 : 2); item += WARPS) {
      if (item < BUNDLE) {
        const HeadSpan span{0, (head + item) * HEAD_DIM, HEAD_DIM, scratch.swap[warp_id()]};
        const auto values = query(span);
#pragma unroll
        for (int i = 0; i < HeadSpan::N; i += Shape::packet)
          if (span.offset(i) < DIMS) store_packet(&scratch.queries[item][span.offset(i)], span.bf16_packet(values, i));
      } else if (item == BUNDLE) {
        keep<false>(head, key);
      } else {
        keep<true>(head, value);
      }
    }
    worker.wait();
    sync_workers();
  }

  // Slabs are dealt to the warps in turn, the fresh one last.
  template <class Rate>
  INLINE void attend(int part, Slabs slabs, Rate rate) {
    const int history = control.first_row.position, warp = warp_id();
    const int last = slabs.last, end = part ? last : last + Shape::tile_slabs;
    auto exponent = [&](float product) INLINED { return rate(product * settings.product_scale()) * LOG2_E; };
    softmax.begin(history, [&](int query, int dim)
                               INLINED { return *reinterpret_cast<const u32*>(&scratch.queries[query][dim]); });
#pragma unroll 1
    for (int first = slabs.first; first < end; first += Shape::tile_slabs) {
      const bool fresh = first >= last;
      const int own = first + u32(warp - first) % WARPS;
      const bf16* slab = scratch.fresh;
      if (!fresh) slab = reinterpret_cast<const bf16*>(worker.take_tile()) + (own - first) * SLAB;
      const int age = fresh ? 0 : history - own * SLAB_TOKENS;
      if (fresh ? warp == last % WARPS : own < min(first + Shape::tile_slabs, last))
        softmax.fold(slab, fresh ? 1 : age, age, exponent);
      if (!fresh) worker.free_tile();
    }
  }
};

template <class Shape, class Output, class Query, class Key, class Value, class Rate>
INLINE void attention(Worker& worker, CachePlace cache, AttentionSettings settings, Output output, Query query, Key key,
                      Value value, Rate rate) {
  using A = OneRowAttention<Shape>;
  A self{worker, worker.scratch<typename A::Scratch>(), cache, settings};
#pragma unroll 1
  for (int unit = worker.task().first, last = worker.task().last; unit < last; unit++) {
    const int head = unit / A::SPLITS * A::BUNDLE, part = unit % A::SPLITS, position = control.first_row.position;
    const bool sinks = Shape::has_sinks && !part;
    const float first_sink = sinks ? settings.sinks[head] : minus_infinity();  // loaded before the wait
    const Slabs slabs(position, position, Shape::window, Shape::tile_slabs, part, A::SPLITS);
    self.prepare(head, part, query, key, value);
    self.attend(part, slabs, rate);
    auto sink_of = [&](int own) INLINED { return A::BUNDLE > 1 && sinks ? settings.sinks[head + own] : first_sink; };
    self.scratch.merge.template run<(A::SPLITS > 1)>(
        self.softmax, sink_of, [&](int own, int dim, float result, float log_weight) INLINED {
          const int start = (unit * A::BUNDLE + own) * (A::HEAD_DIM + (A::SPLITS > 1));
          output.store(0, start + dim, result * settings.scales.value);
          if (A::SPLITS > 1 && dim == 0) output.store(0, start + A::HEAD_DIM, log_weight);
        });
  }
  worker.publish();
}
