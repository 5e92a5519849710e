// Evaluates the output expression of a matmul of many rows on a job's sums, and stores the results.
#pragma once
#include "matmul/gemm_loops.cuh"
#include "matmul/heads.cuh"
#include "matmul/result.cuh"

struct GemmOutput {
  static constexpr int TILE_COLUMNS = WARPS * BLOCK_ROWS;

  struct Scratch {
    alignas(16) float staged[STAGED_ROWS][TILE_COLUMNS + 4];  // the padding spreads rows over the banks

    // Runs of four columns are swizzled, so that threads that read 4, 8 or 16 adjacent columns each share no bank.
    INLINE float& at(u32 row, u32 column) { return staged[row][column ^ column / 32 * 4]; }

    // For a norm before the matmul. They lie in that padding.
    INLINE float& mean_of(u32 row) { return staged[row / 4][TILE_COLUMNS + row % 4]; }
  };

  const Worker& worker;
  Scratch& scratch;
  const TileSums& sums;
  const RowPlace places;
  const u32 warp = warp_id(), lane = lane_id();

  // Transposes the sums of the STAGED_ROWS rows from `first` into shared memory. They are among [LEAST, MOST).
  template <int LEAST = 0, int MOST = TILE_ROWS>
  INLINE void stage(u32 first) {
    if constexpr (constexpr int MIDDLE = (LEAST + MOST) / 2; MOST - LEAST > STAGED_ROWS) {
      if (first < MIDDLE) stage<LEAST, MIDDLE>(first);
      else stage<MIDDLE, MOST>(first);
    } else {
#pragma unroll
      for (int i = 0; i < STAGED_ROWS / 2; i++)
        scratch.at(i / 4 * 8 + lane % 4 * 2 + i % 2, warp * BLOCK_ROWS + i % 4 / 2 * 8 + lane / 4) =
            sums[LEAST / 2 + i];
      asm volatile("");  // or the stores would be shared, and each sum picked out of them all
    }
  }

  // This thread's share of a row of the tile whose columns begin at `first`: a team has all of it, or one head.
  template <class Shape>
  INLINE auto span_of(int row, int first, bool works, u32 pass) const {
    constexpr int COLUMNS = TILE_COLUMNS / Shape::panes, EACH = COLUMNS / ROW_THREADS;
    if constexpr (Shape::head_dim != 0) {
      const int own = first + thread_id() % ROW_THREADS * EACH / Shape::head_dim * Shape::head_dim;
      const bool is_real = Shape::columns % COLUMNS == 0 || own < Shape::columns;
      return HeadColumns<Shape>{
          {row, is_real ? own : first, Shape::head_dim}, worker, places.in_pass(pass), works && is_real};
    } else {
      constexpr int PACKET = smaller(Shape::packet, EACH);
      const int count = Shape::columns % COLUMNS ? Shape::columns - first : COLUMNS;
      return Span<ROW_THREADS, PACKET, EACH / PACKET>{row, first, works ? count : 0};
    }
  }

  // Shape gives columns and panes, as for Matvec, and packet: the columns that fill a store of 16 bytes. What `output`
  // loads is under way while the sums are staged.
  template <class Shape, class Output>
  INLINE void write_rows(Output output, int first_block, int first_row, u32 rows) {
    constexpr int BLOCK_COLUMNS = BLOCK_ROWS / Shape::panes, EACH = WARPS * BLOCK_COLUMNS / ROW_THREADS;
    const int first = first_block * BLOCK_COLUMNS, row = thread_id() / ROW_THREADS;
    stage(0);
#pragma unroll 1
    for (u32 done = 0; done < rows; done += STAGED_ROWS) {
      const bool works = done + row < rows;
      const auto span = span_of<Shape>(first_row + (works ? done + row : 0), first, works, done / STAGED_ROWS);
      output(span, [&]() INLINED {
        sync_workers();
        MatmulResult<Shape::panes, 1, EACH> result;
        if constexpr (Shape::mean_parts != 0) result.mean[0] = scratch.mean_of(span.row);
#pragma unroll
        for (int pane = 0; pane < Shape::panes; pane++)
#pragma unroll
          for (int i = 0; i < EACH; i += 4) {
            const int own = span.first - first + span.offset(i),
                      at = own / BLOCK_COLUMNS * BLOCK_ROWS + pane * BLOCK_COLUMNS + own % BLOCK_COLUMNS;
            const float4 four = *reinterpret_cast<const float4*>(&scratch.at(row, at));
            float* to = result.dot[pane].at + i;
            to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
          }
        if (done + STAGED_ROWS < rows) sync_workers(), stage(done + STAGED_ROWS);
        return result;
      });
    }
  }

