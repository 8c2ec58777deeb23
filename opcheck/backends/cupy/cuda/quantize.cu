// Quantisation of a matrix, with a scale for each of its tiles. All arithmetic is in float32.
#include "low_bit.cuh"

// A format of codes. `encode` takes up to a word of them, and puts the first in the low bits.
template <class S>
struct Float8Codes {
  static constexpr int BITS = 8;
  template <int N>
  __device__ static unsigned encode(const float (&x)[N]) {
    unsigned word = 0;
    UNROLL for (int n = 0; n < N; n += 2) word += unsigned(S::encode_pair(x[n], x[n + 1])) << BITS * n;
    return word;
  }
};

// Adding this rounds a small number to an integer, which it leaves in the sum's last bits.
constexpr float ROUNDER = 0x1.8p23f;

// A magnitude's code is the least of a line for each binade, and 7. NaN gets 7 too.
struct E2m1Codes {
  static constexpr int BITS = 4;
  template <int N>
  __device__ static unsigned encode(const float (&x)[N]) {
    unsigned sizes = 0, signs = 0;
    UNROLL for (int n = N - 1; n >= 0; --n) {
      const float size = fabs(x[n]);
      const float lines[] = {fmaf(size, 2, ROUNDER), size + (ROUNDER + 2), fmaf(size, 0.5f, ROUNDER + 4)};
      unsigned code = __float_as_uint(ROUNDER + 7);
      UNROLL for (float line : lines) code = smaller(code, __float_as_uint(line));
      sizes = sizes * 16 + (code - __float_as_uint(ROUNDER));
      signs = __funnelshift_l(__float_as_uint(x[n]), signs, BITS);
    }
    return sizes | (signs & 0x88888888);
  }
};

template <int WIDTH>
struct IntegerCodes {
  static constexpr int BITS = WIDTH, HALF = 1 << (BITS - 1);
  template <int N>
  __device__ static unsigned encode(const float (&x)[N]) {
    unsigned word = 0;
    UNROLL for (int n = 0; n < N; ++n) {
      const float sum = fmin(fmax(x[n], float(-HALF)), HALF - 1.f) + ROUNDER;
      word = __funnelshift_r(word, __float_as_uint(sum), BITS);
    }
    return word >> (32 - N * BITS);
  }
};

// A kind of scale. A tile's peak is its greatest magnitude, and `global` scales the whole matrix.
template <int LARGEST>
struct FloatScales {
  using Scale = float;
  __device__ static Scale choose(float peak, float) { return larger(peak, 1e-10f) / LARGEST; }
};

template <int LARGEST_EXPONENT>
struct MxScales {
  using Scale = float8_e8m0fnu;
  __device__ static Scale choose(float peak, float) {
    Scale scale(peak);
    if (peak == peak) scale.bits = larger(scale.bits - LARGEST_EXPONENT, 0);
    return scale;
  }
};

struct NvScales {
  using Scale = float8_e4m3fn;
  __device__ static Scale choose(float peak, float global) { return Scale(peak / 6 / global); }
};

template <class S, class Scale>
struct Quantization {
  const S* input;
  int64 rows, columns, row_step, column_step;
  int64 tile_rows, tile_columns, tiles_across;
  Scale* scales;        // dense, by rows
  const float* global;  // or null
  uint8* codes;         // dense, by rows

  __device__ float global_scale() const { return global ? *global : 1; }
};

// 4-bit codes leave little time for each element, and this takes one instruction for a bfloat16.
template <int V, class S>
__device__ inline Pack<float, V> load_widened(const S* source) {
  Pack<float, V> x;
  if constexpr (is_same<S, bfloat16>) {
    const auto pairs = load<V / 2>((const unsigned*)source);
    UNROLL for (int v = 0; v < V; ++v)
      x.items[v] = __uint_as_float(v % 2 ? pairs[v / 2] & 0xffff0000 : pairs[v / 2] << 16);
  } else {
    const auto stored = load<V>(source);
    UNROLL for (int v = 0; v < V; ++v) x.items[v] = stored[v];
  }
  return x;
}

