// out[row, column] = bias[column] + the sum over the depth of left[row, k] * right[column, k].
//
// Rows, columns, depth and batch may each stand for several axes of a tensor. With an image on
// the left, whose pixels are the rows and whose windows are the depth, that is a convolution, and
// with those two swapped it is the gradient of the weight. No window is ever written out.
#include "operands.cuh"

// Offsets are precomputed for this many steps of the depth at a time.
constexpr int SPAN = 128;

struct Product {
  const void *left, *right;
  void* out;
  const void* bias;    // or null
  Layout<3> rows;      // left, its point, out
  Layout<3> columns;   // right, out, bias
  Layout<3> depth;     // left, its point, right
  Layout<4> batch;     // left, right, out, bias
  Bounds bounds;       // the left operand is zero outside them
  int64 first_offset, first_point;  // of its first element, which may lie in the padding
  int64 out_is_wide, out_along_rows;
  int64 part_depth, part_stride;  // the grid's second axis splits the depth, each part with its out
};

template <class Math, class LeftOperand, class RightOperand>
struct Workspace {
  using S = typename Math::S;
  using Left = typename LeftOperand::template TileFor<Math>;
  using Right = typename RightOperand::template TileFor<Math>;
  union {
    struct { Left left; Right right; } stages[Math::STAGES];
    Wide<S> sums[Math::SIDE][Math::SIDE + 1];
  };
  Place rows[Math::SIDE], columns[Math::SIDE];
  Place left_depth[2 * SPAN], right_depth[2 * SPAN];  // the span in use, and the next
  int64 out_rows[Math::SIDE], out_columns[Math::SIDE];
  Wide<S> bias[Math::SIDE];
};

template <class Math, class Left, class Right, int SHARED_BYTES>
__global__ void __launch_bounds__(Math::BLOCK, 2) product(BY_VALUE Product a) {
  using S = typename Math::S;
  using Space = Workspace<Math, Left, Right>;
  constexpr int SIDE = Math::SIDE, DEPTH = Math::DEPTH, STAGES = Math::STAGES, BLOCK = Math::BLOCK;
  constexpr int STEPS_A_SPAN = SPAN / DEPTH;
  static_assert(sizeof(Space) <= SHARED_BYTES && STAGES <= STEPS_A_SPAN && SPAN <= BLOCK);
  Space& space = *(Space*)dynamic_shared();
  const int thread = threadIdx.x;

  const unsigned across = (a.columns.count + SIDE - 1) / SIDE,
                 down = (a.rows.count + SIDE - 1) / SIDE;
  const int64 first_row = int64(blockIdx.x / across % down) * SIDE;
  const int64 first_column = int64(blockIdx.x % across) * SIDE;
  const int64 first_k = blockIdx.y * a.part_depth;
  const int64 end_k = smaller(first_k + a.part_depth, a.depth.count);
  const int steps = (end_k - first_k + DEPTH - 1) / DEPTH;

  // A line past the edge reads what the matrix's first line does, and its sums are never stored.
  if (thread < SIDE) {
    int64 batch[4] = {};
    a.batch.add(blockIdx.x / across / down, batch);
    int64 row[3] = {batch[0] + a.first_offset, a.first_point,
                    batch[2] + blockIdx.y * a.part_stride};
    int64 column[3] = {batch[1], 0, batch[3]};
    const bool has_row = first_row + thread < a.rows.count;
    const bool has_column = first_column + thread < a.columns.count;
    if (has_row) a.rows.add(first_row + thread, row);
    if (has_column) a.columns.add(first_column + thread, column);
    space.rows[thread] = {row[0], row[1]}, space.columns[thread] = {column[0], 0};
    space.out_rows[thread] = row[2], space.out_columns[thread] = column[1];
    const bool has_bias = a.bias && has_column && blockIdx.y == 0;
    space.bias[thread] = has_bias ? widened(((const S*)a.bias)[column[2]]) : 0;
  }

  const auto place_span = [&](int span) {
    if (thread >= SPAN) return;
    const int64 k = first_k + int64(span) * SPAN + thread;
    int64 at[3] = {0, k < end_k ? 0 : PAST_THE_END, 0};
    if (k < end_k) a.depth.add(k, at);
    space.left_depth[span % 2 * SPAN + thread] = {at[0], at[1]};
    space.right_depth[span % 2 * SPAN + thread] = {at[2], k < end_k ? 0 : PAST_THE_END};
  };
  place_span(0);

  // The first rounds only fetch. From then on, the tiles of several steps are always in flight.
  Math math;
#pragma unroll 1
  for (int ahead = 0; ahead < steps + STAGES - 1; ++ahead) {
    if ((ahead + 1) % STEPS_A_SPAN == 0) place_span((ahead + 1) / STEPS_A_SPAN);
    await_copy_groups<STAGES - 2>();
    __syncthreads();
    auto& next = space.stages[unsigned(ahead) % STAGES];
    const auto& ready = space.stages[unsigned(ahead + 1) % STAGES];
    const int k = unsigned(ahead) % (2 * STEPS_A_SPAN) * DEPTH;
    typename Left::template Fetch<Math> left;
    typename Right::template Fetch<Math> right;
    if (ahead < steps) {
      left.start(next.left, a.left, space.rows, space.left_depth + k, a.bounds);
      right.start(next.right, a.right, space.columns, space.right_depth + k, {});
    }
    end_copy_group();
    if (ahead >= STAGES - 1) math.multiply(ready.left, ready.right);
    if (ahead < steps) left.finish(next.left), right.finish(next.right);
  }

  // The sums go through shared memory, so that the stores coalesce whatever the layout.
  __syncthreads();
  math.template each<typename Space::Left, typename Space::Right>(
      [&](int row, int column, Wide<S> sum) { space.sums[row][column] = sum; });
  __syncthreads();
  const int rows = smaller<int64>(a.rows.count - first_row, SIDE);
  const int columns = smaller<int64>(a.columns.count - first_column, SIDE);
  const bool along_rows = a.out_along_rows;
  const int inner = thread % SIDE, outers = along_rows ? columns : rows;
  if (inner >= (along_rows ? rows : columns)) return;
#pragma unroll 4
  for (int outer = thread / SIDE; outer < outers; outer += BLOCK / SIDE) {
    const int row = along_rows ? inner : outer, column = along_rows ? outer : inner;
    const int64 at = space.out_rows[row] + space.out_columns[column];
    const Wide<S> sum = space.sums[row][column] + space.bias[column];
    if (a.out_is_wide) ((Wide<S>*)a.out)[at] = sum;
    else ((S*)a.out)[at] = convert<S>(sum);
  }
}
