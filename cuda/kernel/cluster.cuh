// Two SMs in a cluster multiply the same rows by different columns. Each loads half of a tile of those rows and
// multicasts it to both, since a matmul of many rows is bound by what L2 can deliver. CLUSTER is 1 without them.
#pragma once
#include "base/mbarrier.cuh"

// A barrier for all the threads of both SMs, at the kernel's start and end. Only in between may one SM touch the
// other's shared memory.
INLINE void sync_cluster() {
  if constexpr (CLUSTER > 1) {
    __syncwarp();
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  }
}

INLINE u32 rank_in_cluster() { return blockIdx.x % CLUSTER; }

// At one SM's copy of the barrier, `count` times.
INLINE void arrive_in_cluster(Mbarrier& barrier, u32 rank, u32 count = 1) {
  asm volatile(
      "{ .reg .u32 own; mapa.shared::cluster.u32 own, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [own], %2; }" ::
          "r"(shared_address(&barrier)),
      "r"(rank), "r"(count)
      : "memory");
}

// As BulkTransport::copy, but this SM sends only its half of the tile, to the same place in both. The other half may
// land before the bytes are expected, which cannot end the barrier's phase, as that also takes this arrival.
INLINE void multicast_half(char* tile, const char* source, u32 bytes, Mbarrier& landed) {
  const u32 half = bytes / 2, own = rank_in_cluster() * half;
  landed.arrive_expecting(bytes);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
      "%4;" ::"r"(shared_address(tile) + own),
      "l"(source + own), "r"(half), "r"(shared_address(&landed)), "h"((unsigned short)0b11)
      : "memory");
}
