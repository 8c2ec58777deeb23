// For kernels that make several passes over each row. A few threads, its lanes, share one.
#pragma once
#include "common.cuh"

constexpr int MOST_LANES = 512;

// N tensors of one shape.
template <int N>
struct Rows {
  void* data[N];
  Layout<N> starts;
  int64 steps[N], length, lanes;
};

// One thread's part of a row. It keeps HELD vectors in registers, or with 0 reads them each pass.
template <int N, int V, int HELD>
struct Row {
  const Rows<N>& rows;
  const int lanes, lane;
  const int64 index, length;  // threads past the last row see an empty one, and join the barriers
  int64 at[N] = {};

  __device__ Row(const Rows<N>& rows)
      : rows(rows), lanes(rows.lanes), lane(threadIdx.x & (lanes - 1)),
        index(thread_index() >> (__ffs(lanes) - 1)),
        length(index < rows.starts.count ? rows.length : 0) {
    rows.starts.add(index, at);
  }

  // visit(the vector's number, its first column)
  template <class Visit>
  __device__ void each(Visit visit) const {
    if constexpr (HELD) {
      UNROLL for (int i = 0; i < HELD; ++i)
        if ((i * lanes + lane) * V < int(length)) visit(i, (i * lanes + lane) * V);
    } else {
      for (int64 column = lane * V; column < length; column += lanes * V) visit(0, column);
    }
  }

  template <class S>
  __device__ S* address(int n, int64 column) const {
    return (S*)rows.data[n] + at[n] + (V > 1 ? column : column * rows.steps[n]);
  }

  template <class S>
  struct Values {
    const Row& row;
    const int n;
    Pack<S, V> held[HELD ? HELD : 1];

    __device__ Values(const Row& row, int n) : row(row), n(n) {
      if constexpr (HELD) row.each([&](int i, int64 column) { held[i] = read(column); });
    }
    __device__ Pack<S, V> read(int64 column) const { return load<V>(row.address<S>(n, column)); }
    __device__ Pack<S, V> operator()(int i, int64 column) const {
      return HELD ? held[i] : read(column);
    }
  };

  template <class S> __device__ Values<S> values(int n) const { return Values<S>(*this, n); }
  template <class T> __device__ T sum(T x) const { return across_lanes<Sum>(x, lanes); }
};
