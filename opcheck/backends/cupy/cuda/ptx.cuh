// Every PTX instruction that the kernels use. They need compute capability 8.0.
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
