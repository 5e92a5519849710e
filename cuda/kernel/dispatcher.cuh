// One warp on each SM, which turns the SM's matmul and attention tasks into jobs, from the step's tables.
//
// Such an op runs as a fixed pool of workers, one task each. Every dispatcher works out the same list of jobs, and
// takes its own worker's share, so dispatchers never communicate, and a step repeats bit for bit.
#pragma once
#include "attention/cache.cuh"
#include "kernel/control.cuh"
#include "matmul/tiling.cuh"

struct Dispatcher {
  static constexpr u32 ROW_BYTES = STRIP_K * sizeof(bf16);  // of a strip of a matmul's input
  const Launch& launch;
  u32 step = 0;
  bool stopped = false;
  JobRing::Cursor head;

  template <class Done>
  INLINE void wait_until(Done done) {
    while (!stopped && !done()) stopped = workers_have_left();
  }

  template <class Describe>
  INLINE void give(Job::Kind kind, const Fetch& fetch, bool is_last, Describe describe) {
    wait_until([&]() INLINED { return control.jobs.empty[head.slot].try_wait(head.parity ^ 1); });
    if (stopped) return;
    Job& job = control.job[head.slot];
    job.kind = kind, job.step = step, job.event = fetch.event, job.event_count = fetch.event_count;
    job.is_last = is_last;
    describe(job);
    control.jobs.full[head.slot].arrive();
    head.advance();
  }

  // The first strip of the input that a block multiplies. See `band_blocks` in mpkspec/ir/cores/matmul.py.
  INLINE static u32 band_start(const Fetch& fetch, u32 block) {
    return HAS_BANDS ? block / fetch.band_blocks * fetch.strips : 0;
  }

  INLINE static u32 prefill_queries(const Fetch& fetch) {
    return HAS_LARGE_HEADS ? fetch.prefill_queries : PREFILL_QUERIES;
  }

  // The worker's own blocks of each band, in as few equal jobs as hold them.
  INLINE bool give_thin_jobs(const Fetch& fetch) {
    const u32 rows = fetch.row_set == ROWS_OF_OUTPUTS ? live_outputs() : live_rows();
    const u32 start = u64(fetch.blocks) * fetch.worker / fetch.workers;
    const u32 last = u64(fetch.blocks) * (fetch.worker + 1) / fetch.workers;
#pragma unroll 1
    for (u32 first = start; first < last && rows && !stopped;) {
      const u32 left = HAS_BANDS ? min(last - first, fetch.band_blocks - first % fetch.band_blocks) : last - first;
      const u32 blocks = ceil_div(left, ceil_div(left, THIN_BLOCKS * thin_block_sets(rows, fetch.slice_strips)));
      give(Job::THIN_MATMUL, fetch, first + blocks == last, [&](Job& job) INLINED {
        const char* weights = launch.weights + u64(fetch.offset) * ALIGN_BYTES + u64(first) * fetch.block_bytes;
        job.matmul = {
            weights,
            launch.activations + u64(fetch.input) * ALIGN_BYTES + band_start(fetch, first) * THIN_ROWS * ROW_BYTES,
            blocks,
            fetch.block_bytes,
            fetch.slice_bytes,
            u32(ceil_div(fetch.strips, fetch.slice_strips)),
            fetch.slice_strips,
            fetch.strips,
            0,
            first,
            0,
            rows};
        job.matmul.is_first = first == start;
      });
      first += blocks;
    }
    return rows && start < last;
  }

