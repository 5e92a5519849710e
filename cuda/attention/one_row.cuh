// Causal attention on tensor cores, with fused q, k and v expressions. A unit is one query head of every row, or
// else, over a long context, a bundle of one row's heads against a part of the cache that they share.
// In a batch, lanes take each row's bundles in turn.
//
// Earlier steps' keys and values arrive through the ring. This step's never leave the SM on their way
// to the scores: each task works them out itself, and the first head of a group appends them to the cache.
#pragma once
#include "attention/softmax.cuh"
#include "kernel/columns.cuh"

struct AttentionSettings {
  u64 cache_bytes;  // from the start of a page
  float scale;
  const float* sinks;
};

// The slab of the cache that holds a row's own token.
INLINE bf16* slab_of_row(const Launch& launch, u64 cache_bytes, int dims, int row, int kv_head) {
  const u32 position = position_of(row), slab = (kv_head * PAGE_TOKENS + position % PAGE_TOKENS) / SLAB_TOKENS;
  char* page = launch.kv + page_table_of(launch, row)[position / PAGE_TOKENS] * PAGE_BYTES;
  return reinterpret_cast<bf16*>(page + cache_bytes) + slab * 2 * SLAB_TOKENS * dims;
}

// Shape gives:
//   heads, lanes     query heads; and in a batch, the units
//   head_dim
//   group            query heads to a KV head
//   bundle, splits   heads in a unit, and parts of the context; both 1 unless split
//   window           tokens that one sees, or 0 for all
//   has_sinks        each head has one more score, whose value is zero
//   tile_slabs       slabs in a tile of the ring
//   merge_dims       dims whose sums the warps merge in one pass
//   packet, packets  how a lane holds a head's columns (see Span)
template <class Shape>
struct Attention {
  static constexpr int HEAD_DIM = Shape::head_dim, DIMS = round_up(HEAD_DIM, 16), MERGE_DIMS = Shape::merge_dims;
  static constexpr int SLAB = 2 * SLAB_TOKENS * DIMS;  // elements
  static constexpr int BUNDLE = Shape::bundle, SPLITS = Shape::splits, OWN_ROWS = BATCHED ? 1 : ROWS;
  static constexpr int QUERIES = OWN_ROWS * BUNDLE;
  using HeadSpan = Span<32, Shape::packet, Shape::packets, true>;
  static_assert(QUERIES <= 8 && (OWN_ROWS == 1 || SPLITS * BUNDLE == 1));
  static_assert(HeadSpan::COLUMNS >= DIMS && Shape::tile_slabs * SLAB * sizeof(bf16) <= TILE_BYTES);

  struct Scratch {
    bf16 fresh[SLAB];  // this step's keys and values
    bf16 queries[QUERIES][DIMS + 8];
    float swap[WARPS][HeadSpan::COLUMNS];
    float top[WARPS][QUERIES], total[WARPS][QUERIES], sums[WARPS][QUERIES][MERGE_DIMS + 4];  // spread over the banks
  };

  Worker& worker;
  Scratch& scratch;
  AttentionSettings settings;
  int first_row;  // of its sequence
  Softmax<DIMS, Shape::window, QUERIES> softmax;

  template <class Expression, class Index>
  INLINE void keep(int head, int row, Expression expression, Index index) {
    const bool appends = head % Shape::group == 0 && row < live_rows();
    bf16* cached = appends ? slab_of_row(worker.launch, settings.cache_bytes, DIMS, row, head / Shape::group) : nullptr;
    const HeadSpan span{row, head / Shape::group * HEAD_DIM, HEAD_DIM, scratch.swap[warp_id()]};
    const auto values = expression(span);
    const u32 slot = position_of(row) % SLAB_TOKENS;
#pragma unroll
    for (int i = 0; i < HeadSpan::N; i++)
      if (int dim = span.offset(i); dim < DIMS) {
        assign(scratch.fresh[index(row - first_row, dim)], span.masked(values, i));
        if (cached) assign(cached[index(slot, dim)], span.masked(values, i));
      }
  }

  // A warp for each query, and for each row's key and value, which only the first part takes.
  template <class Query, class Key, class Value>
  INLINE void prepare(int head, int part, Query query, Key key, Value value) {
#pragma unroll 1
    for (int job = warp_id(); job < QUERIES + (part ? 0 : 2 * OWN_ROWS); job += WARPS) {
      const int row = first_row + job % OWN_ROWS;
      if (job < QUERIES) {
        const HeadSpan span{row, (head + job / OWN_ROWS) * HEAD_DIM, HEAD_DIM, scratch.swap[warp_id()]};
        const auto values = query(span);
#pragma unroll
        for (int i = 0; i < HeadSpan::N; i++)
          if (span.offset(i) < DIMS) assign(scratch.queries[job][span.offset(i)], span.masked(values, i));
      } else if (job < QUERIES + OWN_ROWS) {
        keep(head, row, key, [](u32 token, u32 dim) { return key_index(token, dim); });
      } else {
        keep(head, row, value, [](u32 token, u32 dim) { return value_index(token, dim, DIMS); });
      }
    }
    worker.wait();
    sync_workers();
  }

