// Recurrent state in a round. It cannot be rolled back, so a chunk's rows first run without storing it. Once accept()
// has counted the rows to keep, a second op reruns just those, and stores the state.
#pragma once
#include "recurrence/convolution.cuh"
#include "recurrence/many_rows.cuh"

// After a missed deadline the count could be any number.
template <class Verdicts>
INLINE u32 kept_rows(Verdicts verdicts, const Chunk& chunk) {
  return uniform(min(u32(verdicts[chunk.first_row][VERDICT_KEPT]), chunk.rows));
}

// A warp takes a wide share of one chunk's state, as in decoding. Shape is that of ManyRowsRecurrence, with `commits`.
// If that is set, `buffer` holds the verdicts and the state is stored. Otherwise `buffer` gets the results.
template <class Shape, class Place, class Buffer, class... Inputs>
INLINE void round_recurrence(Worker& worker, Place place, Buffer buffer, Inputs... inputs) {
  using Plain = ManyRowsRecurrence<Shape, Place, Buffer, Inputs...>;
  constexpr int COLUMNS = Plain::COLUMNS, OF_WARP = Plain::OF_WARP, OF_HEAD = Plain::OF_HEAD,
                OF_CHUNK = Plain::OF_CHUNK;
  const Plain plain{worker, place, buffer, inputs...};
  worker.wait();
#pragma unroll 1
  for (u32 item = worker.task().first + uniform(warp_id()) * Shape::workers; item < control.step.chunks * OF_CHUNK;
       item += Shape::workers * WARPS) {
    const Chunk chunk = worker.tables().chunk[item / OF_CHUNK];
    const int head = item % OF_CHUNK / OF_HEAD, first = item % OF_HEAD * OF_WARP + lane_id() / COLUMN_LANES * COLUMNS;
    float* stored = place.block(worker.launch, chunk.slot, head) + first * Shape::key_dim;
    StateColumns<Shape, COLUMNS> state{stored, Shape::value_dim % OF_WARP ? Shape::value_dim - first : COLUMNS};
    state.load(chunk.position);
    const int column = head * Shape::value_dim + first;
    u32 rows = uniform(chunk.rows);
    if constexpr (Shape::commits) rows = kept_rows(buffer, chunk);
#pragma unroll 1
    for (u32 i = 0; i < rows; i++) {
      const float result = state.advance(plain.inputs(chunk.first_row + i, head, column));
      if constexpr (!Shape::commits)
        if (state.writes()) buffer.store(chunk.first_row + i, column + state.own_column(), result);
    }
    if constexpr (Shape::commits) state.store();
  }
  worker.publish();
}

// A warp takes one segment of one row. Shape and the functions are those of convolution().
template <class Shape, class Place, class Buffer, class Input, class Finish>
INLINE void round_convolution(Worker& worker, Place place, Buffer output, Input input, Finish finish) {
  using C = Convolution<Shape, Place, Buffer, Input, Finish>;
  const int warp = uniform(warp_id());
  worker.wait();
#pragma unroll 1
  for (int item = uniform(worker.task().first) + warp * Shape::workers; item < live_rows() * C::SEGMENTS;
       item += WARPS * Shape::workers) {
    const auto span =
        C::segment(item / C::SEGMENTS, item % C::SEGMENTS, worker.scratch<typename C::Scratch>().of_warp[warp]);
    const Row row = worker.row(span.row);
    const int index = uniform(span.row - worker.launch.sequences[row.slot].planned_row);  // within its chunk
    const typename C::Tail tail(worker.launch, place, row.slot, span);
    typename C::Window window;
#pragma unroll
    for (int distance = 0; distance < C::WIDTH; distance++)
      if (distance <= index) window.earlier[distance] = input(C::in_row(span, span.row - distance));
      else window.earlier[distance] = tail.load(int(row.position) - distance);
    span.write(output, finish(span, [&]() INLINED { return window; }));
  }
  worker.publish();
}

// A warp takes one segment of one chunk.
template <class Shape, class Place, class Verdicts, class Input>
INLINE void commit_tail(Worker& worker, Place place, Verdicts verdicts, Input input) {
  using C = Convolution<Shape, Place, Verdicts, Input, Input>;
  const int warp = uniform(warp_id());
  worker.wait();
#pragma unroll 1
  for (int item = uniform(worker.task().first) + warp * Shape::workers; item < control.step.chunks * C::SEGMENTS;
       item += WARPS * Shape::workers) {
    const Chunk chunk = worker.tables().chunk[item / C::SEGMENTS];
    const auto span = C::segment(0, item % C::SEGMENTS, worker.scratch<typename C::Scratch>().of_warp[warp]);
    const typename C::Tail tail(worker.launch, place, chunk.slot, span);
    const int kept = kept_rows(verdicts, chunk);
#pragma unroll 1
    for (int i = max(0, kept - (C::WIDTH - 1)); i < kept; i++)
      tail.store(chunk.position + i, span, input(C::in_row(span, chunk.first_row + i)));
  }
  worker.publish();
}
