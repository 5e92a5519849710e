// An expression that fused with nothing, as a task of its own.
#pragma once
#include "span.cuh"

// Shape gives:
//   columns          of the output
//   segment          columns in a unit of work: a whole group, where the expression has groups
//   team             threads that share a segment: a warp, or all the workers
//   packet, packets  how a thread holds columns (see Span)
template <class Shape, class Body>
INLINE void rowwise(Worker& worker, Body body) {
  using Segment = Span<Shape::team, Shape::packet, Shape::packets>;
  constexpr int TEAMS = WORKERS / Shape::team;
  struct Scratch {
    float of_team[TEAMS][TEAMS == 1 ? WARPS : Segment::COLUMNS];
  };
  const int team = thread_id() / Shape::team, end = worker.task().last * ROWS;
#pragma unroll 1
  for (int job = worker.task().first * ROWS + team; job < end; job += TEAMS) {
    const int first = job / ROWS * Shape::segment;
    const int count = Shape::columns % Shape::segment ? min(Shape::segment, Shape::columns - first) : Shape::segment;
    body(Segment{job % ROWS, first, count, worker.scratch<Scratch>().of_team[team]});
  }
  worker.publish();
}
