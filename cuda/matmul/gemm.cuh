// A matmul of many rows, whose input is already in bfloat16.
//
// The weights are the A operand, a block for each warp, and the rows are N, so the time follows the live rows. For each
// strip of K the loaders send the weights and the rows. All the matmuls of one format share this code, and differ only
// in their output expressions.
#pragma once
#include "base/wgmma.cuh"
#include "formats/traits.cuh"
#include "kernel/columns.cuh"
#include "matmul/norm.cuh"
#include "matmul/result.cuh"

template <class Format>
struct Gemm {
  static constexpr int STRIPS = Format::SLICE_STRIPS, OCTETS = TILE_ROWS / 8, SUMS = 4 * OCTETS;
  static constexpr int STAGED_ROWS = smaller(TILE_ROWS, 32), TILE_COLUMNS = WARPS * BLOCK_ROWS;
  // The most for multiply_in_runs. A kernel that also has the sums of 256 rows would spill.
  static constexpr int RUN_ROWS = STRIPS < 4 || TILE_ROWS > 128 ? 0 : smaller(TILE_ROWS, 64);
  static constexpr u32 FRAGMENT_BYTES = SWIZZLES_OPERANDS ? 16 * sizeof(bf16) : 256;  // along a strip of the input
  static_assert(INPUT_SLOTS >= 2 && INPUT_SLOT_BYTES >= TILE_ROWS * STRIP_K * sizeof(bf16));

  struct Scratch {
    alignas(16) float staged[STAGED_ROWS][TILE_COLUMNS + 4];  // the padding spreads rows over the banks

    // For a norm before the matmul. They lie in that padding.
    INLINE float& mean_of(u32 row) { return staged[row / 4][TILE_COLUMNS + row % 4]; }
  };

  Worker& worker;
  Scratch& scratch;
  const u32 warp = warp_id(), lane = lane_id();
  float sums[SUMS];  // four for each octet of rows, as mma() lays them out
  float2 factors = {};

  INLINE Format take_weights(u32 strip) {
    Format weights;
    load_strip(weights, worker.take_tile(), warp * STRIPS + strip % STRIPS, lane, worker.launch.weights);
    if constexpr (HAS_FACTORS<Format>) factors = weights.factors();
    return weights;
  }

  INLINE void free_weights(u32 strip, u32 strips, u32 loaded = 0) {
    if (strip % STRIPS == STRIPS - 1 || strip + 1 == strips) worker.free_tile(loaded);
  }

  // A tile of the ring of inputs holds `tile_strips` strips, end to end.
  INLINE const char* rows_of(InputRing::Cursor tile, u32 strip, u32 tile_strips, u32 rows) const {
    const u32 strip_bytes = round_up(rows, 8) * STRIP_K * sizeof(bf16);
    return reinterpret_cast<const char*>(worker.tile_at(tile)) + (strip & (tile_strips - 1)) * strip_bytes;
  }

  INLINE static u64 describe_input(const char* start) {
    return SWIZZLES_OPERANDS ? describe_swizzled_rows(start) : describe_matrices(start, 128, 1024);
  }

  INLINE static bool ends_tile(u32 strip, u32 tile_strips, u32 strips) {
    return !((strip + 1) & (tile_strips - 1)) || strip + 1 == strips;
  }

  INLINE void take_fragments(uint4 (&fragments)[4], u32 strip) {
    const Format weights = take_weights(strip);
#pragma unroll
    for (int i = 0; i < 4; i++) fragments[i] = weights.fragment(i);
  }

