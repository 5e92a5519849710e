// The `ngram` drafter (prompt lookup): it finds an earlier occurrence of a sequence's latest tokens, and drafts what
// followed them. mpkspec/ir/drafting.py is the twin.
#pragma once
#include "draft/history.cuh"
#include "draft/propose.cuh"

static_assert(HISTORY_TOKENS <= 0xFFFF && (HISTORY_TOKENS & HISTORY_TOKENS - 1) == 0);

// Orders matches by their length, and then by how near they are.
struct Match {
  u32 bits;

  INLINE static Match of(u32 length, u32 distance) { return {length << 16 | 0xFFFF - distance}; }
  INLINE u32 length() const { return bits >> 16; }
  INLINE u32 distance() const { return 0xFFFF - (bits & 0xFFFF); }
};

// The best earlier match of the tokens just before `end`, among the distances that this thread tries.
INLINE Match own_best_match(History history, u32 end) {
  constexpr int IN_FLIGHT = 16;
  const u32 seen = min(end, HISTORY_TOKENS), latest = history[end - 1];
  Match best = Match::of(0, 1);
#pragma unroll 1
  for (u32 nearest = 1 + thread_id(); nearest < seen && best.length() < LONGEST_MATCH; nearest += WORKERS * IN_FLIGHT) {
    u32 hits = 0;
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++)  // any position is in the ring, so no load needs a branch
      hits |= u32(history[end - 1 - nearest - WORKERS * i] == latest) << i;
#pragma unroll 1
    for (; hits; hits &= hits - 1) {
      const u32 distance = nearest + WORKERS * (__ffs(hits) - 1);
      if (distance >= seen) break;
      const u32 most = min(LONGEST_MATCH, seen - distance);
      u32 length = 1;
#pragma unroll 1
      while (length < most && history[end - 1 - length - distance] == history[end - 1 - length]) length++;
      best.bits = max(best.bits, Match::of(length, distance).bits);
    }
  }
  return best;
}

// An SM takes a chunk. A match that runs into the sequence's end continues through its own drafts. Shape gives workers.
template <class Shape, class Tokens>
INLINE void look_up(Worker& worker, Tokens tokens) {
  struct Scratch {
    u32 of_warp[WARPS];
  };
  Scratch& scratch = worker.scratch<Scratch>();
  worker.wait();
#pragma unroll 1
  for (u32 number = worker.task().first; number < control.step.chunks; number += Shape::workers) {
    const Chunk chunk = worker.tables().chunk[number];
    if (thread_id() == 0) keep_token(worker, tokens, chunk.first_row);
    if (uniform(chunk.rows) == 1) continue;
    const History history(worker.launch, chunk.slot);
    const u32 end = chunk.position + 1;
    const Match own = own_best_match(history, end);
    sync_workers();  // the last chunk's have been read
    if (const u32 bits = __reduce_max_sync(ALL_LANES, own.bits); lane_id() == 0) scratch.of_warp[warp_id()] = bits;
    sync_workers();
    Match best{0};
#pragma unroll
    for (u32 bits : scratch.of_warp) best.bits = max(best.bits, bits);
    if (const u32 draft = thread_id(); draft + 1 < chunk.rows)
      propose(worker, tokens, chunk.first_row + 1 + draft, history[end - best.distance() + draft % best.distance()]);
  }
  worker.publish();
}
