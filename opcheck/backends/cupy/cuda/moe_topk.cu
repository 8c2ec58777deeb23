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
    if (!SIGMOID) return exp(x - shift);
    return exp(smaller(x, T(0)) - shift) * quick_reciprocal(1 + exp(-fabs(x)));
  }
};

__device__ inline double max_with_nan(double a, double b) { return larger(a, b); }

// Vectors are read as words, which the compiler may otherwise take to be apart from their elements.
__device__ inline void keep_order() { asm volatile("" : : : "memory"); }

constexpr int GROUP = 8, AT_ONCE = 4;

// One token's logits, with the greatest that is left in each group of them. A pick reads those
// peaks and then one group, which is far less than the whole row. It leaves -inf behind.
template <class S>
struct Ranking {
  using T = Wide<S>;
  S* const logits;
  T* const peaks;
  const int groups;
  int last_masked = -1;

  __device__ Ranking(S* logits, int experts, T* peaks)
      : logits(logits), peaks(peaks), groups((experts + GROUP - 1) / GROUP) {
    _Pragma("unroll 1") for (int n = experts; n % GROUP; ++n) logits[n] = convert<S>(-infinity<T>());
    keep_order();
    for (int first = 0; first < groups; first += AT_ONCE) {
      // All reads come before the write, so that they wait together.
      Pack<T, AT_ONCE> own;
      UNROLL for (int n = 0; n < AT_ONCE; ++n) {
        const T peak = find_peak(read(smaller(first + n, groups - 1)));
        own.set(n, first + n < groups ? peak : -infinity<T>());
      }
      store(peaks + first, own);
    }
  }

  __device__ Pack<S, GROUP> read(int group) const { return load<GROUP>(logits + group * GROUP); }

  template <class E, int V>
  __device__ static T find_peak(const Pack<E, V>& x) {
    T peak = x[0];
    UNROLL for (int v = 1; v < V; ++v) peak = max_with_nan(peak, x[v]);
    return peak;
  }

  template <class E, int V>
  __device__ static int find_place(const Pack<E, V>& x, T peak) {
    int place = V - 1;
    UNROLL for (int v = V - 2; v >= 0; --v) place = (x[v] == peak) | (x[v] != x[v]) ? v : place;
    return place;
  }

  // Sets ids[rank], and returns that expert's logit.
  __device__ T pick(int32* ids, int rank) {
    T top = -infinity<T>();
    int group = 0;
    _Pragma("unroll 4") for (int n = 0; n < groups; n += AT_ONCE) {
      const T peak = find_peak(load<AT_ONCE>(peaks + n));
      group = !(peak <= top) & (top == top) ? n : group;
      top = max_with_nan(top, peak);
    }
    if (top == -infinity<T>()) return ids[rank] = find_masked(ids, rank), top;

    group += find_place(load<AT_ONCE>(peaks + group), top);
    const auto x = read(group);
    const int place = find_place(x, top), id = group * GROUP + place;
    Pack<T, GROUP> rest;
    UNROLL for (int v = 0; v < GROUP; ++v) rest.set(v, v == place ? -infinity<T>() : x[v]);
    logits[id] = convert<S>(-infinity<T>()), peaks[group] = find_peak(rest);
    keep_order();
    return ids[rank] = id, top;
  }

  // Once only -inf is left, a masked expert looks like one that has been picked.
  __device__ int find_masked(const int32* ids, int count) {
    for (bool is_picked = true; is_picked;) {
      is_picked = false, ++last_masked;
      _Pragma("unroll 1") for (int n = 0; n < count; ++n) is_picked |= ids[n] == last_masked;
    }
    return last_masked;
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
  const int64 first = blockIdx.x * a.tokens_a_block;
  const int tokens = smaller(a.tokens_a_block, a.tokens - first), picks = a.picks;
  char* const records = (char*)dynamic_shared();
  T* const all_weights = (T*)(records + tokens * int(a.record_bytes));
  int32* const all_ids = (int32*)(all_weights + tokens * picks);
  fetch_rows<V>(a, first, tokens, records);

  if (threadIdx.x < tokens) {
    char* const record = records + threadIdx.x * int(a.record_bytes);
    Ranking<S> ranking((S*)record, a.experts, (T*)(record + a.peaks_offset));
    T* const weights = all_weights + threadIdx.x * picks;
    for (int rank = 0; rank < picks; ++rank)
      weights[rank] = ranking.pick(all_ids + threadIdx.x * picks, rank);

    const Scoring<T, SIGMOID> score(weights[0], a.renormalize);
    double total = 0;  // one thread adds them all, in turn
    for (int rank = 0; rank < picks; ++rank) total += weights[rank] = score(weights[rank]);
    for (int group = 0; !SIGMOID && !a.renormalize && group < ranking.groups; ++group) {
      const auto rest = ranking.read(group);
      T sum = 0;
      UNROLL for (int v = 0; v < GROUP; ++v) sum += score(rest[v]);
      total += sum;
    }
    const double factor = score.is_divided ? 1 / total : 1;
    for (int rank = 0; rank < picks; ++rank) weights[rank] *= factor;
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
