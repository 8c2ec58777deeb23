// What formulas may call beside CUDA's own maths.
#pragma once
#include "low_bit.cuh"

constexpr double PI = 3.14159265358979323846, LN2 = 0.69314718055994530942;
constexpr double LN10 = 2.30258509299404568402, SQRT_PI = 1.77245385090551602730;
constexpr double SQRT_HALF = 0.70710678118654752440;

template <class T> __device__ inline T square(T x) { return x * x; }
template <class T> __device__ inline T sign(T x) { return T((x > 0) - (x < 0)); }
template <class T>
__device__ inline T softplus(T x) { return larger(x, T(0)) + log1p(exp(-fabs(x))); }
template <class T>
__device__ inline T clamp(T x, T low, T high) { return smaller(larger(x, low), high); }

__device__ inline double quick_reciprocal(double x) { return 1 / x; }

// No exponential here overflows, so the sigmoid's tail reaches into the subnormal numbers.
template <class T>
__device__ inline T sigmoid(T x) {
  const T small = exp(-fabs(x));
  return (x < 0 ? small : 1) * quick_reciprocal(1 + small);
}

template <class T>
__device__ inline T magnitude(T x) {
  if constexpr (is_float<T>) return fabs(x);
  else return x < 0 ? -x : x;
}

// The remainder with the sign of the divisor.
template <class T>
__device__ inline T modulo(T a, T b) {
  T rest;
  if constexpr (is_float<T>) rest = fmod(a, b);
  else rest = b ? a % b : 0;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// The argument of the sigmoid that equals (1 + tanh(...)) / 2 in GELU, and its derivative.
template <class T> __device__ inline T gelu_gate(T x) {
  return x * (T(4 * SQRT_HALF / SQRT_PI) + T(4 * SQRT_HALF / SQRT_PI * 0.044715) * x * x);
}
template <class T> __device__ inline T gelu_gate_slope(T x) {
  return T(4 * SQRT_HALF / SQRT_PI) + T(4 * SQRT_HALF / SQRT_PI * 0.134145) * x * x;
}

// Reflection, then the recurrence up to where the asymptotic series is exact in float64.
__device__ inline double digamma(double x) {
  double total = 0;
  if (x < 0) {
    total = -PI / tan(PI * (x - rint(x)));
    x = 1 - x;
  }
  for (; x < 12; x += 1) total -= 1 / x;
  const double z = 1 / (x * x);
  const double late = 1. / 240 - z * (1. / 132 - z * (691. / 32760 - z / 12));
  return total + log(x) - 0.5 / x - z * (1. / 12 - z * (1. / 120 - z * (1. / 252 - z * late)));
}
