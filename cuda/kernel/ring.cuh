// A ring buffer in shared memory, with a full and an empty barrier for each slot, and polling with a deadline.
#pragma once
#include "base/mbarrier.cuh"

// Its slots have BYTES each, from START in the dynamic shared memory.
template <int SLOTS, int BYTES = 0, int START = 0>
struct Ring {
  Mbarrier full[larger(SLOTS, 1)], empty[larger(SLOTS, 1)];

  // A place in the ring. The parity flips on each lap.
  struct Cursor {
    u32 slot = 0, parity = 0;

    INLINE u32 offset_bytes() const { return START + slot * BYTES; }
    INLINE Cursor after(u32 slots) const {  // at most a lap
      return slot + slots < larger(SLOTS, 1) ? Cursor{slot + slots, parity} : Cursor{slot + slots - SLOTS, parity ^ 1};
    }
    INLINE void advance() {
      if (++slot == SLOTS) slot = 0, parity ^= 1;
    }
  };

  INLINE void init(u32 fillers, u32 readers) {
    if (int slot = thread_id(); slot < SLOTS) full[slot].init(fillers), empty[slot].init(readers);
  }
};

// Returns whether `done()` came true before the deadline. A short wait never reads the clock.
template <class Done>
INLINE bool poll(u64 deadline_ns, Done done) {
  u64 began_ns = 0;
#pragma unroll 1
  while (true) {
#pragma unroll 1
    for (int tries = 0; tries < 32; tries++)
      if (done()) return true;
    if (!began_ns) began_ns = now_ns();
    if (now_ns() - began_ns > deadline_ns) return false;
  }
}
