// In steps of many rows, one loader keeps the ring of weights full, another the ring of inputs, and a prefetcher pulls
// later weights into L2, and is the signaller too. All follow the jobs that the dispatcher gives out, ahead of the
// workers.
#pragma once
#include "kernel/dispatcher.cuh"
#include "kernel/signaller.cuh"

// Until the workers have left.
template <class AnyWaiter, class Run>
INLINE void follow_jobs(AnyWaiter& waiter, Run run) {
  for (JobRing::Cursor at;; at.advance()) {
    waiter.await(control.jobs.full[at.slot], at.parity);
    if (waiter.stopped) return;
    run(control.job[at.slot]);
    Transport::gather();
    if (Transport::leads()) control.jobs.empty[at.slot].arrive();
  }
}

// Calls visit(source, bytes, first slab) for each tile of a job's slabs [first, last). The next page is looked up
// meanwhile.
template <class Visit>
INLINE void each_kv_tile(const Waiter& waiter, const AttentionJob& job, u32 first, u32 last, Visit visit) {
  auto page_of = [&](u32 slab) INLINED { return slab < last ? job.page_table[slab / PAGE_SLABS] : 0; };
#pragma unroll 1
  for (u32 slab = first, page = page_of(slab); slab < last && !waiter.stopped;) {
    const char* head = page_address(waiter.launch, page) + job.head_offset_bytes;
    const u32 page_end = min(last, (slab / PAGE_SLABS + 1) * PAGE_SLABS);
    page = page_of(page_end);
#pragma unroll 1
    for (; slab < page_end; slab += job.tile_slabs)
      each_tile_of(head + slab % PAGE_SLABS * job.slab_bytes, min(job.tile_slabs, last - slab), job.slab_bytes,
                   [&](const char* source, u32 bytes) INLINED { visit(source, bytes, slab); });
  }
}

// Calls visit(source, bytes, pieces, stride_bytes) for each tile that a job takes from the ring of weights, in order.
// For gemm() a tile is one slice of each block, and for thin_matmul() WARPS strips of as many blocks as a slice has
// strips, or more strips of fewer blocks.
template <class Visit>
INLINE void each_weight_tile(const Waiter& waiter, const Job& job, Visit visit) {
  if (job.kind == Job::DECODE) {
    const AttentionJob own = job.attention;
    each_kv_tile(waiter, own, own.first_slab, own.old_end(),
                 [&](const char* source, u32 bytes, u32) INLINED { visit(source, bytes, 1, 0); });
  }
  if (job.kind != Job::MATMUL && job.kind != Job::THIN_MATMUL) return;
  const MatmulJob own = job.matmul;
  const u32 end = own.slices * own.slice_bytes;
  if (ROWS == THIN_ROWS && job.kind == Job::THIN_MATMUL) {
    const u32 step_bytes =
        own.slice_bytes * (WARPS / own.slice_strips) * thin_tile_rounds(own.rows, own.blocks, own.slice_strips);
#pragma unroll 1
    for (u32 at = 0; at < end && !waiter.stopped; at += step_bytes)
#pragma unroll 1
      for (u32 block = 0; block < own.blocks; block += own.slice_strips)
        visit(own.weights + u64(block) * own.block_bytes + at, min(step_bytes, end - at),
              min(own.slice_strips, own.blocks - block), own.block_bytes);
  } else if (ROWS > THIN_ROWS || CHOICES) {
#pragma unroll 1
    for (u32 at = 0; at < end && !waiter.stopped; at += own.slice_bytes)
      visit(own.weights + at, own.slice_bytes, own.blocks, own.block_bytes);
  }
}

// Several SMs read such weights, so memory is not what they wait for. They are neither paced nor prefetched.
INLINE bool shares_weights(const Job& job) {
  return !IS_MEMORY_BOUND && job.kind == Job::MATMUL && job.matmul.shares_weights;
}

