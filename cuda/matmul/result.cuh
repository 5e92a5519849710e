// What a matmul hands to its output expression.
#pragma once
#include "base/values.cuh"

// For N columns of one row.
template <int PANES, int MEANS, int N = 1>
struct MatmulResult {
  Values<N> dot[PANES];
  float mean[MEANS ? MEANS : 1];
};
