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

// What the output expression gets for one column of one row.
template <int PANES, int MEANS>
struct ProductResult {
  Values<1> dot[PANES];
  float mean[MEANS ? MEANS : 1];
};

// Shape gives:
//   columns, depth   the matrix is [columns, depth]
//   panes            matrices interleaved in each block, such as a gate and its up projection
//   means            means over the input row, which scale the result afterwards
//   group            blocks that share one barrier and one pass of the output expression
//   panel            depth staged in shared memory at once
//   packet, packets  how a thread holds input columns (see Span)
template <class Shape>
struct Product {
  static constexpr int DEPTH = round_up(Shape::depth, WARP_DEPTH), PANEL = Shape::panel, GROUP = Shape::group;
  static constexpr int PANES = Shape::panes, MEANS = Shape::means, BLOCK_COLUMNS = BLOCK_ROWS / PANES;
  static constexpr int TEAM = WORKERS / ROWS, TILE_DEPTH = WARPS * WARP_DEPTH;
  static constexpr bool ONE_PANEL = DEPTH <= PANEL;
  using InputSpan = Span<TEAM, Shape::packet, Shape::packets>;
  using Result = ProductResult<PANES, MEANS>;
  static_assert(ROWS <= 8 && TEAM % 32 == 0 && GROUP * BLOCK_COLUMNS * ROWS <= WORKERS);
  static_assert(ONE_PANEL || PANEL % TILE_DEPTH == 0);

  struct Scratch {
    bf16 staged[ROWS][PANEL + 8];  // the padding spreads rows over the banks
    float partial[2][WARPS][ROWS][GROUP * BLOCK_ROWS];  // two, so that a group may start while the last is read
    float terms[MEANS ? MEANS : 1][WARPS];
  };

  Worker& worker;
  Scratch& scratch;
  float terms[MEANS ? MEANS : 1];

  // Evaluates the input for `length` columns from `start`, into bf16. Padding becomes zero.
  template <class Input>
  INLINE void stage(Input input, int start, int length) {
    const int row = thread_id() % WORKERS / TEAM;
#pragma unroll 1
    for (int done = 0; done < length; done += InputSpan::COLUMNS) {
      const InputSpan span{row, start + done, min(length, Shape::depth - start) - done};
      const auto given = input(span);
#pragma unroll
      for (int i = 0; i < InputSpan::N; i += Shape::packet) {
        Packet<u32, Shape::packet / 2> pairs;
#pragma unroll
        for (int j = 0; j < Shape::packet; j += 2)
          pairs.at[j / 2] = pack_bf16(span.masked(given.operand, i + j), span.masked(given.operand, i + j + 1));
        if (int at = done + span.offset(i); at < length) *reinterpret_cast<decltype(pairs)*>(&scratch.staged[row][at]) = pairs;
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
};

// `output(span, multiply)` first loads what it needs besides the product, then calls multiply(), so
// that those loads are under way while the tensor cores work.
template <class Shape, class Input, class Output>
INLINE void product(Worker& worker, Input input, Output output) {
  using P = Product<Shape>;
  P self{worker, worker.scratch<typename P::Scratch>()};
  const int first = worker.task().first, last = worker.task().last;
  const int row = thread_id() / (P::GROUP * P::BLOCK_COLUMNS), column = thread_id() % (P::GROUP * P::BLOCK_COLUMNS);
  const int end = min(last * P::BLOCK_COLUMNS, Shape::columns);
#pragma unroll 1
  for (int block = first, number = 0; block < last; block += P::GROUP, number++) {
    const int own = block * P::BLOCK_COLUMNS + column;
    const bool active = row < ROWS && own < end;
    output(Span<1, 1, 1>{row, own, active}, [&]() INLINED {
      self.multiply_group(input, min(P::GROUP, last - block), number);
      return active ? self.gather(number, row, column) : typename P::Result{};
    });
  }
  worker.publish();
}