  // Rows come in groups that share a matrix: equal runs of the live rows, or those that chose one expert.
  // The workers of a cluster count as one, whose tiles are so many times as wide.
  INLINE bool give_matmul_jobs(const Fetch& fetch) {
    const bool of_pairs = CHOICES && fetch.row_set == ROWS_OF_PAIRS;
    const float* pairs = reinterpret_cast<const float*>(launch.activations + u64(fetch.pairs) * ALIGN_BYTES);
    const u32 rows = fetch.row_set == ROWS_OF_OUTPUTS ? live_outputs() : live_rows();
    const u32 worker = fetch.worker / fetch.cluster, workers = fetch.workers / fetch.cluster;
    const u32 member = fetch.worker % fetch.cluster;
    const u32 column_tiles = ceil_div(fetch.blocks, WARPS * fetch.cluster),
              slices = ceil_div(fetch.strips, fetch.slice_strips);
    if (of_pairs) {
      const u32* counter = launch.events + fetch.pairs_event * EVENT_WORDS;
      wait_until([&]() INLINED { return has_reached(acquire_global(counter), fetch.pairs_event_count * (step + 1)); });
    }
    if (stopped || !rows) return false;
    const Tiling tiling = of_pairs ? Tiling(pairs[PAIR_GROUPS], pairs[PAIR_COUNT] / pairs[PAIR_GROUPS], column_tiles,
                                            fetch.strips, workers)
                                   : Tiling::best(rows, column_tiles, fetch.strips, workers);
    const u32 last_parts = min(tiling.parts, slices), whole = tiling.whole_tiles;
    const u32 jobs = whole + (tiling.groups * column_tiles - whole) * last_parts;
#pragma unroll 1
    for (u32 number = worker; number < jobs && !stopped; number += workers) {
      const u32 parts = number < whole ? 1 : last_parts, part = number < whole ? 0 : worker % parts;
      const u32 tile = number < whole ? number : whole + worker / parts;
      // Jobs that run at the same time share weights, or for experts their rows, in L2.
      const u32 group = of_pairs ? tile / column_tiles : tile % tiling.groups;
      const u32 column_tile = of_pairs ? tile % column_tiles : tile / tiling.groups;
      const u32 first_block = (column_tile * fetch.cluster + member) * WARPS;
      u32 expert = 0, first_row = group * tiling.group_rows, own_rows = min(tiling.group_rows, rows - first_row);
      if (of_pairs) {
        const float* entry = pairs + group * PAIR_STRIDE;
        expert = entry[GROUP_EXPERT], first_row = entry[GROUP_FIRST], own_rows = entry[GROUP_ROWS];
      }
      give(Job::MATMUL, fetch, number + workers >= jobs, [&](Job& job) INLINED {
        MatmulJob& own = job.matmul;
        const u32 first_slice = slices * part / parts, first_strip = first_slice * fetch.slice_strips;
        own.slices = slices * (part + 1) / parts - first_slice;
        own.strips = min(own.slices * fetch.slice_strips, fetch.strips - first_strip);
        own.blocks = min(WARPS, fetch.blocks - first_block);
        own.block_bytes = fetch.block_bytes, own.slice_bytes = fetch.slice_bytes;
        own.weights = launch.weights + (fetch.offset + u64(expert) * fetch.expert_stride) * ALIGN_BYTES +
                      u64(first_block) * fetch.block_bytes + first_slice * fetch.slice_bytes;
        own.input_stride_bytes = fetch.input_rows * ROW_BYTES;
        own.input = launch.activations + u64(fetch.input) * ALIGN_BYTES +
                    (u64(band_start(fetch, first_block) + first_strip) * fetch.input_rows + first_row) * ROW_BYTES;
        own.first_block = first_block, own.first_row = first_row, own.rows = own_rows;
        own.part = part, own.parts = parts, own.first_partial = fetch.first_partial + member * workers + worker - part;
        const u32 octets = ceil_div(own_rows, 8), before = octets * part / parts * 8;
        own.rows_before = before, own.written_rows = min(octets * (part + 1) / parts * 8, own_rows) - before;
        own.shares_weights = !of_pairs && tiling.groups > 1;
        own.multicasts = fetch.cluster > 1 && can_multicast(own_rows);
        own.is_first = number == worker;
      });
    }
    return worker < jobs;
  }

  INLINE bool give_attention_job(Job::Kind kind, const Fetch& fetch, const Piece& piece, u32 kv_head, u32 batch,
                                 bool is_last) {
    // A prefill job's queries are a run of the piece's (row, head of the group) pairs.
    const u32 first_row = kind == Job::PREFILL ? batch * prefill_queries(fetch) / fetch.group : 0;
    const u32 last_row =
        kind == Job::PREFILL ? min(piece.rows, ceil_div((batch + 1) * prefill_queries(fetch), fetch.group)) : 1;
    if (first_row >= last_row) return false;
    const u32 tile_slabs = kind == Job::PREFILL ? fetch.prefill_slabs : fetch.decode_slabs;
    Slabs slabs(piece.position + first_row, piece.position + last_row, fetch.window, tile_slabs, piece.part,
                piece.parts);
    Piece own = piece;
    if (VERIFIES && fetch.source == FETCH_BLOCK) {  // every row attends as the last of the block would
      own.position = min(launch.sequences[piece.slot].position, piece.first_new + fetch.window) - 1;
      slabs = Slabs(own.position, own.position + 1, 0, tile_slabs, piece.part, piece.parts);
    }
    if (kind == Job::PREFILL) slabs.last = round_up(slabs.last, tile_slabs);
    auto describe = [&](Job& job) INLINED {
      const u32 head_offset_bytes = fetch.offset * ALIGN_BYTES + kv_head * PAGE_SLABS * fetch.slab_bytes;
      job.attention = {page_table_of(launch, piece.slot, fetch.page_group),
                       head_offset_bytes,
                       slabs.first,
                       slabs.last,
                       tile_slabs,
                       fetch.slab_bytes,
                       piece.first_new / SLAB_TOKENS,
                       kv_head,
                       batch,
                       own};
    };
    // A large head's job comes twice, for one half of the values' dims and then for the other.
    if (HAS_LARGE_HEADS && kind == Job::PREFILL && fetch.prefill_passes > 1) give(kind, fetch, false, describe);
    give(kind, fetch, is_last, describe);
    return true;
  }

