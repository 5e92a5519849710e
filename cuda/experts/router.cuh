// The MoE router: top-k experts for each row, and their weights. A warp takes a row.
#pragma once
#include "base/argmax.cuh"
#include "kernel/columns.cuh"

template <int N>
struct RouterInput {
  Values<N> scores, ranks;  // experts are chosen by `ranks`, and weighted by `scores`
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

// The sum of the group_best highest values among one group's experts. `keys` are their sort keys. Every lane gets it.
template <class Shape, class Scores>
INLINE float group_score(const Scores& span, const u32 (&keys)[Scores::N], int group) {
  constexpr int SIZE = Shape::experts / Shape::groups;
  const int first = group * SIZE, last = first + SIZE;
  u32 left[Scores::N];
#pragma unroll
  for (int i = 0; i < Scores::N; i++) {
    const bool overlaps = 32 * i < last && first < 32 * i + 32;  // known to the compiler, which drops the others
    left[i] = overlaps && first <= span.offset(i) && span.offset(i) < last ? keys[i] : 0;
  }
  float sum = 0.0f;
#pragma unroll
  for (int taken = 0; taken < Shape::group_best; taken++) {
    u32 highest = 0, own = ~0u;
#pragma unroll
    for (int i = 0; i < Scores::N; i++) highest = max(highest, left[i]);
    highest = __reduce_max_sync(ALL_LANES, highest);
    sum += logit_of(highest);
    if (taken + 1 == Shape::group_best) break;
#pragma unroll
    for (int i = 0; i < Scores::N; i++)
      if (32 * i < last && first < 32 * i + 32) own = min(own, left[i] == highest ? u32(span.offset(i)) : ~0u);
    const u32 best = __reduce_min_sync(ALL_LANES, own);
#pragma unroll
    for (int i = 0; i < Scores::N; i++)
      if (span.offset(i) == best) left[i] = 0;
  }
  return sum;
}

// Group-limited routing: zeroes the keys of all experts outside the top_groups best groups. A tie goes to the lowest
// group, so exactly that many are left, whatever the keys.
template <class Shape, class Scores>
INLINE void keep_best_groups(const Scores& span, u32 (&keys)[Scores::N]) {
  static_assert(Shape::groups <= 32 && Shape::top <= Shape::experts / Shape::groups * Shape::top_groups);
  const int lane = lane_id();
  u32 group_keys[Shape::groups], own = 0;  // lane i decides on group i
#pragma unroll
  for (int group = 0; group < Shape::groups; group++) {
    group_keys[group] = sort_key(group_score<Shape>(span, keys, group));
    if (lane == group) own = group_keys[group];
  }
  int ahead = 0;
#pragma unroll
  for (int group = 0; group < Shape::groups; group++)
    ahead += group_keys[group] > own || (group_keys[group] == own && group < lane);
  const u32 kept = __ballot_sync(ALL_LANES, ahead < Shape::top_groups);
#pragma unroll
  for (int i = 0; i < Scores::N; i++)
    if (span.holds(i) && !(kept >> span.offset(i) / (Shape::experts / Shape::groups) & 1)) keys[i] = 0;
}

// Writes a row's experts, best first, and then their weights. The experts are distinct and in range even if the input
// is NaN, since loaders compute addresses from them.
//
// Shape gives experts, top, groups, top_groups, group_best, softmax, normalize and workers, and the packets of scores
// that a lane holds.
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
    u32 keys[Scores::N], expert = 0;  // a key is 0 once its expert is taken, and lane i keeps choice i
#pragma unroll
    for (int i = 0; i < Scores::N; i++) keys[i] = span.holds(i) ? sort_key(given.ranks.at[i]) : 0;
    if constexpr (Shape::groups > 1) keep_best_groups<Shape>(span, keys);
#pragma unroll 1
    for (int choice = 0; choice < Shape::top; choice++) {
      u32 highest = 0, own = ~0u;
#pragma unroll
      for (int i = 0; i < Scores::N; i++) highest = max(highest, keys[i]);
      highest = __reduce_max_sync(ALL_LANES, highest);
#pragma unroll
      for (int i = 0; i < Scores::N; i++) own = min(own, keys[i] == highest ? u32(span.offset(i)) : ~0u);
      const u32 chosen = __reduce_min_sync(ALL_LANES, own);
#pragma unroll
      for (int i = 0; i < Scores::N; i++)
        if (span.offset(i) == chosen) keys[i] = 0;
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
