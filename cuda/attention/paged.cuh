// Attention in a step of many rows. Even the step's own tokens are read from the cache, once append() has put them
// there. The dispatcher makes the jobs from the step's table of pieces, so prompts and decoding rows share the op.
#pragma once
#include "attention/append.cuh"
#include "attention/decode.cuh"
#include "attention/prefill.cuh"

// Shape is that of OneRowAttention, with `heads`, prefill_slabs, and has_plain_scores where the softmax takes them as
// they are scaled.
template <class Shape, class Queries, class Parts, class Output, class Rate>
INLINE void paged_attention(Worker& worker, AttentionSettings settings, Queries queries, Parts parts, u32 first_arrival,
                            Output output, Rate rate) {
  auto query_pair = [&](int row, int head, int dim)
                        INLINED { return queries.template pair<Shape::head_dim>(row, head, dim); };
  bool is_second_half = false;  // of a large head's values
  worker.each_job([&](const Job& job) INLINED {
    const SplitContexts<Parts> splits{parts, worker.launch.arrivals + first_arrival};
    if (uniform(job.kind) == Job::DECODE)
      return decode_job<Shape>(worker, job.attention, settings, query_pair, splits, output, rate);
    if (!worker.begin_jobs()) return;
    using Own = Prefill<Shape>;
    Own{is_second_half * (Own::DIMS - Own::SUMMED)}.run(worker, job.attention, settings, queries, output, rate);
    is_second_half ^= Own::SUMMED < Own::DIMS;
  });
  worker.publish();
}
