// A matmul of at most THIN_ROWS rows, whose input is already in bfloat16.
//
// As for one row, every SM has blocks of its own and its warps split K, so no SM waits for another's sums. In a round
// each warp takes one strip. It loads that strip's input straight into registers, ahead of its use, and uses it for all
// of the job's blocks. All the matmuls of one format share this code, and differ only in their output expressions.
#pragma once
#include "kernel/columns.cuh"
#include "matmul/result.cuh"

template <class Format>
struct ThinMatmul {
  static constexpr int TILE_BLOCKS = Format::SLICE_STRIPS, OCTETS = ROWS / 8, HALF = WARPS / 2, STAGED_ROWS = 16;
  static constexpr int OCTET_WORDS = 8 * STRIP_K / 2, STRIP_WORDS = OCTETS * OCTET_WORDS;
  static constexpr bool LOADS_AHEAD = WORKER_REGISTERS > EVEN_REGISTERS;
  static_assert(OCTETS == 4 && THIN_BLOCKS % TILE_BLOCKS == 0);

  struct Scratch {
    alignas(
        16) float partial[HALF][STAGED_ROWS][THIN_BLOCKS * BLOCK_ROWS + 4];  // the padding spreads rows over the banks
  };

  Worker& worker;
  Scratch& scratch;
  const u32 warp = warp_id(), lane = lane_id();
  float sums[THIN_BLOCKS][OCTETS][4] = {};

  // The round from the strip `first`. A tile holds its strips of TILE_BLOCKS blocks, block after block.
  template <int LIVE>
  INLINE void multiply_round(const u32 (&input)[LIVE][STRIP_K / 8], u32 first, u32 strips, u32 blocks) {
    const u32 block_strips = min(WARPS, round_up(strips - first, Format::SLICE_STRIPS));
#pragma unroll
    for (int block = 0; block < THIN_BLOCKS; block += TILE_BLOCKS) {
      if (block >= blocks) break;
      const uint4* tile = worker.take_tile();
      Format weights[TILE_BLOCKS];
      u32 loaded = 0;
#pragma unroll
      for (int own = 0; own < TILE_BLOCKS; own++)
        weights[own].load(tile, own * block_strips + warp, lane), loaded |= weights[own].loaded();
      worker.free_tile(loaded);
      if (first + warp < strips)
#pragma unroll
        for (int i = 0; i < 4 * TILE_BLOCKS; i++) {
          const uint4 fragment = weights[i / 4].fragment(i % 4);
#pragma unroll
          for (int octet = 0; octet < LIVE; octet++)
            mma(sums[block + i / 4][octet], fragment, input[octet][i % 4 * 2], input[octet][i % 4 * 2 + 1]);
        }
    }
  }

  // For up to LIVE octets of rows. The inputs of ROUNDS rounds load while the last are used. A warp can only wait for
  // all of its loads at once, so they go in batches, and never one round after another.
  template <int LIVE, int ROUNDS>
  INLINE void multiply(const MatmulJob& job, u32 rows) {
    struct Batch {
      u32 input[ROUNDS][LIVE][STRIP_K / 8];
    };
    const u32 strips = uniform(job.strips), blocks = uniform(job.blocks);
    const u32* words = reinterpret_cast<const u32*>(job.input) + warp * STRIP_WORDS + lane;
    Batch next = {};
    auto load_next = [&](u32 first) INLINED {
#pragma unroll
      for (int i = 0; i < ROUNDS * LIVE; i++)
        if (const u32 start = first + i / LIVE * WARPS; start + warp < strips && i % LIVE * 8 < rows)
#pragma unroll
          for (int j = 0; j < STRIP_K / 8; j++)
            next.input[i / LIVE][i % LIVE][j] = __ldcg(words + start * STRIP_WORDS + i % LIVE * OCTET_WORDS + j * 32);
    };
    if (LOADS_AHEAD) load_next(0);
#pragma unroll 1
    for (u32 first = 0; first < strips; first += ROUNDS * WARPS) {
      if (!LOADS_AHEAD) load_next(first);
      Batch own = next;
      if (LOADS_AHEAD) load_next(first + ROUNDS * WARPS);
      // Unrolled, every round would wait for its instructions, which takes longer than to move the inputs along.
#pragma unroll 1
      for (u32 start = first; start < min(first + ROUNDS * WARPS, strips); start += WARPS) {
        multiply_round(own.input[0], start, strips, blocks);
#pragma unroll
        for (int i = 0; i < (ROUNDS - 1) * LIVE * (STRIP_K / 8); i++)
          (&own.input[0][0][0])[i] = (&own.input[1 % ROUNDS][0][0])[i];
      }
    }
  }

