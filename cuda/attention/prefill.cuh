// A job of attention for a run of rows: PREFILL_QUERIES of their (row, head) pairs, against the cache that those heads
// share. Each warp has 16 queries, and sees every tile.
#pragma once
#include "attention/cache.cuh"
#include "base/wgmma.cuh"
#include "kernel/columns.cuh"

template <class Shape>
struct Prefill {
  using Kv = Cached<Shape>;
  static constexpr bool USES_WGMMA = HAS_WGMMA && !Shape::is_fp8;  // which takes the cache as it lies
  static constexpr int HEAD_DIM = Shape::head_dim, DIMS = round_up(HEAD_DIM, 16),
                       TOKENS =
                           (USES_WGMMA ? Shape::prefill_slabs : 1) * SLAB_TOKENS;  // at a time: mma has few registers
  static constexpr u32 OCTET_BYTES = Kv::key_index(8, 0) * sizeof(bf16), MATRIX_BYTES = 128;
  static_assert(PREFILL_QUERIES == WARPS * 16);

  // A large head's sums would not fit beside its queries, so a job takes half. The two may overlap by a few dims.
  static constexpr int SUMMED = DIMS > PREFILL_DIMS ? round_up(DIMS / 2, 16) : DIMS;
  const int first_summed;

  // A lane follows two queries, eight apart. Scores and sums are laid out as mma() gives them.
  uint4 queries[DIMS / 16], weights[TOKENS / 16];
  float scores[TOKENS / 2], sums[SUMMED / 2], top[2], total[2], rescale[2];
  int position[2];

  // With wgmma, these two only start the work.
  INLINE void multiply_keys(const bf16* tile) {
    if constexpr (USES_WGMMA) {
      const u64 keys = describe_matrices(tile, MATRIX_BYTES, OCTET_BYTES);
      pin<TOKENS / 2>(scores);
      fence_wgmma();
#pragma unroll
      for (int s = 0; s < DIMS / 16; s++)
        start_wgmma<TOKENS>(scores, queries[s], moved_on(keys, s * 2 * MATRIX_BYTES), s > 0);
      commit_wgmmas();
    } else {
      auto& octets = reinterpret_cast<float (&)[TOKENS / 8][4]>(scores);
      const bf16* own = tile + Kv::key_index(lane_id() / 16 * 8 + lane_id() % 8, lane_id() / 8 % 2 * 8);
#pragma unroll
      for (float& score : scores) score = 0.0f;
#pragma unroll
      for (int s = 0; s < DIMS / 16; s++)
#pragma unroll
        for (int token = 0; token < TOKENS; token += 16) {
          const uint4 b = Kv::keys(load_matrices(own + Kv::key_index(token, s * 16)));
          mma(octets[token / 8], queries[s], b.x, b.y), mma(octets[token / 8 + 1], queries[s], b.z, b.w);
        }
    }
  }

  INLINE void multiply_values(const bf16* tile) {
    if constexpr (USES_WGMMA) {
      const u64 values = describe_matrices(tile + Kv::value_index(0, first_summed), OCTET_BYTES, MATRIX_BYTES);
#pragma unroll
      for (uint4& own : weights) pin(own);
      pin<SUMMED / 2>(sums);
      fence_wgmma();
#pragma unroll
      for (int s = 0; s < TOKENS / 16; s++)
        start_wgmma<SUMMED, true>(sums, weights[s], moved_on(values, s * 2 * OCTET_BYTES));
      commit_wgmmas();
    } else {
      auto& octets = reinterpret_cast<float (&)[SUMMED / 8][4]>(sums);
      const bf16* own = tile + Kv::value_index(lane_id() % 16, first_summed + lane_id() / 16 * 8);
#pragma unroll
      for (int s = 0; s < TOKENS / 16; s++)
#pragma unroll
        for (int dim = 0; dim < SUMMED; dim += 16) {
          const uint4 b = Kv::values(load_transposed_matrices(own + Kv::key_index(s * 16, dim)));
          mma(octets[dim / 8], weights[s], b.x, b.y), mma(octets[dim / 8 + 1], weights[s], b.z, b.w);
        }
    }
  }

