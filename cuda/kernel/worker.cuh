// The warps that run an SM's tasks: waiting for events, taking tiles from the ring, publishing, tracing.
#pragma once
#include "kernel/ranks.cuh"
#include "kernel/trace.cuh"

constexpr int LEAD_WARP = WARPS - 1;  // polls, and with one row signals; epilogues use the first warps
constexpr int TASK_WORDS = sizeof(Task) / 4;

// A build for a test or a benchmark may define these before the headers.
#ifndef BEFORE_WAIT
#define BEFORE_WAIT(worker)
#endif
#ifndef AFTER_WAIT
#define AFTER_WAIT(worker)
#endif

// After a missed deadline a task runs to its end on whatever is in memory and signals nothing. Task
// bodies so need no early exit, and every barrier is still reached by all.
struct Worker {
  const Launch& launch;
  // Made opaque, or every use would work it out again from a slow special register.
  char* const tiles = static_cast<char*>(__cvta_shared_to_generic(uniform(shared_address(tiles_and_scratch))));
  const bool is_first_lane = lane_id() == 0;
  char* copy = nullptr;  // of the polled activations, for this step
  u32 step = 0;          // within this launch
  u32 index = 0;         // of the running task in launch.tasks
  u32 which = 0;         // of control.task
  u32 signals = 0;       // sent, so that the host can tell whose went missing
  u32 missed = 0;        // the cause of a deadline that this thread missed
  u32 tries = 0;         // at polling its present input
  u64 polling_since_ns = 0;
  bool failed = false, inputs_ready = false;  // failed: some worker missed one, as of the last publish
  WeightRing::Cursor ring;
  InputRing::Cursor inputs;
  JobRing::Cursor jobs;

  INLINE const Task& task() const { return control.task[which]; }
  INLINE u32 next_slot() const { return next_task_slot(which); }
  INLINE bool leads() const { return thread_id() == LEAD_WARP * 32; }
  INLINE bool tracing() const { return launch.traced_steps; }

  // ---- The step's tables

  INLINE const Step& tables() const { return launch.steps[step % 2]; }
  INLINE const Row& row(int number) const { return ROWS == 1 ? control.first_row : tables().row[number]; }

  // ---- Operands

  INLINE u32 operand(int slot) const { return task().operand[slot]; }
  INLINE u64 operand_bytes(int slot) const { return u64(operand(slot)) * ALIGN_BYTES; }

  template <class T, int STRIDE>
  INLINE Rows<T, STRIDE> activation(int slot) const {
    return {reinterpret_cast<T*>((POLLS ? copy : launch.activations) + operand_bytes(slot))};
  }

  template <int STRIDE>
  INLINE Exchanged<STRIDE> exchanged(int slot) const {
    return {launch, (POLLS ? copy - launch.activations : 0) + operand_bytes(slot)};
  }

  template <int SIZE, int CAPACITY>
  INLINE Operands<SIZE, CAPACITY> operands(int slot) const {
    return {reinterpret_cast<bf16*>(launch.activations + operand_bytes(slot))};
  }

  template <class T>
  INLINE const T* weight(int slot) const {
    return reinterpret_cast<const T*>(launch.weights + operand_bytes(slot));
  }

  template <class Scratch>
  INLINE Scratch& scratch() const {
    static_assert(sizeof(Scratch) <= SCRATCH_BYTES, "the core's scratch_bytes() is too small");
    return *reinterpret_cast<Scratch*>(tiles + SCRATCH_START);
  }

  // ---- Waiting

  // A barrier, at which the workers learn whether any of them has missed a deadline.
  INLINE bool any_missed() const { return barrier_any<1, WORKERS>(missed); }

  // Counters are never reset within a launch: an event's target grows with the step.
  INLINE void await_event(u32 event, u32 expected) {
    const u32* counter = launch.events + event * EVENT_WORDS;
    if (!poll(launch.deadline_ns, [&] { return has_reached(acquire_global(counter), expected); }))
      missed = event == STEP_EVENT ? FAULT_STEP : FAULT_EVENT;
  }

  INLINE void note_arrival() {
    if (tracing()) control.ready_ns[which] = stamp_ns();
    AFTER_WAIT(*this);
    inputs_ready = true;
  }

  INLINE void await_own_event() {
    if (leads() && task().wait_count) await_event(task().wait_event, task().wait_count * (step + 1));
  }

  // All calls but a thread's first do nothing. The barrier extends the leader's acquire to every worker.
  INLINE void wait_for_event() {
    if (inputs_ready) return;
    BEFORE_WAIT(*this);
    await_own_event();
    sync_workers();
    note_arrival();
  }

