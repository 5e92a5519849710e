// The loader's side of a ring of tiles. A loader is one thread or one warp, as the transport needs, and every lane
// holds the same state.
#pragma once
#include "kernel/control.cuh"

struct Waiter {
  const Launch& launch;
  bool stopped = false;

  INLINE bool told_to_stop() { return stopped = stopped || Transport::any(workers_have_left()); }

  template <class Done>
  INLINE void wait_until(Done done) {
    while (!Transport::all(done()) && !told_to_stop()) {
    }
  }

  INLINE void await(Mbarrier& barrier, u32 parity) {
    wait_until([&]() INLINED { return barrier.try_wait(parity); });
  }

  // While it waits, it calls prefetch() at about the SM's share of the bandwidth. Any faster would delay hand-offs.
  template <class Done, class Prefetch>
  INLINE void wait_until(Done done, Prefetch prefetch) {
    for (u32 due = clock() + launch.prefetch_gap_cycles / 2; !Transport::all(done()) && !told_to_stop();)
      if (Transport::all(has_reached(clock(), due)) && prefetch()) due = clock() + launch.prefetch_gap_cycles;
  }
};

// Hides a shared address from the optimiser, which would otherwise recompute it at every use from a slow special
// register.
template <class T>
INLINE T* kept_in_register(T* shared, const Launch& launch) {
  return static_cast<T*>(__cvta_shared_to_generic(shared_address(shared) ^ launch.zero));
}

// Keep what it does for each tile short: beside wgmmas, a hundred of its instructions take as long as a tile's matmul.
template <class TileRing>
struct Filler : Waiter {
  TileRing& ring;
  u32 most_in_flight;
  char* const tiles = kept_in_register(tiles_and_scratch, launch);
  u32 in_flight = 0;
  typename TileRing::Cursor head, oldest;  // the next tile to send, and the oldest that may not have landed

  INLINE void retire_oldest() {
    // Should the tile never land, the workers miss it too, and report it. However short the user's
    // deadline, a copy that is merely slow must not be left behind. Lanes may leave this wait one by one: the slot
    // is not filled again before they next vote.
    constexpr u64 LEAST_NS = 10'000'000'000;
    poll(max(launch.deadline_ns, LEAST_NS), [&] { return ring.full[oldest.slot].try_wait(oldest.parity); });
    oldest.advance();
    in_flight--;
  }

  // Waits until the next tile may be sent. The workers' reads of a slot must be fenced before the copy that overwrites
  // it, unless they were wgmmas', which are of the copies' own proxy.
  template <bool FENCES = true, class... Prefetch>
  INLINE void take_slot(Prefetch... prefetch) {
    Mbarrier& empty = ring.empty[head.slot];
    const bool has_landed = ROWS > 1 && ring.full[oldest.slot].test(oldest.parity);  // asked early, so as not to wait
    wait_until(
        [&]() INLINED { return sizeof...(Prefetch) ? empty.test(head.parity ^ 1) : empty.try_wait(head.parity ^ 1); },
        prefetch...);
    if (FENCES) Transport::fence_shared();
    if (ROWS > 1 && Transport::all(has_landed) && in_flight) oldest.advance(), in_flight--;
#pragma unroll 1
    while (in_flight >= most_in_flight) retire_oldest();
  }

  // In place of take_slot(), for a caller that knows the slot to be free. Its last tile has then landed.
  INLINE void take_free_slot() {
    if (in_flight == most_in_flight) oldest.advance(), in_flight--;
  }

  // `start(tile, landed)` starts that tile's copies, and arrives at its barrier.
  template <class Start>
  INLINE void fill(Start start) {
    if (stopped) return;
    start(tiles + head.offset_bytes(), ring.full[head.slot]);
    head.advance();
    in_flight++;
  }

  // Sends `pieces` runs of `bytes`, which lie `stride_bytes` apart.
  INLINE void fill(const char* source, u32 bytes, u32 pieces, u32 stride_bytes, Transport::Policy policy) {
    fill([&](char* tile, Mbarrier& landed)
             INLINED { Transport::copy(tile, source, bytes, pieces, stride_bytes, landed, policy); });
  }

  // A block may not end with copies into its shared memory pending.
  INLINE void finish() {
    while (in_flight) retire_oldest();
  }
};
