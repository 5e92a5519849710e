// Two SMs in a cluster multiply the same rows by different columns. Each loads half of a tile of those rows and
// multicasts it to both, since a matmul of many rows is bound by what L2 can deliver. CLUSTER is 1 without them.
#pragma once
#include "base/mbarrier.cuh"

// For all the threads of both SMs. An SM's shared memory may be touched only between its first and its last.
INLINE void sync_cluster() {
  if constexpr (CLUSTER > 1) {
    __syncwarp();
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  }
}

INLINE u32 rank_in_cluster() { return blockIdx.x % CLUSTER; }

// At the other SM's copy of the barrier.
INLINE void arrive_at_partner(Mbarrier& barrier) {
  asm volatile(
      "{ .reg .u32 other; mapa.shared::cluster.u32 other, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [other]; }" ::
          "r"(shared_address(&barrier)),
      "r"(rank_in_cluster() ^ 1)
      : "memory");
}

// As BulkTransport::copy, but this SM sends only its half of each piece, to the same place in both. The other half may
// land before the bytes are expected, which cannot end the barrier's phase, as that also takes this arrival.
INLINE void multicast_half(char* tile, const char* source, u32 bytes, u32 pieces, u32 stride_bytes, Mbarrier& landed) {
  const u32 half = bytes / 2, own = rank_in_cluster() * half;
  landed.arrive_expecting(pieces * bytes);
#pragma unroll 1
  for (u32 i = 0; i < pieces; i++)
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
        "%4;" ::"r"(shared_address(tile) + i * bytes + own),
        "l"(source + u64(i) * stride_bytes + own), "r"(half), "r"(shared_address(&landed)), "h"((unsigned short)0b11)
        : "memory");
}
