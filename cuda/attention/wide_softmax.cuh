// The inner loop of attention for wide heads. No warp has registers for a whole head, so the warps split its dims, and
// all of them work on each slab. They add up their partial scores through shared memory.
#pragma once
#include "attention/wide_head.cuh"

// A slab to take from the ring of weights, or from the ring of inputs, or a fresh one with only this step's token.
struct WideSlab {
  int first_token, end;  // its slots from the token `end` on hold anything; 0 for no slab
  bool is_input, is_fresh;
};

// The QUERIES are mma's columns: heads of one row, or (row, head) pairs of a prompt.
template <class Shape, int QUERIES>
struct WideSoftmax {
  using Kv = Cached<Shape>;
  static constexpr int OCTETS = ceil_div(QUERIES, 8), VALUE_DIM = Shape::value_dim;
  static constexpr int KEY_STEPS = WideHead<Shape>::KEY_DIMS / 16, VALUE_STEPS = ceil_div(VALUE_DIM, 16);
  static constexpr int OWN_KEY_STEPS = ceil_div(KEY_STEPS, WARPS), OWN_VALUE_STEPS = ceil_div(VALUE_STEPS, WARPS);
  static constexpr int WEIGHERS = OCTETS * 64;  // threads, each with two of one query's scores
  // Slabs between two barriers. With many rows, the scratch for a second would cost a slot of the rings.
  static constexpr int SLABS = ROWS == 1 ? 2 : 1;
  static_assert(WEIGHERS <= WORKERS);

  struct Scratch {
    union {
      float4 products[SLABS][WARPS][OCTETS * 4][8];              // [pair of queries][token]: each query, 8 tokens apart
      float results[smaller(QUERIES, 8)][VALUE_STEPS * 16 + 4];  // the padding spreads them over the banks
    };
    alignas(8) bf16 weights[SLABS][OCTETS * 8][SLAB_TOKENS];  // as a B operand
    alignas(8) float rescale[OCTETS * 8];
    float share[OCTETS * 8], log_weight[OCTETS * 8];
  };

  Worker& worker;
  Scratch& scratch;
  const bf16* fresh = nullptr;
  const u32 thread = thread_id(), warp = uniform(thread / 32), lane = thread % 32;
  u32 queries[OWN_KEY_STEPS][OCTETS][2];
  float sums[OWN_VALUE_STEPS][OCTETS][4];  // [dim, query]
  int position;                            // these three are of weighed_query()
  float top, total;

  // A warp has every eighth step of 16 dims.
  template <int STEPS>
  INLINE bool has_step(int own) const {
    return (own + 1) * WARPS <= STEPS || own * WARPS + warp < STEPS;
  }
  INLINE u32 first_dim(int own) const { return (own * WARPS + warp) * 16; }

  // The scores that a thread turns into softmax weights: this query's, for this token and the one eight later. The
  // swizzle keeps both the stores of products and their loads free of bank conflicts.
  INLINE u32 weighed_query() const { return thread / 16 * 2 + thread % 2; }
  INLINE u32 weighed_token() const { return thread % 16 / 2 ^ thread / 16 % 4 * 2; }