  // The pieces are sorted, longest first, and their jobs are dealt to the workers back and forth, which evens them out.
  // Half the workers begin with the decoding jobs, so that these use the memory while prefill uses the tensor cores.
  INLINE bool give_attention_jobs(const Fetch& fetch) {
    const Step& tables = launch.steps[step % 2];
    const u32 prefill_pieces = control.step.prefill_pieces, runs = PIECE_ROWS / prefill_queries(fetch) * fetch.group;
    const u32 prefill_jobs = prefill_pieces * fetch.kv_heads * runs;
    const u32 jobs = prefill_jobs + control.step.decode_pieces * fetch.kv_heads * fetch.bundles;
    auto number_in = [&](u32 round) INLINED {
      return round * fetch.workers + (round % 2 ? fetch.workers - 1 - fetch.worker : fetch.worker);
    };
    const u32 rounds = jobs / fetch.workers + (number_in(jobs / fetch.workers) < jobs);
#pragma unroll 1
    for (u32 turn = 0; turn < rounds && !stopped; turn++) {
      const u32 number = number_in(prefill_pieces && fetch.worker % 2 ? rounds - 1 - turn : turn);
      const bool decodes = number >= prefill_jobs;
      const u32 own = decodes ? number - prefill_jobs : number, batches = decodes ? fetch.bundles : runs;
      const Piece piece = tables.piece[(decodes ? prefill_pieces : 0) + own / (fetch.kv_heads * batches)];
      const bool is_last = turn + 1 == rounds;
      if (give_attention_job(decodes ? Job::DECODE : Job::PREFILL, fetch, piece, own / batches % fetch.kv_heads,
                             own % batches, is_last) &&
          is_last)
        return true;
    }
    return false;
  }

  // Each of those returns whether it gave a last job.
  INLINE void give_jobs(const Fetch& fetch) {
    if (!fetch.source) return;
    bool is_closed;
    if (fetch.source == FETCH_HISTORY || (VERIFIES && fetch.source == FETCH_BLOCK))
      is_closed = give_attention_jobs(fetch);
    else if (ROWS == THIN_ROWS && (!CHOICES || fetch.row_set != ROWS_OF_PAIRS)) is_closed = give_thin_jobs(fetch);
    else is_closed = give_matmul_jobs(fetch);
    if (!is_closed) give(Job::NONE, fetch, true, [](Job&) {});
  }

  // A whole warp calls it. While its first lane works on one task's record, each lane loads a word of the next.
  INLINE void run(u32 queue_first, u32 queue_last) {
    static_assert(sizeof(Fetch) <= 32 * sizeof(u32));
    const u32 word = min(lane_id(), int(sizeof(Fetch) / sizeof(u32)) - 1);
    auto load = [&](u32 index) INLINED { return reinterpret_cast<const u32*>(launch.fetches + index)[word]; };
    for (u32 upcoming = load(queue_first);; step++) {
      if (lane_id() == 0) {
        wait_until([&]() INLINED { return has_reached(acquire_shared(&control.steps_opened), step + 1); });
        stopped = stopped || !control.step.rows;
      }
#pragma unroll 1
      for (u32 index = queue_first; index < queue_last; index++) {
        if (uniform(stopped)) return;
        reinterpret_cast<u32*>(&control.fetch)[word] = upcoming;
        __syncwarp();
        upcoming = load(index + 1 == queue_last ? queue_first : index + 1);
        if (lane_id() == 0) give_jobs(control.fetch);
        __syncwarp();
      }
      if (lane_id() == 0) release_shared(&control.steps_noted, step + 1);
    }
  }
};