  // Returns once the task's inputs may be read, or polled. A body calls it after loading what never changes.
  INLINE void wait() {
    if (!POLLS) wait_for_event();
    else if (!inputs_ready) note_arrival();
  }

  // Whether to load an input again. A warp decides as one: split, it would take the slow path through every later
  // shuffle.
  INLINE bool polls_on(bool is_whole) {
    if (!POLLS) return false;
    if (__all_sync(ALL_LANES, is_whole || missed)) {
      if (tries || !inputs_ready) note_arrival();
      tries = 0;
      return false;
    }
    if (++tries % 32 == 0) {  // a short wait never reads the clock
      if (tries == 32) polling_since_ns = now_ns();
      if (now_ns() - polling_since_ns > launch.deadline_ns) missed = FAULT_DATA;
    }
    return true;
  }

  // For a core that loads its input itself. `load` says whether all that it found had been written.
  template <class Load>
  INLINE void load_input(Load load) {
    if (!POLLS) wait_for_event();
    while (polls_on(load())) {
    }
  }

  template <class Span, class... Loaded>
  INLINE bool lacks(const Span& span, const Loaded&... loaded) {
    return polls_on((span.all_written(loaded) & ...));
  }

  // ---- The rings. Every warp takes and frees every tile, in the order that the loaders send them.

  // Keep it short: every loop has copies of it, and jumps over them.
  INLINE void await_tile(Mbarrier& full, u32 parity) {
    if (__builtin_expect(full.test(parity), 1)) return;
    const u64 began_ns = now_ns();
#pragma unroll 1
    while (!missed && !full.try_wait(parity))
      if (now_ns() - began_ns > launch.deadline_ns) missed = FAULT_RING;
    if (tracing() && leads()) control.starved_ns[which] += stamp_ns() - u32(began_ns);
  }

  template <class Cursor>
  INLINE const uint4* tile_at(Cursor at) const {
    return reinterpret_cast<const uint4*>(tiles + at.offset_bytes());
  }

  INLINE const uint4* take_tile() {
    await_tile(control.weights.full[ring.slot], ring.parity);
    return tile_at(ring);
  }

  INLINE const uint4* take_input(InputRing::Cursor at) {
    await_tile(control.inputs.full[at.slot], at.parity);
    return tile_at(at);
  }

  // Waits for the first COUNT of `weights`, and for the next tile of inputs. Mostly all have landed, which then takes
  // one branch.
  template <int COUNT>
  INLINE void take_tiles(const WeightRing::Cursor (&weights)[2]) {
    bool have_landed = control.inputs.full[inputs.slot].test(inputs.parity);
#pragma unroll
    for (int i = 0; i < COUNT; i++) have_landed &= control.weights.full[weights[i].slot].test(weights[i].parity);
    if (__all_sync(ALL_LANES, have_landed)) return;
#pragma unroll
    for (int i = 0; i < COUNT; i++) await_tile(control.weights.full[weights[i].slot], weights[i].parity);
    take_input(inputs);
    __syncwarp();
  }

  INLINE void free_input(u32 loaded = 0) {  // see free_tiles
    __syncwarp();
    if (is_first_lane) control.inputs.empty[inputs.slot + (loaded & launch.zero)].arrive();
    inputs.advance();
  }

  // In place of wait(), for a task with jobs. Its loader may then have more tiles in flight. Returns false if a
  // deadline has been missed, and a job that then went on would wait out another for its input.
  INLINE bool begin_jobs() {
    if (inputs_ready) return true;
    await_own_event();
    const bool has_missed = any_missed();
    note_arrival();
    if (leads()) ++*static_cast<volatile u32*>(&control.pools_begun), control.starved_ns[which] = 0;
    return !uniform(has_missed);
  }

  // Calls run(job) for each job that this SM's dispatcher gives the task. `run` may put off begin_jobs() until it needs
  // its input. The barrier makes the warps agree on a missed deadline, and keeps one job's use of the scratch apart
  // from the next.
  template <class Run>
  INLINE void each_job(Run run) {
#pragma unroll 1
    for (bool has_more = true; has_more; jobs.advance()) {
      await_tile(control.jobs.full[jobs.slot], jobs.parity);
      if (uniform(any_missed())) return;
      const Job& job = control.job[jobs.slot];
      if (uniform(job.kind) != Job::NONE) run(job);
      has_more = !uniform(job.is_last);
      __syncwarp();
      if (is_first_lane) control.jobs.empty[jobs.slot].arrive();
    }
    begin_jobs();
  }

