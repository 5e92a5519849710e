// A matmul of at most THIN_ROWS rows, whose input is already in bfloat16.
//
// As for one row, every SM has blocks of its own and its warps split K, so no SM waits for another's sums. In a round
// each warp takes one strip. It loads that strip's input straight into registers, ahead of its use, and uses it for all
// of the job's blocks. All the matmuls of one format share this code, and differ only in their output expressions.
#pragma once
#include "formats/traits.cuh"
#include "kernel/columns.cuh"
#include "matmul/norm.cuh"
#include "matmul/result.cuh"
#include "matmul/tiling.cuh"

// Whether a strip has one scale a row, and fewer sums in a lane than registers of weights.
template <class Format>
constexpr bool scales_sums(int octets) {
  if constexpr (SCALES_SUMS<Format>) return Format::GROUP_K >= STRIP_K && octets <= 2;
  else return false;
}

template <class Format>
struct ThinMatmul {
  static constexpr int TILE_STRIPS = smaller(Format::SLICE_STRIPS, THIN_BLOCKS);
  static constexpr int OCTETS = ROWS / 8, HALF = WARPS / 2, STAGED_ROWS = 16;
  static constexpr int OCTET_WORDS = 8 * STRIP_K / 2, STRIP_WORDS = OCTETS * OCTET_WORDS;
  static constexpr bool LOADS_AHEAD = WORKER_REGISTERS > EVEN_REGISTERS;
  static_assert(OCTETS == 4 && THIN_BLOCKS % TILE_STRIPS == 0);

  struct Scratch {
    alignas(
        16) float partial[HALF][STAGED_ROWS][THIN_BLOCKS * BLOCK_ROWS + 4];  // the padding spreads rows over the banks

    // For a norm before the matmul. They lie in that padding.
    INLINE float& mean_of(u32 row) { return partial[0][row / 4][THIN_BLOCKS * BLOCK_ROWS + row % 4]; }
  };

  Worker& worker;
  Scratch& scratch;
  const u32 warp = warp_id(), lane = lane_id();
  float sums[THIN_BLOCKS][OCTETS][4] = {};  // the octets of rows of the first set of blocks, and then of each other set

  INLINE static constexpr u32 block_sets(u32 rows) { return thin_block_sets(rows, Format::SLICE_STRIPS); }

  // The sums of each set of blocks take 2 to this power of the octets.
  INLINE static u32 set_shift(u32 rows) { return 3 - block_sets(rows); }

