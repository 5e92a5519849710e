// In a step of many rows, what a matmul or an attention does depends on the step's tables. Each SM's dispatcher turns
// its tasks into jobs, which the SM's loaders and workers all follow in the same order.
#pragma once
#include "base/ptx.cuh"

// Up to WARPS blocks of a matrix, times up to TILE_ROWS rows, over all of K or one of `parts` parts of it. A thin
// one is a few blocks, times all the rows, over all of K.
struct MatmulJob {
  const char *weights, *input;  // where the job's first strip of each begins
  u32 blocks, block_bytes, slice_bytes, slices, slice_strips;
  u32 strips, input_stride_bytes;
  u32 first_block, first_row, rows;
  u32 part, parts, first_partial;            // the parts keep their sums in adjacent slots of launch.partial_sums
  unsigned short rows_before, written_rows;  // the run of `rows` that this part finishes
  bool shares_weights;                       // with the jobs of other rows
  bool multicasts;                           // its input, which the other SM of the cluster has too
  bool is_first;                             // of its task
};

// The strips of so many rows that share a slot of the ring of inputs: a power of two.
INLINE constexpr u32 input_tile_strips(u32 rows) {
  const u32 strip_bytes = round_up(rows, 16) * STRIP_K * sizeof(bf16);
  return 8 * strip_bytes <= INPUT_SLOT_BYTES   ? 8
         : 4 * strip_bytes <= INPUT_SLOT_BYTES ? 4
         : 2 * strip_bytes <= INPUT_SLOT_BYTES ? 2
                                               : 1;
}

// Whether a job of so many rows shares its input with the other SM of a cluster, if the matmul's workers go in pairs.
INLINE constexpr bool can_multicast(u32 rows) {
  return CLUSTER > 1 && rows > MOST_RUN_ROWS && input_tile_strips(rows) == 1;
}

// Some queries of one KV head, against the slabs [first_slab, last_slab) of one sequence.
struct AttentionJob {
  const u32* page_table;
  u32 head_offset_bytes;  // within a page
  u32 first_slab, last_slab, tile_slabs, slab_bytes;
  u32 first_new_slab;  // from which this step appends to the cache
  u32 kv_head;
  u32 batch;  // which of the head's queries: a bundle of heads when decoding, or else a run of (row, head) pairs
  Piece piece;

  // The end of the tiles that hold nothing of this step's. A tile's slabs are a power of two.
  INLINE u32 old_end() const { return max(first_slab, min(last_slab, first_new_slab & ~(tile_slabs - 1))); }
};

struct Job {
  enum Kind : unsigned char { NONE, MATMUL, THIN_MATMUL, PREFILL, DECODE };

  Kind kind;                     // NONE closes a task that has no job, or whose last was not known to be so
  bool is_last;                  // of its task
  u32 step, event, event_count;  // the job's input is written once that event has had so many signals
  union {
    MatmulJob matmul;
    AttentionJob attention;
  };
};