  // All that the next strip needs is made ready while this one's wgmmas run. None may be left running from one turn of
  // the loop to the next: ptxas would then set its registers aside for the whole kernel, for every N.
  template <int N>
  INLINE void multiply_with_wgmma_of(uint4 (&next)[4], u32 rows, u32 strips) {
    constexpr u32 TILE_STRIPS = input_tile_strips(N);
    auto describe = [&](InputRing::Cursor tile, u32 strip)
                        INLINED { return describe_input(rows_of(tile, strip, TILE_STRIPS, rows)); };
    constexpr bool TAKES_TURNS = N > 64;  // fewer rows leave the tensor cores idle anyway
    const Turns turns;
    u64 input = describe(worker.inputs, 0);
#pragma unroll 1
    for (u32 strip = 0; strip < strips; strip++) {
      uint4 fragments[4];
      const u32 zero = worker.launch.zero;  // a plain copy would be dropped, and `next` loaded over operands in use
#pragma unroll
      for (int i = 0; i < 4; i++)
        fragments[i] = {next[i].x ^ zero, next[i].y ^ zero, next[i].z ^ zero, next[i].w ^ zero};
#pragma unroll
      for (uint4& fragment : fragments) pin(fragment);
      pin<N / 2>(sums);
      __syncwarp();
      if (TAKES_TURNS) turns.take(strip == 0);
      fence_wgmma();
#pragma unroll
      for (int i = 0; i < 4; i++) start_wgmma<N>(sums, fragments[i], moved_on(input, i * FRAGMENT_BYTES));
      commit_wgmmas();
      if (TAKES_TURNS) turns.pass(strip + 1 == strips);
      free_weights(strip, strips, __float_as_uint(factors.x));  // the wgmmas have had to wait for the other loads
      const bool moves_on = ends_tile(strip, TILE_STRIPS, strips);
      const auto tile = moves_on ? worker.inputs.after(1) : worker.inputs;
      bool has_landed = true;
      if (strip + 1 < strips) take_fragments(next, strip + 1), has_landed = worker.has_input(tile);
      input = describe(tile, strip + 1);
      __syncwarp();
      await_wgmmas<0>();
      pin<N / 2>(sums);
      if (moves_on) worker.free_input();
      if (!has_landed) worker.take_input(tile);
    }
  }

  // With few rows, a strip of 4-bit weights is too little to pay for a turn of that loop. So this takes a run of strips
  // at a time, and decodes each while the wgmmas of the one before it run.
  template <int N = 16>
  INLINE void multiply_in_runs(u32 rows, u32 strips) {
    if constexpr (N < RUN_ROWS)
      if (rows > N) return multiply_in_runs<N + 16>(rows, strips);
    constexpr u32 TILE_STRIPS = input_tile_strips(N), RUN = smaller(STRIPS, TILE_STRIPS);
#pragma unroll 1
    for (u32 first = 0; first < strips; first += RUN) {
      const uint4* tile = worker.take_tile();
      Format weights[RUN];
      u32 loaded = 0;
#pragma unroll
      for (int s = 0; s < RUN; s++) {
        load_strip(weights[s], tile, warp * STRIPS + first % STRIPS / RUN * RUN + s, lane, worker.launch.weights);
        loaded |= weights[s].loaded();
      }
      if constexpr (HAS_FACTORS<Format>) factors = weights[0].factors();
      worker.take_input(worker.inputs);
      const u32 last = min(first + RUN, strips) - 1;
      free_weights(last, strips, loaded);
      pin<N / 2>(sums);
#pragma unroll
      for (int s = 0; s < RUN; s++) {
        // A strip past the last has no input, so it gets the last one's, and zeros for weights. Its padding would not
        // do, as that may share a zero point with the strip before it.
        if (s && first + s > last) weights[s] = {};
        const u64 input = describe_input(rows_of(worker.inputs, min(first + s, last), TILE_STRIPS, rows));
        uint4 fragments[4];
#pragma unroll
        for (int i = 0; i < 4; i++) fragments[i] = weights[s].fragment(i), pin(fragments[i]);
        fence_wgmma();
#pragma unroll
        for (int i = 0; i < 4; i++) start_wgmma<N>(sums, fragments[i], moved_on(input, i * FRAGMENT_BYTES));
      }
      commit_wgmmas();
      await_wgmmas<0>();
      pin<N / 2>(sums);
      if (ends_tile(last, TILE_STRIPS, strips)) worker.free_input();
    }
  }

  // wgmma's N is part of the instruction.
  template <int LEAST = RUN_ROWS + 16, int MOST = TILE_ROWS>
  INLINE void multiply_with_wgmma(uint4 (&first)[4], u32 rows, u32 strips) {
    constexpr int MIDDLE = (LEAST + MOST) / 32 * 16;
    if constexpr (LEAST == MOST) multiply_with_wgmma_of<LEAST>(first, rows, strips);
    else if (rows <= MIDDLE) multiply_with_wgmma<LEAST, MIDDLE>(first, rows, strips);
    else multiply_with_wgmma<MIDDLE + 16, MOST>(first, rows, strips);
  }