  INLINE float& partial_of(int block, int staged_octet, int i) const {
    return scratch
        .partial[warp % HALF][staged_octet * 8 + lane % 4 * 2 + i % 2][block * BLOCK_ROWS + i / 2 * 8 + lane / 4];
  }

  // Half of the warps leave their sums of the first STAGED_ROWS rows in the scratch, and the others add theirs. With
  // one octet of rows there is room for all at once: the others take the place of the second octet.
  INLINE void stage(bool has_one_octet) {
    if (has_one_octet) {
#pragma unroll
      for (int i = 0; i < THIN_BLOCKS * 4; i++) partial_of(i / 4, warp / HALF, i % 4) = sums[i / 4][0][i % 4];
      return sync_workers();
    }
#pragma unroll
    for (int adds = 0; adds < 2; adds++) {
      if (warp / HALF == adds)
#pragma unroll
        for (int i = 0; i < THIN_BLOCKS * 8; i++) {
          float& partial = partial_of(i / 8, i / 4 % 2, i % 4);
          partial = (adds ? partial : -0.0f) + sums[i / 8][i / 4 % 2][i % 4];
        }
      sync_workers();
    }
  }

  // Shape gives columns and panes, as for Matvec. A thread finishes a few adjacent columns of one row, and what
  // `output` loads is under way while the sums are staged.
  template <class Shape, class Output>
  INLINE void write_rows(const MatmulJob& job, int first_row, int rows, Output output) {
    constexpr int BLOCK_COLUMNS = BLOCK_ROWS / Shape::panes, TEAM = WORKERS / STAGED_ROWS,
                  EACH = THIN_BLOCKS * BLOCK_COLUMNS / TEAM;
    const int row = thread_id() / TEAM, column = thread_id() % TEAM * EACH,
              first = job.first_block * BLOCK_COLUMNS + column;
    const bool works = row < rows && column < job.blocks * BLOCK_COLUMNS;
    output(Span<1, EACH, 1>{works ? first_row + row : 0, first, works ? Shape::columns - first : 0, nullptr, 0},
           [&]() INLINED {
             stage(rows <= 8);
             MatmulResult<Shape::panes, 0, EACH> result = {};
             auto add_row = [&](int staged) INLINED {
#pragma unroll
               for (int i = 0; i < Shape::panes * HALF; i++) {
                 const int pane = i / HALF;
                 const int at = column / BLOCK_COLUMNS * BLOCK_ROWS + pane * BLOCK_COLUMNS + column % BLOCK_COLUMNS;
                 const auto terms =
                     *reinterpret_cast<const Packet<float, EACH>*>(&scratch.partial[i % HALF][staged][at]);
#pragma unroll
                 for (int j = 0; j < EACH; j++) result.dot[pane].at[j] += terms.at[j];
               }
             };
             add_row(row);
             if (rows <= 8) add_row(row ^ 8);
             return result;
           });
  }

  template <class WithOutput>
  INLINE void run(const MatmulJob& job, WithOutput with_output) {
    const u32 rows = uniform(job.rows);
    if (LOADS_AHEAD && rows <= 8) multiply<1, 4>(job, rows);
    else if (rows <= 16) multiply<2, 2>(job, rows);
    else multiply<4, 1>(job, rows);
#pragma unroll 1
    for (u32 done = 0;; done += STAGED_ROWS) {
      with_output([&](auto shape, auto output)
                      INLINED { write_rows<decltype(shape)>(job, done, rows - done, output); });
      if (done + STAGED_ROWS >= rows) return;
#pragma unroll
      for (int i = 0; i < THIN_BLOCKS * 8; i++) sums[i / 8][i / 4 % 2][i % 4] = sums[i / 8][i / 4 % 2 + 2][i % 4];
      sync_workers();  // the scratch has been read
    }
  }
};

// `with_output(use)` calls use(Shape{}, output) with those of the running task.
template <class Format, class WithOutput>
INLINE void thin_matmul(Worker& worker, WithOutput with_output) {
  using M = ThinMatmul<Format>;
  worker.wait();
  worker.each_job([&](const Job& job)
                      INLINED { M{worker, worker.scratch<typename M::Scratch>()}.run(job.matmul, with_output); });
  worker.publish();
}
