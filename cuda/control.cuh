// The shared memory through which an SM's workers and its loader meet.
#pragma once
#include "ptx.cuh"

struct Control {
  Mbarrier full[RING_SLOTS];   // a tile has landed
  Mbarrier empty[RING_SLOTS];  // every worker warp is done with it
  Task task[2];                // the running task and the next
  Sequence sequence;           // this step's position and tokens
  u32 steps_opened;            // steps whose `sequence` the workers have published
  u32 steps_noted;             // steps whose `sequence` the loader has read
  u32 stop;                    // the workers have left
};

static_assert(sizeof(Control) <= CONTROL_BYTES);

__shared__ Control control;
extern __shared__ __align__(128) char tiles_and_scratch[];

// A place in the ring of tiles. The parity flips on each lap.
struct RingCursor {
  u32 slot = 0, parity = 0;

  INLINE char* tile() const { return tiles_and_scratch + slot * TILE_BYTES; }
  INLINE void advance() {
    if (++slot == RING_SLOTS) slot = 0, parity ^= 1;
  }
};

// One slot of a route: an expert for each row.
struct Choices {
  const float* first;
  u32 stride;

  INLINE u32 operator[](int row) const { return first[row * stride]; }

  // A bit for each of the rows that is the first to have its expert.
  INLINE u32 leads(int rows) const {
    u32 bits = (1 << rows) - 1;
#pragma unroll 1
    for (int row = 1; ROWS > 1 && row < rows; row++)
#pragma unroll 1
      for (int earlier = 0; earlier < row; earlier++)
        if ((*this)[earlier] == (*this)[row]) bits &= ~(1 << row);
    return bits;
  }
};

// The slabs [first, last) of earlier tokens that one of `splits` parts of an attention takes. Parts begin at whole
// tiles, the first at that in which the window does. A window of 0 is no window.
struct Slabs {
  u32 first, last;

  INLINE Slabs(int position, int window, u32 tile_slabs, u32 part, u32 splits) {
    first = window ? max(0, position + 1 - window) / SLAB_TOKENS / tile_slabs * tile_slabs : 0;
    last = ceil_div(position, SLAB_TOKENS);
    if (splits > 1) {
      const u32 tiles = ceil_div(last - first, tile_slabs);
      last = min(last, first + tiles * (part + 1) / splits * tile_slabs);
      first += tiles * part / splits * tile_slabs;
    }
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
