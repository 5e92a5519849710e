// Keeps an SM's ring full, running ahead of the workers across tasks and steps. It is one thread or one warp, as the
// transport needs, and every lane holds the same state.
#pragma once
#include "kernel/control.cuh"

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
  u32 step = 0, steps_seen = 0, claims = 0, in_flight = 0;
  u32 known_event = STEP_EVENT;  // the latest that is known to have fired in this step
  bool stopped = false;
  RingCursor head, oldest;  // the next tile to send, and the oldest that may not have landed
  Prefetcher ahead;

  INLINE u32 after(u32 index) const { return index + 1 == queue_last ? queue_first : index + 1; }

  INLINE const char* matrix_start(const Fetch& fetch) const {
    return launch.weights + u64(fetch.offset) * ALIGN_BYTES + u64(fetch.first) * fetch.unit_bytes;
  }

  INLINE static u64 matrix_bytes(const Fetch& fetch) {
    return !WIDE && fetch.source == FETCH_MATRIX ? u64(fetch.last - fetch.first) * fetch.unit_bytes : 0;
  }

  // The loader's waits on the workers need no deadline of their own: the workers' deadlines end in `stop`.
  INLINE bool told_to_stop() { return stopped = stopped || Transport::any(*reinterpret_cast<volatile u32*>(&control.stop)); }

  INLINE void retire_oldest() {
    // Should the tile never land, the workers miss it too, and report it. However short the user's
    // deadline, a copy that is merely slow must not be left behind. Lanes may leave this wait one by one: the slot
    // is not filled again before they next vote.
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
    Transport::prefetch_to_l2(ahead.next, bytes);
    ahead.next += bytes, ahead.left_bytes -= bytes, ahead.lead_bytes += bytes;
  }

  // Prefetches are paced at about the SM's share of the bandwidth, or they would delay hand-offs.
  template <class Done>
  INLINE void prefetch_until(Done done) {
    for (u32 due = clock() + launch.prefetch_gap_cycles / 2; !Transport::all(done()) && !told_to_stop();)
      if (!WIDE && ahead.lead_bytes < int(launch.prefetch_bytes) && Transport::all(int(u32(clock()) - due) >= 0)) {
        prefetch_tile();
        due = clock() + launch.prefetch_gap_cycles;
      }
  }

  // Sends `pieces` runs of `bytes`, which lie `stride_bytes` apart, as one tile.
  INLINE void send(const char* source, u32 bytes, Transport::Policy policy, u32 pieces = 1, u32 stride_bytes = 0) {
    if (in_flight == launch.tiles_in_flight) retire_oldest();
    prefetch_until([&]() INLINED { return control.empty[head.slot].test(head.parity ^ 1); });
    if (stopped) return;
    Transport::copy(head.tile(), source, bytes, pieces, stride_bytes, control.full[head.slot], policy);
    head.advance();
    in_flight++;
  }

  // Waits for the workers to open this step, so that `control.sequence` may be read. They acquired the end of the last
  // step first, and the fence carries that over to the copies, so every earlier token's KV can then be copied.
  INLINE void see_step() {
    if (steps_seen > step) return;
    while (Transport::any(acquire_shared(&control.steps_opened) <= step))
      if (told_to_stop()) return;
    Transport::fence_global();
    steps_seen = step + 1, known_event = STEP_EVENT;
  }

  // For what earlier tasks of this step write. The acquire orders their stores before the loader's own loads, and in
  // a wide step the fence before its copies.
  INLINE void await_inputs(const Fetch& fetch) {
    see_step();
    if (fetch.event == known_event || fetch.event == STEP_EVENT) return;
    const u32* counter = launch.events + fetch.event * EVENT_WORDS;
    prefetch_until([&]() INLINED { return acquire_global(counter) >= fetch.event_count * (step + 1); });
    if (WIDE) Transport::fence_global();
    known_event = fetch.event;
  }

  // As Worker::each_job.
  template <class Run>
  INLINE void each_job(const Fetch& fetch, u32 jobs, Run run) {
    for (u32 lane = fetch.first; lane < fetch.last; lane++)
      for (u32 job = lane; job < jobs && !stopped; job += fetch.splits) run(job);
  }

  // As Worker::each_uneven_job. The end of a step, which follows every task's failed claim, resets the counters.
  template <class Run>
  INLINE void each_uneven_job(u32 kind, const Fetch& fetch, u32 jobs, Run run) {
    if (!(launch.claims_jobs & kind)) return each_job(fetch, jobs, run);
    while (true) {
      prefetch_until([&]() INLINED { return claims - acquire_shared(&control.claims_taken) < CLAIMS; });
      if (stopped) return;
      u32 job = 0;
      if (Transport::leads()) {
        job = atomicAdd(launch.claims + fetch.op * EVENT_WORDS, 1);
        control.claimed[claims % CLAIMS] = job;
        release_shared(&control.claims_made, claims + 1);
      }
      job = Transport::from_leader(job), claims++;
      if (job >= jobs) return;
      run(job);
    }
  }

  // The order that product() takes tiles in: groups of blocks, panels of depth, blocks, tiles.
  INLINE void send_matrix(const Fetch& fetch, u32 index, const char* start) {
    const u32 blocks = fetch.last - fetch.first;
    const auto policy = Transport::read_once();
    const u64 total_bytes = matrix_bytes(fetch);
    u64 sent_bytes = 0;
    for (u32 group = 0; group < blocks && !stopped; group += fetch.group)
      for (u32 panel = 0; panel < fetch.unit_bytes; panel += fetch.chunk_bytes)
        for (u32 block = group; block < min(group + fetch.group, blocks); block++)
          for (u32 at = panel, end = min(panel + fetch.chunk_bytes, fetch.unit_bytes); at < end; at += fetch.tile_bytes) {
            u32 bytes = min(end - at, fetch.tile_bytes);
            send(start + u64(block) * fetch.unit_bytes + at, bytes, policy);
            sent_bytes += bytes;
            if ((!CHOICES || fetch.source == FETCH_MATRIX) && (ahead.lead_bytes -= bytes) <= 0)
              ahead = {index, start + sent_bytes, total_bytes - sent_bytes, 0};
          }
  }

  // While it waits for the route, the prefetcher, which passes experts by, works on what comes after them.
  INLINE void send_experts(const Fetch& fetch, u32 index) {
    await_inputs(fetch);
    if (stopped) return;
    if constexpr (POLLS) {
      const float* choice = reinterpret_cast<const float*>(activations_of(launch, step)) + fetch.input;
      float expert;
      prefetch_until([&]() INLINED { return is_written(expert = load_relaxed(choice)); });
      if (!stopped) send_matrix(fetch, index, matrix_start(fetch) + u64(expert) * fetch.expert_stride * ALIGN_BYTES);
      return;
    }
    const Choices choices{reinterpret_cast<const float*>(launch.activations) + fetch.input, fetch.input_stride};
    // Found first: once the last tile is sent, the task may end and the route's buffer be reused.
#pragma unroll 1
    for (u32 leads = Transport::from_leader(choices.leads(live_rows())); leads && !stopped; leads &= leads - 1)
      send_matrix(fetch, index, matrix_start(fetch) + u64(choices[__ffs(leads) - 1]) * fetch.expert_stride * ALIGN_BYTES);
  }

  // The order that batch_experts() takes tiles in.
  INLINE void send_listed_experts(const Fetch& fetch, u32 index) {
    await_inputs(fetch);
    if (stopped) return;
    const float* list = reinterpret_cast<const float*>(launch.activations) + fetch.input;
    const u32 jobs_of_one = ceil_div(fetch.count, fetch.job_blocks);
    each_uneven_job(CLAIMS_EXPERTS, fetch, Transport::from_leader(list[0]) * jobs_of_one, [&](u32 job) INLINED {
      Fetch own = fetch;
      own.first = job % jobs_of_one * fetch.job_blocks, own.last = min(own.first + fetch.job_blocks, fetch.count);
      send_matrix(own, index, matrix_start(own) + u64(list[1 + job / jobs_of_one]) * fetch.expert_stride * ALIGN_BYTES);
    });
  }

  // The order that wide_product() takes tiles in.
  INLINE void send_wide_product(const Fetch& fetch) {
    await_inputs(fetch);
    constexpr u32 PARTS = OPERAND_ROWS / PRODUCT_ROWS;
    constexpr u32 RUN_BYTES = PRODUCT_ROWS * 8 * sizeof(bf16);  // eight columns of a job's input
    const u32 row_jobs = ceil_div(live_rows(), PRODUCT_ROWS), piece_bytes = fetch.tile_bytes / WARPS;
    const bool is_fp8 = fetch.tile_bytes != TILE_BYTES;  // a piece is then a slice, which is sent for each of its strips
    const auto policy = Transport::read_again();  // other SMs read the same bytes
    each_job(fetch, ceil_div(fetch.count, WARPS) * row_jobs, [&](u32 job) INLINED {
      const u32 block = job / row_jobs * WARPS;
      const char* weights = launch.weights + u64(fetch.offset) * ALIGN_BYTES + u64(block) * fetch.unit_bytes;
      const char* input = launch.activations + u64(fetch.input) * 4 + u64(job % row_jobs / PARTS) * OPERAND_ROWS * fetch.chunk_bytes;
      input += job % row_jobs % PARTS * RUN_BYTES;
      for (u32 strip = 0; strip < fetch.chunk_bytes / (WARP_DEPTH * sizeof(bf16)); strip++) {
        send(weights + (strip >> is_fp8) * piece_bytes, piece_bytes, policy, min(WARPS, fetch.count - block), fetch.unit_bytes);
        if constexpr (HAS_WGMMA) {
#pragma unroll 1
          for (int half = 0; half < 2; half++, input += TILE_BYTES) send(input, TILE_BYTES, policy);
        } else {
          send(input, RUN_BYTES, policy, WARP_DEPTH / 8, PARTS * RUN_BYTES);
          input += PARTS * TILE_BYTES;
        }
      }
    });
  }

  INLINE static u32 slab_bytes(const Fetch& fetch) { return fetch.unit_bytes / (PAGE_TOKENS / SLAB_TOKENS); }
  INLINE static u32 tile_slabs(const Fetch& fetch) { return fetch.chunk_bytes / slab_bytes(fetch); }

  INLINE void send_slabs(const Fetch& fetch, int row, u32 kv_head, Slabs slabs, bool is_read_once) {
    constexpr u32 PAGE_SLABS = PAGE_TOKENS / SLAB_TOKENS;
    const char* in_page = launch.kv + u64(fetch.offset) * ALIGN_BYTES + kv_head * fetch.unit_bytes;
    const u32 *table = page_table_of(launch, row), each = tile_slabs(fetch);
    const auto policy = is_read_once ? Transport::read_once() : Transport::read_again();
    auto page_of = [&](u32 slab) INLINED { return slab < slabs.last ? table[slab / PAGE_SLABS] : 0; };
    for (u32 slab = slabs.first, page = page_of(slab); slab < slabs.last && !stopped; slab += each) {
      const char* source = in_page + page * PAGE_BYTES + slab % PAGE_SLABS * slab_bytes(fetch);
      page = page_of(slab + each);  // under way while this tile waits for a slot
      send(source, min(each, slabs.last - slab) * slab_bytes(fetch), policy);
    }
  }

  // The order that attention takes tiles in: units or jobs, then the slabs of their tokens.
  INLINE void send_history(const Fetch& fetch) {
    WIDE ? await_inputs(fetch) : see_step();
    if (stopped) return;
    const u32 of_row = fetch.count * fetch.group, each = tile_slabs(fetch);
    if constexpr (WIDE) {
      each_job(fetch, ceil_div(live_rows(), QUERY_ROWS) * of_row, [&](u32 job) INLINED {
        send_slabs(fetch, 0, job % of_row / fetch.group, QueryRows(job, of_row).slabs(fetch.window, each), false);
      });
    } else if constexpr (BATCHED) {
      each_uneven_job(CLAIMS_ATTENTION, fetch, live_rows() * of_row, [&](u32 job) INLINED {
        const u32 row = job / of_row;
        send_slabs(fetch, row, job % of_row / fetch.group, Slabs(position_of(row), fetch.window, each, 0, 1), true);
      });
    } else {
      for (u32 unit = fetch.first; unit < fetch.last; unit++) {
        const Slabs slabs(position_of(0), fetch.window, each, unit % fetch.splits, fetch.splits);
        send_slabs(fetch, 0, unit / fetch.group, slabs, fetch.splits > 1);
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
        if (fetch.source == FETCH_MATRIX) WIDE ? send_wide_product(fetch) : send_matrix(fetch, index, matrix_start(fetch));
        if (CHOICES && fetch.source == FETCH_EXPERT) BATCHED ? send_listed_experts(fetch, index) : send_experts(fetch, index);
        if (fetch.source == FETCH_HISTORY) send_history(fetch);
      }
      see_step();
      Transport::gather();
      if (Transport::leads()) release_shared(&control.steps_noted, step + 1);
    }
    while (in_flight) retire_oldest();  // a block may not end with copies into its shared memory pending
  }
};
