// Instructions that decode weights, two bfloat16 to a register.
#pragma once
#include "base/ptx.cuh"

// prmt. Each hex digit of BYTES picks a byte: 0 to 3 from `low`, and 4 to 7 from `high`. With 8 added, that byte's sign
// bit fills the result's byte.
template <u32 BYTES>
INLINE u32 pick_bytes(u32 low, u32 high = 0) {
  u32 picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "n"(BYTES));
  return picked;
}

// a * b + term, rounded once and without flushing subnormals. The default of -0 makes it a plain multiply.
INLINE u32 fma_pairs(u32 a, u32 b, u32 term = 0x80008000u) {
  u32 pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(term));
  return pair;
}

// Broadcasts the low or the high half. ptxas folds this into the fma that uses it.
INLINE u32 half_twice(u32 pair, bool is_high) {
  u32 twice;
  if (is_high)
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high};}" : "=r"(twice) : "r"(pair));
  else asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low};}" : "=r"(twice) : "r"(pair));
  return twice;
}