// Tiles in flight delay every hand-off, so a task that the workers have yet to begin has few.
INLINE void load_weights(const Launch& launch) {
  constexpr u32 EARLY_TILES = ROWS == THIN_ROWS ? 2 : 1;
  volatile Control& shared = *kept_in_register(&control, launch);
  Filler<WeightRing> filler{{launch}, *kept_in_register(&control.weights, launch), RING_SLOTS};
  u32 sent = 0, step = ~0u, pool = 1;
  follow_jobs(filler, [&](const Job& job) INLINED {
    if (job.step != step) step = job.step, Transport::fence_global();  // for the KV that the last step appended
    if (shares_weights(job)) {
      const MatmulJob own = job.matmul;
      filler.most_in_flight = RING_SLOTS;
#pragma unroll 1
      for (u32 slice = 0; slice < own.slices && !filler.stopped; slice++) {
        filler.take_slot();
        filler.fill(own.weights + slice * own.slice_bytes, own.slice_bytes, own.blocks, own.block_bytes,
                    Transport::read_again());
      }
    } else {
      each_weight_tile(filler, job, [&](const char* source, u32 bytes, u32 pieces, u32 stride_bytes) INLINED {
        filler.most_in_flight =
            Transport::from_leader(shared.pools_begun) == pool ? launch.tiles_in_flight : EARLY_TILES;
        filler.take_slot();
        filler.fill(source, bytes, pieces, stride_bytes, Transport::read_once());
        shared.weight_tiles_sent = ++sent;
      });
    }
    pool += job.is_last;
  });
  filler.finish();
}

// Keeps memory busy once the loader has stalled, as it does through a hand-off, at about the SM's share of the
// bandwidth. It rests when the loader goes on, as prefetching beside it made streaming several percent slower. With few
// rows the loader catches up quickly, so there it keeps ahead until then.
INLINE void prefetch_weights(Signaller& waiter) {
  const Launch& launch = waiter.launch;
  const u32 gap = launch.prefetch_gap_cycles;
  const int most_lead = launch.prefetch_bytes / TILE_BYTES;
  u32 tile = 0, sent = 0, idle_since = clock(), patience = 2 * gap;
  follow_jobs(waiter, [&](const Job& job) INLINED {
    if (!most_lead || shares_weights(job)) return;
    each_weight_tile(waiter, job, [&](const char* source, u32 bytes, u32 pieces, u32 stride_bytes) INLINED {
      waiter.wait_until([&]() INLINED {
        const u32 now_sent = Transport::from_leader(*static_cast<volatile u32*>(&control.weight_tiles_sent));
        const int lead = tile - now_sent;
        if (now_sent != sent && (ROWS > THIN_ROWS || lead < 2)) idle_since = clock(), patience = 2 * gap;
        sent = now_sent;
        return lead < 0 || (lead < most_lead && u32(clock()) - idle_since >= patience);
      });
      if (int(tile++ - sent) < 0) return;
#pragma unroll 1
      for (u32 piece = 0; piece < pieces; piece++) Transport::prefetch_to_l2(source + u64(piece) * stride_bytes, bytes);
      idle_since = clock(), patience = gap;
    });
  });
}

// A tile is some strips of a matmul's input rows, or some slabs of KV.
struct InputLoader {
  const Launch& launch;
  Filler<InputRing> filler{{launch}, *kept_in_register(&control.inputs, launch), INPUT_SLOTS};
  u32 step = ~0u, known_event = STEP_EVENT;  // the latest that is known to have fired in that step
  u32 room_parities = 0;                     // a bit for each of control.both_have_room

  // The acquire orders the input's stores before this thread's accesses, and the fence before its copies.
  INLINE void await_input(const Job& job) {
    if (job.event == known_event) return;
    const u32 *counter = launch.events + job.event * EVENT_WORDS, target = job.event_count * (step + 1);
    filler.wait_until([&]() INLINED { return Transport::acquire_if_reached(counter, target); });
    Transport::fence_global();
    known_event = job.event;
  }

