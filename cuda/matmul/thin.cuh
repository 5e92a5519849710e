// A matmul of at most 16 rows, whose input is already in bfloat16.
//
// As for one row, every SM has blocks of its own and its warps split K, so no SM waits for another's sums. The input
// comes in tiles of WARPS strips, each of which serves all of a job's blocks.
#pragma once
#include "kernel/columns.cuh"
#include "matmul/block_sums.cuh"
#include "matmul/result.cuh"

template <class Format>
struct ThinMatmul {
  static constexpr int STRIPS = Format::SLICE_STRIPS, OCTETS = ROWS / 8, HALF = WARPS / 2;
  static_assert(ROWS == 16 && INPUT_SLOT_BYTES == WARPS * ROWS * STRIP_K * sizeof(bf16) && INPUT_SLOTS >= STRIPS);

  struct Scratch {
    alignas(16) float partial[HALF][ROWS][THIN_BLOCKS * BLOCK_ROWS + 4];  // the padding spreads rows over the banks
  };

  Worker& worker;
  Scratch& scratch;
  const u32 warp = warp_id(), lane = lane_id();
  float sums[THIN_BLOCKS][OCTETS][4];

  // The B operands of this warp's slice, from the next `tiles` tiles. One load gives eight rows for half of a strip.
  INLINE void take_input(uint4 (&input)[STRIPS][OCTETS][2], u32 tiles) {
#pragma unroll
    for (u32 tile = 0; tile < STRIPS; tile++)
      if (tile < tiles) worker.take_input(worker.inputs.after(tile));
    u32 loaded = 0;
#pragma unroll
    for (int s = 0; s < STRIPS; s++) {
      const u32 strip = warp * STRIPS + s;
      const Operands<WARPS * STRIP_K, ROWS> tile{(bf16*)worker.tile_at(worker.inputs.after(strip / WARPS))};
#pragma unroll
      for (int i = 0; i < 2 * OCTETS; i++) {
        const u32 k = strip % WARPS * STRIP_K + i % 2 * 32 + lane / 8 * 8;
        loaded |= (input[s][i / 2][i % 2] = load_matrices(tile.address(i / 2 * 8 + lane % 8, k))).x;
      }
    }
#pragma unroll
    for (u32 tile = 0; tile < STRIPS; tile++)
      if (tile < tiles) worker.free_input(loaded);
  }

  INLINE void multiply(u32 blocks, u32 strips) {
#pragma unroll
    for (int i = 0; i < THIN_BLOCKS * OCTETS * 4; i++) sums[i / 4 / OCTETS][i / 4 % OCTETS][i % 4] = 0.0f;
#pragma unroll 1
    for (u32 first = 0; first < strips; first += WARPS * STRIPS) {
      uint4 input[STRIPS][OCTETS][2];
      take_input(input, ceil_div(strips - first, WARPS));
#pragma unroll
      for (int block = 0; block < THIN_BLOCKS; block++) {
        if (block >= blocks) break;
        Slice<Format> weights;
        weights.load(worker.take_tile(), warp, lane);
        worker.free_tile(weights.loaded());
#pragma unroll
        for (int s = 0; s < STRIPS; s++)
          if (first + warp * STRIPS + s < strips)
#pragma unroll
            for (int i = 0; i < 4; i++) {
              const uint4 fragment = weights.strips[s].fragment(i);
#pragma unroll
              for (int octet = 0; octet < OCTETS; octet++) {
                const uint4 b = input[s][octet][i / 2];
                mma(sums[block][octet], fragment, i % 2 ? b.z : b.x, i % 2 ? b.w : b.y);
              }
            }
      }
    }
  }

  // Half of the warps leave their sums in the scratch, and the others add theirs.
  INLINE void share_sums() {
#pragma unroll
    for (int adds = 0; adds < 2; adds++) {
      if (warp / HALF == adds)
#pragma unroll
        for (int i = 0; i < THIN_BLOCKS * OCTETS * 4; i++) {
          const int block = i / 4 / OCTETS, octet = i / 4 % OCTETS;
          float& partial = scratch.partial[warp % HALF][octet * 8 + lane % 4 * 2 + i % 2][block * BLOCK_ROWS + i % 4 / 2 * 8 + lane / 4];
          partial = adds ? partial + sums[block][octet][i % 4] : sums[block][octet][i % 4];
        }
      sync_workers();
    }
  }

  // A thread finishes a few adjacent columns of one row. What `output` loads is under way while the tensor cores work.
  template <class Shape, class Output>
  INLINE void run(const MatmulJob& job, Output output) {
    constexpr int BLOCK_COLUMNS = BLOCK_ROWS / Shape::panes, TEAM = WORKERS / ROWS, EACH = THIN_BLOCKS * BLOCK_COLUMNS / TEAM;
    const int row = thread_id() / TEAM, column = thread_id() % TEAM * EACH, first = job.first_block * BLOCK_COLUMNS + column;
    const bool works = row < job.rows && column < job.blocks * BLOCK_COLUMNS;
    output(Span<1, EACH, 1>{works ? row : 0, first, works ? Shape::columns - first : 0, nullptr, 0}, [&]() INLINED {
      multiply(uniform(job.blocks), uniform(job.strips));
      share_sums();
      MatmulResult<Shape::panes, 0, EACH> result = {};
#pragma unroll
      for (int i = 0; i < Shape::panes * HALF; i++) {
        const int pane = i / HALF, at = column / BLOCK_COLUMNS * BLOCK_ROWS + pane * BLOCK_COLUMNS + column % BLOCK_COLUMNS;
        const auto terms = *reinterpret_cast<const Packet<float, EACH>*>(&scratch.partial[i % HALF][row][at]);
#pragma unroll
        for (int j = 0; j < EACH; j++) result.dot[pane].at[j] += terms.at[j];
      }
      return result;
    });
  }
};

// Shape gives columns and panes, as for Matvec.
template <class Shape, class Format, class Output>
INLINE void thin_matmul(Worker& worker, Output output) {
  using M = ThinMatmul<Format>;
  worker.wait();
  worker.each_job([&](const Job& job) INLINED { M{worker, worker.scratch<typename M::Scratch>()}.template run<Shape>(job.matmul, output); });
  worker.publish();
}
