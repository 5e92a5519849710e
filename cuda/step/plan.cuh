// Builds the next step's tables from the host's commands. mpkspec/device/numpy/tables.py is the twin.
//
// It runs beside the step's last matmul, so that nothing waits for the host's memory. The tokens that this step will
// choose are not known by then, and advance() fills them in. So a sequence that a stop token ends takes one more step.
// It does so even where the next step begins a launch, since a step's rows must not depend on when a command came.
// A round of speculation is planned only once the last step's tokens are known: see draft/accept.cuh.
#pragma once
#include "kernel/worker.cuh"

static_assert(MAX_SEQUENCES <= WORKERS);

// Every rank chooses the same tokens, and the first tells the host.
INLINE void report(const Launch& launch, u32 result, u32 token) {
  if (RANKS == 1 || launch.rank == 0) store_at_system_scope(launch.results + result, token);
}

// All the workers run it, and each takes one order of the command.
struct Planner {
  static constexpr int STAGED_WORDS = MAX_SEQUENCES * sizeof(Order) / 4;

  struct Scratch {
    alignas(8) u32 staged[STAGED_WORDS];
    u32 first_rows[CHUNKS];  // of each chunk
    u32 keys[PIECES];        // by which the pieces are sorted
    u32 of_warp[WARPS];
  };

  const Launch& launch;
  Scratch& scratch;
  Step& next;
  Cursor cursor;

  // Copies records of the host's into the scratch, asking for each word once. Loads of one line of the host's memory
  // take turns, a microsecond each, and meanwhile half of the SMs may get nothing from L2.
  template <class Record>
  INLINE const Record* stage(const Record* records, u32 count) {
    sync_workers();  // the records staged before have been read
#pragma unroll 1
    for (u32 i = thread_id(); i < count * (sizeof(Record) / 4); i += WORKERS)
      scratch.staged[i] = load_at_system_scope(reinterpret_cast<const u32*>(records) + i);
    sync_workers();
    return reinterpret_cast<const Record*>(scratch.staged);
  }

  template <class Record, class Visit>
  INLINE void each_of(const Record* records, u32 count, Visit visit) {
    constexpr u32 BATCH = smaller(WORKERS, sizeof(scratch.staged) / sizeof(Record));
#pragma unroll 1
    for (u32 first = 0; first < count; first += BATCH) {
      const u32 own = min(BATCH, count - first);
      if (const Record* staged = stage(records + first, own); thread_id() < own) visit(staged[thread_id()]);
    }
  }

  INLINE void apply(const Command& command, const CommandHead& head) {
    each_of(command.admission, head.admissions,
            [&](const Sequence& sequence) INLINED { launch.sequences[sequence.slot] = sequence; });
    each_of(command.grant, head.grants, [&](const Grant& grant) INLINED {
      launch.page_tables[u64(grant.table) * launch.table_pages + grant.index] = grant.page;
    });
    sync_workers();
  }

  INLINE void fill_rows(const Command& command, const StepHead& head) {
#pragma unroll 1
    for (u32 row = thread_id(); row < head.rows; row += WORKERS) {
      u32 number = 0;
#pragma unroll
      for (u32 stride = CHUNKS / 2; stride; stride /= 2)
        if (number + stride < head.chunks && scratch.first_rows[number + stride] <= row) number += stride;
      const Chunk chunk = next.chunk[number];
      const Sequence& sequence = launch.sequences[chunk.slot];
      const u32 own = row - chunk.first_row, position = chunk.position + own;
      const u32 token =
          chunk.first_token == NOTHING ? sequence.token : load_at_system_scope(command.token + chunk.first_token + own);
      next.row[row] = {token, position, chunk.slot, chunk.rows > 1 && own + 1 == chunk.rows};
      if (own + chunk.outputs < chunk.rows) continue;
      const u32 output = chunk.first_output + own + chunk.outputs - chunk.rows;
      const u32 logits_row = cursor.command % COMMANDS_AHEAD * MAX_SEQUENCES + cursor.step * head.outputs + output;
      const u32 next_token =
          chunk.options & SCORES_PROMPT ? load_at_system_scope(command.token + chunk.first_token + own + 1) : 0;
      next.output[output] = {sequence.sampling, row,        position + 1, chunk.options,
                             logits_row,        next_token, chunk.slot,   chunk.result};
    }
  }

  // A run of rows is cut into pieces of PIECE_ROWS. A single row is one piece, or one for each part of its context if
  // that is a large share of all the single rows' contexts. Runs come first, and in each kind the longest context.
  // `first_new` is the first position that the step appends for the chunk's sequence.
  INLINE void fill_pieces(const Chunk& chunk, u32 first_new, StepHead& head) {
    const bool decodes = chunk.rows == 1;
    const u32 context = decodes ? chunk.position + 1 : 0;
    const u32 part_tokens = max(LEAST_PART_TOKENS, PrefixSum(context, scratch.of_warp).total / DECODE_PARTS + 1);
    const u32 parts = max(1, context / part_tokens), pieces = decodes ? parts : ceil_div(chunk.rows, PIECE_ROWS);
    const PrefixSum all(pieces, scratch.of_warp), split(parts > 1 ? parts : 0, scratch.of_warp);
    head.decode_pieces = PrefixSum(decodes ? pieces : 0, scratch.of_warp).total;
    head.prefill_pieces = all.total - head.decode_pieces;
#pragma unroll 1
    for (u32 i = 0; i < pieces; i++) {
      const u32 skipped = decodes ? 0 : i * PIECE_ROWS, rows = min(chunk.rows - skipped, PIECE_ROWS);
      next.unsorted[all.before + i] = {chunk.first_row + skipped,
                                       rows,
                                       chunk.position + skipped,
                                       chunk.slot,
                                       first_new,
                                       decodes ? i : 0,
                                       parts,
                                       split.before};
      scratch.keys[all.before + i] = decodes ? context / parts : 1u << 31 | chunk.position + skipped + rows;
    }
    sync_workers();
#pragma unroll 1
    for (u32 i = thread_id(); i < all.total; i += WORKERS) {
      u32 place = 0;
#pragma unroll 8
      for (u32 other = 0; other < all.total; other++) place += scratch.keys[other] + (other < i) > scratch.keys[i];
      next.piece[place] = next.unsorted[i];
    }
  }

