// The megakernel's rival: the same tasks, with a launch for each wave of ops, and no events.
//
// Launches overlap by programmatic dependent launch. Each has a block for every SM, and an SM holds two blocks, so one
// fills its ring while the other works. Every block waits for the launch before its own to end, even if it has no task.
// That orders all earlier launches too, and it keeps the block's place taken, so no SM gets two blocks of one launch.
#pragma once
#include "attention/one_row.cuh"
#include "kernel/one_row_loader.cuh"
#include "attention/merge.cuh"
#include "matmul/matvec.cuh"
#include "experts/router.cuh"
#include "kernel/rowwise.cuh"
#include "sample/sample.cuh"

static_assert(PER_OP && HAS_BULK_COPIES && ROWS == 1 && !POLLS && WORKER_REGISTERS == EVEN_REGISTERS);

// The host writes these for each request, so that a graph is captured only once. `max_steps` is 1, for the loader.
__constant__ Launch request;
__constant__ u32 first_position;

// Before its wait, a block reads the Sequence record, and its loader reads routes and the KV of earlier steps. So the launch
// that follows the writer of any of these lets the next one start only after its own wait, and holds its loader back too.
enum Follows { FOLLOWS_OP, FOLLOWS_ROUTE, FOLLOWS_STEP };

// The next launch may start once some thread of every block has done this, or the block has ended.
INLINE void admit_next_launch() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// Shares the step's position and token with the block. Returns whether there is work to do.
template <Follows FOLLOWS>
INLINE bool join_step(Worker& worker) {
  if (FOLLOWS == FOLLOWS_STEP) worker.wait();
  if (worker.leads()) {
    acquire_global(&request.sequence->pending);  // so that no older record or route is read from this SM's L1
    control.sequence = *request.sequence;
  }
  if (FOLLOWS != FOLLOWS_OP) worker.wait(), admit_next_launch();
  if (worker.leads() && control.sequence.pending) release_shared(&control.steps_opened, 1);
  sync_workers();
  worker.step = control.sequence.position - first_position;
  return uniform(control.sequence.pending);
}

// `queues` is where the launch's part of `queue_start` begins.
template <Follows FOLLOWS, class RunTask>
INLINE void run_wave(u32 queues, RunTask run_task) {
  if (FOLLOWS == FOLLOWS_OP) admit_next_launch();
  const u32 queue_first = request.queue_start[queues + blockIdx.x], queue_last = request.queue_start[queues + blockIdx.x + 1];
  if (queue_first == queue_last) return await_last_launch();
  set_up_control(request);

  if (uniform(warp_id()) < WARPS) {
    Worker worker{request};
    worker.request_task(queue_first);
    worker.deliver_task(control.task[0]);
    if (join_step<FOLLOWS>(worker))
#pragma unroll 1
      for (u32 index = queue_first; index < queue_last && !worker.failed; index++, worker.which = worker.next_slot()) {
        if (index + 1 < queue_last) worker.request_task(index + 1);
        run_task(worker);
      }
    worker.wait();
    if (worker.missed) request.exits[blockIdx.x].fault = worker.missed;
    if (thread_id() == 0) release_shared(&control.stop, 1);
  } else if (thread_id() == WORKERS) {
    // It needs the route anyway, and so its warp is never the one that the next launch waits for.
    if (FOLLOWS == FOLLOWS_ROUTE) await_last_launch(), admit_next_launch();
    Loader{request, queue_first, queue_last}.run();
  }
}