  // Slabs are dealt to the warps in turn, the fresh one last.
  template <class Rate>
  INLINE void attend(int part, Slabs slabs, Rate rate) {
    const int history = position_of(first_row), warp = warp_id();
    const int last = slabs.last, end = part ? last : last + Shape::tile_slabs;
    auto exponent = [&](float product) INLINED { return rate(product * settings.scale) * LOG2_E; };
    softmax.begin(scratch.queries);
#pragma unroll 1
    for (int first = slabs.first; first < end; first += Shape::tile_slabs) {
      const bool fresh = first >= last;
      const int own = first + u32(warp - first) % WARPS;
      const uint4* slab = reinterpret_cast<const uint4*>(scratch.fresh);
      if (!fresh) slab = worker.take_tile() + (own - first) * (SLAB / 8);
      const int age = fresh ? 0 : history - own * SLAB_TOKENS;
      if (fresh ? warp == last % WARPS : own < min(first + Shape::tile_slabs, last))
        softmax.fold(slab, fresh ? min(live_rows(), OWN_ROWS) : age, age, exponent);
      if (!fresh) worker.free_tile();
    }
  }

  // Joins the warps' sums for one dim of one query.
  template <class Output>
  INLINE void write(Output output, int unit, int query, int start, int dim, float sink) const {
    float best = sink, total = 0.0f, sum = 0.0f;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) best = fmaxf(best, scratch.top[warp][query]);
    const bool is_empty = SPLITS > 1 && best == minus_infinity();  // a part may have no tokens
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
      const float weight = fast_exp2(scratch.top[warp][query] - best);
      total += weight * scratch.total[warp][query], sum += weight * scratch.sums[warp][query][dim];
    }
    if (Shape::has_sinks) total += fast_exp2(sink - best);
    if constexpr (SPLITS == 1) {
      const int head = unit * BUNDLE + query / OWN_ROWS;
      output.store(first_row + query % OWN_ROWS, head * HEAD_DIM + start + dim, __fdividef(sum, total));
    } else {
      const int part = (unit * BUNDLE + query) * (HEAD_DIM + 1);
      output.store(0, part + start + dim, is_empty ? 0.0f : __fdividef(sum, total));
      if (start + dim == 0) output.store(0, part + HEAD_DIM, is_empty ? best : best + __log2f(total));
    }
  }

  template <class Output, class Sink>
  INLINE void merge(int unit, Output output, Sink sink_of) {
    const int lane = lane_id(), warp = warp_id(), pair = lane % 4 * 2;
#pragma unroll
    for (int c = 0; c < softmax.COLUMNS; c++) {
      const float total = softmax.whole_total(c);
      if (lane < 4 && pair + c < QUERIES) scratch.top[warp][pair + c] = softmax.top[c], scratch.total[warp][pair + c] = total;
    }
#pragma unroll
    for (int start = 0; start < DIMS; start += MERGE_DIMS) {
      if (start) sync_workers();  // the last pass has been read
#pragma unroll
      for (int dim = start; dim < smaller(start + MERGE_DIMS, DIMS); dim += 16)
#pragma unroll
        for (int i = 0; i < 4; i++)
          if (int query = pair + i % 2; query < QUERIES)
            scratch.sums[warp][query][dim - start + i / 2 * 8 + lane / 4] = softmax.sums[dim / 16][i];
      sync_workers();
#pragma unroll 1
      for (int i = thread_id(); i < QUERIES * MERGE_DIMS; i += WORKERS)
        if (int query = i / MERGE_DIMS, dim = i % MERGE_DIMS; start + dim < HEAD_DIM)
          write(output, unit, query, start, dim, sink_of(query) * LOG2_E);
    }
  }
};

template <class Shape, class Output, class Query, class Key, class Value, class Rate>
INLINE void attention(Worker& worker, AttentionSettings settings, Output output, Query query, Key key, Value value, Rate rate) {
  using A = Attention<Shape>;
  A self{worker, worker.scratch<typename A::Scratch>(), settings};
  auto run = [&](int unit) INLINED {
    const int head = unit / A::SPLITS * A::BUNDLE, part = unit % A::SPLITS;
    const bool sinks = Shape::has_sinks && !part;
    const float first_sink = sinks ? settings.sinks[head] : minus_infinity();  // asked for before the wait
    const Slabs slabs(position_of(self.first_row), Shape::window, Shape::tile_slabs, part, A::SPLITS);
    self.prepare(head, part, query, key, value);
    self.attend(part, slabs, rate);
    self.merge(unit, output, [&](int own) INLINED { return A::BUNDLE > 1 && sinks ? settings.sinks[head + own] : first_sink; });
  };
  if constexpr (BATCHED) {
    constexpr int BUNDLES = Shape::heads / A::BUNDLE;
    worker.each_uneven_job(CLAIMS_ATTENTION, Shape::lanes, live_rows() * BUNDLES, [&](int job) INLINED { self.first_row = job / BUNDLES, run(job % BUNDLES); });
  } else {
#pragma unroll 1
    for (int unit = worker.task().first, last = worker.task().last; unit < last; unit++) run(unit);
  }
  worker.publish();
}
