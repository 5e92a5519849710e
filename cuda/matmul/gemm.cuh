// A matmul of many rows, whose input is already in bfloat16.
//
// The weights are the A operand, a block for each warp, and the rows are N, so the time follows the live rows. For each
// strip of K the loaders send the weights and the rows. All the matmuls of one format share this code, and differ only
// in their output expressions.
#pragma once
#include "matmul/gemm_output.cuh"
#include "matmul/norm.cuh"
#include "matmul/split_k.cuh"

// `with_output(use)` calls use(Shape{}, output) with those of the running task.
template <class Format, class WithOutput>
INLINE void gemm(Worker& worker, WithOutput with_output) {
  prefetch_norm_weight(worker, with_output);
  worker.each_job([&](const Job& given) INLINED {
    const MatmulJob& job = given.matmul;
    auto& scratch = worker.scratch<GemmOutput::Scratch>();
    const u32 rows = uniform(job.rows);
    const MeanParts mean_parts = IS_MEMORY_BOUND ? MeanParts::of_job(worker, job, with_output) : MeanParts{};
    RowPlace places;
    with_output([&](auto shape, auto) INLINED {
      if constexpr (decltype(shape)::head_dim != 0) places.load<decltype(shape)>(worker, job);
    });
    if (!worker.begin_jobs()) return;
    if constexpr (IS_MEMORY_BOUND) mean_parts.add_up<WORKERS / ROWS, 4>(rows, scratch);
    TileSums sums;
    GemmLoops<Format>{worker, sums}.run(job, rows);
    if (uniform(job.parts) > 1) SplitK{worker, sums}.reduce(job);
    with_output([&](auto shape, auto output) INLINED {
      GemmOutput{worker, scratch, sums, places}.write<decltype(shape)>(
          output, job.first_block, job.first_row + job.rows_before, uniform(job.written_rows));
    });
  });
  worker.publish();
}
