// A matrix product on tensor cores, between a fused input expression and a fused output expression.
#pragma once
#include "span.cuh"

// What the input expression gives for a span: the operand, and the terms of each mean over the row.
template <int N, int MEANS>
struct ProductInput {
  Values<N> operand, terms[MEANS ? MEANS : 1];
};

template <int N, class... Terms>
INLINE ProductInput<N, sizeof...(Terms)> product_input(const Values<N>& operand, const Terms&... terms) {
  return {operand, {terms...}};
}

// What the output expression gets for N columns of one row.
template <int PANES, int MEANS, int N = 1>
struct ProductResult {
  Values<N> dot[PANES];
  float mean[MEANS ? MEANS : 1];
};

// The means that an input expression needs before it can give its operand. Where a row is too long to hold,
// the expression is swept over it once for each level of them, and each sweep settles the next level.
template <int COUNT>
struct InnerMeans {
  float settled[COUNT ? COUNT : 1], sums[COUNT ? COUNT : 1];
  int next;  // in the order that the expression asks for them; a constant once inlined
};

template <class Base, int COUNT, bool SWEPT>
struct ProductSpan : Base {
  InnerMeans<COUNT>& means;

  INLINE float mean(const Values<Base::N>& values) const {
    if constexpr (!SWEPT) return Base::mean(values);
    means.sums[means.next] += Base::thread_sum(values);
    return means.settled[means.next++];
  }
};

// Shape gives:
//   columns, depth   the matrix is [columns, depth]
//   panes            matrices interleaved in each block, such as a gate and its up projection
//   means            means over the input row, which scale the result afterwards
//   inner_means      those that the input itself needs
//   sweeps           over the row to find them; 0 where the threads hold it whole
//   group            blocks that share one barrier and one pass of the output expression
//   panel            depth staged in shared memory at once
//   packet, packets  how a thread holds input columns (see Span)
template <class Shape>
struct Product {
  static constexpr int DEPTH = round_up(Shape::depth, WARP_DEPTH), PANEL = Shape::panel, GROUP = Shape::group;
  static constexpr int PANES = Shape::panes, MEANS = Shape::means, BLOCK_COLUMNS = BLOCK_ROWS / PANES;
  static constexpr int TEAM = WORKERS / ROWS, TILE_DEPTH = WARPS * WARP_DEPTH;
  static constexpr bool ONE_PANEL = DEPTH <= PANEL;
  using InputSpan = ProductSpan<Span<TEAM, Shape::packet, Shape::packets>, Shape::inner_means, Shape::sweeps != 0>;
  using Result = ProductResult<PANES, MEANS>;
  static_assert(ROWS <= 8 && TEAM % 32 == 0 && GROUP * BLOCK_COLUMNS * ROWS <= WORKERS);
  static_assert(ONE_PANEL || PANEL % TILE_DEPTH == 0);

  struct Scratch {
    bf16 staged[ROWS][PANEL + 8];  // the padding spreads rows over the banks
    float partial[2][WARPS][ROWS][GROUP * BLOCK_ROWS];  // two, so that a group may start while the last is read
    float terms[MEANS ? MEANS : 1][WARPS], team_sums[WARPS];
  };

  Worker& worker;
  Scratch& scratch;
  float terms[MEANS ? MEANS : 1];
  InnerMeans<Shape::inner_means> inner;

  INLINE InputSpan span_from(int first, int count) {
    inner.next = 0;
    return {{int(thread_id() % WORKERS / TEAM), first, count, scratch.team_sums}, inner};
  }

  template <class Input>
  INLINE void settle_inner_means(Input input) {
#pragma unroll 1
    for (int sweep = 0; sweep < Shape::sweeps; sweep++) {
#pragma unroll
      for (int m = 0; m < Shape::inner_means; m++) inner.sums[m] = 0.0f;
#pragma unroll 1
      for (int done = 0; done < Shape::depth; done += InputSpan::COLUMNS) input(span_from(done, Shape::depth - done));
#pragma unroll
      for (int m = 0; m < Shape::inner_means; m++)
        inner.settled[m] = span_from(0, 0).team_sum(inner.sums[m]) * (1.0f / Shape::depth);
    }
  }

  // Evaluates the input for `length` columns from `start`, into bf16. Padding becomes zero.
  template <class Input>
  INLINE void stage(Input input, int start, int length) {
#pragma unroll 1
    for (int done = 0; done < length; done += InputSpan::COLUMNS) {
      const InputSpan span = span_from(start + done, min(length, Shape::depth - start) - done);
      const auto given = input(span);
#pragma unroll
      for (int i = 0; i < InputSpan::N; i += Shape::packet) {
        Packet<u32, Shape::packet / 2> pairs;
#pragma unroll
        for (int j = 0; j < Shape::packet; j += 2)
          pairs.at[j / 2] = pack_bf16(span.masked(given.operand, i + j), span.masked(given.operand, i + j + 1));
        if (int at = done + span.offset(i); at < length) *reinterpret_cast<decltype(pairs)*>(&scratch.staged[span.row][at]) = pairs;
      }
#pragma unroll
      for (int m = 0; m < MEANS; m++) terms[m] += span.thread_sum(given.terms[m]);
    }
    sync_workers();
  }