  INLINE void multiply_with_mma(u32 rows, u32 strips) {
    auto& octets = reinterpret_cast<float (&)[OCTETS][4]>(sums);
    const u32 tile_strips = input_tile_strips(rows);
#pragma unroll 1
    for (u32 strip = 0; strip < strips; strip++) {
      const Format weights = take_weights(strip);
      const uint4 fragments[] = {weights.fragment(0), weights.fragment(1), weights.fragment(2), weights.fragment(3)};
      free_weights(strip, strips, weights.loaded());
      // One load gives the B operands of eight rows for half of the strip.
      worker.take_input(worker.inputs);
      const Operands<STRIP_K, TILE_ROWS> input{(bf16*)rows_of(worker.inputs, strip, tile_strips, rows)};
      __syncwarp();
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++) {
        if (octet % 2 == 0 && octet * 8 >= rows) break;
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const uint4 b =
              load_matrices(input.address(lane_id() % 8, half * 32 + lane_id() / 8 * 8) + octet * 8 * STRIP_K);
          mma(octets[octet], fragments[2 * half], b.x, b.y);
          mma(octets[octet], fragments[2 * half + 1], b.z, b.w);
        }
      }
      if (ends_tile(strip, tile_strips, strips)) worker.free_input();
    }
  }

  // Adds to the first of `sums` the `octets` octets from `first` of the other parts, AT_ONCE parts at a time and always
  // in their order.
  template <int MOST, int AT_ONCE>
  INLINE void add_parts(const float4* first, u32 octets, u32 own_part, u32 parts) {
#pragma unroll 1
    for (u32 done = 0; done + 1 < parts; done += AT_ONCE) {
      float4 terms[AT_ONCE][MOST];
#pragma unroll
      for (int i = 0; i < AT_ONCE * MOST; i++) {
        const u32 other = done + i / MOST, part = other + (other >= own_part), octet = i % MOST;
        terms[i / MOST][octet] =
            part < parts && octet < octets ? __ldcg(first + (part * OCTETS + octet) * WORKERS) : float4{};
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE * MOST; i++) {
        const float4 term = terms[i / MOST][i % MOST];
        float* sum = sums + i % MOST * 4;
        sum[0] += term.x, sum[1] += term.y, sum[2] += term.z, sum[3] += term.w;
      }
    }
  }

  // Brings the sums from the octet `first` to the front, as registers cannot be indexed.
  template <int STEP = OCTETS / 2>
  INLINE void move_to_front(u32 first) {
    if (first & STEP)
#pragma unroll
      for (int i = 0; i < smaller(SUMS - 4 * STEP, SUMS / 2 + 4 * STEP); i++) sums[i] = sums[i + 4 * STEP];
    if constexpr (STEP > 1) move_to_front<STEP / 2>(first);
  }

  // Where K is split, every part adds up and finishes its own share of the rows, and stores its sums of the others. All
  // the parts run at the same time, and no SM writes its slot again until a later wave, by which time all have read it.
  INLINE void exchange_sums(const MatmulJob& job, u32& first_row, u32& rows) {
    const Launch& launch = worker.launch;
    const u32 octets = ceil_div(rows, 8), parts = uniform(job.parts), part = uniform(job.part);
    const u32 first = octets * part / parts, own = octets * (part + 1) / parts - first;
    float4* slots = reinterpret_cast<float4*>(launch.partial_sums) + job.first_partial * OCTETS * WORKERS + thread_id();
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++)
      if (const float* sum = sums + 4 * octet; octet < octets && octet - first >= own)
        __stcg(slots + (part * OCTETS + octet) * WORKERS, float4{sum[0], sum[1], sum[2], sum[3]});
    const u32 stamp = worker.step * launch.op_count + worker.task().op + 1;
    u32* flags = launch.partial_flags + job.first_partial * EVENT_WORDS;
    sync_workers();
    if (worker.leads()) release_global(flags + part * EVENT_WORDS, stamp);
    move_to_front(first);
    if (own && thread_id() < parts && thread_id() != part && !worker.missed)
      if (!poll(launch.deadline_ns, [&] { return acquire_global(flags + thread_id() * EVENT_WORDS) == stamp; }))
        worker.missed = FAULT_RING;
    sync_workers();
    slots += first * WORKERS;
    if (own <= 1) add_parts<1, 15>(slots, own, part, parts);
    else if (own <= 4) add_parts<smaller(4, OCTETS / 2), 3>(slots, own, part, parts);
    else if (OCTETS > 8) add_parts<OCTETS / 2, 1>(slots, own, part, parts);
    first_row += first * 8, rows = own ? min(own * 8, rows - first * 8) : 0;
  }

  // Turns the sums of the STAGED_ROWS rows from `first` about, through shared memory. They are among [LEAST, MOST).
  template <int LEAST = 0, int MOST = TILE_ROWS>
  INLINE void stage(u32 first) {
    if constexpr (constexpr int MIDDLE = (LEAST + MOST) / 2; MOST - LEAST > STAGED_ROWS) {
      if (first < MIDDLE) stage<LEAST, MIDDLE>(first);
      else stage<MIDDLE, MOST>(first);
    } else {
      float* own = &scratch.staged[lane % 4 * 2][warp * BLOCK_ROWS + lane / 4];
#pragma unroll
      for (int i = 0; i < STAGED_ROWS / 2; i++)
        own[(i / 4 * 8 + i % 2) * (TILE_COLUMNS + 4) + i % 4 / 2 * 8] = sums[LEAST / 2 + i];
      asm volatile("");  // or the stores would be shared, and each sum picked out of them all
    }
  }

  // Shape gives columns and panes, as for Matvec, and packet: the columns that fill a store of 16 bytes. A team of
  // threads takes a row, and what `output` loads is under way while the sums are staged.
  template <class Shape, class Output>
  INLINE void write_rows(Output output, int first_block, int first_row, u32 rows) {
    constexpr int BLOCK_COLUMNS = BLOCK_ROWS / Shape::panes, COLUMNS = WARPS * BLOCK_COLUMNS;
    constexpr int TEAM = WORKERS / STAGED_ROWS, PACKET = smaller(Shape::packet, COLUMNS / TEAM);
    using Columns = Span<TEAM, PACKET, COLUMNS / TEAM / PACKET>;
    const int first = first_block * BLOCK_COLUMNS, row = thread_id() / TEAM;
    const int count = Shape::columns % COLUMNS ? Shape::columns - first : COLUMNS;
#pragma unroll 1
    for (u32 done = 0; done < rows; done += STAGED_ROWS) {
      const bool works = done + row < rows;
      const Columns span{first_row + int(works ? done + row : 0), first, works ? count : 0};
      output(span, [&]() INLINED {
        if (done) sync_workers();  // the last rows have been read
        stage(done);
        sync_workers();
        MatmulResult<Shape::panes, 1, Columns::N> result;
        if constexpr (Shape::mean_parts != 0) result.mean[0] = scratch.mean_of(span.row);
#pragma unroll
        for (int pane = 0; pane < Shape::panes; pane++)
#pragma unroll
          for (int i = 0; i < Columns::N; i += 4) {
            const int own = span.offset(i),
                      at = own / BLOCK_COLUMNS * BLOCK_ROWS + pane * BLOCK_COLUMNS + own % BLOCK_COLUMNS;
            const float4 four = *reinterpret_cast<const float4*>(&scratch.staged[row][at]);
            float* to = result.dot[pane].at + i;
            to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
          }
        return result;
      });
    }
  }

  template <class WithOutput>
  INLINE void run(const MatmulJob& job, WithOutput with_output) {
    u32 first_row = job.first_row, rows = uniform(job.rows);
    if constexpr (FOLDS_NORMS)
      MeanParts::of_job(worker, job, with_output).template add_up<WORKERS / ROWS, 4>(rows, scratch);
    if (CLUSTER > 1 && uniform(job.multicasts))  // see InputLoader::send_rows
      while (worker.inputs.slot) worker.take_input(worker.inputs), worker.free_input();
#pragma unroll
    for (float& sum : sums) sum = 0.0f;
    if constexpr (const u32 strips = uniform(job.strips); HAS_WGMMA) {
      if constexpr (RUN_ROWS != 0)
        if (rows <= RUN_ROWS) multiply_in_runs(rows, strips);
      if constexpr (RUN_ROWS < TILE_ROWS)
        if (!RUN_ROWS || rows > RUN_ROWS) {
          uint4 first[4];
          take_fragments(first, 0), worker.take_input(worker.inputs);
          multiply_with_wgmma(first, rows, strips);
        }
    } else {
      multiply_with_mma(rows, strips);
    }
    if constexpr (HAS_FACTORS<Format>)
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++) apply_factors(sums + 4 * octet, factors);
    if (uniform(job.parts) > 1) exchange_sums(job, first_row, rows);
    with_output([&](auto shape, auto output)
                    INLINED { write_rows<decltype(shape)>(output, job.first_block, first_row, uniform(rows)); });
  }
};

// `with_output(use)` calls use(Shape{}, output) with those of the running task.
template <class Format, class WithOutput>
INLINE void gemm(Worker& worker, WithOutput with_output) {
  using G = Gemm<Format>;
  prefetch_norm_weight(worker, with_output);
  worker.begin_jobs();
  worker.each_job([&](const Job& job)
                      INLINED { G{worker, worker.scratch<typename G::Scratch>()}.run(job.matmul, with_output); });
  worker.publish();
}
