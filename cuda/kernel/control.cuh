// The shared memory through which an SM's workers, loaders and dispatcher meet.
#pragma once
#include "kernel/cluster.cuh"
#include "kernel/job.cuh"
#include "kernel/polling.cuh"
#include "kernel/ring.cuh"
#include "kernel/transport.cuh"

constexpr int WORKERS = WARPS * 32;
// The running task, the next, and the last, whose signals one warp may still be sending.
constexpr int TASK_SLOTS = 3;
constexpr bool IS_MEMORY_BOUND = ROWS <= MEMORY_BOUND_ROWS;

// The ring of weights carries what never has to be waited for, and so also the older KV of rows that decode. With many
// rows, a second ring carries the matmuls' inputs, the newest KV, and all the KV of prefill.
using InputRing = Ring<INPUT_SLOTS, INPUT_SLOT_BYTES>;
using WeightRing = Ring<RING_SLOTS, SLOT_BYTES, INPUT_SLOTS * INPUT_SLOT_BYTES>;
using JobRing = Ring<JOB_SLOTS>;
constexpr int SCRATCH_START = INPUT_SLOTS * INPUT_SLOT_BYTES + RING_SLOTS * SLOT_BYTES;

struct Control {
  WeightRing weights;
  InputRing inputs;
  JobRing jobs;
  Mbarrier both_have_room[CLUSTER > 1 ? INPUT_SLOTS : 1];  // for a tile that is multicast
  Task task[TASK_SLOTS];
  StepHead step;
  Row first_row;
  u32 steps_opened;  // steps whose `step` the workers have published
  u32 steps_noted;   // steps whose tables the loader, or the dispatcher, has done with
  u32 began_ns[TASK_SLOTS], starved_ns[TASK_SLOTS];
  u32 ready_ns[TASK_SLOTS], ended_ns[TASK_SLOTS];  // for each of `task`, stamped by whichever warp comes last
  u32 queue[2];
  u32 weight_tiles_sent;
  u32 pools_begun;  // tasks with jobs whose input has been written
  u32 stop;         // the workers have left
  Fetch fetch;      // that the dispatcher is working on
  Job job[larger(JOB_SLOTS, 1)];
  Mbarrier task_ended;  // wakes the signaller
  u32 is_signalling;    // until it has done with that task
};

static_assert(sizeof(Control) <= CONTROL_BYTES);

__shared__ Control control;
extern __shared__ __align__(TILE_ALIGN_BYTES)
char tiles_and_scratch[];

// All of a block's threads call it, first of all.
INLINE void set_up_control() {
  control.weights.init(Transport::LANES, WARPS);
  control.inputs.init(Transport::LANES, WARPS);
  control.jobs.init(1, WARPS + 3);  // the two loaders and the prefetcher read jobs too
  if (ROWS > 1 && thread_id() == 0) control.task_ended.init(1), control.is_signalling = 0;
  if (CLUSTER > 1 && thread_id() < INPUT_SLOTS) control.both_have_room[thread_id()].init(CLUSTER * WARPS);
  if (thread_id() < 32) Transport::fence_shared();  // copies must see the barriers initialised
  if (thread_id() == 0)
    control.steps_opened = control.steps_noted = control.weight_tiles_sent = control.pools_begun = control.stop = 0;
  __syncthreads();
  sync_cluster();
}

INLINE u32 next_task_slot(u32 slot) { return slot + 1 == TASK_SLOTS ? 0 : slot + 1; }

INLINE void sync_workers() { barrier<1, WORKERS>(); }

// For each run of TEAM workers.
template <int TEAM>
INLINE void sync_team() {
  if constexpr (TEAM == WORKERS) sync_workers();
  else barrier_numbered<TEAM>(2 + thread_id() / TEAM);
}

// The two warpgroups of workers take turns, in order, so that one uses the tensor cores while the other does its
// other work. Left to themselves they fall into step, and both leave the tensor cores idle at once.
struct Turns {
  static constexpr u32 FIRST_BARRIER = 2 + WORKERS / 64;  // after those of the teams
  static_assert(WARPS == 8);
  const u32 own = uniform(warp_id()) / 4;

  INLINE void take(bool is_first) const {
    if (own || !is_first) barrier_numbered<WORKERS>(FIRST_BARRIER + own);
  }
  INLINE void pass(bool is_last) const {
    if (!own || !is_last) arrive_numbered<WORKERS>(FIRST_BARRIER + 1 - own);
  }
};

INLINE int live_rows() { return ROWS == 1 ? 1 : control.step.rows; }
INLINE int live_outputs() { return control.step.outputs; }

// Those who wait on the workers need no deadline of their own: the workers' deadlines end in `stop`.
INLINE bool workers_have_left() { return *reinterpret_cast<volatile u32*>(&control.stop); }

// Sums `value` over the workers before this one, and over all. `of_warp` is scratch.
struct PrefixSum {
  u32 before, total = 0;

  INLINE PrefixSum(u32 value, u32 (&of_warp)[WARPS]) {
    const u32 through = warp_prefix_sum(value);
    sync_workers();  // the last sums have been read
    if (lane_id() == 31) of_warp[warp_id()] = through;
    sync_workers();
    before = through - value;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) total += of_warp[warp], before += warp < warp_id() ? of_warp[warp] : 0;
  }
};
