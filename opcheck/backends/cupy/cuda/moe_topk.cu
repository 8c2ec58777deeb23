// Picks each token's experts by their logits, the greatest first. NaN comes before all numbers,
// and the lower index wins a tie.
#include "functions.cuh"
#include "rows.cuh"

// Scores that will be divided by their sum are shifted by the best logit, so that it is not 0.
template <class T, bool SIGMOID>
struct Scoring {
  const bool is_divided;
  const T shift;

  __device__ Scoring(T best, bool renormalize)
      : is_divided(!SIGMOID || renormalize),
        shift(!SIGMOID ? best : renormalize ? smaller(best, T(0)) : 0) {}

  __device__ T operator()(T x) const {
    return SIGMOID ? exp(smaller(x, T(0)) - shift) / (1 + exp(-fabs(x))) : exp(x - shift);
  }
};

// Integers in the order of the logits. Adding zero clears the sign of a zero.
__device__ inline int32 make_key(float x) {
  const int32 bits = __float_as_uint(x + 0.f);
  return x != x ? 0x7fffffff : bits ^ (bits >> 31 & 0x7fffffff);
}
__device__ inline int64 make_key(double x) {
  constexpr int64 GREATEST = ~0ull >> 1;
  const union { double value; int64 bits; } own{x + 0.0};
  return x != x ? GREATEST : own.bits ^ (own.bits >> 63 & GREATEST);
}

constexpr int GROUP = 8, AT_ONCE = 4;

// One token's logits, with the greatest key that is left in each group of them. A pick reads
// those keys and then one group, which is far less than the whole row.
template <class S>
struct Ranking {
  using T = Wide<S>;
  using Key = decltype(make_key(T()));
  S* const logits;
  Key* const peaks;
  const int groups;

  __device__ Ranking(S* logits, int experts, Key* peaks)
      : logits(logits), peaks(peaks), groups((experts + GROUP - 1) / GROUP) {
    for (int n = experts; n % GROUP; ++n) logits[n] = convert<S>(-infinity<T>());
    for (int n = groups; n % AT_ONCE; ++n) peaks[n] = Max::start<Key>();
    _Pragma("unroll 4") for (int n = 0; n < groups; ++n) {
      const auto x = read(n);
      T peak = x[0];
      UNROLL for (int v = 1; v < GROUP; ++v)
        if constexpr (is_same<T, float>) peak = max_with_nan(peak, x[v]);
        else peak = larger(peak, x[v]);
      peaks[n] = make_key(peak);
    }
  }

  __device__ Pack<S, GROUP> read(int group) const { return load<GROUP>(logits + group * GROUP); }

  // Returns the next expert. `last` is the one before it, and `last_key` its key.
  __device__ int pick(int last, Key& last_key) const {
    Key top = Max::start<Key>();
    int group = 0;
    _Pragma("unroll 4") for (int n = 0; n < groups; n += AT_ONCE) {
      const auto own = load<AT_ONCE>(peaks + n);
      const Key peak = larger(larger(own[0], own[1]), larger(own[2], own[3]));
      if (peak > top) top = peak, group = n;
    }
    const auto own = load<AT_ONCE>(peaks + group);
    group += own[0] == top ? 0 : own[1] == top ? 1 : own[2] == top ? 2 : 3;

    // Equal logits up to this place have been picked already.
    const int taken = top == last_key ? last - group * GROUP : -1;
    const auto x = read(group);
    Key keys[GROUP], next = Max::start<Key>();
    int place = 0;
    UNROLL for (int v = GROUP - 1; v >= 0; --v)
      if (keys[v] = make_key(x[v]); keys[v] == top && v > taken) place = v;
    UNROLL for (int v = 0; v < GROUP; ++v)
      if (keys[v] < top || (v > place && keys[v] == top)) next = larger(next, keys[v]);
    peaks[group] = next, last_key = top;
    return group * GROUP + place;
  }
};

template <class S>
struct Route {
  const S* logits;
  int64 token_step, step, tokens, experts;
  int32* ids;  // dense, as the weights are
  Wide<S>* weights;
  int64 picks, renormalize;
  // In shared memory each token has a record: its logits, and then its groups' peaks.
  int64 tokens_a_block, record_bytes, peaks_offset;
};

// Copies a block's rows into their records, with adjacent lanes on adjacent vectors.
template <int V, class S>
__device__ inline void fetch_rows(const Route<S>& a, int64 first, int tokens, char* records) {
  int lanes = 1;
  while (lanes < WARP && lanes * V < int(a.experts)) lanes *= 2;
  const int log_lanes = __ffs(lanes) - 1, own = threadIdx.x >> log_lanes, gap = blockDim.x >> log_lanes;
  for (int column = (threadIdx.x & (lanes - 1)) * V; column < int(a.experts); column += lanes * V) {
    const S* source = a.logits + (first + own) * a.token_step + column * a.step;
    _Pragma("unroll 8") for (int token = own; token < tokens; token += gap, source += gap * a.token_step) {
      S* const target = (S*)(records + token * int(a.record_bytes)) + column;
      if constexpr (V > 1) copy_async(target, source, true);
      else *target = *source;
    }
  }
  end_copy_group();
  await_copy_groups<0>();
  __syncthreads();
}

