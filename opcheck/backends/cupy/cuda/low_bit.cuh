// The 8- and 4-bit floating-point types. `widened`, `convert` and `Pack` take them as any other.
//
// A conversion to one rounds once, to nearest even, and saturates, infinities too. Cards have
// instructions for float8 from compute capability 8.9 on, and older ones get the same bits without.
#pragma once
#include "common.cuh"

// Magnitudes in a format with so many bits of mantissa, and this bias of the exponent.
template <int MANTISSA, int BIAS>
struct Magnitudes {
  static constexpr int SHIFT = 23 - MANTISSA;

  // Read as a float32, a code is only off by the biases, even if it is subnormal.
  __device__ static float decode(unsigned code) {
    return __uint_as_float(code << SHIFT) * __uint_as_float((254 - BIAS) << 23);
  }

  // An addition rounds x, since the sum's last bit is worth one step of x's binade.
  __device__ static unsigned encode(float x) {
    constexpr unsigned SMALLEST_NORMAL = (128 - BIAS) << 23;
    const unsigned binade = larger(__float_as_uint(x) & 0x7f800000, SMALLEST_NORMAL);
    const unsigned steps = __float_as_uint(x + __uint_as_float(binade + (SHIFT << 23))) & 0xff;
    return steps + ((binade - SMALLEST_NORMAL) >> SHIFT);
  }
};

// Narrows to float32 by rounding to odd, so that a second rounding ends where a single one would.
template <class T>
__device__ inline float rounded_to_odd(T x) {
  const float nearest = float(x);
  if constexpr (!is_same<T, double>) return nearest;
  else if (nearest == x || x != x) return nearest;
  else return __uint_as_float((__float_as_uint(nearest) - (fabs(double(nearest)) > fabs(x))) | 1);
}

template <int MANTISSA, int BIAS, int LARGEST>
struct Float8 {
  static constexpr bool IS_E4M3 = MANTISSA == 3;
  uint8 bits;

  Float8() = default;
  template <class T>
  __device__ explicit Float8(T x) : bits(encode_pair(rounded_to_odd(x), 0)) {}

  // Two codes, the first in the low byte. Where the card converts, two cost as much as one.
  __device__ static unsigned short encode_pair(float first, float second) {
#if __CUDA_ARCH__ >= 890
    return IS_E4M3 ? to_e4m3_pair(first, second) : to_e5m2_pair(first, second);
#else
    const auto encode = [](float x) {
      const unsigned size = Magnitudes<MANTISSA, BIAS>::encode(fmin(fabs(x), float(LARGEST)));
      return x != x ? 0x7f : size | (__float_as_uint(x) >> 24 & 0x80);
    };
    return encode(first) | encode(second) << 8;
#endif
  }

  // The same two codes as float16s, which hold them exactly. The first is in the low half.
  __device__ static unsigned pair_to_float16(unsigned short codes) {
    if constexpr (!IS_E4M3) return (codes & 0xffu) << 8 | (codes & 0xff00u) << 16;
#if __CUDA_ARCH__ >= 890
    else return from_e4m3_pair(codes);
#else
    const auto decode = [](unsigned code) {
      const unsigned size = to_float16(Magnitudes<MANTISSA, BIAS>::decode(code & 0x7f));
      return (code & 0x7f) == 0x7f ? 0x7fff : size | (code & 0x80) << 8;
    };
    return decode(codes) | decode(codes >> 8) << 16;
#endif
  }
};
using float8_e4m3fn = Float8<3, 7, 448>;
using float8_e5m2 = Float8<2, 15, 57344>;

template <int MANTISSA, int BIAS, int LARGEST>
__device__ inline float widened(Float8<MANTISSA, BIAS, LARGEST> x) {
  return from_float16(x.pair_to_float16(x.bits));
}

// A power of two from 2**-127 to 2**127, or NaN. A conversion to it rounds the magnitude down.
struct float8_e8m0fnu {
  uint8 bits;

  float8_e8m0fnu() = default;
  template <class T>
  __device__ explicit float8_e8m0fnu(T x)
      : bits(x != x ? 255 : smaller(__float_as_uint(rounded_to_odd(x)) >> 23 & 0xff, 254u)) {}
};

__device__ inline float widened(float8_e8m0fnu x) {
  return __uint_as_float(x.bits == 255 ? 0x7fffffff : x.bits ? x.bits << 23 : 1 << 22);
}

// float4_e2m1fn fills half a byte, so it has no type of its own.
__device__ inline float decode_e2m1(unsigned code) {
  const float size = Magnitudes<1, 1>::decode(code & 7);
  return code & 8 ? -size : size;
}
