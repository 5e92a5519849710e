// An expression of a value at this position and at the few before it, such as a causal convolution.
//
// The earlier positions of a chunk's first rows are in the sequence's tail: blocks of [width][block_columns] floats, in
// which a position has the row position % width. Nothing is read from before position 0, so a new sequence starts
// clean.
#pragma once
#include "kernel/rowwise.cuh"
#include "recurrence/place.cuh"

// A warp takes one segment. Shape gives:
//   columns, segment, swaps, workers, packet, packets  as for rowwise()
//   width          positions that a row sees, its own among them
//   block_columns  of the tail
template <class Shape, class Place>
struct Convolution {
  static constexpr int WIDTH = Shape::width, SEGMENTS = ceil_div(Shape::columns, Shape::segment);
  static constexpr int RUN_ROWS = 32, RUNS_OF_PIECE = PIECE_ROWS / RUN_ROWS;
  using Segment = Span<32, Shape::packet, Shape::packets>;
  using Row = Values<Segment::N>;
  static constexpr int ROWS_AT_ONCE = Segment::N <= 4 ? 8 : 4;  // whose loads are under way together
  static_assert(WIDTH <= RUN_ROWS);

  struct Window {
    Row earlier[WIDTH];  // by distance, so the first is the row's own
  };

  struct Tail {
    float* packets[Shape::packets];  // this thread's, in the first row of their blocks

    INLINE Tail(const Launch& launch, Place place, u32 slot, const Segment& span) {
#pragma unroll
      for (int p = 0; p < Shape::packets; p++) {
        const u32 column = span.first + (span.holds(p * Shape::packet) ? span.offset(p * Shape::packet) : 0);
        packets[p] = place.block(launch, slot, column / Shape::block_columns) + column % Shape::block_columns;
      }
    }

    INLINE Packet<float, Shape::packet>& at(int p, u32 position) const {
      return *reinterpret_cast<Packet<float, Shape::packet>*>(packets[p] + position % WIDTH * Shape::block_columns);
    }

    INLINE Row load(int position) const {
      Row row;
#pragma unroll
      for (int p = 0; p < Shape::packets; p++) {
        Packet<float, Shape::packet> packet = {};
        if (position >= 0) packet = at(p, position);
#pragma unroll
        for (int i = 0; i < Shape::packet; i++) row.at[p * Shape::packet + i] = packet.at[i];
      }
      return row;
    }

    INLINE void store(u32 position, const Segment& span, const Row& row) const {
#pragma unroll
      for (int p = 0; p < Shape::packets; p++) {
        Packet<float, Shape::packet> packet;
#pragma unroll
        for (int i = 0; i < Shape::packet; i++) packet.at[i] = row.at[p * Shape::packet + i];
        if (span.holds(p * Shape::packet)) at(p, position) = packet;
      }
    }
  };

  INLINE static Segment segment(int row, u32 number, float* scratch) {
    const int first = number * Shape::segment;
    return {row, first, Shape::columns % Shape::segment ? min(Shape::segment, Shape::columns - first) : Shape::segment,
            scratch};
  }

  INLINE static Segment in_row(Segment span, int row) { return span.row = row, span; }

  // The tail and the weights are on their way before the input is awaited.
  template <class Input, class Output>
  INLINE static void one_row(Worker& worker, Place place, const Segment& span, Input input, Output output) {
    const int position = control.first_row.position;
    const Tail tail(worker.launch, place, control.first_row.slot, span);
    Window window;
#pragma unroll
    for (int distance = 1; distance < WIDTH; distance++) window.earlier[distance] = tail.load(position - distance);
    output(span, [&]() INLINED { return window.earlier[0] = input(span), window; });
    tail.store(position, span, window.earlier[0]);
  }

