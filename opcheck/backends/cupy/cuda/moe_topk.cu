// Picks each token's experts by their logits, the greatest first. NaN comes before all numbers,
// and the lower index wins a tie.
#include "functions.cuh"
#include "rows.cuh"

struct Min {
  template <class T> __device__ static T of(T a, T b) { return a < b ? a : b; }
};

template <int N, class S>
struct Routing {
  Rows<N> rows;      // the logits, and in the backward pass their gradient
  int32* ids;        // dense, by row and rank
  Wide<S>* weights;  // likewise. In the backward pass, their gradient
  int64 picks, renormalize;
};

// Picks by keys of 32 bits: a logit's leading bits, and then its column. That costs one instruction
// for each logit and pick. Returns false if the bits that were left out might change the order.
template <class S, int V, int HELD, class Logits, class Take>
__device__ inline bool pick_by_keys(const Row<1, V, HELD>& row, const Logits& logits, int picks,
                                    Take take) {
  constexpr bool IS_EXACT = sizeof(S) == 2;
  const unsigned columns = row.lanes * V * HELD - 1;
  unsigned keys[HELD * V];
  UNROLL for (int n = 0; n < HELD * V; ++n) keys[n] = ~0u;
  row.each([&](int i, int column) {
    UNROLL for (int v = 0; v < V; ++v) {
      // Adding zero clears the sign of a zero, and on a GPU that of a NaN.
      const unsigned bits = __float_as_uint(float(logits.held[i][v]) + 0.f);
      const unsigned descending = bits ^ (~(int(bits) >> 31) & 0x7fffffff);
      keys[i * V + v] = (descending & ~columns) | (column + v);
    }
  });

  unsigned last = ~0u;
  bool is_doubtful = false;
  for (int rank = 0; rank < picks + !IS_EXACT; ++rank) {
    // Keys up to the last pick's wrap round, and so become the greatest.
    unsigned gaps[2] = {~0u, ~0u};
    UNROLL for (int n = 0; n < HELD * V; ++n) gaps[n % 2] = Min::of(gaps[n % 2], keys[n] + ~last);
    unsigned gap = Min::of(gaps[0], gaps[1]);
    UNROLL for (int step = 1; step < WARP; step *= 2)  // unlike `across_lanes`, with no branch
      gap = Min::of(gap, __shfl_xor_sync(WHOLE_WARP, gap, step & (row.lanes - 1)));
    const unsigned key = last + 1 + gap;
    is_doubtful |= (key ^ last) <= columns;
    last = key;
    if (rank < picks) take(rank, key & columns);
  }
  return IS_EXACT || !across_lanes<Sum>(int(is_doubtful && row.length), WARP);
}

template <class T, int V, int HELD, class Logits, class Take>
__device__ inline void pick_by_values(const Row<1, V, HELD>& row, const Logits& logits, int picks,
                                      Take take) {
  const auto is_tie = [](T x, T y) { return (x == y) | (x != x & y != y); };
  T last = __uint_as_float(0x7fffffff);
  int last_id = -1;
  const auto each = [&](auto visit) {
    row.each([&](int i, int column) {
      const auto x = logits(i, column);
      UNROLL for (int v = 0; v < V; ++v)
        visit(x[v], column + v,
              is_tie(x[v], last) ? column + v > last_id : (x[v] < last) | (last != last));
    });
  };
  for (int rank = 0; rank < picks; ++rank) {
    T best = -infinity<T>();
    each([&](T x, int, bool is_left) { best = is_left & (x > best | x != x) ? x : best; });
    best = across_lanes<Max>(best, row.lanes);
    int id = row.length;
    each([&](T x, int column, bool is_left) {
      id = is_left & is_tie(x, best) ? Min::of(id, column) : id;
    });
    last = best, last_id = across_lanes<Min>(id, row.lanes);
    take(rank, last_id);
  }
}

