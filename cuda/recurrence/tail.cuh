// A value at a sequence's last WIDTH positions: blocks of [WIDTH][BLOCK_COLUMNS] floats, in which a position has the
// row position % WIDTH. Nothing is read from before position 0, so a new sequence starts clean.
#pragma once
#include "kernel/columns.cuh"
#include "recurrence/place.cuh"

template <int WIDTH, int BLOCK_COLUMNS>
struct TailPlace : FixedPlace<WIDTH * BLOCK_COLUMNS * sizeof(float)> {
  INLINE float* column(const Launch& launch, u32 slot, u32 number) const {
    return this->block(launch, slot, number / BLOCK_COLUMNS) + number % BLOCK_COLUMNS;
  }
  INLINE static u32 offset(u32 position) { return position % WIDTH * BLOCK_COLUMNS; }

  // These two serve a convolution that is fused into matvec()'s epilogue, where a thread has one column or none.

  INLINE Values<1> recall(const Worker& worker, const Span<1, 1, 1>& span, u32 distance) const {
    const Row& row = control.first_row;
    const float* own = column(worker.launch, row.slot, span.count ? span.first : 0);
    return {span.count && row.position >= distance ? own[offset(row.position - distance)] : 0.0f};
  }

  INLINE Values<1> keep(const Worker& worker, const Span<1, 1, 1>& span, Values<1> value) const {
    const Row& row = control.first_row;
    if (span.count) column(worker.launch, row.slot, span.first)[offset(row.position)] = value.at[0];
    return value;
  }
};
