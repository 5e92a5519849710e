// A norm that runs inside the ops on either side of it, which saves a hand-off. See mpkspec/ir/cores/norm_feed.py.
#pragma once
#include "kernel/columns.cuh"

// Writes the norm's elementwise part, and the part of its mean over SIZE columns that a RUN of them makes. A run is the
// team's span. In a thin matmul each thread has a span of its own, and adjacent lanes hold the run.
template <int SIZE, int RUN, class Columns, class Unscaled, int STRIDE>
INLINE void feed_norm(const Columns& span, Unscaled unscaled, Rows<float, STRIDE> mean_parts,
                      const Values<Columns::N>& operand, const Values<Columns::N>& terms) {
  constexpr int TEAM = Columns::COLUMNS / Columns::N, LANES = TEAM > 1 ? TEAM : RUN / Columns::N;
  span.write(unscaled, operand);
  float sum = span.thread_sum(terms);
  if constexpr (TEAM > 1) sum = span.team_sum(sum);
  else sum = warp_sum<LANES>(sum);
  if (thread_id() % LANES == 0 && span.holds(0)) mean_parts.store(span.row, span.first / RUN, sum * (1.0f / SIZE));
}

// A matmul's output expression would wait for this weight to come from memory. Shape gives columns, and the weight's
// operand as norm_weight, or -1.
template <class WithOutput>
INLINE void prefetch_norm_weight(const Worker& worker, WithOutput with_output) {
  with_output([&](auto shape, auto) INLINED {
    using Shape = decltype(shape);
    if constexpr (constexpr int IN_LINE = 128 / sizeof(float); Shape::norm_weight >= 0)
      if (const int column = thread_id() * IN_LINE; column < Shape::columns)
        prefetch_line(worker.weight<float>(Shape::norm_weight) + column);
  });
}

// The parts of each row's mean, for a matmul that has a norm before it.
struct MeanParts {
  const float* data = nullptr;  // [rows, stride]
  u32 count = 0, stride = 0;

  // Shape gives mean_parts, which may be 0, and their mean_stride and mean_operand. A task's later jobs have none,
  // as they find the means in the scratch.
  template <class WithOutput>
  INLINE static MeanParts of_job(const Worker& worker, const MatmulJob& job, WithOutput with_output) {
    MeanParts own;
    with_output([&](auto shape, auto) INLINED {
      using Shape = decltype(shape);
      if constexpr (Shape::mean_parts != 0)
        own = {worker.activation<float, 0>(Shape::mean_operand).data, Shape::mean_parts, Shape::mean_stride};
    });
    if (!uniform(job.is_first)) own.count = 0;
    return own;
  }

  // TEAM threads take each row, with PACKETS loads under way. A barrier must come before the means are read.
  template <int TEAM, int PACKETS, class Scratch>
  INLINE void add_up(u32 rows, Scratch& scratch) const {
    if (!count) return;
    const u32 row = thread_id() / TEAM, member = thread_id() % TEAM;
    const float4* packets = reinterpret_cast<const float4*>(data + row * stride);
    float sum = 0.0f;
#pragma unroll 1
    for (u32 first = member; first * 4 < count && row < rows; first += TEAM * PACKETS) {
      float4 loaded[PACKETS] = {};
#pragma unroll
      for (int i = 0; i < PACKETS; i++)
        if ((first + i * TEAM) * 4 < count) loaded[i] = __ldcg(packets + first + i * TEAM);
#pragma unroll
      for (int i = 0; i < PACKETS; i++) {
        const int left = count - (first + i * TEAM) * 4;  // the padding holds anything
        const float4 own = loaded[i];
        sum += (own.x + (left > 1 ? own.y : 0.0f)) + ((left > 2 ? own.z : 0.0f) + (left > 3 ? own.w : 0.0f));
      }
    }
    __syncwarp();
    sum = warp_sum<TEAM>(sum);
    if (member == 0) scratch.mean_of(row) = sum;
  }
};
