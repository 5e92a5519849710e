// Kernels that measure the card.
#pragma once
#include "base/grid.cuh"

extern "C" __global__ void fill_with_noise(u32* words, u64 count) {
  for (u64 i = grid_thread(); i < count; i += grid_threads()) words[i] = scramble(i);
}

// Reads a buffer once, to measure the memory bandwidth. Each thread reads four uint4s, and the grid covers the buffer.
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