  // `pair_of(query, dim)` gives two adjacent dims in bfloat16. Columns past the last query repeat it.
  template <class PairOf, class PositionOf>
  INLINE void begin(PairOf pair_of, PositionOf position_of) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      const int query = min(octet * 8 + lane / 4, QUERIES - 1);
#pragma unroll
      for (int s = 0; s < OWN_KEY_STEPS; s++)
#pragma unroll
        for (int half = 0; half < 2; half++)
          queries[s][octet][half] = has_step<KEY_STEPS>(s) ? pair_of(query, first_dim(s) + half * 8 + lane % 4 * 2) : 0;
#pragma unroll
      for (int i = 0; i < OWN_VALUE_STEPS * 4; i++) sums[i / 4][octet][i % 4] = 0.0f;
    }
    position = position_of(min(weighed_query(), QUERIES - 1)), top = minus_infinity(), total = 0.0f;
  }

  template <class ExponentOf>
  INLINE void weigh(const WideSlab (&slabs)[SLABS], ExponentOf exponent_of) {
    const int token = weighed_token();
    float scores[SLABS][2], best = top;
#pragma unroll
    for (int s = 0; s < SLABS; s++) {
      float2 product = {};
#pragma unroll
      for (int own = 0; own < WARPS; own++) {
        const float2 term = reinterpret_cast<const float2*>(scratch.products[s][own])[thread];
        product.x += term.x, product.y += term.y;
      }
      auto sees = [&](int own) INLINED {
        return own < slabs[s].end && own <= position && (!Shape::window || position - own < reach_of<Shape>(position));
      };
      scores[s][0] = sees(slabs[s].first_token + token) ? exponent_of(product.x) : minus_infinity();
      scores[s][1] = sees(slabs[s].first_token + token + 8) ? exponent_of(product.y) : minus_infinity();
      best = fmaxf(best, fmaxf(scores[s][0], scores[s][1]));
    }
#pragma unroll
    for (int distance = 2; distance < 16; distance *= 2) best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, distance));
    const float base = best == minus_infinity() ? 0.0f : best, rescale = fast_exp2(top - base);
    top = best, total *= rescale;
#pragma unroll
    for (int i = 0; i < 2 * SLABS; i++) {
      const float weight = fast_exp2(scores[i / 2][i % 2] - base);
      total += weight;
      assign(scratch.weights[i / 2][weighed_query()][token / 2 * 4 + i % 2 * 2 + token % 2], weight);
    }
    scratch.rescale[weighed_query()] = rescale;
  }

  // Leaves a warp's products of a slab in the scratch, and its part of the values in registers. The slab comes as its
  // two runs of eight tokens. Returns a word of every load; see Worker::free_tiles.
  INLINE u32 read_slab(int number, const bf16* low, const bf16* high, uint4 (&values)[OWN_VALUE_STEPS]) {
    const u32 matrix = lane / 8, pair = lane % 4;
    const bf16* keys = (matrix % 2 ? high : low) + Kv::key_index(lane % 8, first_dim(0) + matrix / 2 * 8);
    const bf16* own_values = (matrix / 2 ? high : low) + Kv::value_index(lane % 8, first_dim(0) + matrix % 2 * 8);
    float products[OCTETS][4] = {};
    u32 loaded = 0;
#pragma unroll
    for (int s = 0; s < OWN_KEY_STEPS; s++)
      if (has_step<KEY_STEPS>(s)) {
        const uint4 words = load_matrices(keys + Kv::key_index(0, s * WARPS * 16)), own = Kv::keys(words);
        loaded |= words.x;
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++)
          mma(products[octet], own, queries[s][octet][0], queries[s][octet][1]);
      }
