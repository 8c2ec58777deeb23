// Layer norm along rows, and RMS norm, which is not CENTRED. W is the parameters' type.
#include "rows.cuh"

template <int N, class S, class W>
struct LayerNorm {
  Rows<N> rows;
  Wide<S>*means, *scales;  // by row
  const W *weight, *bias;  // contiguous, or null
  double eps;
};

template <int V, class W>
__device__ inline Pack<W, V> parameter(const W* values, int64 column, float absent) {
  if (values) return load<V>(values + column);
  Pack<W, V> pack;
  UNROLL for (int v = 0; v < V; ++v) pack.set(v, absent);
  return pack;
}

// The rows are the output and the input.
template <class S, int V, int HELD, class W, bool CENTRED>
KERNEL(MOST_LANES) layer_norm_forward(BY_VALUE LayerNorm<2, S, W> a) {
  using T = Wide<S>;
  const Row<2, V, HELD> row(a.rows);
  const auto input = row.template values<S>(1);

  T mean = 0, squares = 0;
  if constexpr (CENTRED) {
    row.each([&](int i, int64 column) {
      const auto x = input(i, column);
      UNROLL for (int v = 0; v < V; ++v) mean += x[v];
    });
    mean = row.sum(mean) / T(a.rows.length);
  }
  row.each([&](int i, int64 column) {
    const auto x = input(i, column);
    UNROLL for (int v = 0; v < V; ++v) squares += (x[v] - mean) * (x[v] - mean);
  });
  const T scale = rsqrt(row.sum(squares) / T(a.rows.length) + T(a.eps));
  if (row.length && row.lane == 0) a.means[row.index] = mean, a.scales[row.index] = scale;

  row.each([&](int i, int64 column) {
    const auto x = input(i, column);
    const auto weight = parameter<V>(a.weight, column, 1), bias = parameter<V>(a.bias, column, 0);
    Pack<S, V> y;
    UNROLL for (int v = 0; v < V; ++v) y.set(v, (x[v] - mean) * scale * weight[v] + bias[v]);
    store(row.template address<S>(0, column), y);
  });
}

// The rows are the input's gradient, the input and the output's gradient.
template <class S, int V, int HELD, class W, bool CENTRED>
KERNEL(MOST_LANES) layer_norm_backward(BY_VALUE LayerNorm<3, S, W> a) {
  using T = Wide<S>;
  const Row<3, V, HELD> row(a.rows);
  const auto input = row.template values<S>(1), upstream = row.template values<S>(2);
  const T mean = row.length ? a.means[row.index] : 0, scale = row.length ? a.scales[row.index] : 0;

  T shift = 0, stretch = 0;
  row.each([&](int i, int64 column) {
    const auto x = input(i, column), g = upstream(i, column);
    const auto weight = parameter<V>(a.weight, column, 1);
    UNROLL for (int v = 0; v < V; ++v) {
      shift += g[v] * weight[v];
      stretch += g[v] * weight[v] * ((x[v] - mean) * scale);
    }
  });
  shift = CENTRED ? row.sum(shift) / T(a.rows.length) : 0;
  stretch = row.sum(stretch) / T(a.rows.length);

  row.each([&](int i, int64 column) {
    const auto x = input(i, column), g = upstream(i, column);
    const auto weight = parameter<V>(a.weight, column, 1);
    Pack<S, V> to_input;
    UNROLL for (int v = 0; v < V; ++v)
      to_input.set(v, (g[v] * weight[v] - shift - (x[v] - mean) * scale * stretch) * scale);
    store(row.template address<S>(0, column), to_input);
  });
}
