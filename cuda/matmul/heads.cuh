// The output of a matmul of many rows that finishes whole heads. See mpkspec/ir/cores/head_gemm.py.
//
// Shape gives head_dim, which is 0 for any other matmul; head_vectors, a bit for each operand that is a weight which
// the heads share; and appends. If it appends, Shape also gives has_values, cache_operand, group_operand and
// prefill_slabs, and the rest as for Cached.
#pragma once
#include "attention/cache.cuh"
#include "kernel/columns.cuh"

// The output goes in passes of so many rows, with so many threads to each.
constexpr int STAGED_ROWS = smaller(TILE_ROWS, 32), ROW_THREADS = WORKERS / STAGED_ROWS;

// What the output needs of a row. It takes loads that depend on each other, so they are made before the job begins. Of
// the threads of a row, each holds this for another pass.
struct RowPlace {
  static constexpr u32 ENDS_PREFILL = 1u << 31;
  static_assert(TILE_ROWS <= STAGED_ROWS * ROW_THREADS);
  u32 flagged_position = 0, page = 0;

  template <class Shape>
  INLINE void load(const Worker& worker, const MatmulJob& job) {
    const u32 own = thread_id() % ROW_THREADS * STAGED_ROWS + thread_id() / ROW_THREADS;
    if (own < job.written_rows) {
      const Row row = worker.row(job.first_row + job.rows_before + own);
      flagged_position = row.position | (row.ends_prefill ? ENDS_PREFILL : 0);
      if constexpr (Shape::appends)
        page = page_table_of(worker.launch, row.slot, worker.operand(Shape::group_operand))[row.position / PAGE_TOKENS];
    }
#pragma unroll
    for (int slot = 0; Shape::head_vectors >> slot; slot++)
      if (constexpr int IN_LINE = 128 / sizeof(float);
          Shape::head_vectors >> slot & 1 && thread_id() * IN_LINE < Shape::head_dim)
        prefetch_line(worker.weight<float>(slot) + thread_id() * IN_LINE);
  }

  INLINE RowPlace in_pass(u32 pass) const {
    return {__shfl_sync(ALL_LANES, flagged_position, pass, ROW_THREADS),
            __shfl_sync(ALL_LANES, page, pass, ROW_THREADS)};
  }
  INLINE u32 position() const { return flagged_position & ~ENDS_PREFILL; }
};

// One head of one row. A team that has none repeats another's, so that only its stores need a mask.
template <class Shape, int COLUMNS = 16>
struct HeadColumns : Span<Shape::head_dim / COLUMNS, Shape::packet, COLUMNS / Shape::packet, true> {
  const Worker& worker;
  RowPlace place;
  bool stores;

  template <class Buffer>
  INLINE void write(Buffer buffer, const Values<COLUMNS>& numbers) const {
    if (stores) HeadColumns::Span::write(buffer, numbers);
  }

  INLINE void append(const Values<COLUMNS>& numbers) const {
    using Kv = Cached<Shape>;
    if (!stores) return;
    char* page = page_address(worker.launch, place.page) + worker.operand_bytes(Shape::cache_operand);
    bf16* head = reinterpret_cast<bf16*>(page) + u32(this->first) / Shape::head_dim * PAGE_TOKENS * Shape::token_words;
    const u32 token = place.position() % PAGE_TOKENS;
#pragma unroll
    for (int i = 0; i < COLUMNS; i += Shape::packet) {
      const u32 dim = this->offset(i);
      Packet<bf16, Shape::packet> packet;
      assign(packet, numbers.at + i);
      store_global(head + (Shape::has_values ? Kv::value_index(token, dim) : Kv::key_index(token, dim)), packet);
    }
    if (Shape::has_values && place.flagged_position & RowPlace::ENDS_PREFILL)
      Kv::template clear_values_after<Shape::head_dim, Shape::head_dim / COLUMNS>(head, token, this->member);
  }
};

template <class Shape>
INLINE float position_of(const Worker&, const HeadColumns<Shape>& span) {
  return span.place.position();
}
