// The baseline that the megakernel is measured against: the same tasks, with a kernel launch for each wave of ops. The
// only event left is the one that counts steps.
//
// Launches overlap by programmatic dependent launch. Each has a block for every SM, and an SM holds two blocks, so one
// fills its ring while the other works. Every block waits for the previous launch to end, even if it has no task. That
// orders all earlier launches too. It also keeps the block resident, so no SM gets two blocks of one launch.
#pragma once
#include "kernel/one_row_loader.cuh"

// The launch before this one has ended, and its stores are visible.
INLINE void await_last_launch() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// The next launch may start once some thread of every block has done this, or the block has ended.
INLINE void admit_next_launch() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// Every thread waits for itself, so a task needs neither an event nor the barrier behind it.
INLINE bool await_inputs(bool& inputs_ready) {
  await_last_launch();
  return inputs_ready = true;
}

#define BEFORE_WAIT(worker) \
  if (await_inputs((worker).inputs_ready)) return
#include "kernel/worker.cuh"

static_assert(HAS_BULK_COPIES && ROWS == 1 && RANKS == 1 && !POLLS && WORKER_REGISTERS == EVEN_REGISTERS);

// The megakernel's argument. Here it is in constant memory, so that the CUDA graph is captured only once.
__constant__ Launch request;

// Before its wait, a block reads the step's tables, and its loader reads routes and the KV of earlier steps. So the
// launch that follows the writer of any of these lets the next one start only after its own wait, and holds its loader
// back too.
enum Follows { FOLLOWS_OP, FOLLOWS_ROUTE, FOLLOWS_STEP };

// Shares the step's number and the head of its tables with the block. Returns whether there is work to do. A step with
// no rows is never counted, so all those queued behind it find the same tables, and do nothing either.
template <Follows FOLLOWS>
INLINE bool join_step(Worker& worker) {
  __shared__ u32 number;
  if (FOLLOWS == FOLLOWS_STEP) worker.wait();
  if (worker.leads()) {
    // The acquire also keeps older tables and routes from being read out of this SM's L1.
    const u32 step = acquire_global(request.events + STEP_EVENT * EVENT_WORDS);
    const Step& tables = request.steps[step % 2];
    number = step, control.step = tables.head, control.first_row = tables.row[0];
  }
  if (FOLLOWS != FOLLOWS_OP) worker.wait(), admit_next_launch();
  if (worker.leads()) release_shared(&control.steps_opened, request.max_steps);
  sync_workers();
  worker.step = number;
  return uniform(control.step.rows);
}

// A loader stops after the last of `max_steps`, so it is started at that one.
INLINE void load_one_step(u32 queue_first, u32 queue_last) {
  OneRowLoader loader{request, queue_first, queue_last};
  loader.step = loader.steps_seen = request.max_steps - 1;
  loader.run();
}

// `queues` is where the launch's part of `queue_start` begins.
template <Follows FOLLOWS, class RunTask>
INLINE void run_wave(u32 queues, RunTask run_task) {
  if (FOLLOWS == FOLLOWS_OP) admit_next_launch();
  const u32 queue_first = request.queue_start[queues + blockIdx.x],
            queue_last = request.queue_start[queues + blockIdx.x + 1];
  if (queue_first == queue_last) return await_last_launch();
  set_up_control();

  if (uniform(warp_id()) < WARPS) {
    Worker worker{request};
    worker.request_task(queue_first, 0);
    await_copies();
    if (join_step<FOLLOWS>(worker))
#pragma unroll 1
      for (u32 index = queue_first; index < queue_last && !worker.failed; index++, worker.which = worker.next_slot()) {
        if (index + 1 < queue_last) worker.request_task(index + 1, worker.next_slot());
        run_task(worker);
      }
    worker.wait();
    if (worker.missed) request.exits[blockIdx.x].fault = worker.missed;
    if (thread_id() == 0) release_shared(&control.stop, 1);
  } else if (thread_id() == WORKERS) {
    // It needs the route anyway, and so its warp is never the one that the next launch waits for.
    if (FOLLOWS == FOLLOWS_ROUTE) await_last_launch(), admit_next_launch();
    load_one_step(queue_first, queue_last);
  }
}