template <class S, int V>
__device__ inline float find_peak(const Pack<S, V>& x, float peak = 0) {
  UNROLL for (int v = 0; v < V; ++v) peak = max_with_nan(peak, fabs(x[v]));
  return peak;
}

// A tile whose e4m3 scale has rounded to zero gets codes of zero.
template <class Scale>
__device__ inline float divisor_of(Scale scale, float global) {
  const float own = widened(scale);
  return is_same<Scale, float8_e4m3fn> && own == 0 ? infinity<float>() : own * global;
}

// Stores the codes of quotient(0) to quotient(V - 1), from the matrix's element `at` on.
template <class Codes, int V, class Quotient>
__device__ inline void store_quotients(uint8* codes, uint64 at, Quotient quotient) {
  constexpr int PER_WORD = 32 / Codes::BITS;
  Pack<unsigned, V / PER_WORD> words;
  UNROLL for (int w = 0; w < V / PER_WORD; ++w) {
    float x[PER_WORD];
    UNROLL for (int n = 0; n < PER_WORD; ++n) x[n] = quotient(w * PER_WORD + n);
    words.items[w] = Codes::encode(x);
  }
  store((unsigned*)(codes + at / (8 / Codes::BITS)), words);
}

// Dividing each element may take longer than its memory traffic. Away from overflow, a product with
// the reciprocal that is corrected by its remainder gives the same quotient, ties included.
template <class Codes, class Scale, class S, int V>
__device__ inline void store_codes(uint8* codes, uint64 at, const Pack<S, V>& x, float peak, float divisor) {
  if (divisor > 0x1p-60f && divisor < 0x1p60f && peak < 0x1p60f) {
    const float reciprocal = 1 / divisor;
    store_quotients<Codes, V>(codes, at, [&](int v) {
      const float guess = x[v] * reciprocal;
      if (is_same<Scale, float8_e8m0fnu>) return guess;  // exact already
      return fmaf(-fmaf(guess, divisor, -x[v]), reciprocal, guess);
    });
  } else {
    store_quotients<Codes, V>(codes, at, [&](int v) { return x[v] / divisor; });
  }
}

// Has the compiler widen x anew when it is next used, rather than keep twice the registers.
template <class S, int V>
__device__ inline Pack<S, V> pinned(const Pack<S, V>& x) {
  union { Pack<S, V> pack; int words[sizeof x / 4]; } both{x};
  UNROLL for (int& word : both.words) pin(word);
  return both.pack;
}

struct PeakOf {
  __device__ static float of(float a, float b) { return max_with_nan(a, b); }
};

// For tiles that lie end to end in memory, each shared by LANES threads of a warp.
template <class S, class Codes, class Scales, int V, int LANES>
KERNEL(THREADS) quantize_groups(BY_VALUE Quantization<S, typename Scales::Scale> m) {
  const int64 at = thread_index() * V, last = m.rows * m.columns - V;
  const auto x = load_widened<V>(m.input + smaller(at, last));
  const float global = m.global_scale(), peak = across_lanes<PeakOf>(find_peak(x), LANES);
  if (at > last) return;
  const auto scale = Scales::choose(peak, global);
  if (threadIdx.x % LANES == 0) m.scales[uint64(thread_index()) / LANES] = scale;
  store_codes<Codes, typename Scales::Scale>(m.codes, at, x, peak, divisor_of(scale, global));
}

template <class S, class Scale>
struct HeldTiles {
  Quantization<S, Scale> matrix;
  int64 count, lane_bits, width_bits;  // logarithms of a tile's threads, and of its row's vectors
};

