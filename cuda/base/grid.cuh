// Grid-stride loops, for the small kernels that run outside the megakernel.
#pragma once
#include "base/ptx.cuh"

INLINE u64 grid_thread() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE u64 grid_threads() { return u64(gridDim.x) * blockDim.x; }
