// Element types, vectors and index arithmetic.
//
// A kernel takes one struct whose members are all 8 bytes wide, in the order in which Python
// passes them. S is a type in memory, and T the type in which it is computed.
#pragma once
#include <ptx.cuh>

#define KERNEL(threads) __global__ void __launch_bounds__(threads)
#define BY_VALUE const __grid_constant__
#define UNROLL _Pragma("unroll")

using int8 = signed char;
using uint8 = unsigned char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

constexpr int THREADS = 256, WARP = 32, MAX_RANK = 8;
constexpr unsigned WHOLE_WARP = 0xffffffff;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_float = is_same<T, float> || is_same<T, double>;

template <class S> __device__ inline S widened(S x) { return x; }
__device__ inline float widened(float16 x) { return from_float16(x.bits); }
__device__ inline float widened(bfloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
template <class S> using Wide = decltype(widened(S()));

template <class To, class From>
__device__ inline To convert(From x) {
  if constexpr (is_same<To, float16>) return {to_float16(float(widened(x)))};
  else if constexpr (is_same<To, bfloat16>) return {to_bfloat16(float(widened(x)))};
  else return To(widened(x));
}

template <class T> __device__ inline T infinity() { return T(__uint_as_float(0x7f800000)); }

// Maximum and minimum that propagate NaN.
template <class T> __device__ inline T larger(T a, T b) { return a > b || a != a ? a : b; }
template <class T> __device__ inline T smaller(T a, T b) { return a < b || a != a ? a : b; }

struct Sum {
  template <class T> __device__ static T start() { return 0; }
  template <class T> __device__ static T of(T a, T b) { return a + b; }
};

struct Max {
  template <class T> __device__ static T start() {
    if constexpr (is_float<T>) return -infinity<T>();
    else return T(1ull << (8 * sizeof(T) - 1));
  }
  template <class T> __device__ static T of(T a, T b) { return larger(a, b); }
};

// A vector of V adjacent elements, which moves in as few instructions as possible.
template <class S, int V>
struct alignas(V * sizeof(S) < 16 ? V * sizeof(S) : 16) Pack {
  S items[V];
  __device__ Wide<S> operator[](int v) const { return widened(items[v]); }
  template <class T> __device__ void set(int v, T x) { items[v] = convert<S>(x); }
};

// The compiler may split the copy of a struct of narrow members, but not that of a word.
template <int BYTES> struct Word { using type = uint4; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<4> { using type = unsigned; };
template <> struct Word<2> { using type = unsigned short; };
template <> struct Word<1> { using type = uint8; };

template <class S, int V>
union Moving {
  using W = typename Word<V * sizeof(S)>::type;
  static constexpr int WORDS = V * sizeof(S) / sizeof(W);
  Pack<S, V> pack;
  W words[WORDS];
};

template <int V, class S>
__device__ inline Pack<S, V> load(const S* source) {
  using M = Moving<S, V>;
  M moving;
  UNROLL for (int w = 0; w < M::WORDS; ++w) moving.words[w] = ((const typename M::W*)source)[w];
  return moving.pack;
}

template <class S, int V>
__device__ inline void store(S* target, const Pack<S, V>& pack) {
  using M = Moving<S, V>;
  const M moving{pack};
  UNROLL for (int w = 0; w < M::WORDS; ++w) ((typename M::W*)target)[w] = moving.words[w];
}

// Turns a flat index into N linear functions of its coordinates: mostly offsets into N tensors.
// The fastest axis comes first.
template <int N>
struct Layout {
  int64 count, rank, sizes[MAX_RANK], strides[MAX_RANK][N];

  __device__ void add(int64 index, int64 (&at)[N]) const {
    int axis = 0;
#pragma unroll 1
    for (; axis + 1 < int(rank); ++axis) {
      const int64 rest = uint64(index) / uint64(sizes[axis]), digit = index - rest * sizes[axis];
      UNROLL for (int n = 0; n < N; ++n) at[n] += digit * strides[axis][n];
      index = rest;
    }
    UNROLL for (int n = 0; n < N; ++n) at[n] += index * strides[axis][n];
  }
};

__device__ inline int64 thread_index() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }

// Finds this thread's offsets in a loop of one element a thread. False past the loop's end.
template <int N>
__device__ inline bool locate(const Layout<N>& layout, int64 (&at)[N]) {
  if (thread_index() >= layout.count) return false;
  layout.add(thread_index(), at);
  return true;
}

// A bad index ends the kernel with an error, rather than reading another tensor's memory.
__device__ inline int64 checked(int64 index, int64 size) {
  if (index < 0 || index >= size) __trap();
  return index;
}

// Reduces each group of `lanes` adjacent threads, a power of two. The whole block must call it.
template <class Combine, class T>
__device__ inline T across_lanes(T x, int lanes) {
  UNROLL for (int gap = WARP / 2; gap; gap /= 2)
    if (gap < lanes) x = Combine::of(x, __shfl_xor_sync(WHOLE_WARP, x, gap));
  if (lanes <= WARP) return x;
  __shared__ T by_warp[WARP];
  const int warps = lanes / WARP, warp = threadIdx.x / WARP;
  __syncthreads();
  if (threadIdx.x % WARP == 0) by_warp[warp] = x;
  __syncthreads();
  x = by_warp[(warp & -warps) + (threadIdx.x & (warps - 1))];
  for (int gap = warps / 2; gap; gap /= 2) x = Combine::of(x, __shfl_xor_sync(WHOLE_WARP, x, gap));
  return x;
}