// A few threads keep a tile in their registers while they find its scale.
template <class S, class Codes, class Scales, int V, int HELD>
__global__ void __launch_bounds__(512, HELD * sizeof(S) <= 8 ? 2 : 1)
quantize_tiles(BY_VALUE HeldTiles<S, typename Scales::Scale> a) {
  const auto& m = a.matrix;
  const int lanes = 1 << a.lane_bits, lane = threadIdx.x & (lanes - 1);
  const uint64 tile = smaller(thread_index() >> a.lane_bits, a.count - 1), down = tile / m.tiles_across;
  const int64 top = down * m.tile_rows, left = (tile - down * m.tiles_across) * m.tile_columns;
  const int height = smaller(m.tile_rows, m.rows - top);
  const int width = smaller(m.tile_columns, m.columns - left);
  const auto row_of = [&](int i) { return (i * lanes + lane) >> a.width_bits; };
  const auto column_of = [&](int i) { return (i * lanes + lane - (row_of(i) << a.width_bits)) * V; };

  // Past the tile's edge its last vectors are read again, since a branch would delay the next load.
  Pack<S, V> held[HELD];
  const S* input = m.input + top * m.row_step + left;
  UNROLL for (int i = 0; i < HELD; ++i)
    held[i] = load<V>(input + smaller(row_of(i), height - 1) * m.row_step + smaller(column_of(i), width - V));
  float peak = 0;
  UNROLL for (int i = 0; i < HELD; ++i) peak = find_peak(held[i], peak);
  peak = across_lanes<PeakOf>(peak, lanes);
  if (thread_index() >> a.lane_bits >= a.count) return;

  const auto scale = Scales::choose(peak, m.global_scale());
  if (lane == 0) m.scales[tile] = scale;
  const float divisor = divisor_of(scale, m.global_scale());
  UNROLL for (int i = 0; i < HELD; ++i)
    if (row_of(i) < height && column_of(i) < width)
      store_codes<Codes, typename Scales::Scale>(
          m.codes, (top + row_of(i)) * m.columns + left + column_of(i),
          HELD > 2 ? pinned(held[i]) : held[i], peak, divisor);
}

template <class Scale>
struct Peaks {
  const float *peaks, *global;
  Scale* scales;
  int64 count;
};

template <class Scales>
KERNEL(THREADS) choose_scales(BY_VALUE Peaks<typename Scales::Scale> a) {
  const int64 tile = thread_index();
  if (tile < a.count) a.scales[tile] = Scales::choose(a.peaks[tile], a.global ? *a.global : 1);
}

// With the scales known. A thread takes a vector that lies in one tile, or else one byte of codes.
// BY_COLUMN: each element of the vector has its own float32 scale.
template <class S, class Codes, class Scale, int V, bool BY_COLUMN>
KERNEL(THREADS) quantize_by_scales(BY_VALUE Quantization<S, Scale> m) {
  const uint64 at = thread_index() * V, row = at / m.columns, column = at - row * m.columns;
  if (row >= m.rows) return;
  const Scale* scales = m.scales + row / m.tile_rows * m.tiles_across;
  const auto divisor = [&](int v) {
    return divisor_of(scales[(column + v) / m.tile_columns], m.global_scale());
  };
  if constexpr (BY_COLUMN) {
    const auto x = load_widened<V>(m.input + row * m.row_step + column);
    const auto divisors = load<V>(scales + column);
    store_quotients<Codes, V>(m.codes, at, [&](int v) { return x[v] / divisors[v]; });
  } else if constexpr (V > 2) {
    const auto x = load_widened<V>(m.input + row * m.row_step + column);
    store_codes<Codes, Scale>(m.codes, at, x, find_peak(x), divisor(0));
  } else {
    float x[2] = {};
    UNROLL for (int v = 0; v < V; ++v)
      x[v] = widened(m.input[row * m.row_step + (column + v) * m.column_step]) / divisor(v);
    m.codes[thread_index()] = Codes::encode(x);
  }
}
