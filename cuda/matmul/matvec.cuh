// A matmul of one row on tensor cores, between a fused input expression and a fused output expression.
#pragma once
#include "matmul/block_sums.cuh"
#include "kernel/columns.cuh"
#include "matmul/result.cuh"

// What the input expression gives for a span: the operand, and the terms of each mean over the row.
template <int N, int MEANS>
struct MatvecInput {
  Values<N> operand, terms[MEANS ? MEANS : 1];
};

template <int N, class... Terms>
INLINE MatvecInput<N, sizeof...(Terms)> matvec_input(const Values<N>& operand, const Terms&... terms) {
  return {operand, {terms...}};
}

// The means that an input expression needs before it can give its operand, such as a LayerNorm's. If the row does not
// fit in registers, the expression makes one sweep over it for each level of nested means.
template <int COUNT>
struct InnerMeans {
  float settled[COUNT ? COUNT : 1], sums[COUNT ? COUNT : 1];
  int next;  // in the order that the expression asks for them; a constant once inlined
};

template <class Base, int COUNT, bool SWEPT>
struct MatvecSpan : Base {
  InnerMeans<COUNT>& means;

  INLINE float mean(const Values<Base::N>& values) const {
    if constexpr (!SWEPT) return Base::mean(values);
    means.sums[means.next] += Base::thread_sum(values);
    return means.settled[means.next++];
  }
};

template <int COUNT, class Term>
INLINE float sum_in_pairs(Term term, int first = 0) {
  if constexpr (COUNT == 1) return term(first);
  else return sum_in_pairs<COUNT / 2>(term, first) + sum_in_pairs<COUNT - COUNT / 2>(term, first + COUNT / 2);
}

// Shape gives:
//   columns, k       the matrix is [columns, k]
//   band_blocks      blocks in a band, where band i multiplies input columns [i * k, (i + 1) * k); or 0 for no bands
//   panes            matrices interleaved in each block, such as a gate and its up projection
//   held             tiles that may be preloaded into registers while the input is awaited
//   means            means over the input row, which scale the result afterwards
//   inner_means      those that the input itself needs
//   sweeps           over the row to find them; 0 where the threads hold it whole
//   group            blocks that share one barrier and one pass of the output expression
//   panel            how much of K is staged in shared memory at once
//   packet, packets  how a thread holds input columns (see Span)
template <class Shape, class Format>
struct Matvec {
  using Weights = Slice<Format>;
  using Sums = BlockSums<Format>;
  static constexpr int PADDED_K = round_up(Shape::k, Weights::K), PANEL = Shape::panel, GROUP = Shape::group;
  static constexpr int PANES = Shape::panes, MEANS = Shape::means, BLOCK_COLUMNS = BLOCK_ROWS / PANES;
  static constexpr int TILE_K = WARPS * Weights::K;
  static constexpr int BLOCK_TILES = ceil_div(PADDED_K, TILE_K), HELD = smaller(Shape::held, RING_SLOTS);
  static constexpr bool ONE_PANEL = PADDED_K <= PANEL, BANDED = Shape::band_blocks > 0;
  static_assert(!BANDED || (ONE_PANEL && !HELD && !MEANS && !Shape::inner_means));
  using InputSpan = MatvecSpan<Span<WORKERS, Shape::packet, Shape::packets, Shape::k % Shape::packet == 0>,
                               Shape::inner_means, Shape::sweeps != 0>;
  using Result = MatmulResult<PANES, MEANS>;
  static_assert(ROWS == 1 && GROUP * BLOCK_COLUMNS <= WORKERS);
  static_assert((ONE_PANEL || (PANEL % TILE_K == 0 && !HELD)) && HELD <= GROUP * BLOCK_TILES);

  struct Scratch {
    bf16 staged[PANEL];
    float partial[2][WARPS][GROUP * BLOCK_ROWS];  // two, so that a group may start while the last is read
    float terms[MEANS ? MEANS : 1][WARPS], team_sums[WARPS];
  };

  Worker& worker;
  Scratch& scratch;
  float terms[MEANS ? MEANS : 1];
  InnerMeans<Shape::inner_means> inner;
  const u32 thread = thread_id() % WORKERS, lane = thread % 32, warp = thread / 32;
  int band_start = 0;  // among the input's columns