  // A run of rows is one job for each KV head. While that would leave SMs idle, each row of a round attends by itself.
  INLINE void fill_pieces_of_round(Chunk chunk, StepHead& head) {
    u32 first_new = chunk.position;
    if (head.rows <= DECODE_PARTS / 2) {
      chunk = {};
      if (thread_id() < head.rows) {
        const Row row = next.row[thread_id()];  // which this thread wrote
        chunk.slot = row.slot, chunk.first_row = thread_id(), chunk.rows = 1, chunk.position = row.position;
        first_new = row.position - (thread_id() - launch.sequences[row.slot].planned_row);
      }
    }
    fill_pieces(chunk, first_new, head);
  }

  // The orders of sequences that have ended are left out, so the step may have no rows.
  INLINE StepHead plan_step(const Command& command, const CommandHead& wanted) {
    const bool has_order = thread_id() < wanted.orders;
    const Order* orders = stage(command.order, wanted.orders);
    const Order order = has_order ? orders[thread_id()] : Order{};
    if (cursor.step == 0) apply(command, wanted);
    Sequence& sequence = launch.sequences[order.slot];
    const bool lives = has_order && (!sequence.has_ended || (!VERIFIES && sequence.ended_serial == cursor.serial));
    const u32 result = (cursor.command % COMMAND_SLOTS * COMMAND_STEPS + cursor.step) * MAX_SEQUENCES + thread_id();
    if (has_order && !lives) report(launch, result, TOKEN_DROPPED);
    const PrefixSum chunks(lives, scratch.of_warp), rows(lives ? order.rows : 0, scratch.of_warp);
    const PrefixSum outputs(lives ? order.outputs : 0, scratch.of_warp);
    StepHead head{rows.total, outputs.total, chunks.total, ++cursor.serial};
    Chunk chunk{};
    if (lives) {
      const bool is_given = order.first_token != NOTHING && (cursor.step == 0 || order.options & RETURNS_LOGITS);
      const u32 first_token = is_given ? order.first_token + cursor.step : NOTHING;
      chunk = {order.slot,    rows.before,   order.rows, sequence.position, first_token, outputs.before,
               order.outputs, order.options, result};
      next.chunk[chunks.before] = chunk, scratch.first_rows[chunks.before] = rows.before;
      sequence.position += order.rows, sequence.planned_row = rows.before, sequence.planned_serial = head.serial;
    }
    sync_workers();
    fill_rows(command, head);
    if constexpr (VERIFIES) fill_pieces_of_round(chunk, head);
    else if constexpr (ROWS > 1) fill_pieces(chunk, chunk.position, head);
    return head;
  }

  // Leaves no rows, which ends the launch, where there is no command or the next is for another bucket.
  INLINE void run(u32 commands_written, bool may_go_on) {
    cursor = *launch.cursor;
    StepHead head{};
#pragma unroll 1
    while (may_go_on && !head.rows && cursor.command != commands_written) {
      const Command& command = launch.commands[cursor.command % COMMAND_SLOTS];
      const CommandHead wanted = *stage(&command.head, 1);
      if (wanted.bucket != launch.bucket) break;
      head = plan_step(command, wanted);
      if (++cursor.step == wanted.steps) cursor.command++, cursor.step = 0;
    }
    sync_workers();  // all have read the cursor
    if (thread_id() == 0) next.head = head, *launch.cursor = cursor;
  }
};

INLINE void plan_next_step(Worker& worker) {
  struct Scratch {
    Planner::Scratch planner;
    u32 commands_written;
  };
  const Launch& launch = worker.launch;
  Scratch& scratch = worker.scratch<Scratch>();
  worker.wait();
  if (worker.leads() && !agree_on_commands(launch, worker.step, scratch.commands_written)) worker.missed = FAULT_RING;
  const bool may_go_on = !worker.any_missed() && worker.step + 1 < launch.max_steps;
  Planner{launch, scratch.planner, launch.steps[(worker.step + 1) % 2]}.run(scratch.commands_written, may_go_on);
}

// As a task. It writes a value only so that advance() has something to wait for.
template <class Planned>
INLINE void plan(Worker& worker, Planned planned) {
  plan_next_step(worker);
  if (thread_id() == 0) planned.store(0, 0, 0.0f);
  worker.publish();
}

// Builds the tables of a launch's first step, in a small launch just before it. A block takes a rank.
extern "C" __global__ void __launch_bounds__(WORKERS, 1) plan_first_step(const __grid_constant__ Launches launches) {
  __shared__ Planner::Scratch scratch;
  const Launch& launch = launches.of[blockIdx.x];
  Planner{launch, scratch, launch.steps[0]}.run(launch.commands_at_launch, true);
}
