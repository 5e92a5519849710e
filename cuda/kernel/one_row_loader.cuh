// Keeps an SM's ring full in steps of one row, running ahead of the workers across tasks and steps.
#pragma once
#include "attention/cache.cuh"
#include "kernel/filler.cuh"

// Pulls weights that the ring has no room for yet into L2, so that memory stays busy through a hand-off.
struct Prefetcher {
  u32 index = 0;  // the task that `next` lies in
  const char* next = nullptr;
  u64 left_bytes = 0;  // in that task
  int lead_bytes = 0;  // past the last tile sent
};

struct OneRowLoader {
  const Launch& launch;
  const u32 queue_first, queue_last;
  Filler<WeightRing> filler{{launch}, control.weights, launch.tiles_in_flight};
  u32 step = 0, steps_seen = 0;
  u32 known_event = STEP_EVENT;  // the latest that is known to have fired in this step
  Prefetcher ahead;

  INLINE u32 after(u32 index) const { return index + 1 == queue_last ? queue_first : index + 1; }

  INLINE const char* matrix_start(const Fetch& fetch) const {
    return launch.weights + u64(fetch.offset) * ALIGN_BYTES + u64(fetch.first) * fetch.unit_bytes;
  }

  INLINE static u64 matrix_bytes(const Fetch& fetch) {
    return fetch.source == FETCH_MATRIX ? u64(fetch.last - fetch.first) * fetch.unit_bytes : 0;
  }

  INLINE bool prefetch_tile() {
    if (ahead.lead_bytes >= int(launch.prefetch_bytes)) return false;
    if (!ahead.left_bytes) {
      ahead.index = after(ahead.index);
      Fetch fetch = launch.fetches[ahead.index];
      ahead.next = matrix_start(fetch), ahead.left_bytes = matrix_bytes(fetch);
      if (!ahead.left_bytes) return true;
    }
    u32 bytes = min(ahead.left_bytes, u64(TILE_BYTES));
    Transport::prefetch_to_l2(ahead.next, bytes);
    ahead.next += bytes, ahead.left_bytes -= bytes, ahead.lead_bytes += bytes;
    return true;
  }

  template <class Done>
  INLINE void prefetch_until(Done done) {
    filler.wait_until(done, [&]() INLINED { return prefetch_tile(); });
  }

  INLINE void send(const char* source, u32 bytes, Transport::Policy policy) {
    filler.take_slot([&]() INLINED { return prefetch_tile(); });
    filler.fill(source, bytes, 1, 0, policy);
  }

  // Waits for the workers to open this step, after which control.first_row may be read. They have acquired the end of
  // the last step, and the proxy fence extends that to the copies, so every earlier token's KV can then be copied.
  INLINE void see_step() {
    if (steps_seen == step + 1) return;
    filler.wait_until([&]() INLINED { return has_reached(acquire_shared(&control.steps_opened), step + 1); });
    Transport::fence_global();
    steps_seen = step + 1, known_event = STEP_EVENT;
    if (!filler.stopped && !control.step.rows) filler.stopped = true;
  }

  // Sends tiles in the order that matvec() takes them: groups of blocks, panels of K, blocks, tiles.
  INLINE void send_matrix(const Fetch& fetch, u32 index, const char* start) {
    const u32 blocks = fetch.last - fetch.first;
    const auto policy = Transport::read_once();
    const u64 total_bytes = matrix_bytes(fetch);
    u64 sent_bytes = 0;
    for (u32 group = 0; group < blocks && !filler.stopped; group += fetch.group)
      for (u32 panel = 0; panel < fetch.unit_bytes; panel += fetch.panel_bytes)
        for (u32 block = group; block < min(group + fetch.group, blocks); block++)
          for (u32 at = panel, end = min(panel + fetch.panel_bytes, fetch.unit_bytes); at < end;
               at += fetch.tile_bytes) {
            u32 bytes = min(end - at, fetch.tile_bytes);
            send(start + u64(block) * fetch.unit_bytes + at, bytes, policy);
            sent_bytes += bytes;
            if ((!CHOICES || fetch.source == FETCH_MATRIX) && (ahead.lead_bytes -= bytes) <= 0)
              ahead = {index, start + sent_bytes, total_bytes - sent_bytes, 0};
          }
  }

