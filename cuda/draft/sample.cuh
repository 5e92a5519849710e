// Samples a drafter's logits with the noise that the model will have for the same position, so that the two agree as
// often as they can. Penalties and masks are left out. Shape gives workers, and `ahead`: 1 where a row's logits are for
// the next row's token, and 0 where they are for its own.
#pragma once
#include "draft/propose.cuh"
#include "sample/sample.cuh"

template <class Shape>
INLINE Output drafting_output(const Worker& worker, int row) {
  const Output& output = worker.tables().output[row];
  return {output.sampling, output.row, output.position + Shape::ahead - 1};
}

// As shortlist().
template <class Shape, class Logits, class Candidates>
INLINE void shortlist_drafts(Worker& worker, Logits logits, Candidates candidates) {
  worker.wait();
#pragma unroll 1
  for (int item = worker.task().first + warp_id() * Shape::workers; item < live_rows() * SEGMENTS;
       item += WARPS * Shape::workers) {
    const int row = item / SEGMENTS, segment = item - row * SEGMENTS;
    const Output output = drafting_output<Shape>(worker, row);
    const Segment span = segment_of(segment, row);
    const SegmentValues values = span.read(logits);
    Candidate found{};
    search_segment(span, values, output, found);
    if (lane_id() == 0) reinterpret_cast<Candidate*>(candidates[row])[segment] = found;
  }
  worker.publish();
}

// Each row's token is chosen on an SM of its own. A NaN drafts the last token of the vocabulary.
template <class Shape, class Logits, class Candidates, class Tokens>
INLINE void sample_drafts(Worker& worker, Logits logits, Candidates candidates, Tokens tokens) {
  worker.wait();
#pragma unroll 1
  for (int row = worker.task().first; row < live_rows(); row += Shape::workers) {
    if (!uniform(is_draft(worker, row))) {
      if (thread_id() == 0) keep_token(worker, tokens, row);
      continue;
    }
    const int from = row - Shape::ahead;
    const u32 token = choose_token(worker, from, drafting_output<Shape>(worker, from), logits[from], candidates[from]);
    if (thread_id() == 0) propose(worker, tokens, row, min(token, u32(VOCABULARY - 1)));
  }
  worker.publish();
}
