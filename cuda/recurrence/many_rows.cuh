// A recurrence in a step of many rows, whose inputs are in memory as floats.
//
// Decoding is memory-bound, so each warp streams a wide share of a state on its own. Prefill is bound by the serial
// scan over its rows, so each SM keeps a narrow share of the state in registers throughout.
#pragma once
#include "recurrence/state.cuh"

// One warp starts an async copy of COUNT floats, or of zeros. If COUNT is a multiple of 4, both addresses must be
// aligned to 16 bytes.
template <int COUNT>
INLINE void start_copy_or_clear(float* shared, const float* global, bool copies) {
  constexpr int PACKET = COUNT % 4 ? 1 : 4;
#pragma unroll
  for (int first = 0; first < COUNT; first += 32 * PACKET)
    if (const int own = first + lane_id() * PACKET; own < COUNT)
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(shared + own)),
                   "l"(global + own), "n"(4 * PACKET), "r"(copies ? 4 * PACKET : 0)
                   : "memory");
}

// Shape also gives:
//   workers
//   staged_rows      of a prompt, that are copied to shared memory together
//   decode_columns   that a team holds for a row that decodes
template <class Shape, class Place, class Output, class Q, class K, class V, class Decay, class Write, class Erase>
struct ManyRowsRecurrence {
  static constexpr int STAGED = Shape::staged_rows;
  static constexpr int LINE_FLOATS = 32;
  static_assert(STAGED <= WARPS);
  using Unit = StateUnit<Shape>;

  struct Scratch {
    StagedRow<Shape> rows[2][STAGED];  // one batch is copied while the other is used
  };

  Worker& worker;
  Place place;
  Output output;
  Q q;
  K k;
  V v;
  Decay decay;
  Write write;
  Erase erase;

  INLINE RowInputs inputs(int row, u32 head, int first_column) const {
    const int first_key = head / Shape::group * Shape::key_dim;
    return {q.address(row, first_key),    k.address(row, first_key),
            v.address(row, first_column), decay.address(row, head * Shape::decay_dim),
            write.address(row, head),     erase.address(row, head)};
  }

  // A warp for each row. Those from `last` on are all zeros, which leave the state as it is.
  INLINE void stage(StagedRow<Shape>* to, const Unit& unit, int first, int last) const {
    const int warp = uniform(warp_id());
    if (warp >= STAGED || first >= last) return;
    const bool lives = first + warp < last;
    const RowInputs from = inputs(min(first + warp, last - 1), unit.head, unit.first_column());
    start_copy_or_clear<Shape::key_dim>(to[warp].q, from.q, lives);
    start_copy_or_clear<Shape::key_dim>(to[warp].k, from.k, lives);
    start_copy_or_clear<Shape::unit_columns>(to[warp].v, from.v, lives);
    start_copy_or_clear<Shape::decay_dim>(to[warp].decay, from.decay, lives);
    start_copy_or_clear<1>(&to[warp].write, from.write, lives);
    if (Shape::erases) start_copy_or_clear<1>(&to[warp].erase, from.erase, lives);
  }

  INLINE void walk_prompt(const Chunk& chunk, const Unit& unit) const {
    Scratch& scratch = worker.scratch<Scratch>();
    const int last = chunk.first_row + chunk.rows;
    auto state = unit.columns(worker.launch, place, chunk.slot);
    const int column = unit.first_column() + unit.skipped + state.own_column();
    state.load(chunk.position);
    sync_workers();  // the last walk's rows have been read
    stage(scratch.rows[0], unit, chunk.first_row, last);
#pragma unroll 1
    for (int first = chunk.first_row, half = 0; first < last; first += STAGED, half ^= 1) {
      await_copies();
      sync_workers();  // this batch has landed, and the other half has been read
      stage(scratch.rows[half ^ 1], unit, first + STAGED, last);
      float results[STAGED];
#pragma unroll
      for (int i = 0; i < STAGED; i++) results[i] = state.advance(scratch.rows[half][i].inputs(unit.skipped));
#pragma unroll
      for (int i = 0; i < STAGED; i++)
        if (state.writes() && first + i < last) output.store(first + i, column, results[i]);
    }
    state.store();
  }

