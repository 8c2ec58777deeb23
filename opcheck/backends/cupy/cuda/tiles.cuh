// A product's tiles in shared memory, and the two ways of multiplying them.
#pragma once
#include "common.cuh"

// SIDE lines of either operand, DEPTH deep. ALONG_DEPTH says which way neighbours in memory lie.
template <class S, int SIDE, int DEPTH, bool ALONG_DEPTH>
struct Tile {
  static constexpr int CHUNK = 16 / sizeof(S);
  static constexpr int OUTER = ALONG_DEPTH ? SIDE : DEPTH, INNER = ALONG_DEPTH ? DEPTH : SIDE;
  static constexpr bool IS_ALONG_DEPTH = ALONG_DEPTH;
  alignas(16) S items[OUTER][INNER + CHUNK];  // the padding spreads a column over the banks

  __device__ const S& at(int line, int k) const {
    return ALONG_DEPTH ? items[line][k] : items[k][line];
  }
};

// Plain multiply-adds, for float32 and float64. The threads form a square of 16 x 16.
template <class Element, int TILE_SIDE>
struct Cores {
  using S = Element;
  static constexpr int SIDE = TILE_SIDE, DEPTH = 64 / sizeof(S), STAGES = 3, BLOCK = 256;
  static constexpr int OWN = SIDE / 16, CHUNK = 16 / sizeof(S);
  S sums[OWN][OWN] = {};

  // A thread's i-th line, chosen so that a warp's 16-byte reads meet no bank twice.
  template <class Tile>
  __device__ static int line(int thread, int i) {
    return Tile::IS_ALONG_DEPTH ? thread + 16 * i : (thread + i / CHUNK * 16) * CHUNK + i % CHUNK;
  }

  template <class Tile>
  __device__ static void read(const Tile& tile, int thread, int k, S (&own)[OWN][CHUNK]) {
    UNROLL for (int n = 0; n < OWN; ++n) {
      const int i = Tile::IS_ALONG_DEPTH ? n : n / CHUNK * CHUNK;
      const int j = Tile::IS_ALONG_DEPTH ? 0 : n % CHUNK;
      const auto pack = load<CHUNK>(&tile.at(line<Tile>(thread, i), k + j));
      UNROLL for (int v = 0; v < CHUNK; ++v)
        (Tile::IS_ALONG_DEPTH ? own[i][v] : own[i + v][j]) = pack[v];
    }
  }

  template <class A, class B>
  __device__ void multiply(const A& left, const B& right) {
    UNROLL for (int k = 0; k < DEPTH; k += CHUNK) {
      S a[OWN][CHUNK], b[OWN][CHUNK];
      read(left, threadIdx.x / 16, k, a);
      read(right, threadIdx.x % 16, k, b);
      UNROLL for (int v = 0; v < CHUNK; ++v)
        UNROLL for (int i = 0; i < OWN; ++i)
          UNROLL for (int j = 0; j < OWN; ++j) sums[i][j] += a[i][v] * b[j][v];
    }
  }

  // visit(row, column, sum)
  template <class A, class B, class Visit>
  __device__ void each(Visit visit) const {
    UNROLL for (int i = 0; i < OWN; ++i)
      UNROLL for (int j = 0; j < OWN; ++j)
        visit(line<A>(threadIdx.x / 16, i), line<B>(threadIdx.x % 16, j), sums[i][j]);
  }
};

// A thread's four of the 16 x 8 sums that one instruction makes.
template <bool IN_FLOAT16> struct Fragment {
  float sums[4];
  __device__ float operator[](int n) const { return sums[n]; }
};
template <> struct Fragment<true> {
  unsigned sums[2];
  __device__ float operator[](int n) const { return from_float16(sums[n / 2] >> n % 2 * 16); }
};

// Tensor cores, for 16-bit types and for float32 as TF32. Each of 2 x 2 warps has a quarter.
template <class Element, int TILE_SIDE, bool IN_FLOAT16>
struct TensorCores {
  using S = Element;
  static constexpr int SIDE = TILE_SIDE, DEPTH = 64 / sizeof(S), STAGES = 4, BLOCK = 4 * WARP;
  static constexpr int OWN = SIDE / 2, STEP = 32 / sizeof(S);
  Fragment<IN_FLOAT16> fragments[OWN / 16][OWN / 8] = {};

  __device__ static int first_row() { return threadIdx.x / WARP % 2 * OWN; }
  __device__ static int first_column() { return threadIdx.x / WARP / 2 * OWN; }

  // A band of 16 lines, STEP deep, as four quarters. The instruction takes all four of the left
  // operand with the lines first, and two of the right one with the depth first.
  template <bool IS_LEFT, class Tile>
  __device__ static void read(const Tile& tile, int line, int k, unsigned (&band)[4]) {
    const int lane = threadIdx.x % WARP;
    const auto at = [&](int quarter, int more_lines, int more_depth) -> const S& {
      const int down = IS_LEFT ? quarter % 2 : quarter / 2,
                deep = IS_LEFT ? quarter / 2 : quarter % 2;
      return tile.at(line + down * 8 + more_lines, k + deep * STEP / 2 + more_depth);
    };
    if constexpr (is_same<S, float>) {
      UNROLL for (int n = 0; n < 4; ++n) band[n] = to_tf32(at(n, lane / 4, lane % 4));
    } else if constexpr (Tile::IS_ALONG_DEPTH) {
      load_matrices<false>(band, &at(lane / 8, lane % 8, 0));
    } else {
      load_matrices<true>(band, &at(lane / 8, 0, lane % 8));
    }
  }

  template <class A, class B>
  __device__ void multiply(const A& left, const B& right) {
    UNROLL for (int k = 0; k < DEPTH; k += STEP) {
      unsigned a[OWN / 16][4], b[OWN / 16][4];
      UNROLL for (int j = 0; j < OWN / 16; ++j)
        read<false>(right, first_column() + 16 * j, k, b[j]);
      UNROLL for (int i = 0; i < OWN / 16; ++i) read<true>(left, first_row() + 16 * i, k, a[i]);
      UNROLL for (int i = 0; i < OWN / 16; ++i)
        UNROLL for (int j = 0; j < OWN / 8; ++j) {
          auto& sums = fragments[i][j].sums;
          const unsigned near = b[j / 2][j % 2 * 2], far = b[j / 2][j % 2 * 2 + 1];
          if constexpr (is_same<S, float>) mma_tf32(sums, a[i], near, far);
          else if constexpr (is_same<S, float16>) mma_float16(sums, a[i], near, far);
          else mma_bfloat16(sums, a[i], near, far);
        }
    }
  }

  template <class A, class B, class Visit>
  __device__ void each(Visit visit) const {
    const int lane = threadIdx.x % WARP;
    const int row = first_row() + lane / 4, column = first_column() + lane % 4 * 2;
    UNROLL for (int i = 0; i < OWN / 16; ++i)
      UNROLL for (int j = 0; j < OWN / 8; ++j)
        UNROLL for (int n = 0; n < 4; ++n)
          visit(row + 16 * i + n / 2 * 8, column + 8 * j + n % 2, fragments[i][j][n]);
  }
};
