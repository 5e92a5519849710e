// What a spec's expressions compile to: arithmetic on the values that one thread holds.
#pragma once
#include "base/ptx.cuh"

template <int N>
struct Values {
  float at[N];
};

INLINE float element(float value, int) { return value; }
template <int N>
INLINE float element(const Values<N>& values, int i) {
  return values.at[i];
}

template <int N, class Function, class... Args>
INLINE Values<N> each(Function function, const Args&... args) {
  Values<N> result;
#pragma unroll
  for (int i = 0; i < N; i++) result.at[i] = function(element(args, i)...);
  return result;
}

// Each function takes floats, Values, or one of each.
#define LIFT_UNARY(name, body)                       \
  template <int N>                                   \
  INLINE Values<N> name(const Values<N>& a) {        \
    return each<N>([](float x) { return body; }, a); \
  }
#define LIFT_PAIR(name, A, B, body)                              \
  template <int N>                                               \
  INLINE Values<N> name(const A& a, const B& b) {                \
    return each<N>([](float x, float y) { return body; }, a, b); \
  }
#define LIFT_BINARY(name, body)               \
  LIFT_PAIR(name, Values<N>, Values<N>, body) \
  LIFT_PAIR(name, Values<N>, float, body) LIFT_PAIR(name, float, Values<N>, body)
#define UNARY(name, body)                     \
  INLINE float name(float x) { return body; } \
  LIFT_UNARY(name, name(x))
#define BINARY(name, body)                             \
  INLINE float name(float x, float y) { return body; } \
  LIFT_BINARY(name, name(x, y))

LIFT_UNARY(operator-, -x)
LIFT_BINARY(operator+, x + y)
LIFT_BINARY(operator-, x - y)
LIFT_BINARY(operator*, x* y)
LIFT_BINARY(operator/, x / y)

// Into about [-pi, pi], where the hardware's sine is accurate. Rope angles reach a million radians, so 2 pi is taken in
// two parts, whose products fma does not round.
INLINE float reduce_angle(float radians) {
  const float turns = fmaf(radians, 0.159154943f, 0x1.8p23f) - 0x1.8p23f;  // the sum rounds it to a whole number
  return fmaf(turns, 1.74845560e-7f, fmaf(turns, -6.28318548f, radians));
}

namespace fn {
// min and max pass a NaN on, as NumPy's do, so that it reaches the logits and is reported.
BINARY(min, x < y || x != x ? x : y)
BINARY(max, x > y || x != x ? x : y)
BINARY(pow, powf(x, y))
UNARY(abs, fabsf(x))
UNARY(floor, floorf(x))
UNARY(exp, expf(x))
UNARY(log, logf(x))
UNARY(sqrt, sqrtf(x))
UNARY(rsqrt, rsqrtf(x))
UNARY(tanh, tanhf(x))
UNARY(sin, __sinf(reduce_angle(x)))
UNARY(cos, __cosf(reduce_angle(x)))
UNARY(erf, erff(x))
UNARY(sigmoid, __fdividef(1.0f, 1.0f + fast_exp2(x * -LOG2_E)))
UNARY(softplus, fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x))))
}  // namespace fn