  // Takes the place of a Span for an expression that is evaluated on the sums where they are: in 8 x 8 matrices of
  // columns and rows. Only the rounded results are transposed, into the swizzled layout that they have in memory.
  template <int PANES>
  struct Matrices {
    static constexpr int N = 32, QUADS = N / 8;
    static constexpr int BLOCK_PACKETS = 2 / PANES, ROW_PACKETS = STRIP_K / 8;  // of 8 columns; in a row of a strip
    static constexpr int PASS_ROWS = N / 2 / BLOCK_PACKETS * 8, STRIP_PACKETS = PASS_ROWS * ROW_PACKETS;
    uint4* staged;
    u32 row, first, rows;

    template <int SIZE, int CAPACITY>
    INLINE void write(Operands<SIZE, CAPACITY> buffer, const Values<N>& values) const {
      static_assert(SIZE % (TILE_COLUMNS / PANES) == 0 && QUADS * WORKERS * sizeof(uint4) <= sizeof(Scratch));
      const u32 matrix = lane_id() / 8, own = lane_id() % 8,
                column = warp_id() * BLOCK_PACKETS + matrix % BLOCK_PACKETS;
      uint4* to = staged + column / ROW_PACKETS * STRIP_PACKETS + (matrix / BLOCK_PACKETS * 8 + own) * ROW_PACKETS +
                  (column % ROW_PACKETS ^ own);
      uint4 quads[QUADS];
#pragma unroll
      for (int i = 0; i < QUADS; i++) {
        const float* eight = values.at + 8 * i;
        quads[i] = {pack_bf16(eight[0], eight[1]), pack_bf16(eight[2], eight[3]), pack_bf16(eight[4], eight[5]),
                    pack_bf16(eight[6], eight[7])};
        pin(quads[i]);
      }
      sync_workers();  // the last pass has been read
#pragma unroll
      for (int i = 0; i < QUADS; i++) store_transposed_matrices(to + i * 4 / BLOCK_PACKETS * 8 * ROW_PACKETS, quads[i]);
      sync_workers();
      const u32 thread = thread_id();
#pragma unroll
      for (int i = 0; i < QUADS; i++) quads[i] = staged[i * WORKERS + thread];
#pragma unroll
      for (int i = 0; i < QUADS; i++) {
        const u32 strip = i * WORKERS / STRIP_PACKETS, packet = i * WORKERS % STRIP_PACKETS + thread;
        if (packet / ROW_PACKETS < rows)
          reinterpret_cast<uint4*>(buffer.address(row, first + strip * STRIP_K))[packet] = quads[i];
      }
    }
  };

  template <class Shape, class Output>
  INLINE void write_operands(Output output, u32 first_block, u32 first_row, u32 rows) {
    using Pass = Matrices<Shape::panes>;
    static_assert(SWIZZLES_OPERANDS && TILE_ROWS % Pass::PASS_ROWS == 0 && !Shape::mean_parts);
    __builtin_assume(first_row % 8 == 0);
#pragma unroll
    for (u32 done = 0; done < TILE_ROWS; done += Pass::PASS_ROWS) {
      if (done >= rows) break;
      const Pass pass{reinterpret_cast<uint4*>(&scratch), first_row + done, first_block * BLOCK_ROWS / Shape::panes,
                      rows - done};
      output(pass, [&]() INLINED {
        MatmulResult<Shape::panes, 1, Pass::N> result;
#pragma unroll
        for (int i = 0; i < Shape::panes * Pass::N; i++)
          result.dot[i / 2 % Shape::panes].at[i / (2 * Shape::panes) * 2 + i % 2] = sums[done / 2 + i];
        return result;
      });
    }
  }

  // Shape also gives is_elementwise: see mpkspec/ir/cores/gemm.py.
  template <class Shape, class Output>
  INLINE void write(Output output, u32 first_block, u32 first_row, u32 rows) {
    if constexpr (Shape::is_elementwise && HAS_WGMMA) write_operands<Shape>(output, first_block, first_row, rows);
    else write_rows<Shape>(output, first_block, first_row, rows);
  }
};
