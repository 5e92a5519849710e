// The two ways in which a loader moves a tile from global memory into the ring.
//
// A transport has LANES threads. All of them run the loader's code together, and each arrives once on a tile's barrier.
// They branch on values that other warps write only through all(), any() and from_leader(), so they never diverge.
#pragma once
#include "base/mbarrier.cuh"

// One thread, which issues cp.async.bulk (TMA) copies. From sm_90.
struct BulkTransport {
  static constexpr int LANES = 1;
  using Policy = u64;  // how long L2 keeps what is copied

  // With elect.sync, ptxas knows that one lane is active, and does not loop over the lanes for each copy.
  INLINE static bool takes_part() {
    u32 is_elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
    return is_elected;
  }
  INLINE static bool leads() { return true; }
  INLINE static bool all(bool vote) { return vote; }
  INLINE static bool any(bool vote) { return vote; }
  INLINE static u32 from_leader(u32 value) { return value; }
  INLINE static void gather() {}

  INLINE static Policy read_once() {
    Policy policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
  }

  INLINE static Policy read_again() {
    Policy policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
  }

  // Every acquire empties the SM's L1, so this one fences only when the count has been reached.
  INLINE static bool acquire_if_reached(const u32* word, u32 least) {
    u32 value;
    asm volatile("ld.relaxed." HANDOFF_SCOPE ".global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    if (!has_reached(value, least)) return false;
    asm volatile("fence.acquire." HANDOFF_SCOPE ";" ::: "memory");
    return true;
  }

  // Bulk copies go through the async proxy. These order them after the accesses that this thread has made or acquired.
  INLINE static void fence_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
  INLINE static void fence_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

  // Copies `pieces` runs of `bytes`, which lie `stride_bytes` apart, end to end into `tile`.
  INLINE static void copy(char* tile, const char* source, u32 bytes, u32 pieces, u32 stride_bytes, Mbarrier& landed,
                          Policy policy) {
    auto copy_piece = [&](u32 i) INLINED {
      asm volatile(
          "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
              "r"(shared_address(tile) + i * bytes),
          "l"(source + u64(i) * stride_bytes), "r"(bytes), "r"(shared_address(&landed)), "l"(policy)
          : "memory");
    };
    landed.arrive_expecting(pieces * bytes);
    if (pieces == WARPS) {
#pragma unroll
      for (u32 i = 0; i < WARPS; i++) copy_piece(i);
    } else {
      copy_piece(0);
#pragma unroll 1
      for (u32 i = 1; i < pieces; i++) copy_piece(i);
    }
  }

  INLINE static void prefetch_to_l2(const char* source, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
  }
};

// A whole warp, whose lanes copy 16 bytes each with cp.async. From sm_80.
struct WarpTransport {
  static constexpr int LANES = 32, LANE_BYTES = 16, LINE_BYTES = 128;
  // No cache policy: some releases of ptxas turn a cp.async that has one into an illegal instruction.
  struct Policy {};

  INLINE static bool takes_part() { return true; }
  INLINE static bool leads() { return lane_id() == 0; }
  INLINE static bool all(bool vote) { return __all_sync(ALL_LANES, vote); }
  INLINE static bool any(bool vote) { return __any_sync(ALL_LANES, vote); }
  INLINE static u32 from_leader(u32 value) { return __shfl_sync(ALL_LANES, value, 0); }
  // Puts every lane's loads before the leader's next release.
  INLINE static void gather() { __syncwarp(); }

  INLINE static Policy read_once() { return {}; }
  INLINE static Policy read_again() { return {}; }

  INLINE static bool acquire_if_reached(const u32* word, u32 least) { return has_reached(acquire_global(word), least); }

  // cp.async reads as any load does, so the lane's own acquire is enough.
  INLINE static void fence_global() {}
  INLINE static void fence_shared() {}

  // .cg reads from L2, never from this SM's L1, where another SM's stores do not reach.
  INLINE static void copy(char* tile, const char* source, u32 bytes, u32 pieces, u32 stride_bytes, Mbarrier& landed,
                          Policy) {
    const u32 own = lane_id() * LANE_BYTES;
#pragma unroll 1
    for (u32 i = 0, target = shared_address(tile); i < pieces; i++, target += bytes, source += stride_bytes)
#pragma unroll 4
      for (u32 at = own; at < bytes; at += LANES * LANE_BYTES)
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(target + at), "l"(source + at)
                     : "memory");
    // Arrives once this lane's copies have landed. With .noinc that is one of the LANES arrivals that the barrier
    // counts.
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&landed)) : "memory");
  }

  INLINE static void prefetch_to_l2(const char* source, u32 bytes) {
#pragma unroll 1
    for (u32 at = lane_id() * LINE_BYTES; at < bytes; at += LANES * LINE_BYTES) prefetch_line(source + at);
  }
};

template <bool IS_BULK>
struct TransportFor : BulkTransport {};
template <>
struct TransportFor<false> : WarpTransport {};

using Transport = TransportFor<HAS_BULK_COPIES>;
