// Rotary position embedding. A block works out a few tokens' angles, which all their heads share.
#include "common.cuh"

template <class S>
struct Heads {
  S* output;  // dense
  const S* input;
  int64 count, token_step, head_step, step;
};

template <class S, class I>
struct Rotary {
  Heads<S> query, key;
  const I* positions;
  int64 position_step, tokens, tokens_a_block, size, pairs;
  double theta, scale;
  double direction;  // -1 turns back, which gives the gradient
};

// A thread turns two vectors at a time. The columns past the rotary width are copied.
template <class S, class I, int V, bool INTERLEAVE>
KERNEL(THREADS) rotate(BY_VALUE Rotary<S, I> a) {
  using T = Wide<S>;
  const int64 first = blockIdx.x * a.tokens_a_block;
  const unsigned tokens = smaller(a.tokens_a_block, a.tokens - first), pairs = a.pairs;
  T *const cosines = (T*)dynamic_shared(), *const sines = cosines + tokens * pairs;

  // At position 2**20, an angle in float32 would be off by up to 1/16.
  for (unsigned i = threadIdx.x; i < tokens * pairs; i += THREADS) {
    const double position = a.positions[(first + i / pairs) * a.position_step] / a.scale;
    const double angle = position * pow(a.theta, -double(i % pairs) / pairs);
    cosines[i] = cos(angle), sines[i] = a.direction * sin(angle);
  }
  __syncthreads();

  const unsigned heads = a.query.count + a.key.count, units = unsigned(a.size - pairs) / V;
  for (unsigned i = threadIdx.x; i < tokens * heads * units; i += THREADS) {
    const unsigned row = i / units, token = row / heads, column = i % units * V;
    const bool is_key = row % heads >= a.query.count;
    const Heads<S>& own = is_key ? a.key : a.query;
    const unsigned head = row % heads - (is_key ? a.query.count : 0);
    const S* const input = own.input + (first + token) * own.token_step + head * own.head_step;
    S* const output = own.output + ((first + token) * own.count + head) * a.size;
    const auto read = [&](int at) { return load<V>(input + (V > 1 ? at : at * own.step)); };
    if (column >= pairs) {
      store(output + pairs + column, read(pairs + column));
      continue;
    }

    const bool are_adjacent = INTERLEAVE && V == 1;
    const unsigned near = are_adjacent ? 2 * column : column, far = near + (are_adjacent ? 1 : pairs);
    const Pack<S, V> x[2] = {read(near), read(far)};
    Pack<S, V> y[2];
    UNROLL for (int n = 0; n < V; ++n) {
      // A pair's places among the 2 V elements, and its number in the head.
      const int p = INTERLEAVE ? 2 * n : n, q = INTERLEAVE ? p + 1 : p + V;
      const unsigned pair = INTERLEAVE ? (p < V ? near : far) / 2 + p % V / 2 : near + n;
      const T c = cosines[token * pairs + pair], s = sines[token * pairs + pair];
      const T real = x[p / V][p % V], imaginary = x[q / V][q % V];
      y[p / V].set(p % V, real * c - imaginary * s);
      y[q / V].set(q % V, imaginary * c + real * s);
    }
    store(output + near, y[0]);
    store(output + far, y[1]);
  }
}