  // With few rows, a strip's sums start from zero, and its scales go on them.
  template <int LIVE>
  INLINE static void add_strip(float (*to)[4], const Format& weights, const u32 (&input)[LIVE][STRIP_K / 8]) {
    if constexpr (scales_sums<Format>(LIVE)) {
      float own[LIVE][4] = {};
#pragma unroll
      for (int i = 0; i < 4 * LIVE; i++)
        mma(own[i % LIVE], weights.unscaled(i / LIVE), input[i % LIVE][i / LIVE * 2],
            input[i % LIVE][i / LIVE * 2 + 1]);
      const float2 scales = weights.scales(0);
#pragma unroll
      for (int i = 0; i < 4 * LIVE; i++) to[i / 4][i % 4] += own[i / 4][i % 4] * (i % 4 < 2 ? scales.x : scales.y);
    } else {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const uint4 fragment = weights.fragment(i);
#pragma unroll
        for (int octet = 0; octet < LIVE; octet++)
          mma(to[octet], fragment, input[octet][i * 2], input[octet][i * 2 + 1]);
      }
    }
  }

  // The ROUNDS rounds from the strip `first`. A tile holds their strips of some blocks, block after block, and so a
  // warp has TILE_STRIPS of each tile.
  template <int ROUNDS, int LIVE, int BLOCKS>
  INLINE void multiply_rounds(const u32 (*input)[LIVE][STRIP_K / 8], float2 (&factors)[BLOCKS], u32 first, u32 strips,
                              u32 blocks, u32 slice_packets) {
    constexpr int TILE_BLOCKS = TILE_STRIPS / ROUNDS, ROUND_SLICES = WARPS / Format::SLICE_STRIPS;
    const u32 block_slices = min(ROUNDS * ROUND_SLICES, ceil_div(strips - first, Format::SLICE_STRIPS));
#pragma unroll
    for (int start = 0; start < BLOCKS; start += TILE_BLOCKS) {
      if (start >= blocks) break;
      const uint4* tile = worker.take_tile();
      Format weights[TILE_STRIPS];
      u32 loaded = 0;
#pragma unroll
      for (int own = 0; own < TILE_STRIPS; own++) {
        const u32 slices = own % TILE_BLOCKS * block_slices + own / TILE_BLOCKS * ROUND_SLICES;
        load_strip(weights[own], tile + slices * slice_packets, warp, lane, worker.launch.weights);
        loaded |= weights[own].loaded();
      }
      worker.free_tile(loaded);
#pragma unroll
      for (int own = 0; own < TILE_STRIPS; own++) {  // in pairs, whose mmas hide each other's latency
        const int block = start + own % TILE_BLOCKS, round = own / TILE_BLOCKS;
        if (own % 2 == 0 && (first + round * WARPS + warp >= strips || block >= blocks)) break;
        if constexpr (HAS_FACTORS<Format>) factors[block] = weights[own].factors();
        add_strip(&sums[block % THIN_BLOCKS][block / THIN_BLOCKS * LIVE], weights[own], input[round]);
      }
    }
  }

  // For up to LIVE octets of rows, with TILE_ROUNDS rounds in a tile. The inputs of ROUNDS rounds load while the last
  // are used. A warp can only wait for all of its loads at once, so they go in batches, and never one round after
  // another.
  template <int LIVE, int TILE_ROUNDS = 1>
  INLINE void multiply(const MatmulJob& job, u32 rows, MeanParts mean_parts) {
    if constexpr (TILE_ROUNDS == 1 && thin_tile_rounds(8 * LIVE, 1, Format::SLICE_STRIPS) == 2)
      if (thin_tile_rounds(rows, uniform(job.blocks), Format::SLICE_STRIPS) == 2)
        return multiply<LIVE, 2>(job, rows, mean_parts);
    constexpr int BLOCKS = TILE_ROUNDS > 1 ? TILE_STRIPS / TILE_ROUNDS : THIN_BLOCKS * block_sets(8 * LIVE);
    // A round of several sets of 4-bit blocks is long enough to hide a load, and has few registers to spare.
    constexpr int ROUNDS = Format::SLICE_STRIPS == 4 && BLOCKS > THIN_BLOCKS ? 2 / LIVE : 4 / LIVE;
    struct Batch {
      u32 input[ROUNDS][LIVE][STRIP_K / 8];
    };
    const u32 strips = uniform(job.strips), blocks = uniform(job.blocks);
    const u32 slice_packets = uniform(job.slice_bytes) / sizeof(uint4);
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
    worker.begin_jobs();  // only now, so that all before this runs during the hand-off
    if (LOADS_AHEAD) load_next(0);
    mean_parts.add_up<WORKERS / (8 * LIVE), LOADS_AHEAD ? 2 * LIVE : 2>(rows, scratch);
    float2 factors[BLOCKS] = {};
#pragma unroll 1
    for (u32 first = 0; first < strips; first += ROUNDS * WARPS) {
      if (!LOADS_AHEAD) load_next(first);
      Batch own = next;
      if (LOADS_AHEAD) load_next(first + ROUNDS * WARPS);
      // Unrolled, every round would wait for its instructions, which takes longer than to move the inputs along.
#pragma unroll 1
      for (u32 start = first; start < min(first + ROUNDS * WARPS, strips); start += TILE_ROUNDS * WARPS) {
        multiply_rounds<TILE_ROUNDS, LIVE>(own.input, factors, start, strips, blocks, slice_packets);
#pragma unroll
        for (int i = 0; i < (ROUNDS - TILE_ROUNDS) * LIVE * (STRIP_K / 8); i++)
          (&own.input[0][0][0])[i] = (&own.input[TILE_ROUNDS % ROUNDS][0][0])[i];
      }
    }
    if constexpr (HAS_FACTORS<Format>)
#pragma unroll
      for (int i = 0; i < BLOCKS * LIVE; i++)
        apply_factors(sums[i / LIVE % THIN_BLOCKS][i / LIVE / THIN_BLOCKS * LIVE + i % LIVE], factors[i / LIVE]);
  }

  INLINE float& partial_of(int block, int staged_octet, int i) const {
    return scratch
        .partial[warp % HALF][staged_octet * 8 + lane % 4 * 2 + i % 2][block * BLOCK_ROWS + i / 2 * 8 + lane / 4];
  }

  // Half of the warps leave their sums of the first two octets in the scratch, and the others add theirs. With
  // one octet there is room for all at once: the others take the place of the second octet.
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
  // `output` loads is under way while the sums are staged. `done` counts the octets of sums that have been written.
  template <class Shape, class Output>
  INLINE void write_rows(const MatmulJob& job, u32 done, bool has_one_octet, Output output) {
    constexpr int BLOCK_COLUMNS = BLOCK_ROWS / Shape::panes, TEAM = WORKERS / STAGED_ROWS,
                  EACH = THIN_BLOCKS * BLOCK_COLUMNS / TEAM;
    const int staged = thread_id() / TEAM, column = thread_id() % TEAM * EACH;
    const u32 octet = done + staged / 8, shift = set_shift(job.rows);
    const int row = (octet & ((1 << shift) - 1)) * 8 + staged % 8;
    const int in_job = (octet >> shift) * THIN_BLOCKS * BLOCK_COLUMNS + column;
    const int first = job.first_block * BLOCK_COLUMNS + in_job;
    const bool works = row < job.rows && in_job < job.blocks * BLOCK_COLUMNS;
    output(Span<1, EACH, 1>{works ? row : 0, first, works ? Shape::columns - first : 0, nullptr, 0}, [&]() INLINED {
      stage(has_one_octet);
      MatmulResult<Shape::panes, 1, EACH> result = {};
      if constexpr (Shape::mean_parts != 0) result.mean[0] = scratch.mean_of(row);
      auto add_row = [&](int own) INLINED {
#pragma unroll
        for (int i = 0; i < Shape::panes * HALF; i++) {
          const int pane = i / HALF;
          const int at = column / BLOCK_COLUMNS * BLOCK_ROWS + pane * BLOCK_COLUMNS + column % BLOCK_COLUMNS;
          const auto terms = *reinterpret_cast<const Packet<float, EACH>*>(&scratch.partial[i % HALF][own][at]);
#pragma unroll
          for (int j = 0; j < EACH; j++) result.dot[pane].at[j] += terms.at[j];
        }
      };
      add_row(staged);
      if (has_one_octet) add_row(staged ^ 8);
      return result;
    });
  }

  template <class WithOutput>
  INLINE void run(const MatmulJob& job, WithOutput with_output) {
    const u32 rows = uniform(job.rows);
    const MeanParts mean_parts = MeanParts::of_job(worker, job, with_output);
    if (LOADS_AHEAD && rows <= 8) multiply<1>(job, rows, mean_parts);
    else if (rows <= 16) multiply<2>(job, rows, mean_parts);
    else multiply<4>(job, rows, mean_parts);
    // After a missed deadline, a table of pairs that the output expression reads may hold anything.
    if (CHOICES && uniform(worker.any_missed())) return;
    const u32 octets = ((uniform(job.blocks) - 1) / THIN_BLOCKS << set_shift(rows)) + ceil_div(rows, 8);
#pragma unroll 1
    for (u32 done = 0;; done += STAGED_ROWS / 8) {
      with_output([&](auto shape, auto output)
                      INLINED { write_rows<decltype(shape)>(job, done, done + 1 == octets, output); });
      if (done + STAGED_ROWS / 8 >= octets) return;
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
  prefetch_norm_weight(worker, with_output);
  worker.each_job([&](const Job& job)
                      INLINED { M{worker, worker.scratch<typename M::Scratch>()}.run(job.matmul, with_output); });
  worker.publish();
}
