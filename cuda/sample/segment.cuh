// The vocabulary is cut into segments, each of which a warp holds in its registers.
#pragma once
#include "base/argmax.cuh"
#include "kernel/columns.cuh"

constexpr int SEGMENTS = ceil_div(VOCABULARY, SEGMENT);
constexpr float LARGEST_FLOAT = 0x1.fffffep127f;
using Segment = Span<32, 4, SEGMENT / 128>;
using SegmentValues = Values<Segment::N>;

INLINE Segment segment_of(int number, int row = 0) {
  return {row, number * SEGMENT, min(SEGMENT, VOCABULARY - number * SEGMENT)};
}

// What shortlist() finds in one segment. Masses and scores take the segment's best token to have a probability of 1.
struct alignas(16) Candidate {
  float logit, token;                    // the best
  float mass, winner_score, winner;      // for sampling without top-k
  float raw_logit, raw_token, raw_mass;  // for log-probabilities: before any bias, penalty or mask
};

static_assert(sizeof(Candidate) == CANDIDATE_COLUMNS * sizeof(float));

// The offset of a lane's i-th token from its first. It is a constant, so comparing with it takes no register.
constexpr int distance_of(int i) { return i / 4 * 128 + i % 4; }
INLINE bool has_token(const Segment& span, int i) { return distance_of(i) < span.count - span.offset(0); }

// The segment's argmax. Past the vocabulary's end it offers minus infinity, which avoids a branch for each logit.
INLINE Best best_in(const Segment& span, const SegmentValues& logits) {
  Best best;
#pragma unroll
  for (int i = 0; i < Segment::N; i++)
    best.offer(has_token(span, i) ? logits.at[i] : minus_infinity(), span.first + span.offset(i));
  return best.of_warp();
}

// This lane's sum of exp2((logit - top) * scale), over the logits that are at least `least`.
INLINE float mass_in(const Segment& span, const SegmentValues& logits, float least, float top, float scale) {
  float mass = 0.0f;
#pragma unroll
  for (int i = 0; i < Segment::N; i++) {
    const float probability = fast_exp2((logits.at[i] - top) * scale);
    mass += has_token(span, i) && logits.at[i] >= least ? probability : 0.0f;
  }
  return mass;
}
