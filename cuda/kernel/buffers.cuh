// How activations lie in global memory.
#pragma once
#include "kernel/polling.cuh"

// [ROWS, STRIDE].
template <class T, int STRIDE>
struct Rows {
  using Element = T;
  static constexpr int COLUMNS = STRIDE;
  T* data;

  INLINE T* operator[](int row) const { return data + row * STRIDE; }
  INLINE T* address(int row, int column) const { return (*this)[row] + column; }
  INLINE void store(int row, int column, float value) const { store_activation(address(row, column), value); }
};

// The input of a product in a batch or a wide step, as tensor cores take it: for each OPERAND_ROWS rows, for each
// eight columns, those of every row.
template <int SIZE>
struct Operands {
  using Element = bf16;
  static constexpr int COLUMNS = SIZE, DEPTH = round_up(SIZE, WARP_DEPTH), RUN = smaller(ROWS, OPERAND_ROWS);
  bf16* data;

  INLINE bf16* address(u32 row, u32 column) const {
    return data + (row / RUN * RUN * DEPTH + (column / 8 * RUN + row % RUN) * 8 + column % 8);
  }
  // The padding is multiplied by zero weights, which would not silence a NaN.
  INLINE void store(int row, int column, float value) const {
    assign(*address(row, column), value);
    if (SIZE < DEPTH && column == SIZE - 1)
#pragma unroll 1
      while (++column < DEPTH) assign(*address(row, column), 0.0f);
  }
};
