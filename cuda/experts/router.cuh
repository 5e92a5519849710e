// Chooses each row's experts, and weighs them. A warp takes a row.
#pragma once
#include "base/argmax.cuh"
#include "kernel/columns.cuh"

template <int N>
struct RouterInput {
  Values<N> scores, ranks;
};

template <int N>
INLINE RouterInput<N> router_input(const Values<N>& scores, const Values<N>& ranks) {
  return {scores, ranks};
}

template <class Scores>
INLINE Values<Scores::N> softmax_of(const Scores& span, Values<Scores::N> scores) {
  Best best;
#pragma unroll
  for (int i = 0; i < Scores::N; i++)
    if (span.holds(i)) best.offer(scores.at[i], 0);
  scores = fn::exp(scores - best.of_warp().logit());
  return scores * (1.0f / warp_sum(span.thread_sum(scores)));
}

// Writes the experts, best first, and then their weights. Whatever a row holds, even NaN, its experts are real
// and differ, since loaders take them for addresses.
//
// Shape gives experts, top, softmax, normalize and workers, and the packets of scores that a lane holds.
template <class Shape, class Input, class Output>
INLINE void router(Worker& worker, Input input, Output output, u32 first_choice) {
  using Scores = Span<32, 1, Shape::packets>;
  static_assert(Shape::top <= 32 && Scores::N <= 32);
  if (!POLLS) worker.wait();
#pragma unroll 1
  for (int row = worker.task().first + uniform(warp_id()) * Shape::workers, lane = lane_id(); row < live_rows();
       row += WARPS * Shape::workers) {
    const Scores span{row, 0, Shape::experts};
    const auto given = input(span);
    u32 ranks[Scores::N], expert = 0;  // a rank is 0 once taken, and lane i keeps choice i
#pragma unroll
    for (int i = 0; i < Scores::N; i++) ranks[i] = span.holds(i) ? rank_of(given.ranks.at[i]) : 0;
#pragma unroll 1
    for (int choice = 0; choice < Shape::top; choice++) {
      u32 highest = 0, own = ~0u;
#pragma unroll
      for (int i = 0; i < Scores::N; i++) highest = max(highest, ranks[i]);
      highest = __reduce_max_sync(ALL_LANES, highest);
#pragma unroll
      for (int i = 0; i < Scores::N; i++) own = min(own, ranks[i] == highest ? u32(span.offset(i)) : ~0u);
      const u32 chosen = __reduce_min_sync(ALL_LANES, own);
#pragma unroll
      for (int i = 0; i < Scores::N; i++)
        if (span.offset(i) == chosen) ranks[i] = 0;
      if (lane == choice) output.store(row, lane, expert = chosen);  // at once, for the loaders that poll it
    }
    const auto weights = Shape::softmax ? softmax_of(span, given.scores) : given.scores;
    float weight = 0.0f;
#pragma unroll
    for (int i = 0; i < Scores::N; i++)
      if (const float found = __shfl_sync(ALL_LANES, weights.at[i], expert % 32); i == expert / 32 && lane < Shape::top)
        weight = found;
    if (Shape::normalize) weight /= warp_sum(weight);
    if (lane < Shape::top) {
      const Launch& launch = worker.launch;
      output.store(row, Shape::top + lane, weight);
      if (launch.choice_steps) {
        const u64 slot = (launch.steps_before + worker.step) % launch.choice_steps;
        launch.choices[(slot * ROWS + row) * CHOICES + first_choice + lane] = expert;
      }
    }
  }
  worker.publish();
}
