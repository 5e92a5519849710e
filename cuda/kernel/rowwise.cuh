// An expression that fused with nothing, as a task of its own.
#pragma once
#include "kernel/columns.cuh"

// Calls run(item, is_real, scratch) for this task's share of the items [first, last), which `workers` tasks take in
// turn. A gang is a team, or a warp of smaller teams. It must stay converged for shuffles, so a team without an item
// repeats the last one, with is_real false.
template <class TeamSpan, int TEAM, bool SWAPS, class Run>
INLINE void each_item(Worker& worker, int first, int last, int workers, Run run) {
  constexpr int TEAMS = WORKERS / TEAM, GANG = larger(TEAM, 32), OF_GANG = GANG / TEAM;
  struct Scratch {
    float of_team[TEAMS][SWAPS ? TeamSpan::COLUMNS : ceil_div(TEAM, 32)];
  };
  float* scratch = worker.scratch<Scratch>().of_team[thread_id() / TEAM];
#pragma unroll 1
  for (int base = first + thread_id() / GANG * workers * OF_GANG; base < last; base += TEAMS * workers) {
    const int item = base + thread_id() % GANG / TEAM;
    run(OF_GANG > 1 ? min(item, last - 1) : item, OF_GANG == 1 || item < last, scratch);
  }
}

// Shape gives:
//   columns          of the output
//   segment          columns in a unit of work: a whole group, where the expression has groups
//   team             threads that share a segment
//   swaps            whether the expression exchanges columns
//   workers          that take the live rows' segments in turn; 0 in a step of one row, where a unit is a segment
//   packet, packets  how a thread holds columns (see Span)
template <class Shape, class LiveRows, class Body>
INLINE void rowwise(Worker& worker, LiveRows rows, Body body) {
  using Segment = Span<Shape::team, Shape::packet, Shape::packets>;
  constexpr int SEGMENTS = ceil_div(Shape::columns, Shape::segment);
  auto segment = [&](u32 item, bool is_real, float* scratch) INLINED {
    const int row = ROWS == 1 ? 0 : item / SEGMENTS, first = (ROWS == 1 ? item : item % SEGMENTS) * Shape::segment;
    const int count = Shape::columns % Shape::segment ? min(Shape::segment, Shape::columns - first) : Shape::segment;
    return Segment{row, first, is_real ? count : 0, scratch};
  };
  int items = 0;
  auto run = [&](u32 item, bool is_real, float* scratch) INLINED {
    if (const int later = item + WORKERS / Shape::team * Shape::workers; !IS_MEMORY_BOUND && later < items)
      body(Prefetching<Segment>{segment(later, true, scratch)});
    body(segment(item, is_real, scratch));
  };
  if constexpr (ROWS == 1) {
    each_item<Segment, Shape::team, Shape::swaps>(worker, worker.task().first, worker.task().last, 1, run);
  } else {
    worker.wait();
    // After a missed deadline, a table of (row, choice) pairs may hold anything, so nothing is run.
    items = worker.any_missed() ? 0 : rows() * SEGMENTS;
    each_item<Segment, Shape::team, Shape::swaps>(worker, worker.task().first * larger(1, 32 / Shape::team), items,
                                                  Shape::workers, run);
  }
  worker.publish();
}
