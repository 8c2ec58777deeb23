// The two products of paged attention, on plain cores and on tensor cores.
#pragma once
#include "low_bit.cuh"

// The most tokens in a part of a sequence, and the distance between two heads' scores.
constexpr int PART = 256, PITCH = PART + 16;

// One warp's work: a few query heads that share a key head, against one part of a sequence.
template <class S, class C>
struct Work {
  const S* query;  // of the first head
  int64 query_head_step, query_step;
  const C *keys, *values;  // of the key head
  int64 key_step, value_step;
  const int64 *key_offsets, *value_offsets;  // by token
  Wide<S>* scores;                           // by head and token. They turn into the weights
  Wide<S>* sums;                             // the weighted values, by head and column
  int heads, tokens, size;

  // These read V items of type E, or give zeros past the end. A weight of zero would not hide a
  // NaN that lies there.
  template <class E, int V>
  __device__ Pack<E, V> read_query(int head, int column) const {
    if (head >= heads || column >= size) return {};
    return load<V>((const E*)(query + head * query_head_step + column * (V > 1 ? 1 : query_step)));
  }
  template <class E, int V>
  __device__ Pack<E, V> read_key(int token, int column) const {
    if (token >= tokens) return {};
    return load<V>((const E*)(keys + key_offsets[token] + column * (V > 1 ? 1 : key_step)));
  }
  template <class E, int V>
  __device__ Pack<E, V> read_value(int token, int column) const {
    if (token >= tokens) return {};
    return load<V>((const E*)(values + value_offsets[token] + column * (V > 1 ? 1 : value_step)));
  }
};

// For any type, size and strides. LANES lanes share a token's columns, V to each.
template <int V, int LANES>
struct OnCores {
  static constexpr int HEADS = 4, AT_ONCE = 8, TEAMS = WARP / LANES;

  // A vector as one word. The compiler would take one of narrow elements apart, and rebuild it.
  template <class C> using Bits = typename Word<V * sizeof(C)>::type;

  // Element v. Two adjacent float8 codes share their conversion.
  template <class T, class C>
  __device__ static T widen(const Pack<Bits<C>, 1>& bits, int v) {
    const union { Bits<C> word; C items[V]; unsigned words[(V + 3) / 4]; } own{bits.items[0]};
    if constexpr (sizeof(C) > 1 || V < 4) return widened(own.items[v]);
    else return from_float16(C::pair_to_float16(own.words[v / 4] >> v / 2 % 2 * 16) >> v % 2 * 16);
  }

  template <class S, class C>
  __device__ static void score(const Work<S, C>& work) {
    using T = Wide<S>;
    const int lane = threadIdx.x % LANES, own = threadIdx.x % WARP / LANES * AT_ONCE;
    for (int start = 0; start < work.size; start += LANES * V) {
      const int column = start + lane * V;
      Pack<S, V> query[HEADS];
      UNROLL for (int h = 0; h < HEADS; ++h) query[h] = work.template read_query<S, V>(h, column);
      for (int first = own; first - own < work.tokens; first += TEAMS * AT_ONCE) {
        Pack<Bits<C>, 1> keys[AT_ONCE];
        UNROLL for (int n = 0; n < AT_ONCE; ++n)
          keys[n] = work.template read_key<Bits<C>, 1>(column < work.size ? first + n : PART, column);
        T dots[HEADS * AT_ONCE] = {};
        UNROLL for (int n = 0; n < AT_ONCE; ++n)
          UNROLL for (int v = 0; v < V; ++v) {
            const T key = widen<T, C>(keys[n], v);
            UNROLL for (int h = 0; h < HEADS; ++h) dots[h * AT_ONCE + n] += query[h][v] * key;
          }
        sum_transposed<LANES / 2>(dots);
        const int head = lane * TEAMS / AT_ONCE;
        T* const scores = work.scores + head * PITCH + first + lane * TEAMS % AT_ONCE;
        UNROLL for (int n = 0; n < TEAMS; ++n)
          if (head < work.heads) scores[n] = start ? scores[n] + dots[n] : dots[n];
      }
    }
  }

