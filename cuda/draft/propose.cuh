// How a drafter hands over its tokens.
//
// In a round, a chunk is a sequence's last token and then its drafts, and every row is an output. The planner gives all
// those rows the last token. A drafter writes a value with each row's token, from which the embeddings are looked up.
#pragma once
#include "kernel/worker.cuh"

INLINE bool is_draft(const Worker& worker, int row) { return row && worker.row(row - 1).slot == worker.row(row).slot; }

// A block drafter's input: the mask token in the rows of drafts.
INLINE u32 masked_token(const Worker& worker, int row, u32 mask) {
  return is_draft(worker, row) ? mask : worker.row(row).token;
}

template <class Tokens>
INLINE void keep_token(const Worker& worker, Tokens tokens, u32 row) {
  tokens.store(row, 0, float(worker.row(row).token));
}

// The step's table of rows gets the draft too, for the penalties and for accept().
template <class Tokens>
INLINE void propose(const Worker& worker, Tokens tokens, u32 row, u32 token) {
  tokens.store(row, 0, float(token));
  worker.launch.steps[worker.step % 2].row[row].token = token;
}
