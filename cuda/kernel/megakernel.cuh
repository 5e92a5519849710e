// The persistent kernel: one block on each SM, which walks its own list of tasks once a step, until a step has no rows.
// The emitted source defines the constants and records, and includes its bucket's loaders, before this.
#pragma once
#include "kernel/worker.cuh"

// The workers may take registers from the helper warps. setmaxnreg acts on a whole warpgroup, so the block then has
// four helper warps, even if some are idle.
constexpr bool TRADES_REGISTERS = WORKER_REGISTERS > EVEN_REGISTERS;

INLINE void run_task(Worker& worker);  // emitted: a switch over the kinds of task

// This SM's tasks are [first, last). With many rows registers are scarce, so those two are kept in shared memory.
INLINE void work(Worker& worker, u32 first, u32 last) {
  volatile u32* const queue = control.queue;
  if (ROWS > 1) queue[0] = first, queue[1] = last;
  auto queue_first = [&]() INLINED { return ROWS > 1 ? u32(queue[0]) : first; };
  auto queue_last = [&]() INLINED { return ROWS > 1 ? u32(queue[1]) : last; };
  worker.request_task(first, 0);
  await_copies();
  for (;; worker.step++) {
#pragma unroll 1
    for (worker.index = queue_first(); worker.index < queue_last(); worker.index++, worker.which = worker.next_slot()) {
      if (worker.tracing() && worker.leads())
        control.began_ns[worker.which] = stamp_ns(), control.starved_ns[worker.which] = 0;
      worker.request_task(worker.index + 1 == queue_last() ? queue_first() : worker.index + 1, worker.next_slot());
      if (worker.index == queue_first() && !worker.open_step(queue_last())) return;
      worker.inputs_ready = false;
      run_task(worker);
      if (worker.failed) return;
    }
  }
}

INLINE void megakernel(const Launches& launches) {
  const u32 own = RANKS > 1 ? blockIdx.x / launches.of[0].sms : 0;
  const Launch& launch = launches.of[own];
  const u32 sm = blockIdx.x - own * launch.sms;
  const u32* queue = launch.queue_start + sm;
  set_up_control();
  if (queue[0] == queue[1]) return sync_cluster();

  if (const u32 warp = uniform(warp_id()); warp < WARPS) {
    if constexpr (TRADES_REGISTERS) take_registers<WORKER_REGISTERS>();
    Worker worker{launch};
    work(worker, queue[0], queue[1]);
    Exit& exit = launch.exits[sm];
    if (worker.missed) exit.fault = worker.missed, exit.index = worker.index;
    if (worker.leads()) exit.step = worker.step, exit.ended_ns = now_ns();
    if (ROWS == 1 && worker.leads()) exit.signals = worker.signals;
    if (thread_id() == 0) release_shared(&control.stop, 1);
  } else {
    if constexpr (TRADES_REGISTERS) leave_registers<3 * EVEN_REGISTERS - 2 * WORKER_REGISTERS>();
    feed_workers(launch, warp - WARPS, queue[0], queue[1]);
  }
  sync_cluster();
}
