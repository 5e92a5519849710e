// The shared memory through which an SM's workers and its loader meet.
#pragma once
#include "kernel/polling.cuh"
#include "kernel/transport.cuh"

// The running task, the next, and the last, whose signals one warp may still be sending.
constexpr int TASK_SLOTS = 3;
constexpr int CLAIMS = 2;  // that a loader may be ahead of its workers; more would hoard the jobs

struct Control {
  Mbarrier full[RING_SLOTS];   // a tile has landed
  Mbarrier empty[RING_SLOTS];  // every worker warp is done with it
  Task task[TASK_SLOTS];
  Sequence sequence;           // this step's position and tokens
  const u32* prompt;
  u32 steps_opened;            // steps whose `sequence` the workers have published
  u32 steps_noted;             // steps whose `sequence` the loader has done with
  u32 claimed[CLAIMS];         // jobs that the loader has claimed for the workers
  u32 claims_made, claims_taken;
  u32 ready_ns[TASK_SLOTS], ended_ns[TASK_SLOTS];  // for each of `task`, stamped by whichever warp comes last
  u32 stop;                    // the workers have left
};

static_assert(sizeof(Control) <= CONTROL_BYTES);

__shared__ Control control;
extern __shared__ __align__(128) char tiles_and_scratch[];

// All of a block's threads call it, first of all.
INLINE void set_up_control(const Launch& launch) {
  if (thread_id() < RING_SLOTS) {
    control.full[thread_id()].init(Transport::LANES);
    control.empty[thread_id()].init(WARPS);
    Transport::fence_shared();  // copies must see the barriers initialised
  }
  if (thread_id() == 0) {
    control.steps_opened = control.steps_noted = control.claims_made = control.claims_taken = control.stop = 0;
    control.prompt = launch.prompt;
  }
  __syncthreads();
}

// ---- The step's rows: the next tokens of one sequence, or in a batch one token of each

INLINE int live_rows() { return min(control.sequence.pending, ROWS); }
INLINE u32 position_of(int row) { return BATCHED ? control.sequence.positions[row] : control.sequence.position + row; }
INLINE u32 token_of(int row) { return WIDE ? control.prompt[position_of(row)] : control.sequence.token[row]; }

INLINE const u32* page_table_of(const Launch& launch, int row) {
  return launch.page_table + (BATCHED ? control.sequence.tables[row] : 0);
}

// A place in the ring of tiles. The parity flips on each lap.
struct RingCursor {
  u32 slot = 0, parity = 0;

  INLINE char* tile() const { return tiles_and_scratch + slot * SLOT_BYTES; }
  INLINE RingCursor after(u32 tiles) const {  // at most a lap
    return slot + tiles < RING_SLOTS ? RingCursor{slot + tiles, parity} : RingCursor{slot + tiles - RING_SLOTS, parity ^ 1};
  }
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
    u32 bits = (1u << rows) - 1;
#pragma unroll 1
    for (int row = 1; ROWS > 1 && row < rows; row++)
#pragma unroll 1
      for (int earlier = 0; earlier < row; earlier++)
        if ((*this)[earlier] == (*this)[row]) bits &= ~(1u << row);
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

// The rows [first, last) of a job of wide attention. The last rows come first, as they take longest.
struct QueryRows {
  int first, last;

  INLINE QueryRows(int job, int heads) {
    first = (ceil_div(live_rows(), QUERY_ROWS) - 1 - job / heads) * QUERY_ROWS;
    last = min(first + QUERY_ROWS, live_rows());
  }
  INLINE Slabs slabs(int window, u32 tile_slabs) const {
    Slabs seen(position_of(first), window, tile_slabs, 0, 1);
    seen.last = ceil_div(position_of(last), SLAB_TOKENS);
    return seen;
  }
};

// The rows of a job of a wide product. mma takes half of what wgmma does, for its sums to fit in 168 registers.
constexpr int PRODUCT_ROWS = HAS_WGMMA ? OPERAND_ROWS : OPERAND_ROWS / 2;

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