  INLINE void hide_unseen(int first_token) {
    auto reaches = [&](int half) INLINED { return position[half] - first_token < reach_of<Shape>(position[half]); };
    const bool sees_all =
        first_token + TOKENS <= position[0] + 1 && (!Shape::window || reaches(1)) && (!Shape::is_chunked || reaches(0));
    if (__all_sync(ALL_LANES, sees_all)) return;
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++) {
      const int age = position[i / 2 % 2] - (first_token + i / 4 * 8 + lane_id() % 4 * 2 + i % 2);
      if (age < 0 || (Shape::window && age >= reach_of<Shape>(position[i / 2 % 2]))) scores[i] = minus_infinity();
    }
  }

  // Turns the scores into weights. Times `factor`, which is positive, a score is a power of two's exponent.
  INLINE void weigh(float factor) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float best = top[half];
#pragma unroll
      for (int i = 2 * half; i < TOKENS / 2; i += 4) best = fmaxf(best, fmaxf(scores[i], scores[i + 1]));
      best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 1));
      best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 2));
      const float base = Shape::window && best == minus_infinity() ? 0.0f : best;  // a window may hide a whole tile
      const float offset = -base * factor;
      rescale[half] = fast_exp2((top[half] - base) * factor);
      float sum = 0.0f;
