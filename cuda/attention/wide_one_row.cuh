// Attention of wide heads in a step of one row. Its units and its Shape are those of attention/one_row.cuh.
#pragma once
#include "attention/wide_softmax.cuh"

template <class Shape, class Output, class Query, class SecondQuery, class Key, class SecondKey, class Value,
          class Rate>
INLINE void wide_attention(Worker& worker, CachePlace cache, AttentionSettings settings, Output output, Query query,
                           SecondQuery second_query, Key key, SecondKey second_key, Value value, Rate rate) {
  using Head = WideHead<Shape>;
  using Sums = WideSoftmax<Shape, Shape::bundle>;
  constexpr int BUNDLE = Shape::bundle, SPLITS = Shape::splits, QUERY_ITEMS = BUNDLE * Head::PARTS;
  static_assert(ROWS == 1);
  struct Scratch {
    bf16 fresh[8 * Shape::token_words];  // this step's key and value, as the first of eight tokens
    union {
      struct {
        bf16 queries[BUNDLE][Head::KEY_DIMS + 8];
        float swap[WARPS][Shape::swap_columns];
      };
      typename Sums::Scratch sums;
    };
  };
  Scratch& scratch = worker.scratch<Scratch>();
  const Row& row = control.first_row;

  // A warp evaluates each part of each query, and of the key and value. Only the context's first part needs the latter.
  auto prepare = [&](int head, int part) INLINED {
    float* swap = scratch.swap[warp_id()];
    const int kv_head = head / Shape::group;
#pragma unroll 1
    for (int item = warp_id(); item < QUERY_ITEMS + (part ? 0 : Head::KEPT); item += WARPS) {
      auto put_queries = [&](int start) INLINED {
        return [&, start](const auto& span, const auto& numbers, int i, int dim) INLINED {
          store_packet(&scratch.queries[item % BUNDLE][start + dim], span.bf16_packet(numbers, i));
        };
      };
      if (item < BUNDLE) {
        Head::template each_packet<Shape::first_dim>(query, 0, head + item, swap, put_queries(0));
      } else if (item < QUERY_ITEMS) {
        Head::template each_packet<Shape::second_dim>(second_query, 0, head + item - BUNDLE, swap,
                                                      put_queries(Head::FIRST_DIMS));
      } else {
        bf16* cached =
            Shape::appends && head % Shape::group == 0 ? cache.page_of<Shape>(worker.launch, row, kv_head) : nullptr;
        Head::keep(item - QUERY_ITEMS, key, second_key, value, 0, kv_head, swap, settings.scales,
                   [&](auto put) INLINED {
                     put(scratch.fresh, 0);
                     if (cached) put(cached, row.position % PAGE_TOKENS);
                   });
      }
    }
    worker.wait();
    sync_workers();
  };

#pragma unroll 1
  for (int first = worker.task().first, last = worker.task().last, unit = first; unit < last; unit++) {
    const int head = unit / SPLITS * BUNDLE, part = unit % SPLITS, position = row.position;
    const Slabs slabs(position, position, Shape::window, 1, part, SPLITS);
    if (unit > first) sync_workers();  // the last unit's results have been read
    prepare(head, part);
    Sums sums{worker, scratch.sums, scratch.fresh};
    sums.begin([&](int own, int dim) INLINED { return *reinterpret_cast<const u32*>(&scratch.queries[own][dim]); },
               [&](int) INLINED { return position; });
    sync_workers();  // the products take the queries' place
    const int last_slab = slabs.last, end = last_slab + !part;
    // Every member is given: in `c ? T{a, b} : T{a}`, NVRTC 13.0 leaves the missing one undefined, not zero.
    auto slab_at = [&](int slab) INLINED {
      const bool is_fresh = slab == last_slab;
      return WideSlab{is_fresh ? position : slab * SLAB_TOKENS, slab < end ? position + is_fresh : 0, false, is_fresh};
    };
#pragma unroll 1
    for (int slab = slabs.first; slab < end; slab += Sums::SLABS)
      sums.fold({slab_at(slab), slab_at(slab + 1)},
                [&](float product) INLINED { return rate(product * settings.product_scale()) * LOG2_E; });
    auto sink_of = [&](int own) INLINED { return part ? minus_infinity() : settings.sinks[head + own] * LOG2_E; };
    sums.finish(BUNDLE, settings.scales.value, sink_of, [&](int own, int dim, float result, float log_weight) INLINED {
      const int start = (unit * BUNDLE + own) * (Shape::value_dim + (SPLITS > 1));
      output.store(0, start + dim, result);
      if (SPLITS > 1 && dim == 0) output.store(0, start + Shape::value_dim, log_weight);
    });
  }
  worker.publish();
}