// A row's weights. Scores that are divided by their sum are shifted first, so that it is not 0.
template <class S, int N, int V, int HELD, bool SIGMOID>
struct Weights {
  using T = Wide<S>;
  const Row<N, V, HELD>& row;
  const int32* const ids;
  const int picks;
  T shift = 0, total = 1;

  template <class Logits>
  __device__ Weights(const Routing<N, S>& a, const Row<N, V, HELD>& row, const Logits& logits, int best)
      : row(row), ids(a.ids + row.index * a.picks), picks(row.length ? a.picks : 0) {
    if (SIGMOID && !a.renormalize) return;
    if (row.length) shift = SIGMOID ? smaller(logit(best), T(0)) : logit(best);
    total = 0;
    if (a.renormalize) each_pick([&](int, int id) { total += score(logit(id)); });
    else row.each([&](int i, int64 column) {
      const auto x = logits(i, column);
      UNROLL for (int v = 0; v < V; ++v) total += score(x[v]);
    });
    total = row.sum(total);
  }

  // visit(rank, id), for this lane's share of the picks
  template <class Visit>
  __device__ void each_pick(Visit visit) const {
    for (int rank = row.lane; rank < picks; rank += row.lanes) visit(rank, ids[rank]);
  }
  __device__ T logit(int id) const { return widened(*row.template address<S>(0, id)); }
  __device__ T score(T x) const {
    return SIGMOID ? exp(smaller(x, T(0)) - shift) / (1 + exp(-fabs(x))) : exp(x - shift);
  }
  __device__ T of(T x) const { return score(x) / total; }
};

template <class S, int V, int HELD, bool SIGMOID>
KERNEL(MOST_LANES) route_forward(BY_VALUE Routing<1, S> a) {
  const Row<1, V, HELD> row(a.rows);
  const auto logits = row.template values<S>(0);
  int32* const ids = a.ids + row.index * a.picks;
  int best = 0, own_rank;
  const auto take = [&](int rank, int id) {
    if (rank == 0) best = id, own_rank = row.length ? row.lane : -1;
    if (rank == own_rank) ids[rank] = id, own_rank += row.lanes;
  };
  bool is_done = false;
  if constexpr (HELD) is_done = row.lanes <= WARP && pick_by_keys<S>(row, logits, a.picks, take);
  if (!is_done) pick_by_values<Wide<S>>(row, logits, a.picks, take);

  const Weights<S, 1, V, HELD, SIGMOID> weights(a, row, logits, best);
  weights.each_pick([&](int rank, int id) {
    a.weights[row.index * a.picks + rank] = weights.of(weights.logit(id));
  });
}

template <class S, int V, int HELD, bool SIGMOID>
KERNEL(MOST_LANES) route_backward(BY_VALUE Routing<2, S> a) {
  using T = Wide<S>;
  const Row<2, V, HELD> row(a.rows);
  const auto logits = row.template values<S>(0);
  const int64 first = row.index * a.picks;
  const Weights<S, 2, V, HELD, SIGMOID> weights(a, row, logits, row.length ? a.ids[first] : 0);

  // What a score takes from all the weights, by way of the sum that divides them.
  T mean = 0;
  if (!SIGMOID || a.renormalize) {
    weights.each_pick([&](int rank, int id) {
      mean += a.weights[first + rank] * weights.of(weights.logit(id));
    });
    mean = row.sum(mean);
  }
  row.each([&](int i, int64 column) {
    const auto x = logits(i, column);
    Pack<S, V> to_logits;
    UNROLL for (int v = 0; v < V; ++v)
      to_logits.set(v, SIGMOID || a.renormalize ? 0 : -mean * weights.of(x[v]));
    store(row.template address<S>(1, column), to_logits);
  });
  __syncthreads();  // another lane may have written a pick's place
  weights.each_pick([&](int rank, int id) {
    const T x = weights.logit(id), slope = weights.of(x) * (SIGMOID ? sigmoid(-x) : 1);
    *row.template address<S>(1, id) = convert<S>((a.weights[first + rank] - mean) * slope);
  });
}