  // Experts are never prefetched. So while this waits for the router, the prefetcher works on the weights after them.
  INLINE void send_expert(const Fetch& fetch, u32 index) {
    see_step();
    if (filler.stopped) return;
    if (fetch.event != known_event && fetch.event != STEP_EVENT) {
      const u32* counter = launch.events + fetch.event * EVENT_WORDS;
      prefetch_until([&]() INLINED { return has_reached(acquire_global(counter), step + 1); });
      known_event = fetch.event;
    }
    const float* choice = reinterpret_cast<const float*>(activations_of(launch, step)) + fetch.choice;
    float expert;
    prefetch_until([&]() INLINED { return is_written(expert = load_relaxed(choice)); });
    if (!filler.stopped)
      send_matrix(fetch, index, matrix_start(fetch) + u64(expert) * fetch.expert_stride * ALIGN_BYTES);
  }

  // Sends tiles in the order that attention() takes them: units, then the slabs of their tokens.
  INLINE void send_history(const Fetch& fetch) {
    see_step();
    if (filler.stopped) return;
    const u32 slab_bytes = fetch.unit_bytes / PAGE_SLABS;
    const u32 tile_slabs = fetch.tile_bytes * tiles_of_a_slab(slab_bytes) / slab_bytes;
    const u32* table = page_table_of(launch, control.first_row.slot, fetch.page_group);
    const auto policy = fetch.splits > 1 ? Transport::read_once() : Transport::read_again();
    for (u32 unit = fetch.first; unit < fetch.last; unit++) {
      const u32 position = control.first_row.position;
      const Slabs slabs(position, position, fetch.window, tile_slabs, unit % fetch.splits, fetch.splits);
      const u64 head_offset_bytes = u64(fetch.offset) * ALIGN_BYTES + unit / fetch.group * fetch.unit_bytes;
      auto page_of = [&](u32 slab) INLINED { return slab < slabs.last ? table[slab / PAGE_SLABS] : 0; };
      for (u32 slab = slabs.first, page = page_of(slab); slab < slabs.last && !filler.stopped; slab += tile_slabs) {
        const char* source = page_address(launch, page) + head_offset_bytes + slab % PAGE_SLABS * slab_bytes;
        page = page_of(slab + tile_slabs);  // under way while this tile waits for a slot
        each_tile_of(source, min(tile_slabs, slabs.last - slab), slab_bytes,
                     [&](const char* tile, u32 bytes) INLINED { send(tile, bytes, policy); });
      }
    }
  }

  INLINE void run() {
    Fetch upcoming = launch.fetches[queue_first];
    ahead.index = queue_last - 1;
    for (; step < launch.max_steps && !filler.stopped; step++) {
      for (u32 index = queue_first; index < queue_last && !filler.stopped; index++) {
        const Fetch fetch = upcoming;
        upcoming = launch.fetches[after(index)];
        if (fetch.source == FETCH_MATRIX) send_matrix(fetch, index, matrix_start(fetch));
        if (CHOICES && fetch.source == FETCH_EXPERT) send_expert(fetch, index);
        if (fetch.source == FETCH_HISTORY) send_history(fetch);
      }
      see_step();
      Transport::gather();
      if (Transport::leads()) release_shared(&control.steps_noted, step + 1);
    }
    filler.finish();
  }
};

INLINE void feed_workers(const Launch& launch, u32 helper_warp, u32 queue_first, u32 queue_last) {
  if (helper_warp == 0 && Transport::takes_part()) OneRowLoader{launch, queue_first, queue_last}.run();
}
