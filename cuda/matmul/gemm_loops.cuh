// The loops over K of a matmul of many rows. They take each strip's weights and input from the rings.
#pragma once
#include "base/wgmma.cuh"
#include "formats/traits.cuh"
#include "kernel/worker.cuh"

constexpr int TILE_OCTETS = TILE_ROWS / 8;

// A thread's share of a job's sums: four for each octet of rows, as mma() lays them out.
using TileSums = float[4 * TILE_OCTETS];

template <class Format>
struct GemmLoops {
  static constexpr int STRIPS = Format::SLICE_STRIPS;
  static constexpr u32 FRAGMENT_BYTES = SWIZZLES_OPERANDS ? 16 * sizeof(bf16) : 256;  // along a strip of the input
  static_assert(INPUT_SLOTS >= 2 && INPUT_SLOT_BYTES >= TILE_ROWS * STRIP_K * sizeof(bf16));

  Worker& worker;
  TileSums& sums;
  const u32 warp = warp_id(), lane = lane_id();
  float2 factors = {};
  u32 shared_strips = 0;  // of a job that multicasts: those whose slot it fills again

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
  INLINE static u32 offset_of(InputRing::Cursor tile, u32 strip, u32 tile_strips, u32 rows) {
    const u32 strip_bytes = round_up(rows, 8) * STRIP_K * sizeof(bf16);
    return tile.offset_bytes() + (strip & (tile_strips - 1)) * strip_bytes;
  }

  INLINE static u64 describe_input(const char* start) {
    return SWIZZLES_OPERANDS ? describe_swizzled_rows(start) : describe_matrices(start, 128, 1024);
  }

  INLINE static bool ends_tile(u32 strip, u32 tile_strips, u32 strips) {
    return !((strip + 1) & (tile_strips - 1)) || strip + 1 == strips;
  }

  // See InputLoader::multicast_rows.
  template <int N>
  INLINE void free_input(u32 strip) {
    const u32 slot = worker.inputs.slot;
    worker.free_input();
    if constexpr (can_multicast(N))
      if (lane < CLUSTER && strip < shared_strips && !worker.missed)
        arrive_in_cluster(control.both_have_room[slot], lane);
  }

  INLINE void take_fragments(uint4 (&fragments)[4], u32 strip) {
    const Format weights = take_weights(strip);
#pragma unroll
    for (int i = 0; i < 4; i++) fragments[i] = weights.fragment(i);
  }

  template <int N>
  INLINE void start_strip(uint4 (&fragments)[4], u64 input) {
#pragma unroll
    for (uint4& fragment : fragments) pin(fragment);
    fence_wgmma();
#pragma unroll
    for (int i = 0; i < 4; i++) start_wgmma<N>(sums, fragments[i], moved_on(input, i * FRAGMENT_BYTES));
    commit_wgmmas();
  }

  // The waits and loads for a strip take some 600 cycles, so each is made ready while the one before it runs, and the
  // other warpgroup fills the gaps. No wgmma may be left running from one turn of a loop to the next, as ptxas would
  // then serialise them all.
  template <int N>
  INLINE void multiply_in_pairs(u32 rows, u32 strips) {
    constexpr u32 TILE_STRIPS = input_tile_strips(N);
    const u64 inputs = describe_input(worker.tiles);
    auto describe = [&](InputRing::Cursor tile, u32 strip)
                        INLINED { return moved_on(inputs, offset_of(tile, strip, TILE_STRIPS, rows)); };
    uint4 even[4];
    take_fragments(even, 0), worker.take_input(worker.inputs);
    pin<N / 2>(sums);
#pragma unroll 1
    for (u32 strip = 0;; strip += 2) {
      __builtin_assume(strip % 2 == 0);
      const bool has_odd = strip + 1 < strips, is_last = strip + 2 >= strips;
      u64 input = describe(worker.inputs, strip);
      __syncwarp();
      start_strip<N>(even, input);
      uint4 odd[4] = {};  // past the last strip, these zeros multiply that strip's input again
      if (has_odd) {
        if (STRIPS == 1) worker.free_tile();  // the wgmmas have had to wait for its loads
        take_fragments(odd, strip + 1);
        const auto tile = TILE_STRIPS == 1 ? worker.inputs.after(1) : worker.inputs;
        if (TILE_STRIPS == 1) worker.take_input(tile);
        input = describe(tile, strip + 1);
      }
      __syncwarp();
      start_strip<N>(odd, input);
      if (is_last || (strip + 2) % STRIPS == 0) worker.free_tile(__float_as_uint(factors.x));
      await_wgmmas<1>();
      if (TILE_STRIPS == 1 && has_odd) free_input<N>(strip);
      if (!is_last) take_fragments(even, strip + 2);
      __syncwarp();
      await_wgmmas<0>();
      pin<N / 2>(sums);
      const bool moves_on = is_last || (strip + 2) % TILE_STRIPS == 0;
      if (moves_on) free_input<N>(strip + 1);
      if (is_last) break;
      if (moves_on) worker.take_input(worker.inputs);
    }
  }

