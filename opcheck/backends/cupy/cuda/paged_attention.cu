// Attention of one query to a paged cache. Sequences are cut into parts of PART tokens, whatever
// the batch, and a second kernel merges the parts in order. C is the cache's type.
#include "paged.cuh"

// So many blocks fit a multiprocessor, whose loads are then enough to keep the memory busy.
constexpr int MOST_WARPS = 4, LEAST_BLOCKS = 4;

template <class C>
struct Cache {
  const C* data;
  int64 page_step, token_step, head_step, step;
};

// What the parts leave for the merge, by sequence, part and head.
template <class T>
struct Parts {
  T *sums, *peaks, *totals;
  const int32* lengths;
  int64 length_step, capacity, window, count, heads, size;

  __device__ int length(int64 sequence) const {
    return checked(lengths[sequence * length_step], capacity + 1);
  }
  __device__ int first_seen(int length) const { return length - smaller<int64>(length, window); }
  __device__ int64 row(int64 sequence, int part, int head) const {
    return (sequence * count + part) * heads + head;
  }
};

template <class S, class C>
struct Attend {
  Parts<Wide<S>> parts;
  const S* query;
  int64 query_steps[3];
  Cache<C> keys, values;
  const int32* tables;
  int64 table_steps[2], pages, page_size, group;  // group: the query heads of one key head
  int64 blocks_a_part;
  const Wide<S>*slopes, *key_scale;  // contiguous, or null
  double scale, softcap;
};

// Turns one head's products into weights. distance: of the part's first token from the query.
template <class S, class C, class T>
__device__ inline void exponentiate(const Attend<S, C>& a, T* scores, int tokens, int distance,
                                    int head, int64 row) {
  const int lane = threadIdx.x % WARP;
  const T scale = T(a.scale) * (a.key_scale ? *a.key_scale : 1), cap = a.softcap;
  T own[PART / WARP], peak = -infinity<T>(), total = 0;
  const auto each = [&](auto visit) {
    UNROLL for (int n = 0; n < PART / WARP; ++n) visit(own[n], n * WARP + lane);
  };
  each([&](T& x, int token) { x = token < tokens ? scores[token] * scale : 0; });
  if (cap) each([&](T& x, int) { x = cap * tanh(x / cap); });
  if (a.slopes) each([&](T& x, int token) { x -= a.slopes[head] * (distance - token); });
  each([&](T& x, int token) { x = token < tokens ? x : -infinity<T>(), peak = fmax(peak, x); });
  peak = across_lanes<Max>(peak, WARP);
  const T shift = peak == -infinity<T>() ? 0 : peak;
  each([&](T x, int token) { total += scores[token] = exp(x - shift); });
  total = across_lanes<Sum>(total, WARP);
  if (lane == 0) a.parts.peaks[row] = peak, a.parts.totals[row] = total;
}

// A block has one part, and each of its warps up to Math::HEADS query heads.
template <class S, class C, class Math>
__global__ void __launch_bounds__(MOST_WARPS * WARP, LEAST_BLOCKS)
attend_to_part(BY_VALUE Attend<S, C> a) {
  using T = Wide<S>;
  const unsigned number = blockIdx.x / unsigned(a.blocks_a_part), count = a.parts.count;
  const int sequence = number / count, part = number % count, length = a.parts.length(sequence);
  const int first = a.parts.first_seen(length) + part * PART, tokens = smaller(length - first, PART);
  if (tokens <= 0) return;

  __shared__ int64 key_offsets[PART], value_offsets[PART];
  for (int n = threadIdx.x; n < tokens; n += blockDim.x) {
    const unsigned token = first + n, page_size = a.page_size, place = token % page_size;
    const int64 entry = sequence * a.table_steps[0] + token / page_size * a.table_steps[1];
    const int64 page = checked(a.tables[entry], a.pages);
    key_offsets[n] = page * a.keys.page_step + place * a.keys.token_step;
    value_offsets[n] = page * a.values.page_step + place * a.values.token_step;
  }
  __syncthreads();

  const int warp = threadIdx.x / WARP, group = a.group;
  const int task = blockIdx.x % unsigned(a.blocks_a_part) * (blockDim.x / WARP) + warp;
  const int tasks_a_group = (group + Math::HEADS - 1) / Math::HEADS, key_head = task / tasks_a_group;
  const int member = task % tasks_a_group * Math::HEADS, head = key_head * group + member;
  const int64 row = a.parts.row(sequence, part, head);
  const Work<S, C> work{
      a.query + sequence * a.query_steps[0] + head * a.query_steps[1], a.query_steps[1], a.query_steps[2],
      a.keys.data + key_head * a.keys.head_step, a.values.data + key_head * a.values.head_step,
      a.keys.step, a.values.step, key_offsets, value_offsets,
      (T*)dynamic_shared() + warp * smaller(group, +Math::HEADS) * PITCH, a.parts.sums + row * a.parts.size,
      smaller(group - member, +Math::HEADS), tokens, int(a.parts.size)};

  Math::score(work);
  __syncthreads();
  for (int h = 0; h < work.heads; ++h)
    exponentiate(a, work.scores + h * PITCH, tokens, length - 1 - first, head + h, row + h);
  __syncthreads();
  Math::weigh(work);
}

template <class S>
struct Merge {
  Parts<Wide<S>> parts;
  S* output;
  Wide<S>* logsumexp;
  const Wide<S>*sinks, *value_scale;  // contiguous, or null
  int64 rows;
};

// A warp has one head of one sequence.
template <class S, int V>
KERNEL(THREADS) merge_parts(BY_VALUE Merge<S> a) {
  using T = Wide<S>;
  const int64 row = thread_index() / WARP;
  if (row >= a.rows) return;
  const int64 sequence = row / a.parts.heads;
  const int head = row % a.parts.heads, lane = threadIdx.x % WARP, length = a.parts.length(sequence);
  const int parts = (length - a.parts.first_seen(length) + PART - 1) / PART;
  const auto at = [&](int part) { return a.parts.row(sequence, part, head); };

  const T sink = a.sinks ? a.sinks[head] : -infinity<T>();
  T peak = sink, total = 0;
  for (int part = lane; part < parts; part += WARP) peak = fmax(peak, a.parts.peaks[at(part)]);
  peak = across_lanes<Max>(peak, WARP);
  if (peak == -infinity<T>()) peak = 0;
  const auto share = [&](int part) { return exp(a.parts.peaks[at(part)] - peak); };
  for (int part = lane; part < parts; part += WARP) total += share(part) * a.parts.totals[at(part)];
  total = across_lanes<Sum>(total, WARP) + exp(sink - peak);
  if (lane == 0) a.logsumexp[row] = peak + log(total);

  const T scale = total == 0 ? 0 : (a.value_scale ? *a.value_scale : 1) / total;
  for (int column = lane * V; column < a.parts.size; column += WARP * V) {
    T sums[V] = {};
    _Pragma("unroll 4") for (int part = 0; part < parts; ++part) {
      const auto own = load<V>(a.parts.sums + at(part) * a.parts.size + column);
      UNROLL for (int v = 0; v < V; ++v) sums[v] += share(part) * own[v];
    }
    Pack<S, V> y;
    UNROLL for (int v = 0; v < V; ++v) y.set(v, sums[v] * scale);
    store(a.output + row * a.parts.size + column, y);
  }
}
