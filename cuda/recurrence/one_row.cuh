// A recurrence in a step of one row, with its inputs' expressions fused in. The state is loaded before they are
// awaited.
#pragma once
#include "recurrence/state.cuh"

// One warp evaluates COUNT columns of an expression.
template <int COUNT, class Expression>
INLINE void stage_input(float* to, int first, float* scratch, Expression expression) {
  using Columns = Span<32, 1, ceil_div(COUNT, 32)>;
  const Columns span{0, first, COUNT, scratch};
  const auto values = expression(span);
#pragma unroll
  for (int i = 0; i < Columns::N; i++)
    if (span.holds(i)) to[span.offset(i)] = element(values, i);
}

template <class Shape, class Place, class Output, class Q, class K, class V, class Decay, class Write, class Erase>
INLINE void recurrence(Worker& worker, Place place, Output output, Q q, K k, V v, Decay decay, Write write,
                       Erase erase) {
  struct Scratch {
    StagedRow<Shape> row;
    float swap[2][round_up(Shape::key_dim, 32)];
  };
  Scratch& scratch = worker.scratch<Scratch>();
  StagedRow<Shape>& row = scratch.row;
#pragma unroll 1
  for (u32 number = worker.task().first, last = worker.task().last; number < last; number++) {
    const StateUnit<Shape> unit{number};
    auto state = unit.columns(worker.launch, place, control.first_row.slot);
    state.load(control.first_row.position);
    if (number != worker.task().first) sync_workers();  // the last unit's row has been read
    const int warp = uniform(warp_id());
    if (warp == 0) stage_input<Shape::key_dim>(row.q, unit.first_key(), scratch.swap[0], q);
    if (warp == 1) stage_input<Shape::key_dim>(row.k, unit.first_key(), scratch.swap[1], k);
    if (warp == 2) stage_input<Shape::unit_columns>(row.v, unit.first_column(), nullptr, v);
    if (warp == 3) stage_input<Shape::decay_dim>(row.decay, unit.head * Shape::decay_dim, nullptr, decay);
    if (warp == 4) stage_input<1>(&row.write, unit.head, nullptr, write);
    if (warp == 5 && Shape::erases) stage_input<1>(&row.erase, unit.head, nullptr, erase);
    worker.wait();
    sync_workers();
    const float result = state.advance(row.inputs(unit.skipped));
    if (state.writes()) output.store(0, unit.first_column() + unit.skipped + state.own_column(), result);
    state.store();
  }
  worker.publish();
}