  INLINE InputSpan span_from(int first, int count) {
    inner.next = 0;
    return {{0, band_start + first, count, scratch.team_sums, thread}, inner};
  }

  template <class Input>
  INLINE void settle_inner_means(Input input) {
#pragma unroll 1
    for (int sweep = 0; sweep < Shape::sweeps; sweep++) {
#pragma unroll
      for (int m = 0; m < Shape::inner_means; m++) inner.sums[m] = 0.0f;
#pragma unroll 1
      for (int done = 0; done < Shape::k; done += InputSpan::COLUMNS) input(span_from(done, Shape::k - done));
#pragma unroll
      for (int m = 0; m < Shape::inner_means; m++)
        inner.settled[m] = span_from(0, 0).team_sum(inner.sums[m]) * (1.0f / Shape::k);
    }
  }

  // Evaluates the input for `length` columns from `start`, into bf16. Padding becomes zero.
  template <class Input>
  INLINE void stage(Input input, int start, int length) {
#pragma unroll 1
    for (int done = 0; done < length; done += InputSpan::COLUMNS) {
      const InputSpan span = span_from(start + done, min(length, Shape::k - start) - done);
      const auto given = input(span);
#pragma unroll
      for (int i = 0; i < InputSpan::N; i += Shape::packet) {
        Packet<u32, Shape::packet / 2> pairs;
#pragma unroll
        for (int j = 0; j < Shape::packet; j += 2)
          pairs.at[j / 2] = pack_bf16(span.masked(given.operand, i + j), span.masked(given.operand, i + j + 1));
        if (int at = done + span.offset(i); at < length)
          *reinterpret_cast<decltype(pairs)*>(&scratch.staged[at]) = pairs;
      }
#pragma unroll
      for (int m = 0; m < MEANS; m++) terms[m] += span.thread_sum(given.terms[m]);
    }
    sync_workers();
  }

  // An input that is already in bfloat16, and a whole number of packets long, is just copied.
  template <int STRIDE>
  INLINE void stage(Rows<bf16, STRIDE> input, int start, int length) {
    const InputSpan span = span_from(start, min(length, Shape::k - start));
    const uint4* from = reinterpret_cast<const uint4*>(input[0] + band_start + start + span.offset(0));
    uint4 packets[Shape::packets];  // each starts as UNWRITTEN if in range, and is reloaded until it is not
    static_assert(Shape::packet == 8 && InputSpan::COLUMNS >= PANEL);
#pragma unroll
    for (int p = 0; p < Shape::packets; p++) packets[p] = {-u32(span.holds(8 * p)), 0, 0, 0};
    worker.load_input([&]() INLINED {
      bool is_whole = true;
#pragma unroll
      for (int p = 0; p < Shape::packets; p++)
        if (!is_written(packets[p])) packets[p] = load_activation(from + p * WORKERS);
#pragma unroll
      for (int p = 0; p < Shape::packets; p++) is_whole &= is_written(packets[p]);
      return is_whole;
    });
#pragma unroll
    for (int p = 0; p < Shape::packets; p++)
      if (span.offset(8 * p) < length) *reinterpret_cast<uint4*>(&scratch.staged[span.offset(8 * p)]) = packets[p];
    sync_workers();
  }

  INLINE bool has_work(int k, int length) const { return PADDED_K % TILE_K == 0 || k + warp * Weights::K < length; }
  INLINE void add(Sums& sums, const Weights& weights, int k) const {
    sums.add(weights, &scratch.staged[k + warp * Weights::K], lane);
  }

  INLINE void finish(Sums& sums, int number, int block, bool accumulate) const {
    sums.finish(lane, [&](int column, float sum) INLINED {
      float& partial = scratch.partial[number % 2][warp][block * BLOCK_ROWS + column];
      partial = accumulate ? partial + sum : sum;
    });
    sums = {};
  }

