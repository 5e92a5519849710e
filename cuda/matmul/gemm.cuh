// A matrix product for the many rows of a wide step, whose input is already in bfloat16.
//
// A job is a block of the matrix for each warp, times PRODUCT_ROWS rows. For each WARP_DEPTH of it the loader sends
// a tile of weights, and then the input: two tiles for wgmma, or one for mma. Lanes take jobs in turn, so those that
// share weights run at the same time.
#pragma once
#include "matmul/matvec.cuh"
#include "base/wgmma.cuh"

// Shape gives columns, depth, panes and is_fp8, as for Product, and lanes.
template <class Shape>
struct WideProduct {
  static constexpr int BLOCK_COLUMNS = BLOCK_ROWS / Shape::panes, JOB_COLUMNS = WARPS * BLOCK_COLUMNS;
  static constexpr int STAGED_ROWS = 64, TEAM = JOB_COLUMNS / 16, SUMS = PRODUCT_ROWS / 2;
  using Columns = Span<TEAM, 4, 4>;
  static_assert(OPERAND_ROWS == 256 && RING_SLOTS >= (HAS_WGMMA ? 3 : 2));

  struct Scratch {
    alignas(16) float staged[STAGED_ROWS][WARPS * BLOCK_ROWS + 4];  // the padding spreads rows over the banks
  };

  Worker& worker;
  Scratch& scratch;
  float sums[SUMS];  // four for each eight rows, as mma() lays them out

  // An FP8 tile has a slice for each warp, of which this takes the strip that begins at `k`.
  INLINE Strip<Shape::is_fp8> take_weights(u32 k) {
    Strip<Shape::is_fp8> strip;
    strip.load(worker.take_tile(), Shape::is_fp8 ? warp_id() * 2 + k / WARP_DEPTH % 2 : warp_id(), lane_id());
    return strip;
  }

  // A template, so that it is compiled only where the sums are wgmma's.
  template <int COUNT>
  INLINE void add_with_wgmma(float (&sums)[COUNT], int k) {
    RingCursor ahead = worker.ring;
    const auto strip = take_weights(k);
    uint4 fragments[] = {strip.fragment(0), strip.fragment(1), strip.fragment(2), strip.fragment(3)};
#pragma unroll
    for (uint4& own : fragments) asm volatile("" : "+r"(own.x), "+r"(own.y), "+r"(own.z), "+r"(own.w));  // made before the fence
    ahead.advance();
    const u64 low = describe_operand(worker.take_tile(ahead));
    ahead.advance();
    const u64 high = describe_operand(worker.take_tile(ahead));
    constexpr u64 HALF = TILE_BYTES / 2 / 16;
    __syncwarp();
    fence_wgmma(sums);
    start_wgmma(sums, fragments[0], low), start_wgmma(sums, fragments[1], low + HALF);
    start_wgmma(sums, fragments[2], high), start_wgmma(sums, fragments[3], high + HALF);
    finish_wgmmas(sums);
    worker.free_tile(), worker.free_tile(), worker.free_tile();
  }

  // The input's tile is [WARP_DEPTH / 8][PRODUCT_ROWS][8]. One load gives the B operands of 16 rows, and each of its
  // four matrices is 128 bytes in a row, so no two lanes meet in a bank.
  INLINE void add_with_mma(int k) {
    const auto strip = take_weights(k);
    uint4 fragments[] = {strip.fragment(0), strip.fragment(1), strip.fragment(2), strip.fragment(3)};
    RingCursor ahead = worker.ring;
    ahead.advance();
    const int matrix = lane_id() / 8;
    const uint4* input = worker.take_tile(ahead) + matrix % 2 * PRODUCT_ROWS + matrix / 2 * 8 + lane_id() % 8;
    auto& octets = reinterpret_cast<float (&)[SUMS / 4][4]>(sums);
    __syncwarp();
#pragma unroll 1
    for (int step = 0; step < WARP_DEPTH / 16; step++) {
      const uint4 fragment = fragments[0];
      fragments[0] = fragments[1], fragments[1] = fragments[2], fragments[2] = fragments[3];
#pragma unroll
      for (int row = 0; row < PRODUCT_ROWS; row += 16) {
        const uint4 b = load_matrices(reinterpret_cast<const bf16*>(input + 2 * step * PRODUCT_ROWS + row));
        mma(octets[row / 8], fragment, b.x, b.y);
        mma(octets[row / 8 + 1], fragment, b.z, b.w);
      }
    }
    worker.free_tile(), worker.free_tile();
  }

  INLINE void multiply() {
#pragma unroll
    for (float& sum : sums) sum = 0.0f;
#pragma unroll 1
    for (int k = 0; k < Shape::depth; k += WARP_DEPTH)
      if constexpr (HAS_WGMMA) add_with_wgmma(sums, k);
      else add_with_mma(k);
  }

  // Turns the sums of the first STAGED_ROWS rows about, through shared memory, and moves the others up.
  INLINE void stage() {
    sync_workers();  // the last rows have been read
#pragma unroll
    for (int i = 0; i < STAGED_ROWS / 2; i++)
      scratch.staged[i / 4 * 8 + lane_id() % 4 * 2 + i % 2][warp_id() * BLOCK_ROWS + i % 4 / 2 * 8 + lane_id() / 4] = sums[i];
#pragma unroll
    for (int i = STAGED_ROWS / 2; i < SUMS; i++) sums[i - STAGED_ROWS / 2] = sums[i];
    sync_workers();
  }

  template <class Output>
  INLINE void finish(int first_row, int first_column, Output output) {
#pragma unroll 1
    for (int start = first_row; start < min(first_row + PRODUCT_ROWS, live_rows()); start += STAGED_ROWS) {
      stage();
#pragma unroll 1
      for (int row = thread_id() / TEAM; row < min(STAGED_ROWS, live_rows() - start); row += WORKERS / TEAM) {
        const Columns span{start + row, first_column, Shape::columns % JOB_COLUMNS ? Shape::columns - first_column : JOB_COLUMNS};
        output(span, [&]() INLINED {
          ProductResult<Shape::panes, 0, Columns::N> result;
#pragma unroll
          for (int pane = 0; pane < Shape::panes; pane++)
#pragma unroll
            for (int i = 0; i < Columns::N; i += 4) {
              const int own = span.offset(i), at = own / BLOCK_COLUMNS * BLOCK_ROWS + pane * BLOCK_COLUMNS + own % BLOCK_COLUMNS;
              const float4 four = *reinterpret_cast<const float4*>(&scratch.staged[row][at]);
              float* to = result.dot[pane].at + i;
              to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
            }
          return result;
        });
      }
    }
  }
};

template <class Shape, class Output>
INLINE void wide_product(Worker& worker, Output output) {
  using P = WideProduct<Shape>;
  P self{worker, worker.scratch<typename P::Scratch>()};
  auto row_jobs = []() INLINED { return ceil_div(live_rows(), PRODUCT_ROWS); };
  worker.wait();
  worker.each_job(Shape::lanes, ceil_div(Shape::columns, P::JOB_COLUMNS) * row_jobs(), [&](int job) INLINED {
    self.multiply();
    self.finish(job % row_jobs() * PRODUCT_ROWS, job / row_jobs() * P::JOB_COLUMNS, output);
  });
  worker.publish();
}