  // Each SM of the cluster sends half of every tile to both, once that slot is free in both. For the first lap of the
  // ring each loader says so. After that the workers do, as the way through the loaders takes as long as a strip's
  // matmul. Should this SM stop, the partner's last tiles never fill, and it gives them up in Filler::finish.
  INLINE void multicast_rows(const Job& job) {
    const MatmulJob own = job.matmul;
    const u32 strip_bytes = round_up(own.rows, 8) * STRIP_K * sizeof(bf16);
    Mbarrier* const both_have_room = kept_in_register(control.both_have_room, launch);
    // A multicast fills the same slot in both SMs, so both first go round to the ring's start, with empty tiles.
    while (filler.head.slot && !filler.stopped)
      filler.take_slot(), filler.fill([](char*, Mbarrier& landed) INLINED { landed.arrive(); });
    const char* source = own.input;
#pragma unroll 1
    for (u32 strip = 0; strip < own.strips && !filler.stopped; strip++, source += own.input_stride_bytes) {
      const u32 slot = filler.head.slot;
      if (strip < INPUT_SLOTS) {
        filler.take_slot(), await_input(job);
        for (u32 rank = 0; rank < CLUSTER && !filler.stopped; rank++)
          arrive_in_cluster(both_have_room[slot], rank, WARPS);
      }
      filler.wait_until([&]() INLINED { return both_have_room[slot].try_wait(room_parities >> slot & 1); });
      if (filler.stopped) return;
      room_parities ^= 1 << slot;
      filler.take_free_slot();
      filler.fill([&](char* tile, Mbarrier& landed) INLINED { multicast_half(tile, source, strip_bytes, landed); });
    }
  }

  INLINE void send_rows(const Job& job) {
    if constexpr (CLUSTER > 1)
      if (job.matmul.multicasts) return multicast_rows(job);
    const MatmulJob own = job.matmul;
    const u32 strip_bytes = round_up(own.rows, 8) * STRIP_K * sizeof(bf16), tile_strips = input_tile_strips(own.rows);
    const auto policy = Transport::read_again();
#pragma unroll 1
    for (u32 strip = 0; strip < own.strips && !filler.stopped; strip += tile_strips) {
      const char* source = own.input + u64(strip) * own.input_stride_bytes;
      const u32 strips = min(tile_strips, own.strips - strip);
      if (HAS_WGMMA && strip >= INPUT_SLOTS * tile_strips) filler.take_slot<false>();
      else filler.take_slot(), await_input(job);
      filler.fill(source, strip_bytes, strips, own.input_stride_bytes, policy);
    }
  }

  // What earlier steps appended is sent without waiting for this step's appends.
  INLINE void send_slabs(const Job& job) {
    const AttentionJob own = job.attention;
    const bool decodes = job.kind == Job::DECODE;
    const auto policy = decodes ? Transport::read_once() : Transport::read_again();
    each_kv_tile(filler, own, decodes ? own.old_end() : own.first_slab, own.last_slab,
                 [&](const char* source, u32 bytes, u32 slab) INLINED {
                   filler.take_slot();
                   if (slab + own.tile_slabs > own.first_new_slab) await_input(job);
                   filler.fill(source, bytes, 1, 0, policy);
                 });
  }

  INLINE void run() {
    follow_jobs(filler, [&](const Job& job) INLINED {
      // The job comes after the workers' acquire of the last step's end, and the fence carries that over to the copies.
      if (job.step != step) step = job.step, known_event = STEP_EVENT, Transport::fence_global();
      if (job.kind == Job::MATMUL) send_rows(job);
      else if (job.kind == Job::PREFILL || job.kind == Job::DECODE) send_slabs(job);
    });
    filler.finish();
  }
};

INLINE void feed_workers(const Launch& launch, u32 helper_warp, u32 queue_first, u32 queue_last) {
  if (helper_warp == 0 && Transport::takes_part()) load_weights(launch);
  else if (helper_warp == 1 && Transport::takes_part()) InputLoader{launch}.run();
  else if (helper_warp == 2) Dispatcher{launch}.run(queue_first, queue_last);
  else if (helper_warp == 3 && Transport::takes_part()) {
    Signaller signaller{{launch}, queue_first};
    prefetch_weights(signaller);
    signaller.finish();
  }
}
