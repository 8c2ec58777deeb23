// out[row, column] = bias[column] + the sum over the depth of left[row, k] * right[column, k].
//
// Rows, columns, depth and batch may each stand for several axes of a tensor. With an image on
// the left, whose pixels are the rows and whose windows are the depth, that is a convolution, and
// with those two swapped it is the gradient of the weight. No window is ever written out.
#include "tiles.cuh"

// Where an element lies: in memory, and as a point whose coordinates are bit fields of one number.
// Both are sums of a part for the line and a part for the depth.
struct alignas(16) Place { int64 offset, point; };

// Each field holds its coordinate plus a guard bit, which is therefore set unless the coordinate
// is negative. The highest field is 0 within the matrix, and negative beyond its edge.
struct Bounds {
  int64 guards, extents;
  __device__ bool hold(int64 point) const { return (point & ~(point - extents) & guards) == guards; }
};
constexpr int64 BEYOND = -(1ll << 60), WITHIN = 1ll << 62;

struct Operand {
  const void* data;
  int64 in_chunks;  // whether every 16 bytes of a tile's line are aligned neighbours in memory
};

struct Product {
  Operand left, right;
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

template <int BLOCK, class Tile, class S>
__device__ inline void fetch(Tile& tile, const S* data, bool in_chunks, const Place* lines,
                             const Place* depth, Bounds bounds) {
  const Place* const outers = Tile::IS_ALONG_DEPTH ? lines : depth;
  const Place* const inners = Tile::IS_ALONG_DEPTH ? depth : lines;
  if (in_chunks) {
    constexpr int LANES = Tile::INNER / Tile::CHUNK, AT_ONCE = BLOCK / LANES;
    const int inner = threadIdx.x % LANES * Tile::CHUNK, first = threadIdx.x / LANES;
    const Place own = inners[inner];
    UNROLL for (int n = 0; n < Tile::OUTER; n += AT_ONCE) {
      const Place other = outers[first + n];
      const bool real = bounds.hold(own.point + other.point);
      copy_async(&tile.items[first + n][inner], data + (real ? own.offset + other.offset : 0), real);
    }
    return;
  }
  constexpr int AT_ONCE = BLOCK / Tile::INNER, OWN = Tile::OUTER / AT_ONCE;
  const int inner = threadIdx.x % Tile::INNER, first = threadIdx.x / Tile::INNER;
  const Place own = inners[inner];
  const S* const start = data + own.offset;
  S items[OWN];  // all loads are under way before the first store waits for one
  UNROLL for (int n = 0; n < OWN; ++n) {
    const Place other = outers[first + n * AT_ONCE];
    items[n] = S();
    if (bounds.hold(own.point + other.point)) items[n] = start[other.offset];
  }
  UNROLL for (int n = 0; n < OWN; ++n) tile.items[first + n * AT_ONCE][inner] = items[n];
}

template <class Math, bool LEFT_ALONG_DEPTH, bool RIGHT_ALONG_DEPTH>
struct Workspace {
  using S = typename Math::S;
  using Left = Tile<S, Math::SIDE, Math::DEPTH, LEFT_ALONG_DEPTH>;
  using Right = Tile<S, Math::SIDE, Math::DEPTH, RIGHT_ALONG_DEPTH>;
  union {
    struct { Left left; Right right; } stages[Math::STAGES];
    Wide<S> sums[Math::SIDE][Math::SIDE + 1];
  };
  Place rows[Math::SIDE], columns[Math::SIDE];
  // Two spans of the depth, with an element for each thread: one in use, and the next.
  Place left_depth[2 * Math::BLOCK], right_depth[2 * Math::BLOCK];
  int64 out_rows[Math::SIDE], out_columns[Math::SIDE];
  Wide<S> bias[Math::SIDE];
};

template <class Math, bool LEFT_ALONG_DEPTH, bool RIGHT_ALONG_DEPTH, int SHARED_BYTES>
KERNEL(Math::BLOCK) product(BY_VALUE Product a) {
  using S = typename Math::S;
  using Space = Workspace<Math, LEFT_ALONG_DEPTH, RIGHT_ALONG_DEPTH>;
  constexpr int SIDE = Math::SIDE, DEPTH = Math::DEPTH, STAGES = Math::STAGES, BLOCK = Math::BLOCK;
  constexpr int STEPS_A_SPAN = BLOCK / DEPTH;
  static_assert(sizeof(Space) <= SHARED_BYTES && STAGES <= STEPS_A_SPAN && SIDE <= BLOCK);
  Space& space = *(Space*)dynamic_shared();
  const int thread = threadIdx.x;

  const unsigned across = (a.columns.count + SIDE - 1) / SIDE, down = (a.rows.count + SIDE - 1) / SIDE;
  const int64 first_row = int64(blockIdx.x / across % down) * SIDE;
  const int64 first_column = int64(blockIdx.x % across) * SIDE;
  const int64 first_k = blockIdx.y * a.part_depth;
  const int64 end_k = smaller(first_k + a.part_depth, a.depth.count);
  const int steps = (end_k - first_k + DEPTH - 1) / DEPTH;

  if (thread < SIDE) {
    int64 batch[4] = {};
    a.batch.add(blockIdx.x / across / down, batch);
    int64 row[3] = {batch[0] + a.first_offset, a.first_point, batch[2] + blockIdx.y * a.part_stride};
    int64 column[3] = {batch[1], 0, batch[3]};
    const bool has_row = first_row + thread < a.rows.count;
    const bool has_column = first_column + thread < a.columns.count;
    if (has_row) a.rows.add(first_row + thread, row);
    if (has_column) a.columns.add(first_column + thread, column);
    space.rows[thread] = {row[0], row[1] + (has_row ? 0 : BEYOND)};
    space.columns[thread] = {column[0], WITHIN + (has_column ? 0 : BEYOND)};
    space.out_rows[thread] = row[2], space.out_columns[thread] = column[1];
    const bool has_bias = a.bias && has_column && blockIdx.y == 0;
    space.bias[thread] = has_bias ? widened(((const S*)a.bias)[column[2]]) : 0;
  }

  const auto place_span = [&](int span) {
    const int64 k = first_k + int64(span) * BLOCK + thread;
    int64 at[3] = {0, k < end_k ? 0 : BEYOND, 0};
    if (k < end_k) a.depth.add(k, at);
    space.left_depth[span % 2 * BLOCK + thread] = {at[0], at[1]};
    space.right_depth[span % 2 * BLOCK + thread] = {at[2], k < end_k ? 0 : BEYOND};
  };
  place_span(0);

  // The first rounds only fetch. From then on, the tiles of several steps are always on their way.
  Math math;
#pragma unroll 1
  for (int ahead = 0; ahead < steps + STAGES - 1; ++ahead) {
    if ((ahead + 1) % STEPS_A_SPAN == 0) place_span((ahead + 1) / STEPS_A_SPAN);
    await_copy_groups<STAGES - 2>();
    __syncthreads();
    if (ahead < steps) {
      auto& stage = space.stages[unsigned(ahead) % STAGES];
      const int k = unsigned(ahead) % (2 * STEPS_A_SPAN) * DEPTH;
      fetch<BLOCK>(stage.left, (const S*)a.left.data, a.left.in_chunks, space.rows,
                   space.left_depth + k, a.bounds);
      fetch<BLOCK>(stage.right, (const S*)a.right.data, a.right.in_chunks, space.columns,
                   space.right_depth + k, {WITHIN, -BEYOND});
    }
    end_copy_group();
    if (ahead >= STAGES - 1) {
      const auto& stage = space.stages[unsigned(ahead + 1) % STAGES];
      math.multiply(stage.left, stage.right);
    }
  }

  // Through shared memory, so that neighbouring threads write neighbours whatever the layout.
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
