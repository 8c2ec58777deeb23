// Sums or maxima of a formula's results along any axes, in an order that the shapes alone decide.
#include "formula.cuh"

template <class F>
struct Reduce {
  static constexpr int N = F::Inputs::COUNT;
  typename F::T* totals;  // by part, result and kept element
  void* data[N];
  Layout<N> kept, reduced;
  int64 along_kept;  // whether neighbouring threads, and vectors, take kept elements
  int64 sharers;     // the threads of a block that share a kept element: a power of two
  Scalars<F> scalars;
};

// Takes in several vectors. Their addresses come first, so that all loads are in flight together.
template <int COUNT, class Combine, class F, int N, class T, int V, int R>
__device__ inline void take(const Reduce<F>& a, const int64 (&first)[N], int64 i, int64 step,
                            T (&totals)[V][R]) {
  int64 at[COUNT][N];
  UNROLL for (int c = 0; c < COUNT; ++c) {
    UNROLL for (int n = 0; n < N; ++n) at[c][n] = first[n];
    a.reduced.add(i + c * step, at[c]);
  }
  UNROLL for (int c = 0; c < COUNT; ++c) {
    T terms[V][R];
    evaluate<F>(a.data, at[c], a.scalars, terms);
    UNROLL for (int v = 0; v < V; ++v)
      UNROLL for (int r = 0; r < R; ++r) totals[v][r] = Combine::of(totals[v][r], terms[v][r]);
  }
}

// The grid's second axis splits the reduced elements into parts.
template <class F, class Combine, int V>
KERNEL(THREADS) reduce(BY_VALUE Reduce<F> a) {
  using T = typename F::T;
  constexpr int N = Reduce<F>::N, R = F::Outputs::COUNT;
  const int sharers = a.sharers, others = THREADS / sharers;
  const int kept_width = a.along_kept ? V : 1, width = a.along_kept ? 1 : V;
  const int share = a.along_kept ? threadIdx.x / others : threadIdx.x % sharers;
  const int other = a.along_kept ? threadIdx.x % others : threadIdx.x / sharers;
  const int64 kept = (int64(blockIdx.x) * others + other) * kept_width;

  T totals[V][R];
  UNROLL for (int v = 0; v < V; ++v)
    UNROLL for (int r = 0; r < R; ++r) totals[v][r] = Combine::template start<T>();
  if (kept < a.kept.count) {
    int64 first[N] = {};
    a.kept.add(kept, first);
    const int64 step = int64(gridDim.y) * sharers * width;
    int64 i = (blockIdx.y * sharers + share) * width;
    constexpr int AT_ONCE = V == 1 ? 1 : N <= 2 ? 4 : 2;
    for (; i + (AT_ONCE - 1) * step < a.reduced.count; i += AT_ONCE * step)
      take<AT_ONCE, Combine>(a, first, i, step, totals);
    for (; AT_ONCE > 1 && i < a.reduced.count; i += step)
      take<1, Combine>(a, first, i, step, totals);
  }

  __shared__ T shares[V][THREADS];
  UNROLL for (int r = 0; r < R; ++r) {
    T* const target = a.totals + (blockIdx.y * R + r) * a.kept.count + kept;
    const bool writes = share == 0 && kept < a.kept.count;
    if (!a.along_kept) {
      UNROLL for (int v = 1; v < V; ++v) totals[0][r] = Combine::of(totals[0][r], totals[v][r]);
      const T total = across_lanes<Combine>(totals[0][r], sharers);
      if (writes) *target = total;
      continue;
    }
    for (int half = sharers / 2; half; half /= 2) {
      __syncthreads();
      UNROLL for (int v = 0; v < V; ++v) shares[v][threadIdx.x] = totals[v][r];
      __syncthreads();
      if (share < half)
        UNROLL for (int v = 0; v < V; ++v)
          totals[v][r] = Combine::of(totals[v][r], shares[v][threadIdx.x + half * others]);
    }
    if (writes) UNROLL for (int v = 0; v < V; ++v) target[v] = totals[v][r];
  }
}
