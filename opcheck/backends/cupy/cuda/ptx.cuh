// Every PTX instruction that the kernels use. Most need compute capability 8.0.
#pragma once

__device__ inline float from_float16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

__device__ inline unsigned short to_float16(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

__device__ inline unsigned short to_bfloat16(float x) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

__device__ inline unsigned to_tf32(float x) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

// Two float8 codes, the first in the low byte. These need compute capability 8.9.
#define TO_FLOAT8_PAIR(format)                                                       \
  __device__ inline unsigned short to_##format##_pair(float first, float second) {   \
    unsigned short codes;                                                            \
    asm("cvt.rn.satfinite." #format "x2.f32 %0, %1, %2;"                             \
        : "=h"(codes) : "f"(second), "f"(first));                                    \
    return codes;                                                                    \
  }
TO_FLOAT8_PAIR(e4m3)
TO_FLOAT8_PAIR(e5m2)

__device__ inline unsigned from_e4m3_pair(unsigned short codes) {
  unsigned halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  return halves;
}

__device__ inline float max_with_nan(float a, float b) {
  float x;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(a), "f"(b));
  return x;
}

// A fast reciprocal, right to within an ulp where x and the result are normal numbers.
__device__ inline float quick_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline void* dynamic_shared() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

// Starts to copy 16 bytes into shared memory, or to fill them with zeros.
__device__ inline void copy_async(void* target, const void* source, bool real) {
  const unsigned address = __cvta_generic_to_shared(target);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               : : "r"(address), "l"(source), "r"(real ? 16 : 0));
}

__device__ inline void copy_word_async(float* target, const float* source) {
  const unsigned address = __cvta_generic_to_shared(target);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" : : "r"(address), "l"(source));
}

__device__ inline void end_copy_group() { asm volatile("cp.async.commit_group;"); }

template <int PENDING>
__device__ inline void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

// Four 8 x 8 matrices of 16-bit numbers. Each lane names one of their 32 lines.
template <bool TRANSPOSED>
__device__ inline void load_matrices(unsigned (&m)[4], const void* line) {
  const unsigned address = __cvta_generic_to_shared(line);
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address));
}

// A warp's c += a b on the tensor cores, for 16 x 8 results.
#define MMA_INTO_FLOAT32(name, form)                                                          \
  __device__ inline void name(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { \
    asm("mma.sync.aligned." form ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                      \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                      \
  }
MMA_INTO_FLOAT32(mma_float16, "m16n8k16.row.col.f32.f16.f16")
MMA_INTO_FLOAT32(mma_bfloat16, "m16n8k16.row.col.f32.bf16.bf16")
MMA_INTO_FLOAT32(mma_tf32, "m16n8k8.row.col.f32.tf32.tf32")

__device__ inline void mma_float16(unsigned (&c)[2], const unsigned (&a)[4], unsigned b0,
                                   unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};"
      : "+r"(c[0]), "+r"(c[1])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The rest is wgmma, which only compute capability 9.0 has. Four warps issue it together, and it
// runs in the background until they await it.

// Dynamic shared memory from its first multiple of 1,024 bytes, where the swizzle's pattern starts.
__device__ inline void* swizzled_shared() {
  return (char*)dynamic_shared() + -unsigned(__cvta_generic_to_shared(dynamic_shared())) % 1024;
}

// Comes between a thread's writes to shared memory and the barrier after which wgmma reads them.
__device__ inline void show_shared_to_wgmma() {
  asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
}

// Keeps the compiler from moving a use of these registers past this point.
__device__ inline void pin(float& x) { asm volatile("" : "+f"(x) : : "memory"); }
__device__ inline void pin(int& x) { asm volatile("" : "+r"(x) : : "memory"); }

template <class Sum>
__device__ inline void pin(Sum (&d)[64]) {
#pragma unroll
  for (int n = 0; n < 64; ++n) pin(d[n]);
}

template <class Sum>
__device__ inline void begin_wgmma(Sum (&d)[64]) {
  pin(d);
  asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
}

__device__ inline void end_wgmma_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
}

template <class Sum>
__device__ inline void await_wgmma(Sum (&d)[64]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : : : "memory");
  pin(d);
}

// Describes lines of 128 bytes with the 128-byte swizzle, of which each 8 take 1,024 bytes.
__device__ inline unsigned long long describe_lines(const void* first) {
  const unsigned address = __cvta_generic_to_shared(first);
  return 1ull << 62 | (1024ull >> 4) << 32 | 1 << 16 | (address & 0x3ffff) >> 4;
}

#define FOUR(c, n) c(d[n]), c(d[n + 1]), c(d[n + 2]), c(d[n + 3])
#define SIXTEEN(c, n) FOUR(c, n), FOUR(c, n + 4), FOUR(c, n + 8), FOUR(c, n + 12)
#define WGMMA(c, types, signs)                                                             \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %66, 0;"                              \
               "wgmma.mma_async.sync.aligned.m64n128k32." types " {"                       \
               "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"                    \
               "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"          \
               "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"          \
               "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"           \
               "}, %64, %65, adds" signs "; }"                                             \
               : SIXTEEN(c, 0), SIXTEEN(c, 16), SIXTEEN(c, 32), SIXTEEN(c, 48)             \
               : "l"(describe_lines(a)), "l"(describe_lines(b)), "r"(int(adds)))

// d = a b, or d += a b, for 64 lines of a and 128 of b in shared memory, 32 codes deep.
template <bool A_IS_E4M3, bool B_IS_E4M3>
__device__ inline void wgmma_float8(float (&d)[64], const void* a, const void* b, bool adds) {
  if constexpr (A_IS_E4M3 && B_IS_E4M3) WGMMA("+f", "f32.e4m3.e4m3", ", 1, 1");
  else if constexpr (A_IS_E4M3) WGMMA("+f", "f32.e4m3.e5m2", ", 1, 1");
  else if constexpr (B_IS_E4M3) WGMMA("+f", "f32.e5m2.e4m3", ", 1, 1");
  else WGMMA("+f", "f32.e5m2.e5m2", ", 1, 1");
}

__device__ inline void wgmma_int8(int (&d)[64], const void* a, const void* b, bool adds) {
  WGMMA("+r", "s32.s8.s8", "");
}
#undef FOUR
#undef SIXTEEN
#undef WGMMA