  // The units of one prompt after another go to the workers in turn.
  INLINE void run_prompts() const {
    const Chunk* chunks = worker.tables().chunk;
    u32 number = worker.task().first;
#pragma unroll 1
    for (u32 base = 0; base < control.step.chunks; base += 32) {
      const u32 own = base + lane_id();
#pragma unroll 1
      for (u32 prompts = __ballot_sync(ALL_LANES, own < control.step.chunks && chunks[own].rows > 1); prompts;
           prompts &= prompts - 1, number -= Unit::COUNT) {
        const Chunk chunk = chunks[base + __ffs(prompts) - 1];
#pragma unroll 1
        for (; number < Unit::COUNT; number += Shape::workers) walk_prompt(chunk, Unit{number});
      }
    }
  }

  static constexpr int COLUMNS = Shape::decode_columns, OF_WARP = 32 / COLUMN_LANES * COLUMNS;
  static constexpr int OF_HEAD = ceil_div(Shape::value_dim, OF_WARP), OF_CHUNK = Shape::heads * OF_HEAD;

  // A warp's share of a decoding row's state: OF_WARP columns of one head.
  struct Share {
    float* stored;  // null if the item's chunk does not decode, or there is none
    u32 position, row;
  };

  // Locates an item's share and prefetches it into L2, so that memory stays busy while the warp works on the one
  // before.
  INLINE Share request_share(u32 item) const {
    if (item >= control.step.chunks * OF_CHUNK) return {};
    const Chunk chunk = worker.tables().chunk[item / OF_CHUNK];
    if (uniform(chunk.rows) > 1) return {};
    const int first = item % OF_HEAD * OF_WARP, floats = min(OF_WARP, Shape::value_dim - first) * Shape::key_dim;
    float* stored = place.block(worker.launch, chunk.slot, item % OF_CHUNK / OF_HEAD) + first * Shape::key_dim;
#pragma unroll
    for (int at = 0; at < OF_WARP * Shape::key_dim; at += 32 * LINE_FLOATS)
      if (const int own = at + lane_id() * LINE_FLOATS; own < floats) prefetch_line(stored + own);
    return {stored, chunk.position, chunk.first_row};
  }

  // It waits for the task's inputs once the first share is on its way.
  INLINE void run_decoding() const {
    constexpr u32 STRIDE = Shape::workers * WARPS;
    u32 item = worker.task().first * WARPS + uniform(warp_id());
    Share next = request_share(item);
    worker.wait();
#pragma unroll 1
    for (; item < control.step.chunks * OF_CHUNK; item += STRIDE) {
      const Share share = next;
      const int skipped = lane_id() / COLUMN_LANES * COLUMNS, first = item % OF_HEAD * OF_WARP + skipped;
      StateColumns<Shape, COLUMNS> state{share.stored + skipped * Shape::key_dim,
                                         Shape::value_dim % OF_WARP ? Shape::value_dim - first : COLUMNS};
      state.load(share.position);  // which loads nothing for an empty share
      next = request_share(item + STRIDE);
      if (!uniform(share.stored != nullptr)) continue;
      const int head = item % OF_CHUNK / OF_HEAD, column = head * Shape::value_dim + first;
      const float result = state.advance(inputs(share.row, head, column));
      if (state.writes()) output.store(share.row, column + state.own_column(), result);
      state.store();
    }
  }
};

template <class Shape, class Place, class... Buffers>
INLINE void recurrence(Worker& worker, Place place, Buffers... buffers) {
  const ManyRowsRecurrence<Shape, Place, Buffers...> self{worker, place, buffers...};
  if (control.step.decode_pieces) self.run_decoding();
  worker.wait();
  if (control.step.prefill_pieces) self.run_prompts();
  worker.publish();
}
