// The one thread that keeps an SM's ring full, running ahead of the workers across tasks and steps.
#pragma once
#include "control.cuh"

// Pulls weights that the ring has no room for yet into L2, so that memory stays busy through a hand-off.
struct Prefetcher {
  u32 index = 0;       // the task that `next` lies in
  const char* next = nullptr;
  u64 left_bytes = 0;  // in that task
  int lead_bytes = 0;  // past the last tile sent
};

struct Loader {
  const Launch& launch;
  const u32 queue_first, queue_last;
  u32 step = 0, steps_noted = 0, position = 0, rows = 0, in_flight = 0;
  u32 known_choice = STEP_EVENT;  // the event of the latest route that is known to have run in this step
  bool stopped = false;
  RingCursor head, oldest;  // the next tile to send, and the oldest that may not have landed
  Prefetcher ahead;

  INLINE u32 after(u32 index) const { return index + 1 == queue_last ? queue_first : index + 1; }

  INLINE const char* matrix_start(const Fetch& fetch) const {
    return launch.weights + u64(fetch.offset) * ALIGN_BYTES + u64(fetch.first) * fetch.unit_bytes;
  }

  INLINE static u64 matrix_bytes(const Fetch& fetch) {
    return fetch.source == FETCH_MATRIX ? u64(fetch.last - fetch.first) * fetch.unit_bytes : 0;
  }

  // The loader's waits on the workers need no deadline of their own: the workers' deadlines end in `stop`.
  INLINE bool told_to_stop() { return stopped = stopped || *reinterpret_cast<volatile u32*>(&control.stop); }

  INLINE void retire_oldest() {
    // Should the tile never land, the workers miss it too, and report it. However short the user's
    // deadline, a copy that is merely slow must not be left behind.
    constexpr u64 LEAST_NS = 10'000'000'000;
    poll(max(launch.deadline_ns, LEAST_NS), [&] { return control.full[oldest.slot].try_wait(oldest.parity); });
    oldest.advance();
    in_flight--;
  }

  INLINE void prefetch_tile() {
    if (!ahead.left_bytes) {
      ahead.index = after(ahead.index);
      Fetch fetch = launch.fetches[ahead.index];
      ahead.next = matrix_start(fetch), ahead.left_bytes = matrix_bytes(fetch);
      if (!ahead.left_bytes) return;
    }
    u32 bytes = min(ahead.left_bytes, u64(TILE_BYTES));
    prefetch_to_l2(ahead.next, bytes);
    ahead.next += bytes, ahead.left_bytes -= bytes, ahead.lead_bytes += bytes;
  }

  // Prefetches are paced at about the SM's share of the bandwidth, or they would delay hand-offs.
  template <class Done>
  INLINE void prefetch_until(Done done) {
    for (u32 due = clock() + launch.prefetch_gap_cycles / 2; !done() && !told_to_stop();)
      if (ahead.lead_bytes < int(launch.prefetch_bytes) && int(u32(clock()) - due) >= 0) {
        prefetch_tile();
        due = clock() + launch.prefetch_gap_cycles;
      }
  }

  INLINE void send(const char* source, u32 bytes, u64 policy) {
    if (in_flight == launch.tiles_in_flight) retire_oldest();
    prefetch_until([&]() INLINED { return control.empty[head.slot].test(head.parity ^ 1); });
    if (stopped) return;
    control.full[head.slot].arrive_expecting(bytes);
    bulk_copy(head.tile(), source, bytes, control.full[head.slot], policy);
    head.advance();
    in_flight++;
  }

  // The order that product() takes tiles in: groups of blocks, panels of depth, blocks, tiles.
  INLINE void send_matrix(const Fetch& fetch, u32 index, const char* start) {
    const u32 blocks = fetch.last - fetch.first;
    const u64 policy = evict_first_policy(), total_bytes = matrix_bytes(fetch);
    u64 sent_bytes = 0;
    for (u32 group = 0; group < blocks && !stopped; group += fetch.group)
      for (u32 panel = 0; panel < fetch.unit_bytes; panel += fetch.chunk_bytes)
        for (u32 block = group; block < min(group + fetch.group, blocks); block++)
          for (u32 at = panel, end = min(panel + fetch.chunk_bytes, fetch.unit_bytes); at < end; at += TILE_BYTES) {
            u32 bytes = min(end - at, TILE_BYTES);
            send(start + u64(block) * fetch.unit_bytes + at, bytes, policy);
            sent_bytes += bytes;
            if ((!CHOICES || fetch.source == FETCH_MATRIX) && (ahead.lead_bytes -= bytes) <= 0)
              ahead = {index, start + sent_bytes, total_bytes - sent_bytes, 0};
          }
  }

