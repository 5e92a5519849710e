// An expert's product for a batch. One op stands for those of several slots of a route, so that an expert which
// many rows chose, in whichever slots, is read once.
#pragma once
#include "batch_product.cuh"

// Lists the experts that the live rows have in Shape::slots, a bit for each: their count, and then each in rising order.
template <class Shape, class Route, class List>
INLINE void list_experts(Worker& worker, Route route, List list) {
  struct Scratch {
    u32 chosen[32];  // a bit for each expert
  };
  u32* chosen = worker.scratch<Scratch>().chosen;
  if (warp_id() == 0) chosen[lane_id()] = 0;
  worker.wait();
#pragma unroll
  for (int row = warp_id(); row < ROWS; row += WARPS)
    if (row < live_rows() && u32(Shape::slots) >> lane_id() & 1) {
      const u32 expert = route[row][lane_id()];
      atomicOr(&chosen[expert / 32 % 32], 1u << expert % 32);
    }
  sync_workers();
  if (warp_id() == 0) {
    u32 own = chosen[lane_id()], at = 1;
#pragma unroll 1
    for (int lane = 0; lane < lane_id(); lane++) at += __popc(chosen[lane]);
#pragma unroll 1
    for (; own; own &= own - 1) list.data[at++] = lane_id() * 32 + __ffs(own) - 1;
    if (lane_id() == 31) list.data[0] = at - 1;
  }
  worker.publish();
}

// A job is job_blocks of one listed expert. The task holds `operands` operands for each of its slots in turn, of which
// the first is the input, and each row goes by those of the slot in which it has the expert.
// Shape is that of BatchProduct, with those two, slots, blocks and lanes.
template <class Shape, class Output, class Route, class List>
INLINE void batch_experts(Worker& worker, Output output, Route route, List list) {
  using P = BatchProduct<Shape>;
  constexpr int JOBS_OF_ONE = ceil_div(Shape::blocks, Shape::job_blocks);
  struct Scratch {
    typename P::Scratch product;
    int first_operand[ROWS];  // -1 for a row without the expert
  };
  Scratch& scratch = worker.scratch<Scratch>();
  P self{worker, scratch.product};
  worker.wait();
  // After a missed deadline the list may hold anything.
  const int experts = barrier_any<1, WORKERS>(worker.missed) ? 0 : list.data[0];
  worker.each_uneven_job(CLAIMS_EXPERTS, Shape::lanes, experts * JOBS_OF_ONE, [&](int job) INLINED {
    const float expert = list.data[1 + job / JOBS_OF_ONE];
    sync_workers();  // the last job's rows have been read
#pragma unroll
    for (int row = warp_id(); row < ROWS; row += WARPS) {
      const bool has_it = row < live_rows() && u32(Shape::slots) >> lane_id() & 1 && route[row][lane_id()] == expert;
      const u32 slot_bit = __ballot_sync(ALL_LANES, has_it);
      scratch.first_operand[row] = slot_bit ? __popc(Shape::slots & (slot_bit - 1)) * Shape::operands : -1;
    }
    sync_workers();
#pragma unroll
    for (int o = 0; o < P::OCTETS; o++) self.input[o] = worker.task().operand[max(0, scratch.first_operand[o * 8 + lane_id() / 4])];
    const int first = job % JOBS_OF_ONE * Shape::job_blocks;
    self.run(first, min(first + Shape::job_blocks, Shape::blocks), output, [&](int row) INLINED {
      worker.first_operand = max(0, scratch.first_operand[row]);
      return scratch.first_operand[row] >= 0;
    });
  });
  worker.first_operand = 0;
  worker.publish();
}
