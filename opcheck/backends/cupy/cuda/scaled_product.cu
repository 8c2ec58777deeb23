// The scaled product for any codes, scales, strides and card, with plain multiply-adds.
#include "scaled_product.cuh"

constexpr int SIDE = 64, DEPTH = 32, OWN = SIDE / 16;

template <class S>
__device__ inline float decode(const S* line, int64 k, int64 step) {
  if constexpr (is_same<S, uint8>) return decode_e2m1(line[k / 2 * step] >> k % 2 * 4);
  else return widened(line[k * step]);
}

// Fills a tile with the values of `count` codes of each line, and fetches the lines' scales.
template <class S, class T>
__device__ inline void fetch(const ScaledOperand<S, T>& x, int64 first_line, int64 first_k,
                             int count, float (&tile)[DEPTH][SIDE + 1], T (&scales)[SIDE]) {
  for (int i = threadIdx.x; i < SIDE * DEPTH; i += THREADS) {
    const int line = x.depth_step == 1 ? i / DEPTH : i % SIDE;
    const int k = x.depth_step == 1 ? i % DEPTH : i / SIDE;
    const S* codes = x.codes + (first_line + line) * x.line_step;
    const bool is_real = first_line + line < x.lines && k < count;
    tile[k][line] = is_real ? decode(codes, first_k + k, x.depth_step) : 0;
  }
  if (threadIdx.x < SIDE)
    scales[threadIdx.x] =
        x.scales_of(first_line + threadIdx.x)[first_k / x.tile_depth * x.scale_depth_step];
}

// The threads form a square of 16 x 16. A step ends where either operand's scales change. Its sums
// are exact for int8 and e2m1, and are scaled and added up in float64, where no two scales overflow.
template <class Left, class Right, class Out>
KERNEL(THREADS) scaled_product(BY_VALUE ScaledProduct<Left, Right, Out> a) {
  using T = Wide<Out>;
  __shared__ float left[DEPTH][SIDE + 1], right[DEPTH][SIDE + 1];
  __shared__ T left_scales[SIDE], right_scales[SIDE];
  const unsigned across = (a.right.lines + SIDE - 1) / SIDE;
  const int64 first_row = int64(blockIdx.x / across) * SIDE;
  const int64 first_column = int64(blockIdx.x % across) * SIDE;
  const int row = threadIdx.x / 16, column = threadIdx.x % 16;
  const bool has_work = first_row + row < a.left.lines && first_column + column < a.right.lines;

  double totals[OWN][OWN] = {};
  for (int64 k = 0, count; k < a.depth; k += count) {
    count = smaller(smaller<int64>(DEPTH, a.depth - k),
                    smaller(a.left.tile_depth - k % a.left.tile_depth,
                            a.right.tile_depth - k % a.right.tile_depth));
    __syncthreads();
    fetch(a.left, first_row, k, count, left, left_scales);
    fetch(a.right, first_column, k, count, right, right_scales);
    __syncthreads();
    if (!has_work) continue;
    T sums[OWN][OWN] = {};
    for (int n = 0; n < int(count); ++n)
      UNROLL for (int i = 0; i < OWN; ++i)
        UNROLL for (int j = 0; j < OWN; ++j)
          sums[i][j] += T(left[n][row + 16 * i]) * right[n][column + 16 * j];
    UNROLL for (int i = 0; i < OWN; ++i)
      UNROLL for (int j = 0; j < OWN; ++j)
        totals[i][j] +=
            sums[i][j] * (double(left_scales[row + 16 * i]) * right_scales[column + 16 * j]);
  }

  UNROLL for (int i = 0; i < OWN; ++i)
    UNROLL for (int j = 0; j < OWN; ++j) {
      const int64 m = first_row + row + 16 * i, n = first_column + column + 16 * j;
      if (m < a.left.lines && n < a.right.lines)
        a.out[m * a.right.lines + n] = convert<Out>(totals[i][j] + a.bias_of(n));
    }
}