// A thread has a token to itself, so no pick waits for other lanes.
template <class S, int V, bool SIGMOID>
KERNEL(THREADS) route_forward(BY_VALUE Route<S> a) {
  using T = Wide<S>;
  using Key = typename Ranking<S>::Key;
  const int64 first = blockIdx.x * a.tokens_a_block;
  const int tokens = smaller(a.tokens_a_block, a.tokens - first), picks = a.picks;
  char* const records = (char*)dynamic_shared();
  T* const all_weights = (T*)(records + tokens * int(a.record_bytes));
  int32* const all_ids = (int32*)(all_weights + tokens * picks);
  fetch_rows<V>(a, first, tokens, records);

  if (threadIdx.x < tokens) {
    char* const record = records + threadIdx.x * int(a.record_bytes);
    const Ranking<S> ranking((S*)record, a.experts, (Key*)(record + a.peaks_offset));
    T* const weights = all_weights + threadIdx.x * picks;
    Key key = 0;
    for (int rank = 0, id = -1; rank < picks; ++rank) {
      all_ids[threadIdx.x * picks + rank] = id = ranking.pick(id, key);
      weights[rank] = widened(ranking.logits[id]);
    }

    const Scoring<T, SIGMOID> score(weights[0], a.renormalize);
    T total = 0;
    for (int rank = 0; rank < picks; ++rank) total += weights[rank] = score(weights[rank]);
    if (!SIGMOID && !a.renormalize) {
      // A long row is summed in float64, which costs one addition for a group.
      double sum = 0;
      for (int group = 0; group < ranking.groups; ++group) {
        const auto x = ranking.read(group);
        T own = 0;
        UNROLL for (int v = 0; v < GROUP; ++v) own += score(x[v]);
        sum += own;
      }
      total = sum;
    }
    if (score.is_divided)
      for (int rank = 0; rank < picks; ++rank) weights[rank] /= total;
  }
  __syncthreads();
  for (int n = threadIdx.x; n < tokens * picks; n += blockDim.x)
    a.ids[first * picks + n] = all_ids[n], a.weights[first * picks + n] = all_weights[n];
}

template <class S>
struct RouteBack {
  Rows<2> rows;  // the logits, and their gradient
  const int32* ids;
  const Wide<S>* upstream;  // dense, as the ids are
  int64 picks, renormalize;
};

template <class S, int V, int HELD, bool SIGMOID>
KERNEL(MOST_LANES) route_backward(BY_VALUE RouteBack<S> a) {
  using T = Wide<S>;
  const Row<2, V, HELD> row(a.rows);
  const auto logits = row.template values<S>(0);
  const int64 first = row.index * a.picks;
  const auto logit = [&](int id) { return widened(*row.template address<S>(0, id)); };
  // visit(id, logit, upstream gradient), for this lane's share of the picks
  const auto each_pick = [&](auto visit) {
    for (int64 n = first + row.lane; row.length && n < first + a.picks; n += row.lanes)
      visit(a.ids[n], logit(a.ids[n]), a.upstream[n]);
  };
  const Scoring<T, SIGMOID> score(row.length ? logit(a.ids[first]) : 0, a.renormalize);

  // mean: what a score takes from all the weights, by way of the total that divides them
  T total = 1, mean = 0;
  if (score.is_divided) {
    total = 0;
    if (a.renormalize) each_pick([&](int, T x, T) { total += score(x); });
    else row.each([&](int i, int64 column) {
      const auto x = logits(i, column);
      UNROLL for (int v = 0; v < V; ++v) total += score(x[v]);
    });
    total = row.sum(total);
    each_pick([&](int, T x, T g) { mean += g * (score(x) / total); });
    mean = row.sum(mean);
  }
  row.each([&](int i, int64 column) {
    const auto x = logits(i, column);
    Pack<S, V> to_logits;
    UNROLL for (int v = 0; v < V; ++v)
      to_logits.set(v, SIGMOID || a.renormalize ? 0 : -mean * (score(x[v]) / total));
    store(row.template address<S>(1, column), to_logits);
  });
  __syncthreads();  // another lane may have written a pick's place
  each_pick([&](int id, T x, T g) {
    const T slope = score(x) / total * (SIGMOID ? sigmoid(-x) : 1);
    *row.template address<S>(1, id) = convert<S>((g - mean) * slope);
  });
}
