// An expression that fused with nothing, as a task of its own.
#pragma once
#include "kernel/columns.cuh"

// Shape gives:
//   columns          of the output
//   segment          columns in a unit of work: a whole group, where the expression has groups
//   team             threads that share a segment: a warp, or all the workers
//   lanes            that take the live rows' segments in turn; 0 where a unit is a segment of every row
//   packet, packets  how a thread holds columns (see Span)
template <class Shape, class Body>
INLINE void rowwise(Worker& worker, Body body) {
  using Segment = Span<Shape::team, Shape::packet, Shape::packets>;
  constexpr int TEAMS = WORKERS / Shape::team;
  struct Scratch {
    float of_team[TEAMS][TEAMS == 1 ? WARPS : Segment::COLUMNS];
  };
  constexpr int SEGMENTS = ceil_div(Shape::columns, Shape::segment);
  const int team = thread_id() / Shape::team;
  auto run = [&](int row, int first) INLINED {
    const int count = Shape::columns % Shape::segment ? min(Shape::segment, Shape::columns - first) : Shape::segment;
    body(Segment{row, first, count, worker.scratch<Scratch>().of_team[team]});
  };
  if constexpr (Shape::lanes != 0) {
    worker.each_job(Shape::lanes, ceil_div(live_rows() * SEGMENTS, TEAMS), [&](int job) INLINED {
      if (const int own = job * TEAMS + team; own < live_rows() * SEGMENTS) run(own / SEGMENTS, own % SEGMENTS * Shape::segment);
    });
  } else {
#pragma unroll 1
    for (int job = worker.task().first * ROWS + team, end = worker.task().last * ROWS; job < end; job += TEAMS)
      run(job % ROWS, job / ROWS * Shape::segment);
  }
  worker.publish();
}