  // The acquire orders the route's stores before the loads of its choices. The weights never change, so the
  // copies need no fence. Meanwhile the prefetcher, which passes experts by, works on what comes after them.
  INLINE void send_experts(const Fetch& fetch, u32 index) {
    note_step();
    if (fetch.choice_event != known_choice) {
      const u32* counter = launch.events + fetch.choice_event * EVENT_WORDS;
      prefetch_until([&]() INLINED { return acquire_global(counter) > step; });
      known_choice = fetch.choice_event;
    }
    const Choices choices{reinterpret_cast<const float*>(launch.activations) + fetch.choice, fetch.choice_stride};
    // Found first: once the last tile is sent, the task may end and the route's buffer be reused.
#pragma unroll 1
    for (u32 leads = choices.leads(rows); leads && !stopped; leads &= leads - 1)
      send_matrix(fetch, index, matrix_start(fetch) + u64(choices[__ffs(leads) - 1]) * fetch.expert_stride * ALIGN_BYTES);
  }

  // Learns this step's position. The workers acquired the end of the last step before they opened this
  // one, and the fence carries that over to bulk copies, so every earlier token's KV can then be copied.
  INLINE void note_step() {
    if (steps_noted > step) return;
    while (acquire_shared(&control.steps_opened) <= step)
      if (told_to_stop()) return;
    position = control.sequence.position, rows = min(control.sequence.pending, ROWS);
    known_choice = STEP_EVENT;
    fence_copies_from_global();
    release_shared(&control.steps_noted, steps_noted = step + 1);
  }

  // The order that attention() takes tiles in: units, then the slabs of earlier steps' tokens.
  INLINE void send_history(const Fetch& fetch) {
    note_step();
    constexpr u32 PAGE_SLABS = PAGE_TOKENS / SLAB_TOKENS;
    const u32 slab_bytes = fetch.unit_bytes / PAGE_SLABS, tile_slabs = fetch.chunk_bytes / slab_bytes;
    // Unsplit, the other heads of the group read the same bytes.
    const u64 policy = fetch.splits > 1 ? evict_first_policy() : evict_normal_policy();
    for (u32 unit = fetch.first; unit < fetch.last; unit++) {
      const char* in_page = launch.kv + u64(fetch.offset) * ALIGN_BYTES + unit / fetch.group * fetch.unit_bytes;
      const Slabs slabs(position, fetch.window, tile_slabs, unit % fetch.splits, fetch.splits);
      auto page_of = [&](u32 slab) INLINED { return slab < slabs.last ? launch.page_table[slab / PAGE_SLABS] : 0; };
      for (u32 slab = slabs.first, page = page_of(slab); slab < slabs.last && !stopped; slab += tile_slabs) {
        const char* source = in_page + page * PAGE_BYTES + slab % PAGE_SLABS * slab_bytes;
        page = page_of(slab + tile_slabs);  // under way while this tile waits for a slot
        send(source, min(tile_slabs, slabs.last - slab) * slab_bytes, policy);
      }
    }
  }

  INLINE void run() {
    Fetch upcoming = launch.fetches[queue_first];
    ahead.index = queue_last - 1;
    for (; step < launch.max_steps && !stopped; step++) {
      for (u32 index = queue_first; index < queue_last && !stopped; index++) {
        const Fetch fetch = upcoming;
        upcoming = launch.fetches[after(index)];
        if (fetch.source == FETCH_MATRIX) send_matrix(fetch, index, matrix_start(fetch));
        if (CHOICES && fetch.source == FETCH_EXPERT) send_experts(fetch, index);
        if (fetch.source == FETCH_HISTORY) send_history(fetch);
      }
      note_step();
    }
    while (in_flight) retire_oldest();  // a block may not end with copies into its shared memory pending
  }
};
