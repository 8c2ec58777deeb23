// A formula, element by element, with any strides.
#include "formula.cuh"

template <class F>
struct Map {
  static constexpr int N = F::Inputs::COUNT + F::Outputs::COUNT;
  void* data[N];  // the inputs, then the outputs
  Layout<N> layout;
  int64 vectors;  // so many threads take V elements, and the rest one
  Scalars<F> scalars;
};

template <int V, class F>
__device__ inline void map_at(const Map<F>& a, const int64* at) {
  typename F::T outputs[V][F::Outputs::ROOM];
  evaluate<F>(a.data, at, a.scalars, outputs);
  F::Outputs::write(a.data + F::Inputs::COUNT, at + F::Inputs::COUNT, outputs);
}

template <class F, int V>
KERNEL(THREADS) map(BY_VALUE Map<F> a) {
  const int64 thread = thread_index(), index = thread + smaller(thread, a.vectors) * (V - 1);
  if (index >= a.layout.count) return;
  int64 at[Map<F>::N] = {};
  a.layout.add(index, at);
  if (thread < a.vectors) map_at<V>(a, at);
  else map_at<1>(a, at);
}