  // A chunk's first rows, which are all that read its tail. The thread that has read a column then replaces it, so the
  // two never race.
  template <class Input, class Output>
  INLINE static void start_chunk(Worker& worker, Place place, const Chunk& chunk, const Segment& span, Input input,
                                 Output output) {
    const Tail tail(worker.launch, place, chunk.slot, span);
    const int rows = min(chunk.rows, WIDTH - 1);
    Window window;
#pragma unroll
    for (int distance = 1; distance < WIDTH; distance++)
      window.earlier[distance - 1] = tail.load(int(chunk.position) - distance);
#pragma unroll 1
    for (int row = 0; row < rows; row++) {
      const Segment own = in_row(span, chunk.first_row + row);
      take(window, input(own), own, output);
    }
#pragma unroll 1
    for (int row = chunk.rows - rows; row < chunk.rows; row++)
      tail.store(chunk.position + row, span, input(in_row(span, chunk.first_row + row)));
  }

  // Rows [first, last) of the step, whose earlier positions are all in the step too.
  template <class Input, class Output>
  INLINE static void run_rows(int first, int last, const Segment& span, Input input, Output output) {
    Window window;
#pragma unroll
    for (int distance = 1; distance < WIDTH; distance++)
      window.earlier[distance - 1] = input(in_row(span, first - distance));
#pragma unroll 1
    for (; first < last; first += ROWS_AT_ONCE) {
      Row rows[ROWS_AT_ONCE];
#pragma unroll
      for (int i = 0; i < ROWS_AT_ONCE; i++) rows[i] = input(in_row(span, min(first + i, last - 1)));
#pragma unroll
      for (int i = 0; i < ROWS_AT_ONCE; i++)
        if (first + i < last) take(window, rows[i], in_row(span, first + i), output);
    }
  }

  template <class Output>
  INLINE static void take(Window& window, const Row& row, const Segment& span, Output output) {
#pragma unroll
    for (int distance = WIDTH - 1; distance; distance--) window.earlier[distance] = window.earlier[distance - 1];
    window.earlier[0] = row;
    output(span, [&]() INLINED { return window; });
  }

  // For each segment there is an item for the start of each chunk, and then one for each run of a piece's other rows.
  template <class Input, class Output>
  INLINE static void many_rows(Worker& worker, Place place, u32 item, float* scratch, Input input, Output output) {
    const Segment span = segment(0, item % SEGMENTS, scratch);
    if (item / SEGMENTS < control.step.chunks) {
      const Chunk chunk = worker.tables().chunk[item / SEGMENTS];
      return start_chunk(worker, place, chunk, span, input, output);
    }
    const u32 run = item / SEGMENTS - control.step.chunks, skipped = run % RUNS_OF_PIECE * RUN_ROWS;
    const Piece& piece = worker.tables().piece[run / RUNS_OF_PIECE];
    const int first = piece.first_row + (piece.position + skipped == piece.first_new ? WIDTH - 1 : skipped);
    const int last = piece.first_row + min(piece.rows, skipped + RUN_ROWS);
    if (first < last) run_rows(first, last, span, input, output);
  }
};

// In a step of one row, a unit is a segment for each warp.
template <class Shape, class Place, class Input, class Output>
INLINE void convolution(Worker& worker, Place place, Input input, Output output) {
  using C = Convolution<Shape, Place>;
  auto run = [&](u32 item, bool, float* scratch) INLINED {
    if constexpr (ROWS == 1) C::one_row(worker, place, C::segment(0, item, scratch), input, output);
    else C::many_rows(worker, place, item, scratch, input, output);
  };
  if constexpr (ROWS == 1) {
    const int first = worker.task().first * WARPS, last = min(worker.task().last * WARPS, C::SEGMENTS);
    each_item<typename C::Segment, 32, Shape::swaps>(worker, first, last, 1, run);
  } else {
    worker.wait();
    const int items = (control.step.chunks + control.step.prefill_pieces * C::RUNS_OF_PIECE) * C::SEGMENTS;
    each_item<typename C::Segment, 32, Shape::swaps>(worker, worker.task().first, items, Shape::workers, run);
  }
  worker.publish();
}
