// Small kernels that run outside the token loop.
#pragma once
#include "packing.cuh"

INLINE u64 grid_thread() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE u64 grid_threads() { return u64(gridDim.x) * blockDim.x; }

// Copies `rows` plain rows of a matrix to their packed places. A pack of several panes gives each
// pane an equal share of every block.
extern "C" __global__ void pack_rows(bf16* pack, const bf16* plain, u32 first_row, u32 rows, u32 depth, u32 pane, u32 panes) {
  const u32 share = BLOCK_ROWS / panes;
  for (u32 i = grid_thread(); i < rows * depth; i += grid_threads()) {
    const u32 row = first_row + i / depth, packed_row = row / share * BLOCK_ROWS + pane * share + row % share;
    pack[matrix_index(packed_row, i % depth, round_up(depth, WARP_DEPTH))] = plain[i];
  }
}

// The same bits as RandomWeights in mpkspec/checkpoint/random_weights.py. A view has a `table` of the rows that it
// takes from the stored tensor, or from its transpose.
extern "C" __global__ void random_rows(bf16* plain, const u32* table, u32 first_row, u32 rows, u32 depth, u32 transposed,
                                       u32 key, float step) {
  for (u32 i = grid_thread(); i < rows * depth; i += grid_threads()) {
    const u32 row = table ? table[i / depth] : first_row + i / depth, k = i % depth;
    const u32 bits = transposed ? scramble(scramble(key + k) ^ row) : scramble(scramble(key + row) ^ k);
    assign(plain[i], float(int(bits) >> 8) * step);
  }
}

extern "C" __global__ void fill_with_noise(u32* words, u64 count) {
  for (u64 i = grid_thread(); i < count; i += grid_threads()) words[i] = scramble(i);
}

// Reads a buffer once, for the bandwidth that the floor is computed from. `count` is a multiple of
// 4 * blockDim.x, and the grid covers it.
extern "C" __global__ void stream_read(const uint4* data, u32* sink) {
  const uint4* own = data + u64(blockIdx.x) * blockDim.x * 4 + threadIdx.x;
  u32 mixed = 0;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint4 words = own[i * blockDim.x];
    mixed ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  if (mixed == 0x5EED5EEDu) *sink = mixed;  // keeps the loads alive
}

// The smallest step that %globaltimer is seen to take.
extern "C" __global__ void measure_tick(u32* tick_ns) {
  u32 smallest = ~0u, last = stamp_ns();
  for (int changes = 0; changes < 64;)
    if (const u32 now = stamp_ns(); now != last) smallest = min(smallest, now - last), last = now, changes++;
  *tick_ns = smallest;
}
