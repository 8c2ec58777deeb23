// Softmax and log-softmax along rows.
#include "rows.cuh"

struct Softmax {
  Rows<2> rows;      // the output and the input
  int64 blind_zero;  // whether a fully masked row, all -inf, gives zeros and not NaN
};

template <class S, int V, int HELD, bool LOG>
KERNEL(MOST_LANES) softmax_forward(BY_VALUE Softmax a) {
  using T = Wide<S>;
  const Row<2, V, HELD> row(a.rows);
  const auto input = row.template values<S>(1);

  // fmax passes over a NaN, which then spoils the sum.
  T peak = -infinity<T>();
  row.each([&](int i, int64 column) {
    const auto x = input(i, column);
    UNROLL for (int v = 0; v < V; ++v) peak = fmax(peak, x[v]);
  });
  peak = across_lanes<Max>(peak, row.lanes);
  if (a.blind_zero && peak == -infinity<T>()) peak = 0;

  T total = 0, powers[HELD ? HELD : 1][V];
  row.each([&](int i, int64 column) {
    const auto x = input(i, column);
    UNROLL for (int v = 0; v < V; ++v) total += powers[i][v] = exp(x[v] - peak);
  });
  total = row.sum(total);

  const T scale = LOG ? log(total) : total == 0 ? T(0) : 1 / total;
  row.each([&](int i, int64 column) {
    const auto x = input(i, column);
    Pack<S, V> y;
    UNROLL for (int v = 0; v < V; ++v)
      y.set(v, LOG ? x[v] - peak - scale : (HELD ? powers[i][v] : exp(x[v] - peak)) * scale);
    store(row.template address<S>(0, column), y);
  });
}

// The rows are the input's gradient, the output and the output's gradient.
template <class S, int V, int HELD, bool LOG>
KERNEL(MOST_LANES) softmax_backward(BY_VALUE Rows<3> rows) {
  using T = Wide<S>;
  const Row<3, V, HELD> row(rows);
  const auto output = row.template values<S>(1), upstream = row.template values<S>(2);

  T total = 0;
  row.each([&](int i, int64 column) {
    const auto y = output(i, column), g = upstream(i, column);
    UNROLL for (int v = 0; v < V; ++v) total += LOG ? g[v] : g[v] * y[v];
  });
  total = row.sum(total);

  row.each([&](int i, int64 column) {
    const auto y = output(i, column), g = upstream(i, column);
    Pack<S, V> to_input;
    UNROLL for (int v = 0; v < V; ++v)
      to_input.set(v, LOG ? g[v] - exp(y[v]) * total : y[v] * (g[v] - total));
    store(row.template address<S>(0, column), to_input);
  });
}
