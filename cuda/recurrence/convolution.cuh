// An expression of a value at this position and at the few before it, such as a causal convolution. For a chunk's first
// rows, the earlier positions come from the sequence's saved tail; see recurrence/tail.cuh.
#pragma once
#include "recurrence/tail.cuh"

// A warp takes one segment. Shape gives:
//   columns, segment, swaps, workers, packet, packets  as for rowwise()
//   width          positions that a row sees, its own among them
template <class Shape, class Place, class Buffer, class Input, class Finish>
struct Convolution {
  static constexpr int WIDTH = Shape::width, SEGMENTS = ceil_div(Shape::columns, Shape::segment);
  static constexpr int RUN_ROWS = 32, RUNS_OF_PIECE = PIECE_ROWS / RUN_ROWS;
  using Segment = Span<32, Shape::packet, Shape::packets>;
  using RowValues = Values<Segment::N>;
  static constexpr int ROWS_AT_ONCE = Segment::N <= 4 ? 8 : 4;  // whose loads are under way together
  static_assert(WIDTH <= RUN_ROWS);

  struct Scratch {
    float of_warp[WARPS][Shape::swaps ? Segment::COLUMNS : 1];
  };

  struct Window {
    RowValues earlier[WIDTH];  // [i] is the input i positions back
  };

  struct Tail {
    float* packets[Shape::packets];  // this thread's, in the first row of their blocks

    INLINE Tail(const Launch& launch, Place place, u32 slot, const Segment& span) {
#pragma unroll
      for (int p = 0; p < Shape::packets; p++) {
        const u32 column = span.first + (span.holds(p * Shape::packet) ? span.offset(p * Shape::packet) : 0);
        packets[p] = place.column(launch, slot, column);
      }
    }

    INLINE Packet<float, Shape::packet>& at(int p, u32 position) const {
      return *reinterpret_cast<Packet<float, Shape::packet>*>(packets[p] + Place::offset(position));
    }

    INLINE RowValues load(int position) const {
      RowValues row;
#pragma unroll
      for (int p = 0; p < Shape::packets; p++) {
        Packet<float, Shape::packet> packet = {};
        if (position >= 0) packet = at(p, position);
#pragma unroll
        for (int i = 0; i < Shape::packet; i++) row.at[p * Shape::packet + i] = packet.at[i];
      }
      return row;
    }

    INLINE void store(u32 position, const Segment& span, const RowValues& row) const {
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

  Worker& worker;
  Place place;
  Buffer output;
  Input input;
  Finish finish;

  // The loads of the tail and the weights are issued before the input is awaited.
  INLINE void one_row(const Segment& span) const {
    const int position = control.first_row.position;
    const Tail tail(worker.launch, place, control.first_row.slot, span);
    Window window;
#pragma unroll
    for (int distance = 1; distance < WIDTH; distance++) window.earlier[distance] = tail.load(position - distance);
    span.write(output, finish(span, [&]() INLINED { return window.earlier[0] = input(span), window; }));
    tail.store(position, span, window.earlier[0]);
  }

  // Moves the window on by a row, and gives that row's result.
  INLINE RowValues take(Window& window, const RowValues& row, const Segment& span) const {
#pragma unroll
    for (int distance = WIDTH - 1; distance; distance--) window.earlier[distance] = window.earlier[distance - 1];
    window.earlier[0] = row;
    return finish(span, [&]() INLINED { return window; });
  }

  // A chunk's first WIDTH - 1 rows, the only ones that read the tail. The thread that reads a column of the tail also
  // overwrites it, so there is no race.
  INLINE void start_chunk(const Chunk& chunk, const Segment& span) const {
    const Tail tail(worker.launch, place, chunk.slot, span);
    const int rows = uniform(min(chunk.rows, WIDTH - 1));
    Window window;
#pragma unroll
    for (int distance = 1; distance < WIDTH; distance++)
      window.earlier[distance - 1] = tail.load(int(chunk.position) - distance);
#pragma unroll 1
    for (int row = 0; row < rows; row++) {
      const int last = chunk.rows - rows + row;  // the chunk's last `rows` rows become the new tail
      const Segment own = in_row(span, chunk.first_row + row);
      const RowValues kept = input(in_row(span, chunk.first_row + last));
      own.write(output, take(window, input(own), own));
      tail.store(chunk.position + last, span, kept);
    }
  }

  // Rows [first, last) of the step, whose earlier positions are all in the step too. A few are worked out together
  // before any is stored, so that they overlap and load the weights once.
  INLINE void run_rows(int first, int last, const Segment& span) const {
    Window window;
#pragma unroll
    for (int distance = 1; distance < WIDTH; distance++)
      window.earlier[distance - 1] = input(in_row(span, first - distance));
#pragma unroll 1
    for (; first < last; first += ROWS_AT_ONCE) {
      RowValues rows[ROWS_AT_ONCE];
#pragma unroll
      for (int i = 0; i < ROWS_AT_ONCE; i++) rows[i] = input(in_row(span, min(first + i, last - 1)));
#pragma unroll
      for (int i = 0; i < ROWS_AT_ONCE; i++) rows[i] = take(window, rows[i], in_row(span, min(first + i, last - 1)));
#pragma unroll
      for (int i = 0; i < ROWS_AT_ONCE; i++)
        if (first + i < last) in_row(span, first + i).write(output, rows[i]);
    }
  }

  // For each segment there is an item for the start of each chunk, and then one for each run of a piece's other rows.
  INLINE void many_rows(u32 item, float* scratch) const {
    const Segment span = segment(0, item % SEGMENTS, scratch);
    const int run = uniform(item / SEGMENTS - control.step.chunks);
    if (run < 0) return start_chunk(Chunk(worker.tables().chunk[item / SEGMENTS]), span);
    const u32 skipped = run % RUNS_OF_PIECE * RUN_ROWS;
    const Piece& piece = worker.tables().piece[run / RUNS_OF_PIECE];
    const int first = uniform(piece.first_row + (piece.position + skipped == piece.first_new ? WIDTH - 1 : skipped));
    const int last = uniform(piece.first_row + min(piece.rows, skipped + RUN_ROWS));
    if (first < last) run_rows(first, last, span);
  }
};

// `finish(span, recall)` computes the result from the Window that recall() returns. In a step of one row, a unit is
// WARPS segments.
template <class Shape, class Place, class Buffer, class Input, class Finish>
INLINE void convolution(Worker& worker, Place place, Buffer output, Input input, Finish finish) {
  using C = Convolution<Shape, Place, Buffer, Input, Finish>;
  const C self{worker, place, output, input, finish};
  const int warp = uniform(warp_id()), first = uniform(worker.task().first);
  float* scratch = worker.scratch<typename C::Scratch>().of_warp[warp];
  if constexpr (ROWS == 1) {
    const int last = uniform(min(worker.task().last * WARPS, C::SEGMENTS));
#pragma unroll 1
    for (int item = first * WARPS + warp; item < last; item += WARPS) self.one_row(C::segment(0, item, scratch));
  } else {
    worker.wait();
    const int items = uniform(control.step.chunks + control.step.prefill_pieces * C::RUNS_OF_PIECE) * C::SEGMENTS;
#pragma unroll 1
    for (int item = first + warp * Shape::workers; item < items; item += WARPS * Shape::workers)
      self.many_rows(item, scratch);
  }
  worker.publish();
}