  // One block against the staged panel. Each warp takes WARP_DEPTH of every tile.
  INLINE void multiply_block(float (*partial)[GROUP * BLOCK_ROWS], int block, int length, bool accumulate) {
    const int lane = lane_id(), warp = warp_id();
    const bf16* operand = &scratch.staged[lane % 8 % ROWS][warp * WARP_DEPTH + lane / 8 * 8];
    float even[4] = {}, odd[4] = {};
#pragma unroll 1
    for (int k = 0; k < length; k += TILE_DEPTH) {
      const bool has_work = DEPTH % TILE_DEPTH == 0 || k + warp * WARP_DEPTH < length;
      uint4 low = {}, high = {};  // left undefined, they would hold registers through the whole kernel
      if (has_work) low = load_matrices(operand + k), high = load_matrices(operand + k + 32);
      const uint4* weights = worker.take_tile() + warp * (WARP_DEPTH / 16) * 32 + lane;
      if (has_work) {
        mma(even, weights[0], low.x, low.y), mma(odd, weights[32], low.z, low.w);
        mma(even, weights[64], high.x, high.y), mma(odd, weights[96], high.z, high.w);
      }
      worker.free_tile();
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (int row = lane % 4 * 2 + i % 2; row < ROWS) {
        float& sum = partial[row][block * BLOCK_ROWS + i / 2 * 8 + lane / 4];
        sum = even[i] + odd[i] + (accumulate ? sum : 0.0f);
      }
  }

  template <class Input>
  INLINE void multiply_group(Input input, int blocks, int number) {
    const bool stages = !ONE_PANEL || number == 0;
    if constexpr (Shape::sweeps != 0)
      if (number == 0) settle_inner_means(input);
#pragma unroll
    for (int m = 0; m < MEANS; m++) terms[m] = 0.0f;
#pragma unroll 1
    for (int start = 0; start < DEPTH; start += PANEL) {
      const int length = min(PANEL, DEPTH - start);
      if (!ONE_PANEL && (start || number)) sync_workers();  // the last panel has been used
      if (stages) stage(input, start, length);
#pragma unroll 1
      for (int block = 0; block < blocks; block++)
        multiply_block(scratch.partial[number % 2][warp_id()], block, length, start > 0);
    }
    if (stages)
#pragma unroll
      for (int m = 0; m < MEANS; m++) scratch.terms[m][warp_id()] = warp_sum(terms[m]);
    sync_workers();
  }

  // Adds up the warps' shares, always in the same order.
  INLINE Result gather(int number, int row, int column) const {
    Result result = {};
    const int at = column / BLOCK_COLUMNS * BLOCK_ROWS + column % BLOCK_COLUMNS;
#pragma unroll
    for (int pane = 0; pane < PANES; pane++)
#pragma unroll
      for (int warp = 0; warp < WARPS; warp++)
        result.dot[pane].at[0] += scratch.partial[number % 2][warp][row][at + pane * BLOCK_COLUMNS];
#pragma unroll
    for (int m = 0; m < MEANS; m++) {
#pragma unroll
      for (int warp = 0; warp < TEAM / 32; warp++) result.mean[m] += scratch.terms[m][row * (TEAM / 32) + warp];
      result.mean[m] *= 1.0f / Shape::depth;
    }
    return result;
  }

  // Multiplies the task's blocks of one matrix, and writes the rows that `is_wanted` picks. `number` counts groups.
  //
  // `output(span, multiply)` first loads what it needs besides the product, then calls multiply(), so
  // that those loads are under way while the tensor cores work.
  template <class Input, class Output, class Wanted>
  INLINE void run(Input input, Output output, int& number, Wanted is_wanted) {
    const int first = worker.task().first, last = worker.task().last;
    const int row = thread_id() / (GROUP * BLOCK_COLUMNS), column = thread_id() % (GROUP * BLOCK_COLUMNS);
    const int end = row < ROWS && is_wanted(row) ? min(last * BLOCK_COLUMNS, Shape::columns) : 0;
#pragma unroll 1
    for (int block = first; block < last; block += GROUP, number++) {
      const int own = block * BLOCK_COLUMNS + column;
      const bool active = own < end;
      output(Span<1, 1, 1>{row, own, active}, [&]() INLINED {
        multiply_group(input, min(GROUP, last - block), number);
        return active ? gather(number, row, column) : Result{};
      });
    }
  }
};

template <class Shape, class Input, class Output>
INLINE void product(Worker& worker, Input input, Output output) {
  using P = Product<Shape>;
  int number = 0;
  P{worker, worker.scratch<typename P::Scratch>()}.run(input, output, number, [](int) INLINED { return true; });
  worker.publish();
}

// Each row takes the matrix of the expert in one column of `route`. The loader sends each that some row has, in
// the order of the rows, so with a single row the workers need not know which.
template <class Shape, class Input, class Output, int STRIDE>
INLINE void expert_product(Worker& worker, Input input, Output output, Rows<float, STRIDE> route, u32 slot) {
  if constexpr (ROWS == 1) {
    product<Shape>(worker, input, output);
  } else {
    using P = Product<Shape>;
    P self{worker, worker.scratch<typename P::Scratch>()};
    const Choices choices{route[0] + slot, STRIDE};
    worker.wait();
#pragma unroll 1
    for (int leads = uniform(choices.leads(live_rows())), number = 0; leads; leads &= leads - 1)
      self.run(input, output, number, [&](int row) INLINED { return choices[row] == choices[__ffs(leads) - 1]; });
    worker.publish();
  }
}
