// A residual connection and the RMS norm after it, in one pass. W is the weight's type.
#include "rows.cuh"

template <int N, class S>
struct AddRmsNorm {
  Rows<N> rows;     // each kernel's result, the input, the residual, the weight, and then its others
  Wide<S>* scales;  // by row
  double eps;
};

// The results are the output, and last the sum. The norm takes the sum before it is rounded.
template <class S, int V, int HELD, class W>
KERNEL(MOST_LANES) add_rms_norm_forward(BY_VALUE AddRmsNorm<5, S> a) {
  using T = Wide<S>;
  const Row<5, V, HELD> row(a.rows);
  const auto input = row.template values<S>(1), residual = row.template values<S>(2);

  T squares = 0;
  row.each([&](int i, int64 column) {
    const auto x = input(i, column), r = residual(i, column);
    Pack<S, V> sum;
    UNROLL for (int v = 0; v < V; ++v) {
      squares += (x[v] + r[v]) * (x[v] + r[v]);
      sum.set(v, x[v] + r[v]);
    }
    store(row.template address<S>(4, column), sum);
  });
  const T scale = rsqrt(row.sum(squares) / T(a.rows.length) + T(a.eps));
  if (row.length && row.lane == 0) a.scales[row.index] = scale;

  row.each([&](int i, int64 column) {
    const auto x = input(i, column), r = residual(i, column);
    const auto weight = load<V>(row.template address<W>(3, column));
    Pack<S, V> y;
    UNROLL for (int v = 0; v < V; ++v) y.set(v, (x[v] + r[v]) * scale * weight[v]);
    store(row.template address<S>(0, column), y);
  });
}

// The result is the gradient of both terms. The last rows are those of the output and of the sum.
template <class S, int V, int HELD, class W>
KERNEL(MOST_LANES) add_rms_norm_backward(BY_VALUE AddRmsNorm<6, S> a) {
  using T = Wide<S>;
  const Row<6, V, HELD> row(a.rows);
  const auto input = row.template values<S>(1), residual = row.template values<S>(2);
  const auto upstream = row.template values<S>(4);
  const T scale = row.length ? a.scales[row.index] : 0;

  T stretch = 0;
  row.each([&](int i, int64 column) {
    const auto x = input(i, column), r = residual(i, column), g = upstream(i, column);
    const auto weight = load<V>(row.template address<W>(3, column));
    UNROLL for (int v = 0; v < V; ++v) stretch += g[v] * weight[v] * ((x[v] + r[v]) * scale);
  });
  stretch = row.sum(stretch) / T(a.rows.length);

  row.each([&](int i, int64 column) {
    const auto x = input(i, column), r = residual(i, column), g = upstream(i, column);
    const auto weight = load<V>(row.template address<W>(3, column));
    const auto bypass = load<V>(row.template address<S>(5, column));
    Pack<S, V> to_sum;
    UNROLL for (int v = 0; v < V; ++v)
      to_sum.set(v, (g[v] * weight[v] - (x[v] + r[v]) * scale * stretch) * scale + bypass[v]);
    store(row.template address<S>(0, column), to_sum);
  });
}
