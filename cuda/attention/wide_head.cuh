// The columns of a wide head. Its queries and keys have one or two parts, such as MLA's latent and its rotary dims.
// Each part has its own expression, and is padded to a multiple of 16 dims.
#pragma once
#include "attention/cache.cuh"
#include "kernel/columns.cuh"

// Stands in for an absent second part or value.
struct NoExpression {};

// Shape gives what Cached needs, first_dim, second_dim and value_dim, and swap_columns: of a warp's scratch.
template <class Shape>
struct WideHead {
  using Kv = Cached<Shape>;
  static constexpr int FIRST_DIMS = round_up(Shape::first_dim, 16);
  static constexpr int KEY_DIMS = FIRST_DIMS + round_up(Shape::second_dim, 16);

  // A warp evaluates a part of DIM columns, and calls put(span, numbers, i, dim) for each packet that a lane holds.
  template <int DIM, class Expression, class Put>
  INLINE static void each_packet(Expression expression, int row, int head, float* swap, Put put) {
    constexpr int DIMS = round_up(DIM, 16), EACH = ceil_div(DIMS, 32);
    constexpr int PACKET = DIM % 4 == 0 && EACH >= 4 ? 4 : DIM % 2 == 0 && EACH >= 2 ? 2 : 1;
    const Span<32, PACKET, ceil_div(EACH, PACKET), true> span{row, head * DIM, DIM, swap};
    const auto numbers = expression(span);
#pragma unroll
    for (int i = 0; i < span.N; i += PACKET)
      if (span.offset(i) < DIMS) put(span, numbers, i, span.offset(i));
  }

  template <int DIM, class Put>
  INLINE static void each_packet(NoExpression, int, int, float*, Put) {}

  // Evaluates and stores one of the KEPT things that a token caches: `which` counts the key's parts, and then the
  // value. `to(put)` calls put(slab, token) for each destination.
  template <class Key, class SecondKey, class Value, class To>
  INLINE static void keep(int which, Key key, SecondKey second_key, Value value, int row, int kv_head, float* swap,
                          CacheScales scales, To to) {
    auto put_keys = [&](int start) INLINED {
      return [&, start](const auto& span, const auto& numbers, int i, int dim) INLINED {
        to([&](bf16* slab, u32 token) INLINED {
          Kv::template put<false>(slab + Kv::key_index(token, start + dim), span, numbers, i, scales);
        });
      };
    };
    auto put_values = [&](const auto& span, const auto& numbers, int i, int dim) INLINED {
      to([&](bf16* slab, u32 token)
             INLINED { Kv::template put<true>(slab + Kv::value_index(token, dim), span, numbers, i, scales); });
    };
    if (which == 0) each_packet<Shape::first_dim>(key, row, kv_head, swap, put_keys(0));
    else if (Shape::second_dim && which == 1)
      each_packet<Shape::second_dim>(second_key, row, kv_head, swap, put_keys(FIRST_DIMS));
    else each_packet<Shape::value_dim>(value, row, kv_head, swap, put_values);
  }

  static constexpr int PARTS = Shape::second_dim ? 2 : 1, KEPT = PARTS + Shape::has_own_values;
};
