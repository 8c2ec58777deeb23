// The scaled product of float8 or int8 codes on the tensor cores of compute capability 9.0.
//
// They keep only 13 bits of a float8 sum's fraction, and an int8 sum may wrap, so each step of 128
// terms starts from zero and is then added to a float32 total. Lines run along the depth in whole,
// aligned chunks of 16 codes.
#include "scaled_product.cuh"

constexpr int DEPTH = 128, COLUMNS = 128, CHUNK = 16, WARPGROUP = 4 * WARP;
// Tiles are taken down so many rows of them first, so that those in flight share lines in the L2.
constexpr int GROUP = 8;

// A thread's part in fetching LINES lines. In shared memory the number of each chunk is XORed with
// that of its line, modulo 8, which is the layout that wgmma calls the 128-byte swizzle.
template <int LINES>
struct Fetch {
  static constexpr int LANES = DEPTH / CHUNK, AT_ONCE = THREADS / LANES;
  const int line = threadIdx.x / LANES, chunk = threadIdx.x % LANES;
  const uint8* source;
  int64 line_step;
  int lines_left;

  template <class Operand>
  __device__ Fetch(const Operand& x, int64 first_line)
      : source((const uint8*)x.codes + (first_line + line) * x.line_step + chunk * CHUNK),
        line_step(x.line_step), lines_left(smaller<int64>(x.lines - first_line, LINES) - line) {}

  __device__ void start(uint8 (&tile)[LINES][DEPTH], int64 k, int64 depth) const {
    const int lines = k + chunk * CHUNK < depth ? lines_left : 0;
    UNROLL for (int n = 0; n < LINES; n += AT_ONCE)
      copy_async(&tile[line + n][(chunk ^ line % 8) * CHUNK], source + n * line_step + k, n < lines);
  }
};

template <int ROWS, int STAGES>
struct Workspace {
  struct { uint8 left[ROWS][DEPTH], right[COLUMNS][DEPTH]; } stages[STAGES];
  float row_scales[STAGES][ROWS], column_scales[STAGES][COLUMNS], bias[COLUMNS];
};

// Each of two warpgroups has BANDS bands of 64 rows.
// BY_STEP: the scales may change with each step.
template <class Left, class Right, class Out, bool BY_STEP, int BANDS, int STAGES>
__global__ void __launch_bounds__(THREADS, 1)
wgmma_product(BY_VALUE ScaledProduct<Left, Right, Out> a) {
  constexpr int ROWS = 2 * BANDS * 64;
  auto& space = *(Workspace<ROWS, STAGES>*)swizzled_shared();
  const int thread = threadIdx.x, first_band = thread / WARPGROUP * BANDS;

  const unsigned across = (a.right.lines + COLUMNS - 1) / COLUMNS;
  const unsigned down = (a.left.lines + ROWS - 1) / ROWS;
  const unsigned top = blockIdx.x / (GROUP * across) * GROUP, within = blockIdx.x - top * across;
  const unsigned height = smaller<unsigned>(GROUP, down - top);
  const int64 first_row = int64(top + within % height) * ROWS;
  const int64 first_column = int64(within / height) * COLUMNS;

  const Fetch<ROWS> left(a.left, first_row);
  const Fetch<COLUMNS> right(a.right, first_column);
  const float* row_scales = a.left.scales_of(first_row + thread);
  const float* column_scales = a.right.scales_of(first_column + thread);
  const unsigned steps = (a.depth + DEPTH - 1) / DEPTH;
  const auto fetch = [&](unsigned step) {
    const int stage = step % STAGES;
    left.start(space.stages[stage].left, int64(step) * DEPTH, a.depth);
    right.start(space.stages[stage].right, int64(step) * DEPTH, a.depth);
    if (step < (BY_STEP ? steps : 1)) {
      if (thread < ROWS)
        copy_word_async(&space.row_scales[stage][thread], row_scales + step * a.left.scale_depth_step);
      if (thread < COLUMNS)
        copy_word_async(&space.column_scales[stage][thread], column_scales + step * a.right.scale_depth_step);
    }
    end_copy_group();
  };
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) fetch(step);
  if (thread < COLUMNS) space.bias[thread] = a.bias_of(first_column + thread);

  // Of a band, a thread has two rows that are 8 apart, and two adjacent columns in every 8.
  const int own_row = first_band * 64 + thread % WARPGROUP / WARP * 16 + thread % WARP / 4;
  const auto row_of = [&](int band, int half) { return own_row + band * 64 + half * 8; };
  const auto column_of = [&](int j) { return 8 * j + thread % 4 * 2; };

  float totals[BANDS][64] = {};
  decltype(+widened(Left())) sums[64] = {};  // float, or int
#pragma unroll 1
  for (unsigned step = 0; step < steps; ++step) {
    await_copy_groups<STAGES - 2>();
    show_shared_to_wgmma();
    __syncthreads();
    const auto& ready = space.stages[step % STAGES];
    UNROLL for (int band = 0; band < BANDS; ++band) {
      begin_wgmma(sums);
      UNROLL for (int k = 0; k < DEPTH; k += 32) {
        const uint8 *rows = &ready.left[(first_band + band) * 64][k], *columns = &ready.right[0][k];
        if constexpr (is_same<Left, int8>) wgmma_int8(sums, rows, columns, k > 0);
        else wgmma_float8<Left::IS_E4M3, Right::IS_E4M3>(sums, rows, columns, k > 0);
      }
      end_wgmma_group();
      if (band == 0) fetch(step + STAGES - 1);
      await_wgmma(sums);
      const float* by_row = space.row_scales[step % STAGES];
      const float own[2] = {by_row[row_of(band, 0)], by_row[row_of(band, 1)]};
      UNROLL for (int j = 0; j < COLUMNS / 8; ++j) {
        const auto by_column = load<2>(&space.column_scales[step % STAGES][column_of(j)]);
        UNROLL for (int n = 0; n < 4; ++n)
          totals[band][4 * j + n] += sums[4 * j + n] * (BY_STEP ? own[n / 2] * by_column[n % 2] : 1);
      }
    }
  }
  await_copy_groups<0>();

  const int columns = smaller<int64>(a.right.lines - first_column, COLUMNS);
  const bool in_pairs = a.right.lines % 2 == 0;
  UNROLL for (int band = 0; band < BANDS; ++band)
    UNROLL for (int half = 0; half < 2; ++half) {
      const int64 row = first_row + row_of(band, half);
      if (row >= a.left.lines) continue;
      Out* const out = a.out + row * a.right.lines + first_column;
      const float row_scale = space.row_scales[0][row_of(band, half)];
      UNROLL for (int j = 0; j < COLUMNS / 8; ++j) {
        const int column = column_of(j);
        const auto by_column = load<2>(&space.column_scales[0][column]), bias = load<2>(&space.bias[column]);
        Pack<Out, 2> pair;
        UNROLL for (int v = 0; v < 2; ++v)
          pair.set(v, totals[band][4 * j + 2 * half + v] * (BY_STEP ? 1 : row_scale * by_column[v]) + bias[v]);
        if (in_pairs && column < columns) store(out + column, pair);
        UNROLL for (int v = 0; v < 2; ++v)
          if (!in_pairs && column + v < columns) out[column + v] = pair.items[v];
      }
    }
}