  // Gives lane i its team's sums of the TEAMS items from i * TEAMS on, as its first items. At each
  // step a lane passes on half of what it has.
  template <int GAP, class T>
  __device__ static void sum_transposed(T (&items)[WARP]) {
    const bool is_upper = threadIdx.x & GAP;
    UNROLL for (int i = 0; i < GAP * TEAMS; ++i) {
      const T low = items[i], high = items[i + GAP * TEAMS];
      items[i] = (is_upper ? high : low) + __shfl_xor_sync(WHOLE_WARP, is_upper ? low : high, GAP);
    }
    if constexpr (GAP > 1) sum_transposed<GAP / 2>(items);
  }

  template <class S, class C>
  __device__ static void weigh(const Work<S, C>& work) {
    using T = Wide<S>;
    const int own = threadIdx.x % WARP / LANES * AT_ONCE;
    for (int start = 0; start < work.size; start += LANES * V) {
      const int column = start + threadIdx.x % LANES * V;
      Pack<T, V> sums[HEADS] = {};
      for (int first = own; first < work.tokens && column < work.size; first += TEAMS * AT_ONCE) {
        Pack<Bits<C>, 1> values[AT_ONCE];
        UNROLL for (int n = 0; n < AT_ONCE; ++n)
          values[n] = work.template read_value<Bits<C>, 1>(first + n, column);
        Pack<T, AT_ONCE> weights[HEADS];
        UNROLL for (int h = 0; h < HEADS; ++h)
          weights[h] = load<AT_ONCE>(work.scores + smaller(h, work.heads - 1) * PITCH + first);
        UNROLL for (int v = 0; v < V; ++v) {
          T partial[HEADS] = {};
          UNROLL for (int n = 0; n < AT_ONCE; ++n) {
            const T value = widen<T, C>(values[n], v);
            UNROLL for (int h = 0; h < HEADS; ++h) partial[h] += weights[h][n] * value;
          }
          UNROLL for (int h = 0; h < HEADS; ++h) sums[h].items[v] += partial[h];
        }
      }
      UNROLL for (int h = 0; h < HEADS; ++h) {
        UNROLL for (int gap = LANES; gap < WARP; gap *= 2)
          UNROLL for (int v = 0; v < V; ++v)
            sums[h].items[v] += __shfl_xor_sync(WHOLE_WARP, sums[h][v], gap);
        if (h < work.heads && column < work.size && !own)
          store(work.sums + h * work.size + column, sums[h]);
      }
    }
  }
};

// For 16-bit queries, and heads that are a multiple of COLUMNS, in aligned vectors of V.
// A product does not depend on the order of its depth, so vectors go straight into the fragments.
template <int V, int COLUMNS>
struct OnTensorCores {
  static constexpr int HEADS = 8, TILE = 16;

  // A vector as words. The compiler would take one of narrow elements apart, and rebuild it.
  template <class E> static constexpr int WORDS = V * sizeof(E) / 4;
  template <class E> using Words = Pack<unsigned, WORDS<E>>;

  // Elements 2 w and 2 w + 1 of a vector, as a pair of S, which holds any float8 exactly.
  template <class S, class C>
  __device__ static unsigned pair(const Words<C>& words, int w) {
    if constexpr (is_same<S, C>) {
      return words[w];
    } else {
      const unsigned halves = C::pair_to_float16(words[w / 2] >> w % 2 * 16);
      const auto widen = [](unsigned half) { return __float_as_uint(from_float16(half)); };
      return is_same<S, float16> ? halves : join(widen(halves), widen(halves >> 16), true);
    }
  }

  // A pair of the low halves of two words, or of their high halves.
  __device__ static unsigned join(unsigned first, unsigned second, bool high) {
    return __byte_perm(first, second, high ? 0x7632 : 0x5410);
  }

  template <class S>
  __device__ static void multiply(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    if constexpr (is_same<S, float16>) mma_float16(c, a, b0, b1);
    else mma_bfloat16(c, a, b0, b1);
  }