  // With few rows, the wgmmas are too short to hide those waits. So this waits once for a run of strips, which share a
  // tile of inputs, and decodes each while the one before it runs.
  template <int N>
  INLINE void multiply_in_runs(u32 rows, u32 strips) {
    constexpr u32 TILE_STRIPS = input_tile_strips(N);
    // A kernel that has the sums of 256 rows has no registers for longer runs.
    constexpr u32 RUN = STRIPS > 1 && TILE_STRIPS >= 4 && TILE_ROWS < 256 ? 4 : 2;
    constexpr u32 WEIGHT_TILES = ceil_div(RUN, STRIPS);
    static_assert(RUN <= TILE_STRIPS);
    const u64 inputs = describe_input(worker.tiles);
    pin<N / 2>(sums);
#pragma unroll 1
    for (u32 first = 0; first < strips; first += RUN) {
      __builtin_assume(first % RUN == 0);
      const u32 left = strips - first;
      const bool has_two_tiles = WEIGHT_TILES > 1 && left > STRIPS;
      const WeightRing::Cursor tiles[] = {worker.ring, worker.ring.after(has_two_tiles)};
      worker.take_tiles<WEIGHT_TILES>(tiles);
      Format weights[RUN];
      u32 loaded = 0;
#pragma unroll
      for (u32 s = 0; s < RUN; s++) {
        const u32 number = warp * STRIPS + (first + s) % STRIPS;
        load_strip(weights[s], worker.tile_at(tiles[s / STRIPS]), number, lane, worker.launch.weights);
        loaded |= weights[s].loaded();
      }
      if constexpr (HAS_FACTORS<Format>) factors = weights[0].factors();
      __syncwarp();
#pragma unroll
      for (u32 s = 0; s < RUN; s++) {
        // A strip past the last has no input, so it gets the last one's, and zeros for weights. Its padding would not
        // do, as that may share a zero point with the strip before it.
        if (s && s >= left) weights[s] = {};
        uint4 fragments[4];
#pragma unroll
        for (int i = 0; i < 4; i++) fragments[i] = weights[s].fragment(i);
        const u32 strip = first + (s ? min(s, left - 1) : 0);
        start_strip<N>(fragments, moved_on(inputs, offset_of(worker.inputs, strip, TILE_STRIPS, rows)));
        if (s == 0 && (left <= RUN || (first + RUN) % STRIPS == 0)) worker.free_tiles(1 + has_two_tiles, lane, loaded);
      }
      await_wgmmas<0>();
      pin<N / 2>(sums);
      if (left <= RUN || (first + RUN) % TILE_STRIPS == 0) worker.free_input();
    }
  }

  // wgmma's N is part of the instruction.
  template <int LEAST = 16, int MOST = TILE_ROWS>
  INLINE void multiply_with_wgmma(u32 rows, u32 strips) {
    constexpr int MIDDLE = (LEAST + MOST) / 32 * 16;
    if constexpr (LEAST == MOST && MOST <= MOST_RUN_ROWS) multiply_in_runs<MOST>(rows, strips);
    else if constexpr (LEAST == MOST) multiply_in_pairs<MOST>(rows, strips);
    else if (rows <= MIDDLE) multiply_with_wgmma<LEAST, MIDDLE>(rows, strips);
    else multiply_with_wgmma<MIDDLE + 16, MOST>(rows, strips);
  }

  INLINE void multiply_with_mma(u32 rows, u32 strips) {
    auto& octets = reinterpret_cast<float (&)[TILE_OCTETS][4]>(sums);
    const u32 tile_strips = input_tile_strips(rows);
#pragma unroll 1
    for (u32 strip = 0; strip < strips; strip++) {
      const Format weights = take_weights(strip);
      const uint4 fragments[] = {weights.fragment(0), weights.fragment(1), weights.fragment(2), weights.fragment(3)};
      free_weights(strip, strips, weights.loaded());
      // One load gives the B operands of eight rows for half of the strip.
      worker.take_input(worker.inputs);
      const Operands<STRIP_K, TILE_ROWS> input{
          reinterpret_cast<bf16*>(worker.tiles + offset_of(worker.inputs, strip, tile_strips, rows))};
      __syncwarp();
#pragma unroll
      for (int octet = 0; octet < TILE_OCTETS; octet++) {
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

  INLINE void run(const MatmulJob& job, u32 rows) {
    if (CLUSTER > 1 && uniform(job.multicasts)) {  // see InputLoader::multicast_rows
      while (worker.inputs.slot) worker.take_input(worker.inputs), worker.free_input();
      shared_strips = max(job.strips, INPUT_SLOTS) - INPUT_SLOTS;
    }
#pragma unroll
    for (float& sum : sums) sum = 0.0f;
    if constexpr (HAS_WGMMA) multiply_with_wgmma(rows, uniform(job.strips));
    else multiply_with_mma(rows, uniform(job.strips));
    if constexpr (HAS_FACTORS<Format>)
#pragma unroll
      for (int octet = 0; octet < TILE_OCTETS; octet++) apply_factors(sums + 4 * octet, factors);
  }
};
