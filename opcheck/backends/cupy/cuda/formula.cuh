// What the kernels that evaluate a formula share. Python generates a struct F with
//   T: the type to compute in,   Inputs, Outputs: `Types`,   SCALARS: their number,
//   apply(inputs, scalars, outputs): the formula for one element.
#pragma once
#include "functions.cuh"

// An input whose stride is zero along the axis of the vectors.
template <class S> struct Repeated {};

template <int V, class S>
__device__ inline Pack<S, V> fetch(S*, const void* data, int64 at) {
  return load<V>((const S*)data + at);
}

template <int V, class S>
__device__ inline Pack<S, V> fetch(Repeated<S>*, const void* data, int64 at) {
  const S item = ((const S*)data)[at];
  Pack<S, V> pack;
  UNROLL for (int v = 0; v < V; ++v) pack.items[v] = item;
  return pack;
}

template <class... Ss>
struct Types {
  static constexpr int COUNT = sizeof...(Ss), ROOM = COUNT ? COUNT : 1;

  template <class T, int V>
  __device__ static void read(void* const* data, const int64* at, T (&values)[V][ROOM]) {
    int n = 0;
    const auto next = [&](auto* type) {
      const auto pack = fetch<V>(type, data[n], at[n]);
      UNROLL for (int v = 0; v < V; ++v) values[v][n] = T(pack[v]);
      ++n;
    };
    (next((Ss*)nullptr), ...);
  }

  template <class T, int V>
  __device__ static void write(void* const* data, const int64* at, const T (&values)[V][ROOM]) {
    int n = 0;
    ((write_one<Ss>((Ss*)data[n] + at[n], values, n), ++n), ...);
  }

  template <class S, class T, int V>
  __device__ static void write_one(S* target, const T (&values)[V][ROOM], int n) {
    Pack<S, V> pack;
    UNROLL for (int v = 0; v < V; ++v) pack.set(v, values[v][n]);
    store(target, pack);
  }
};

template <class T> struct Scalar { int64 value; };
template <> struct Scalar<float> { double value; };
template <> struct Scalar<double> { double value; };

// The last element is spare, since C++ has no empty arrays.
template <class F> using Scalars = Scalar<typename F::T>[F::SCALARS + 1];

template <class F, int V>
__device__ inline void evaluate(void* const* data, const int64* at, const Scalars<F>& given,
                                typename F::T (&outputs)[V][F::Outputs::ROOM]) {
  typename F::T inputs[V][F::Inputs::ROOM], scalars[F::SCALARS + 1];
  F::Inputs::read(data, at, inputs);
  UNROLL for (int n = 0; n < F::SCALARS; ++n) scalars[n] = given[n].value;
  UNROLL for (int v = 0; v < V; ++v) F::apply(inputs[v], scalars, outputs[v]);
}
