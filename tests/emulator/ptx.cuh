// Stands in for CUDA's built-ins and for ptx.cuh, so that a C++ compiler can build the kernels.
// It includes no header, since each would take longer to parse than a kernel.
#pragma once

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct Index3 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };

extern "C" {
extern Index3 threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
void __trap();
void* dynamic_shared();
void* shuffled(const void* own, int size, int gap);
float from_float16(unsigned short bits);
unsigned short to_float16(float x);
unsigned short to_bfloat16(float x);
unsigned to_tf32(float x);
void copy_async(void* target, const void* source, bool real);
void copy_word_async(float* target, const float* source);
void end_copy_group();
void await_copies(int pending);
void load_lines(unsigned* m, const void* line, bool transposed);
void multiply_add(float* c, const unsigned* a, unsigned b0, unsigned b1, char type);
void multiply_float8(float* d, const void* a, const void* b, int a_mantissa, int b_mantissa, bool adds);
void wgmma_int8(int* d, const void* a, const void* b, bool adds);
double inverse_erf(double x);
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float quick_reciprocal(float x) { return 1 / x; }
inline float max_with_nan(float a, float b) { return a > b || a != a ? a : b; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  unsigned word = 0;
  for (int n = 0; n < 4; ++n) word |= ((low | 0ull + high << 32) >> (picks >> 4 * n & 7) * 8 & 0xff) << 8 * n;
  return word;
}
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, int by) { return (low | 0ull + high << 32) << by >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, int by) { return (low | 0ull + high << 32) >> by; }
inline int __ffs(int x) { return __builtin_ffs(x); }
template <class T> T __shfl_xor_sync(unsigned, T x, int gap) { return *(T*)shuffled(&x, sizeof x, gap); }
template <int PENDING> void await_copy_groups() { await_copies(PENDING); }
template <bool TRANSPOSED> void load_matrices(unsigned (&m)[4], const void* line) { load_lines(m, line, TRANSPOSED); }

#define MMA(name, type) \
  inline void name(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { multiply_add(c, a, b0, b1, type); }
MMA(mma_float16, 'h') MMA(mma_bfloat16, 'b') MMA(mma_tf32, 't')

inline void mma_float16(unsigned (&c)[2], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  float sums[4];
  for (int n = 0; n < 4; ++n) sums[n] = from_float16(c[n / 2] >> n % 2 * 16);
  mma_float16(sums, a, b0, b1);
  for (int n = 0; n < 2; ++n) c[n] = to_float16(sums[2 * n]) | to_float16(sums[2 * n + 1]) << 16;
}

inline void* swizzled_shared() { return (char*)dynamic_shared() + -(unsigned long)dynamic_shared() % 1024; }
inline void pin(int&) {}
inline void show_shared_to_wgmma() {}
template <class Sum> void begin_wgmma(Sum (&)[64]) {}
inline void end_wgmma_group() {}
template <class Sum> void await_wgmma(Sum (&)[64]) {}
template <bool A_IS_E4M3, bool B_IS_E4M3>
void wgmma_float8(float (&d)[64], const void* a, const void* b, bool adds) {
  multiply_float8(d, a, b, 2 + A_IS_E4M3, 2 + B_IS_E4M3, adds);
}

#define OF_ONE(name) \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#define OF_TWO(name) \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
OF_ONE(fabs) OF_ONE(sqrt) OF_ONE(cbrt) OF_ONE(exp) OF_ONE(expm1) OF_ONE(log) OF_ONE(log2)
OF_ONE(log10) OF_ONE(log1p) OF_ONE(sin) OF_ONE(cos) OF_ONE(tan) OF_ONE(asin) OF_ONE(acos)
OF_ONE(atan) OF_ONE(sinh) OF_ONE(cosh) OF_ONE(tanh) OF_ONE(asinh) OF_ONE(acosh) OF_ONE(atanh)
OF_ONE(erf) OF_ONE(tgamma) OF_ONE(lgamma) OF_ONE(floor) OF_ONE(ceil) OF_ONE(trunc) OF_ONE(rint)
OF_ONE(round) OF_TWO(pow) OF_TWO(fmod) OF_TWO(fmax) OF_TWO(fmin) OF_TWO(hypot)
template <class T> T rsqrt(T x) { return 1 / sqrt(double(x)); }
template <class T> T rcbrt(T x) { return 1 / cbrt(double(x)); }
template <class T> T erfinv(T x) { return inverse_erf(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }

template <class Arguments> constexpr int size_of(void (*)(Arguments)) { return sizeof(Arguments); }
template <class Arguments> void call(void (*kernel)(Arguments), const void* a) { kernel(*(Arguments*)a); }