  // The task's next job, if it has one, and the dispatcher has given it yet.
  INLINE const Job* next_job() {
    if (control.job[jobs.slot].is_last) return nullptr;
    const auto next = jobs.after(1);
    return control.jobs.full[next.slot].test(next.parity) ? &control.job[next.slot] : nullptr;
  }

  // For the next `count` tiles at once, with a lane for each. Neither waits.
  INLINE bool have_landed(u32 count, u32 lane) {
    const auto own = ring.after(lane < count ? lane : 0);
    const bool have = __all_sync(ALL_LANES, control.weights.full[own.slot].test(own.parity));
    __syncwarp();  // shares each lane's acquire
    return have;
  }

  // Waits for them. The first lane has the last, as it times the wait for the trace.
  INLINE void await_tiles(u32 count, u32 lane) {
    if (const auto own = ring.after(count - 1 - lane); lane < count)
      await_tile(control.weights.full[own.slot], own.parity);
  }

  // An arrival can overtake loads from the tile that are queued behind loads from global memory, and a copy would then
  // overwrite what they have yet to read. So `loaded` mixes in a word of each load that no mma has had to wait for.
  // Every read has then returned before the slot is free.
  INLINE void free_tiles(u32 count, u32 lane, u32 loaded) {
    __syncwarp();
    if (lane < count) control.weights.empty[ring.after(lane).slot + (loaded & launch.zero)].arrive();
    ring = ring.after(count);
  }

  INLINE void free_tile(u32 loaded = 0) {
    __syncwarp();
    if (is_first_lane) control.weights.empty[ring.slot + (loaded & launch.zero)].arrive();
    ring.advance();
  }

  // ---- From task to task. A descriptor is copied to its slot of control.task while the task before it runs.

  INLINE void request_task(u32 wanted, u32 slot) const {
#pragma unroll
    for (int i = 0; i * WORKERS < TASK_WORDS; i++)
      if (int word = i * WORKERS + thread_id(); word < TASK_WORDS)
        start_copy(reinterpret_cast<u32*>(&control.task[slot]) + word,
                   reinterpret_cast<const u32*>(launch.tasks + wanted) + word);
  }

  // Until those of the latest task have been sent. It needs no deadline, as the signaller waits for nothing else.
  INLINE void await_signals() const {
    while (ROWS > 1 && acquire_shared(&control.is_signalling)) {
    }
  }

  // Every body calls this once. The barrier puts all workers' stores before the release of the signals.
  INLINE void publish() {
    wait();
    if (tracing()) control.ended_ns[which] = stamp_ns();
    await_copies();
    // The signaller must have done with the last task, whose slot is the next to be filled.
    if (ROWS > 1 && leads()) await_signals(), control.is_signalling = 1;
    failed = uniform(any_missed());
    if constexpr (ROWS > 1) {
      if (leads() && !failed) control.task_ended.arrive();
    } else if (warp_id() == LEAD_WARP && !failed) {
#pragma unroll 1
      for (u32 i = lane_id(); i < task().signal_count; i += 32) signal(launch, task().signal[i]);
      signals += task().signal_count;
      if (tracing() && leads()) record_task(launch, step, index, which);
    }
  }

  // Waits for the step before to end on every SM of every rank, and shares the head of this step's tables
  // with this SM. Returns whether there is work to do.
  INLINE bool open_step(u32 queue_last) {
    if (leads()) {
      if (!poll(launch.deadline_ns, [&] { return has_reached(acquire_shared(&control.steps_noted), step); }))
        missed = FAULT_RING;
      await_event(STEP_EVENT, step * RANKS);
      if (!missed) {
        control.step = tables().head, control.first_row = tables().row[0];
        release_shared(&control.steps_opened, step + 1);
      }
    }
    failed = uniform(any_missed());
    if (failed || !control.step.rows) return false;
    if constexpr (POLLS) copy = activations_of(launch, step), clear_next_copy(queue_last);
    return true;
  }

  // A share for each of this SM's tasks. The last step has done with that copy, and the end of this step orders these
  // stores before the next.
  INLINE void clear_next_copy(u32 queue_last) {
    uint4* packets = reinterpret_cast<uint4*>(activations_of(launch, step + 1));
    const u32 total = launch.copy_bytes / sizeof(uint4), each = ceil_div(total, launch.task_count);
#pragma unroll 1
    for (u32 i = index * each + thread_id(); i < min(queue_last * each, total); i += WORKERS)
      packets[i] = {~0u, ~0u, ~0u, ~0u};
  }
};