#pragma unroll
      for (int i = 2 * half; i < TOKENS / 2; i += 4) {
        scores[i] = fast_exp2(fmaf(scores[i], factor, offset)),
        scores[i + 1] = fast_exp2(fmaf(scores[i + 1], factor, offset));
        sum += scores[i] + scores[i + 1];
      }
      top[half] = best, total[half] = total[half] * rescale[half] + sum;
    }
  }

  // Waits until at most PENDING of the multiplications are running, after which `results` are there.
  template <int PENDING, int COUNT>
  INLINE static void await(float (&results)[COUNT]) {
    await_wgmmas<PENDING>(), pin<COUNT>(results);
  }

  // Once the last tile's values have been added.
  INLINE void take_up_weights() {
#pragma unroll
    for (int i = 0; i < SUMMED / 2; i++) sums[i] *= rescale[i / 2 % 2];
#pragma unroll
    for (int s = 0; s < TOKENS / 16; s++) {
      const float* own = scores + 8 * s;
      weights[s] = {pack_bf16(own[0], own[1]), pack_bf16(own[2], own[3]), pack_bf16(own[4], own[5]),
                    pack_bf16(own[6], own[7])};
    }
  }

  // mma gives each of a query's four lanes two dims in every eight. For most heads the lanes trade them, so as to load
  // and store 16 bytes at a time.
  static constexpr bool TRADES_DIMS = HEAD_DIM % 32 == 0 && SUMMED % 32 == 0;

  template <class Queries>
  INLINE void load_query(Queries source, int half, int row, int head) {
    u32 pairs[DIMS / 8];
    if constexpr (TRADES_DIMS) {
#pragma unroll
      for (int dim = 0; dim < DIMS; dim += 32) {
        const uint4 own = *reinterpret_cast<const uint4*>(source.address(row, head * DIMS + dim + lane_id() % 4 * 8));
        u32 words[] = {own.x, own.y, own.z, own.w};
        transpose_in_quads(words);
        memcpy(pairs + dim / 8, words, sizeof(words));
      }
    } else {
#pragma unroll
      for (int i = 0; i < DIMS / 8; i++)
        pairs[i] = source.template pair<HEAD_DIM>(row, head, i * 8 + lane_id() % 4 * 2);
    }
#pragma unroll
    for (int s = 0; s < DIMS / 16; s++)
      (half ? queries[s].y : queries[s].x) = pairs[2 * s], (half ? queries[s].w : queries[s].z) = pairs[2 * s + 1];
  }

  // The whole warp calls it, also for a query that is not `wanted`.
  template <class Output>
  INLINE void write(Output output, int half, int row, int head, float share, bool wanted) const {
    const int first = head * HEAD_DIM + first_summed;
    if constexpr (TRADES_DIMS && sizeof(typename Output::Element) == sizeof(bf16) && Output::COLUMNS % STRIP_K == 0) {
#pragma unroll
      for (int dim = 0; dim < SUMMED; dim += 32) {
        Packet<u32, 4> pairs;
#pragma unroll
        for (int i = 0; i < 4; i++)
          pairs.at[i] =
              pack_bf16(sums[dim / 2 + 4 * i + 2 * half] * share, sums[dim / 2 + 4 * i + 2 * half + 1] * share);
        transpose_in_quads(pairs.at);
        if (wanted) store_global(reinterpret_cast<u32*>(output.address(row, first + dim + lane_id() % 4 * 8)), pairs);
      }
    } else if (wanted) {
#pragma unroll
      for (int i = 2 * half; i < SUMMED / 2; i += 4) {
        const int own = i / 4 * 8 + lane_id() % 4 * 2, count = HEAD_DIM == DIMS ? 2 : HEAD_DIM - first_summed - own;
        const Span<1, HEAD_DIM % 2 ? 1 : 2, HEAD_DIM % 2 ? 2 : 1> pair{row, first + own, count, nullptr, 0};
        pair.write(output, {sums[i] * share, sums[i + 1] * share});
      }
    }
  }

  template <class Queries, class Output, class Rate>
  INLINE void run(Worker& worker, const AttentionJob& job, AttentionSettings settings, Queries source, Output output,
                  Rate rate) {
    // Queries past the piece's last row repeat that row, and are not written.
    auto number_of = [&](int half)
                         INLINED { return job.batch * PREFILL_QUERIES + warp_id() * 16 + half * 8 + lane_id() / 4; };
    auto row_of = [&](int half) INLINED { return min(number_of(half) / Shape::group, job.piece.rows - 1); };
    auto head_of = [&](int half) INLINED { return job.kv_head * Shape::group + number_of(half) % Shape::group; };
#pragma unroll
    for (int half = 0; half < 2; half++) load_query(source, half, job.piece.first_row + row_of(half), head_of(half));
#pragma unroll
    for (int half = 0; half < 2; half++)
      position[half] = job.piece.position + (Shape::sees_block ? 0 : row_of(half)), top[half] = minus_infinity(),
      total[half] = 0.0f;
#pragma unroll
    for (float& sum : sums) sum = 0.0f;
#pragma unroll
    for (uint4& own : queries) pin(own);
    const float factor = Shape::has_plain_scores ? settings.product_scale() * LOG2_E : LOG2_E;
    auto take_tile = [&](u32 later) INLINED {
      const bf16* tile = reinterpret_cast<const bf16*>(worker.take_input(worker.inputs.after(later)));
      __syncwarp();
      return tile;
    };
    auto weigh_tile = [&](int first_slab) INLINED {
      if constexpr (!Shape::has_plain_scores)
#pragma unroll
        for (float& score : scores) score = rate(score * settings.product_scale());
      hide_unseen(first_slab * SLAB_TOKENS);
      weigh(factor);
    };
    const int first = uniform(job.first_slab), last = uniform(job.last_slab);
    if constexpr (USES_WGMMA) {  // the tensor cores add one tile's values while the next tile's scores are weighed
      const Turns turns;
      const bf16* tile = take_tile(0);
      multiply_keys(tile), await<0>(scores);
      weigh_tile(first), take_up_weights();
#pragma unroll 1
      for (int slab = first + Shape::prefill_slabs; slab < last; slab += Shape::prefill_slabs) {
        const bf16* next = take_tile(1);
        turns.take(slab == first + Shape::prefill_slabs);
        multiply_keys(next), multiply_values(tile);
        turns.pass(slab + Shape::prefill_slabs >= last);
        await<1>(scores), weigh_tile(slab);
        await<0>(sums), worker.free_input();
        take_up_weights(), tile = next;
      }
      multiply_values(tile), await<0>(sums), worker.free_input();
    } else {
#pragma unroll 1
      for (int slab = first; slab < last; slab += Shape::prefill_slabs) {
        const bf16* tile = take_tile(0);
#pragma unroll 1
        for (int own = 0; own < Shape::prefill_slabs; own++, tile += Kv::key_index(SLAB_TOKENS, 0))
          multiply_keys(tile), weigh_tile(slab + own), take_up_weights(), multiply_values(tile);
        worker.free_input();
      }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float sink =
          Shape::has_sinks ? fast_exp2(settings.sinks[head_of(half)] * LOG2_E - top[half] * factor) : 0.0f;
      const float share = __fdividef(settings.scales.value, warp_sum<4>(total[half]) + sink);
      const bool wanted = number_of(half) / Shape::group < job.piece.rows;
      write(output, half, job.piece.first_row + row_of(half), head_of(half), share, wanted);
    }
  }
};