  // Preloads the first HELD tiles into registers while the input is awaited, if they have landed. Only their mmas are
  // then left to do once it arrives. Any past the task's last tile hold garbage, and their sums are never read. Returns
  // how many tiles it has done.
  template <class Input>
  INLINE int stage_and_multiply_held(Input input, Sums& sums, int blocks) {
    const u32 count = min(HELD, blocks * BLOCK_TILES);
    const bool holds = worker.have_landed(count, lane);
    Weights held[HELD];
    u32 loaded = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      held[i].load(worker.tile_at(worker.ring.after(i < count ? i : 0)), warp, lane, worker.launch.weights);
      loaded |= held[i].loaded();
    }
    if (holds) worker.free_tiles(count, lane, loaded);
    stage(input, 0, PADDED_K);
    if (!holds) return 0;
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      if (has_work(i % BLOCK_TILES * TILE_K, PADDED_K)) add(sums, held[i], i % BLOCK_TILES * TILE_K);
      if ((i + 1) % BLOCK_TILES == 0) finish(sums, 0, i / BLOCK_TILES, false);
    }
    return HELD;
  }

  // The warps split each tile's K.
  template <class Input>
  INLINE void multiply_group(Input input, int blocks, int number) {
    const bool stages = !ONE_PANEL || BANDED || number == 0;
    if constexpr (Shape::sweeps != 0)
      if (number == 0) settle_inner_means(input);
#pragma unroll
    for (int m = 0; m < MEANS; m++) terms[m] = 0.0f;
#pragma unroll 1
    for (int start = 0; start < PADDED_K; start += PANEL) {
      const int length = min(PANEL, PADDED_K - start);
      if (!ONE_PANEL && (start || number)) sync_workers();  // the last panel has been used
      Sums sums;
      u32 done = 0;  // tiles
      if (stages) {
        if constexpr (HELD != 0) done = stage_and_multiply_held(input, sums, blocks);
        else stage(input, start, length);
#pragma unroll
        for (int m = 0; m < MEANS; m++) scratch.terms[m][warp] = warp_sum(terms[m]);
      }
#pragma unroll 1
      for (int block = done / BLOCK_TILES, k = done % BLOCK_TILES * TILE_K; block < blocks; block++, k = 0) {
#pragma unroll 1
        for (; k < length; k += TILE_K) {
          Weights weights;
          weights.load(worker.take_tile(), warp, lane, worker.launch.weights);
          if (has_work(k, length)) add(sums, weights, k);
          worker.free_tile(weights.loaded());
        }
        finish(sums, number, block, start > 0);
      }
    }
    sync_workers();
  }

  // Adds up the warps' shares, always in the same order.
  INLINE Result gather(int number, int column) const {
    Result result;
    const int at = column / BLOCK_COLUMNS * BLOCK_ROWS + column % BLOCK_COLUMNS;
#pragma unroll
    for (int pane = 0; pane < PANES; pane++)
      result.dot[pane].at[0] =
          sum_in_pairs<WARPS>([&](int i) INLINED { return scratch.partial[number % 2][i][at + pane * BLOCK_COLUMNS]; });
#pragma unroll
    for (int m = 0; m < MEANS; m++)
      result.mean[m] = sum_in_pairs<WARPS>([&](int i) INLINED { return scratch.terms[m][i]; }) * (1.0f / Shape::k);
    return result;
  }

  // `output(span, multiply)` first loads what it needs besides the matmul, then calls multiply(), so
  // that those loads are under way while the tensor cores work.
  template <class Input, class Output>
  INLINE void run(Input input, Output output) {
    const int first = worker.task().first, last = worker.task().last;
    const int row = thread / (GROUP * BLOCK_COLUMNS), column = thread % (GROUP * BLOCK_COLUMNS);
#pragma unroll 1
    for (int block = first, number = 0, stop = last; block < last;
         block = BANDED ? min(block + GROUP, stop) : block + GROUP, number++) {
      if constexpr (BANDED) {
        const int band = block / Shape::band_blocks;
        band_start = band * Shape::k, stop = min(last, (band + 1) * Shape::band_blocks);
      }
      const int end = row == 0 ? min(stop * BLOCK_COLUMNS, Shape::columns) : 0;
      const int own = block * BLOCK_COLUMNS + column;
      const bool active = own < end;
      output(Span<1, 1, 1>{0, own, active, nullptr, 0}, [&]() INLINED {
        multiply_group(input, min(GROUP, stop - block), number);
        return active ? gather(number, column) : Result{};
      });
    }
  }
};

// For an expert, the loader sends the chosen one's matrix, and the workers need not know which.
template <class Shape, class Format, class Input, class Output>
INLINE void matvec(Worker& worker, Input input, Output output) {
  using M = Matvec<Shape, Format>;
  M{worker, worker.scratch<typename M::Scratch>()}.run(input, output);
  worker.publish();
}