  // The left operand's rows are tokens, and the right one's columns are heads.
  template <class S, class C>
  __device__ static void score(const Work<S, C>& work) {
    constexpr int VECTORS = COLUMNS / (4 * V), TILES = 4 / sizeof(C);
    const int line = threadIdx.x % WARP / 4, member = threadIdx.x % 4;
    for (int start = 0; start < work.size; start += COLUMNS) {
      const auto column = [&](int j) { return start + (4 * j + member) * V; };
      Words<S> query[VECTORS];
      UNROLL for (int j = 0; j < VECTORS; ++j)
        query[j] = work.template read_query<unsigned, WORDS<S>>(line, column(j));
      for (int first = line; first - line < work.tokens; first += TILES * TILE) {
        Words<C> keys[2 * TILES][VECTORS];
        UNROLL for (int n = 0; n < 2 * TILES; ++n)
          UNROLL for (int j = 0; j < VECTORS; ++j)
            keys[n][j] = work.template read_key<unsigned, WORDS<C>>(first + 8 * n, column(j));
        UNROLL for (int tile = 0; tile < TILES; ++tile) {
          float dots[4] = {};
          UNROLL for (int j = 0; j < VECTORS; ++j)
            UNROLL for (int w = 0; w < V / 2; w += 2) {
              unsigned left[4];
              UNROLL for (int n = 0; n < 4; ++n)
                left[n] = pair<S, C>(keys[2 * tile + n % 2][j], w + n / 2);
              multiply<S>(dots, left, query[j][w], query[j][w + 1]);
            }
          UNROLL for (int n = 0; n < 4; ++n) {
            const int head = 2 * member + n % 2;
            float* const score = work.scores + head * PITCH + first + tile * TILE + n / 2 * 8;
            if (head < work.heads) *score = start ? *score + dots[n] : dots[n];
          }
        }
      }
    }
  }

  // The left operand's first 8 rows are the heads' weights, rounded to S. Its other 8 are what
  // that rounding lost. GAIN keeps small weights out of float16's subnormal range.
  template <class S, class C>
  __device__ static void weigh(const Work<S, C>& work) {
    constexpr int VECTORS = COLUMNS / (8 * V), TILES = 2 / sizeof(C);
    constexpr float GAIN = is_same<S, float16> ? 32768 : 1;
    const int line = threadIdx.x % WARP / 4, member = threadIdx.x % 4;
    const float* const own_weights = work.scores + smaller(line, work.heads - 1) * PITCH;
    for (int start = 0; start < work.size; start += COLUMNS) {
      float sums[VECTORS][V][4] = {};
      for (int first = 4 * member; first - 4 * member < work.tokens; first += TILES * TILE) {
        Words<C> values[TILES][VECTORS][4];
        UNROLL for (int n = 0; n < 4 * TILES; ++n)
          UNROLL for (int j = 0; j < VECTORS; ++j)
            values[n / 4][j][n % 4] = work.template read_value<unsigned, WORDS<C>>(
                first + n / 4 * TILE + n % 4, start + (8 * j + line) * V);
        UNROLL for (int tile = 0; tile < TILES; ++tile) {
          const auto weights = load<4>(own_weights + first + tile * TILE);
          unsigned left[4] = {};
          UNROLL for (int n = 0; n < 4; ++n) {
            const S rounded = convert<S>(weights[n] * GAIN);
            const S lost = convert<S>(weights[n] * GAIN - widened(rounded));
            left[n / 2 * 2] |= unsigned(rounded.bits) << n % 2 * 16;
            left[n / 2 * 2 + 1] |= unsigned(lost.bits) << n % 2 * 16;
          }
          UNROLL for (int j = 0; j < VECTORS; ++j)
            UNROLL for (int w = 0; w < V / 2; ++w) {
              unsigned pairs[4];
              UNROLL for (int n = 0; n < 4; ++n) pairs[n] = pair<S, C>(values[tile][j][n], w);
              UNROLL for (int n = 0; n < 2; ++n)
                multiply<S>(sums[j][2 * w + n], left, join(pairs[0], pairs[1], n),
                            join(pairs[2], pairs[3], n));
            }
        }
      }
      UNROLL for (int j = 0; j < VECTORS; ++j)
        UNROLL for (int n = 0; n < 2; ++n) {
          Pack<float, V> pack;
          UNROLL for (int v = 0; v < V; ++v) {
            const float most = sums[j][v][n], rest = sums[j][v][n + 2];
            pack.set(v, (isinf(most) ? most : most + rest) / GAIN);
          }
          const int column = start + (8 * j + 2 * member + n) * V;
          if (line < work.heads) store(work.sums + line * work.size + column, pack);
        }
    }
  }
};
