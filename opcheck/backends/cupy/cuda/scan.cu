// Running sums along rows. Each lane takes one stretch of its row.
#include "rows.cuh"

// The rows are the output, of type R, and the input.
template <class S, class R>
KERNEL(MOST_LANES) running_sum(BY_VALUE Rows<2> rows) {
  using T = Wide<R>;
  const Row<2, 1, 0> row(rows);
  const int64 stretch = (row.length + row.lanes - 1) / row.lanes;
  const int64 begin = row.lane * stretch, end = smaller(begin + stretch, row.length);
  const auto term = [&](int64 i) { return convert<T>(*row.template address<S>(1, i)); };

  __shared__ T stretches[MOST_LANES];
  T total = 0;
  if (row.lane + 1 < row.lanes)
    for (int64 i = begin; i < end; ++i) total += term(i);
  stretches[threadIdx.x] = total;
  __syncthreads();

  total = 0;
  for (int lane = 0; lane < row.lane; ++lane) total += stretches[threadIdx.x - row.lane + lane];
  for (int64 i = begin; i < end; ++i) *row.template address<R>(0, i) = convert<R>(total += term(i));
}
