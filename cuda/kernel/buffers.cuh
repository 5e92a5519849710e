// The layouts of activations in global memory.
#pragma once
#include "kernel/polling.cuh"

// Row-major: [rows, STRIDE].
template <class T, int STRIDE>
struct Rows {
  using Element = T;
  static constexpr int COLUMNS = STRIDE;
  T* data;

  INLINE T* operator[](int row) const { return data + row * STRIDE; }
  INLINE T* address(int row, int column) const { return (*this)[row] + column; }
  INLINE void store(int row, int column, float value) const { store_activation(address(row, column), value); }
};

// The input of a matmul of many rows, in the tensor cores' layout: [K / STRIP_K][CAPACITY / 8] octets, where an octet
// is eight rows of one strip. So any run of rows from a multiple of 8 is contiguous. An octet is row-major with the
// 128-byte swizzle. In the thin bucket it is instead eight 8 x 8 matrices, each of which a warp can load straight into
// a B operand.
constexpr bool SWIZZLES_OPERANDS = ROWS > THIN_ROWS;

template <int SIZE, int CAPACITY>
struct Operands {
  using Element = bf16;
  static constexpr int COLUMNS = SIZE, PADDED = round_up(SIZE, STRIP_K);
  bf16* data;

  INLINE bf16* address(u32 row, u32 column) const {
    if constexpr (SWIZZLES_OPERANDS)
      return data + (column / STRIP_K * CAPACITY + row) * u64(STRIP_K) + (column % STRIP_K ^ row % 8 * 8);
    else
      return data + (column / STRIP_K * CAPACITY + row / 8 * 8) * STRIP_K + column % STRIP_K / 8 * 64 + row % 8 * 8 +
             column % 8;
  }
  // Dims `dim` and `dim + 1` of a head, for an even `dim`. Dims that pad the head to a multiple of 16 read as zero.
  template <int HEAD_DIM>
  INLINE u32 pair(int row, int head, int dim) const {
    auto at = [&](int own) INLINED { return address(row, head * HEAD_DIM + own); };
    if constexpr (HEAD_DIM % 2 == 0)
      return HEAD_DIM % 16 == 0 || dim < HEAD_DIM ? *reinterpret_cast<const u32*>(at(dim)) : 0;
    else return (dim < HEAD_DIM ? at(dim)->bits : 0) | (dim + 1 < HEAD_DIM ? u32(at(dim + 1)->bits) << 16 : 0);
  }

  // Storing the last column also zeroes the padding. Its weights are zero, but zero times NaN is still NaN.
  INLINE void store(int row, int column, float value) const {
    assign(*address(row, column), value);
    if (SIZE < PADDED && column == SIZE - 1)
#pragma unroll 1
      while (++column < PADDED) assign(*address(row, column), 0.0f);
  }
};
