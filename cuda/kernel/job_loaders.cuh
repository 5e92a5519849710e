// In steps of many rows, one loader keeps the ring of weights full and another the ring of inputs. Both follow the jobs
// that the dispatcher gives out, ahead of the workers.
#pragma once
#include "kernel/dispatcher.cuh"
#include "kernel/filler.cuh"

template <class TileRing, class Load>
INLINE void load_each_job(Filler<TileRing>& filler, Load load) {
  for (JobRing::Cursor at;; at.advance()) {
    filler.wait_until([&]() INLINED { return control.jobs.full[at.slot].try_wait(at.parity); });
    if (filler.stopped) return filler.finish();
    load(control.job[at.slot], at);
    Transport::gather();
    if (Transport::leads()) control.jobs.empty[at.slot].arrive();
  }
}

// A tile is one slice of each of a job's blocks. While the ring is full, later tiles are pulled into L2, so that memory
// stays busy through a hand-off.
struct WeightLoader {
  const Launch& launch;
  Filler<WeightRing> filler{launch, control.weights, launch.tiles_in_flight};
  JobRing::Cursor ahead_job;
  u32 ahead_slice = 0;
  int lead_tiles = 0;  // from the next tile to send up to the next to prefetch

  INLINE bool prefetch_tile() {
    if (lead_tiles * TILE_BYTES >= int(launch.prefetch_bytes)) return false;
    if (!Transport::all(control.jobs.full[ahead_job.slot].test(ahead_job.parity))) return false;
    const Job& job = control.job[ahead_job.slot];
    if (job.kind != Job::MATMUL || ahead_slice >= job.matmul.slices) return ahead_job.advance(), ahead_slice = 0, false;
    const MatmulJob& own = job.matmul;
    const u32 blocks = own.shares_weights ? 0 : own.blocks, block_bytes = own.block_bytes, bytes = own.slice_bytes;
    const char* first = own.weights + ahead_slice * bytes;
#pragma unroll
    for (u32 block = 0; block < WARPS; block++)
      if (block < blocks) Transport::prefetch_to_l2(first + u64(block) * block_bytes, bytes);
    ahead_slice++, lead_tiles++;
    return true;
  }

  INLINE void run() {
    load_each_job(filler, [&](const Job& job, JobRing::Cursor at) INLINED {
      if (job.kind != Job::MATMUL) return;
      const MatmulJob own = job.matmul;
      const auto policy = own.shares_weights ? Transport::read_again() : Transport::read_once();
      for (u32 slice = 0; slice < own.slices && !filler.stopped; slice++) {
        if (!lead_tiles) ahead_job = at, ahead_slice = slice;
        filler.send(own.weights + slice * own.slice_bytes, own.slice_bytes, own.blocks, own.block_bytes, policy,
                    [&]() INLINED { return prefetch_tile(); });
        lead_tiles = max(0, lead_tiles - 1);
      }
    });
  }
};

// A tile is one strip of a matmul's input rows, or some slabs of KV.
struct InputLoader {
  const Launch& launch;
  Filler<InputRing> filler{launch, control.inputs, INPUT_SLOTS};
  u32 step = ~0u, known_event = STEP_EVENT;  // the latest that is known to have fired in that step

  // The acquire orders the input's stores before this thread's accesses, and the fence before its copies.
  INLINE void await_input(const Job& job) {
    if (job.event == known_event) return;
    const u32 *counter = launch.events + job.event * EVENT_WORDS, target = job.event_count * (step + 1);
    filler.wait_until([&]() INLINED { return has_reached(acquire_global(counter), target); });
    Transport::fence_global();
    known_event = job.event;
  }

  INLINE void send_rows(const Job& job) {
    const MatmulJob own = job.matmul;
    const u32 bytes = round_up(own.rows, 8) * STRIP_K * sizeof(bf16);
    const auto policy = Transport::read_again();
    await_input(job);
    for (u32 strip = 0; strip < own.strips && !filler.stopped; strip++)
      filler.send(own.input + u64(strip) * own.input_stride_bytes, bytes, 1, 0, policy);
  }

  // What earlier steps appended is sent without waiting for this step's appends.
  INLINE void send_slabs(const Job& job) {
    const AttentionJob own = job.attention;
    const auto policy = job.kind == Job::DECODE ? Transport::read_once() : Transport::read_again();
    auto page_of = [&](u32 slab) INLINED { return slab < own.last_slab ? own.page_table[slab / PAGE_SLABS] : 0; };
    for (u32 slab = own.first_slab, page = page_of(slab); slab < own.last_slab && !filler.stopped; slab += own.tile_slabs) {
      const char* source = page_address(launch, page) + own.head_offset_bytes + slab % PAGE_SLABS * own.slab_bytes;
      page = page_of(slab + own.tile_slabs);  // under way while this tile waits for a slot
      if (slab + own.tile_slabs > own.first_new_slab) await_input(job);
      filler.send(source, min(own.tile_slabs, own.last_slab - slab) * own.slab_bytes, 1, 0, policy);
    }
  }

  INLINE void run() {
    load_each_job(filler, [&](const Job& job, JobRing::Cursor) INLINED {
      // The job comes after the workers' acquire of the last step's end, and the fence carries that over to the copies.
      if (job.step != step) step = job.step, known_event = STEP_EVENT, Transport::fence_global();
      if (job.kind == Job::MATMUL) send_rows(job);
      else if (job.kind != Job::END) send_slabs(job);
    });
  }
};

INLINE void feed_workers(const Launch& launch, u32 helper_warp, u32 queue_first, u32 queue_last) {
  if (helper_warp == 0 && Transport::takes_part()) WeightLoader{launch}.run();
  if (helper_warp == 1 && Transport::takes_part()) InputLoader{launch}.run();
  if (helper_warp == 2 && lane_id() == 0) Dispatcher{launch}.run(queue_first, queue_last);
}
