// Split-KV decoding in a step of one row: the op that combines the parts. With many rows, see attention/join.cuh.
#pragma once
#include "kernel/columns.cuh"

// A part of a head is its result over some tokens, and then log2 of their softmax denominator. A unit of the split op
// writes one part for each head of a bundle. Shape gives value_dim, bundle, splits, and unit_dims: how many of a head's
// dims one unit of the merge takes.
template <class Shape, class Parts, class Output>
INLINE void merge(Worker& worker, Parts parts, Output output) {
  constexpr int PART = Shape::value_dim + 1, DIMS = Shape::unit_dims, OF_HEAD = Shape::value_dim / DIMS;
  constexpr int AT_ONCE = smaller(Shape::splits, 16);
  static_assert(ROWS == 1 && DIMS <= WORKERS);
  const int own_dim = min(thread_id(), DIMS - 1);
  const bool works = uniform(warp_id()) * 32 < DIMS;
#pragma unroll 1
  for (int unit = worker.task().first, last = worker.task().last; unit < last && works; unit++) {
    const int head = unit / OF_HEAD, dim = unit % OF_HEAD * DIMS + own_dim;
    const float* own = parts[0] + (head / Shape::bundle * Shape::splits * Shape::bundle + head % Shape::bundle) * PART;
    float top = minus_infinity(), total = 0.0f, sum = 0.0f;  // finite after part 0, which has this step's token
#pragma unroll 1
    for (int first = 0; first < Shape::splits; first += AT_ONCE) {
      float values[AT_ONCE], logs[AT_ONCE], best = top;
      worker.load_input([&]() INLINED {
        u32 highest = 0;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
          const float* part = own + (first + i) * Shape::bundle * PART;
          const bool exists = first + i < Shape::splits;
          values[i] = exists ? load_activation(part + dim) : 0.0f;
          logs[i] = exists ? load_activation(part + Shape::value_dim) : minus_infinity();
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
          highest = max(highest, max(__float_as_uint(values[i]), __float_as_uint(logs[i])));
        return is_written(highest);
      });
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) best = fmaxf(best, logs[i]);
      const float rescale = fast_exp2(top - best);
      top = best, total *= rescale, sum *= rescale;
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const float weight = fast_exp2(logs[i] - best);
        total += weight, sum += weight * values[i];
      }
    }
    if (thread_id() == own_dim) output.store(0, unit * DIMS + own_dim, __fdividef(sum, total));
  }
  worker.publish();
}