#pragma unroll
    for (int s = 0; s < OWN_VALUE_STEPS; s++)
      if (has_step<VALUE_STEPS>(s))
        values[s] = load_transposed_matrices(own_values + Kv::key_index(0, s * WARPS * 16)), loaded |= values[s].x;
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      const float* own = products[octet];
      scratch.products[number][warp][octet * 4 + pair][lane / 4 ^ pair * 2] = {own[0], own[2], own[1], own[3]};
    }
    return loaded;
  }

  INLINE void take_slab(int number, const WideSlab& slab, uint4 (&values)[OWN_VALUE_STEPS]) {
    constexpr u32 TILES = tiles_of_a_slab(Kv::SLAB_WORDS * sizeof(bf16));
    const bool is_input = ROWS > 1 && slab.is_input;
    auto take = [&](u32 later) INLINED {
      if (is_input) return reinterpret_cast<const bf16*>(worker.take_input(worker.inputs.after(later)));
      const auto at = worker.ring.after(later);
      worker.await_tile(control.weights.full[at.slot], at.parity);
      return reinterpret_cast<const bf16*>(worker.tile_at(at));
    };
    const bf16 *low = fresh, *high = fresh;
    if (!slab.is_fresh) low = take(0), high = TILES > 1 ? take(1) : low + Kv::key_index(8, 0);
    __syncwarp();
    const u32 loaded = read_slab(number, low, high, values);
#pragma unroll
    for (u32 tile = 0; tile < TILES; tile++)
      if (is_input) worker.free_input(loaded);
      else if (!slab.is_fresh) worker.free_tile(loaded);
  }

  // `exponent_of` turns q . k into a score in base 2. A slab after the first may be absent, and is then not taken.
  template <class ExponentOf>
  INLINE void fold(const WideSlab (&slabs)[SLABS], ExponentOf exponent_of) {
    const u32 pair = lane % 4;
    uint4 values[SLABS][OWN_VALUE_STEPS] = {};
#pragma unroll
    for (int s = 0; s < SLABS; s++)
      if (s == 0 || slabs[s].end) take_slab(s, slabs[s], values[s]);
    sync_workers();
    if (WEIGHERS == WORKERS || warp < WEIGHERS / 32) weigh(slabs, exponent_of);
#pragma unroll
    for (int s = 0; s < SLABS; s++) {
      const int first = slabs[s].first_token + pair * 2, end = slabs[s].end;
      const u32 low_mask = token_pair_mask(first, end), high_mask = token_pair_mask(first + 8, end);
#pragma unroll
      for (uint4& own : values[s]) {
        own = Kv::values(own);
        if (Kv::HOLDS_NAN) own.x &= low_mask, own.y &= low_mask, own.z &= high_mask, own.w &= high_mask;
      }
    }
    sync_workers();
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      const float2 rescale = reinterpret_cast<const float2*>(scratch.rescale)[octet * 4 + pair];
#pragma unroll
      for (int i = 0; i < OWN_VALUE_STEPS * 4; i++) sums[i / 4][octet][i % 4] *= i % 2 ? rescale.y : rescale.x;
#pragma unroll
      for (int s = 0; s < SLABS; s++) {
        const uint2 weights = reinterpret_cast<const uint2*>(scratch.weights[s][octet * 8])[lane];
#pragma unroll
        for (int step = 0; step < OWN_VALUE_STEPS; step++)
          mma(sums[step][octet], values[s][step], weights.x, weights.y);
      }
    }
  }

  // Calls write(query, dim, result, log2 of the softmax denominator) on some thread, for each dim of the first `count`
  // queries. `sink_of(query)` is the attention sink's score in base 2.
  template <class Sink, class Write>
  INLINE void finish(int count, float value_scale, Sink sink_of, Write write) {
    if (WEIGHERS == WORKERS || warp < WEIGHERS / 32) {
#pragma unroll
      for (int distance = 2; distance < 16; distance *= 2) total += __shfl_xor_sync(ALL_LANES, total, distance);
      const float sink = Shape::has_sinks ? sink_of(min(weighed_query(), QUERIES - 1)) : minus_infinity();
      const float best = fmaxf(top, sink), own = fast_exp2(top - best), sum = total * own + fast_exp2(sink - best);
      const bool is_empty = best == minus_infinity();  // as a part of a split context may be
      scratch.share[weighed_query()] = is_empty ? 0.0f : __fdividef(own * value_scale, sum);
      scratch.log_weight[weighed_query()] = is_empty ? best : best + __log2f(sum);
    }
#pragma unroll 1
    for (int first = 0; first < count; first += 8) {
      if (first) sync_workers();  // the last eight have been read
#pragma unroll
      for (int i = 0; i < OWN_VALUE_STEPS * 4; i++) {
        if (const int query = lane % 4 * 2 + i % 2; has_step<VALUE_STEPS>(i / 4) && query < QUERIES)
          scratch.results[query][first_dim(i / 4) + i / 2 % 2 * 8 + lane / 4] = sums[i / 4][0][i % 4];
#pragma unroll
        for (int octet = 1; octet < OCTETS; octet++) sums[i / 4][octet - 1][i % 4] = sums[i / 4][octet][i % 4];
      }
      sync_workers();
      constexpr u32 TEAM = QUERIES > 1 ? WORKERS / 8 : WORKERS;  // for a query
      if (const u32 own = thread / TEAM, query = first + own; query < count) {
        const float share = scratch.share[query], log_weight = scratch.log_weight[query];
#pragma unroll 4
        for (u32 dim = thread % TEAM; dim < VALUE_DIM; dim += TEAM)
          write(query, dim, scratch.results[own][dim] * share, log_weight);
      }
    }
  }
};
