// The persistent kernel: one block on each SM, which walks its own list of tasks once a step.
// The emitted source defines the constants and records that these headers use, before including them.
#pragma once
#include "attention/one_row.cuh"
#include "experts/sort.cuh"
#include "kernel/one_row_loader.cuh"
#include "attention/merge.cuh"
#include "matmul/matvec.cuh"
#include "experts/router.cuh"
#include "kernel/rowwise.cuh"
#include "sample/sample.cuh"
#include "attention/prefill.cuh"
#include "matmul/gemm.cuh"

// The workers may take registers from the loader. Four warps trade together, so it then has three idle ones beside it.
constexpr bool TRADES_REGISTERS = WORKER_REGISTERS > EVEN_REGISTERS;

INLINE void run_task(Worker& worker);  // emitted: a switch over the kinds of task

INLINE void work(Worker& worker, u32 queue_first, u32 queue_last) {
  const Launch& launch = worker.launch;
  worker.request_task(queue_first);
  worker.deliver_task(control.task[0]);
  for (; worker.step < launch.max_steps; worker.step++) {
#pragma unroll 1
    for (worker.index = queue_first; worker.index < queue_last; worker.index++, worker.which = worker.next_slot()) {
      if (worker.tracing() && worker.leads()) worker.record = {stamp_ns()};
      worker.request_task(worker.index + 1 == queue_last ? queue_first : worker.index + 1);
      if (worker.index == queue_first && !worker.open_step(queue_last)) return;
      worker.inputs_ready = false;
      run_task(worker);
      if (worker.failed) return;
    }
  }
}

INLINE void megakernel(const Launches& launches) {
  const u32 own = RANKS > 1 ? blockIdx.x / launches.of[0].sms : 0;
  const Launch& launch = launches.of[own];
  const u32 sm = blockIdx.x - own * launch.sms, queue_first = launch.queue_start[sm], queue_last = launch.queue_start[sm + 1];
  if (queue_first == queue_last) return;
  set_up_control(launch);

  if (uniform(warp_id()) < WARPS) {
    if constexpr (TRADES_REGISTERS) take_registers<WORKER_REGISTERS>();
    Worker worker{launch};
    work(worker, queue_first, queue_last);
    Exit& exit = launch.exits[sm];
    if (worker.missed) exit.fault = worker.missed, exit.step = worker.step, exit.index = worker.index;
    if (worker.leads()) exit.signals = worker.signals, exit.ended_ns = now_ns();
    if (thread_id() == 0) release_shared(&control.stop, 1);
  } else {
    if constexpr (TRADES_REGISTERS) leave_registers<3 * EVEN_REGISTERS - 2 * WORKER_REGISTERS>();
    if (Transport::takes_part()) Loader{launch, queue_first, queue_last}.run();
  }
}
