// Reading by index, and adding by index without atomics: sort the indices, then sum each run.
#include "common.cuh"

struct Count { int64 *target, count; };

KERNEL(THREADS) count_up(BY_VALUE Count a) {
  if (thread_index() < a.count) a.target[thread_index()] = thread_index();
}

template <class S>
struct Gather {
  S* target;
  const S* source;
  const int64* index;
  Layout<3> layout;  // of those three, without the source's indexed axis
  int64 size, step;  // of that axis
};

template <class S>
KERNEL(THREADS) gather(BY_VALUE Gather<S> a) {
  int64 at[3] = {};
  if (locate(a.layout, at))
    a.target[at[0]] = a.source[at[1] + checked(a.index[at[2]], a.size) * a.step];
}

// How many of the sorted keys are below the value.
__device__ inline int64 rank_in(const int64* keys, int64 count, int64 value) {
  int64 low = 0;
  while (low < count) {
    const int64 middle = (low + count) / 2;
    if (keys[middle] < value) low = middle + 1;
    else count = middle;
  }
  return low;
}

struct Ranks {
  int64* target;
  const int64 *keys, *values;
  int64 key_count, value_count;
};

KERNEL(THREADS) ranks(BY_VALUE Ranks a) {
  const int64 i = thread_index();
  if (i < a.value_count) a.target[i] = rank_in(a.keys, a.key_count, a.values[i]);
}

// One pass of a stable merge sort. `order` says where each key was at first.
struct Sort {
  int64 *sorted_keys, *sorted_order;
  const int64 *keys, *order;
  int64 count, run;
};

// The first pass sorts each run by counting, and checks that the keys are below the limit.
struct FirstSort { Sort sort; int64 limit; };

KERNEL(THREADS) sort_runs(BY_VALUE FirstSort first) {
  const Sort& a = first.sort;
  const int64 i = thread_index(), begin = i / a.run * a.run;
  if (i >= a.count) return;
  const int64 key = checked(a.keys[i], first.limit), end = smaller(begin + a.run, a.count);
  int64 place = begin;
  for (int64 j = begin; j < end; ++j) place += a.keys[j] < key + (j < i);
  a.sorted_keys[place] = key, a.sorted_order[place] = i;
}

KERNEL(THREADS) merge_runs(BY_VALUE Sort a) {
  const int64 i = thread_index(), run = i / a.run;
  if (i >= a.count) return;
  const int64 other = smaller((run ^ 1) * a.run, a.count), is_second = run % 2;
  const int64 ahead =
      rank_in(a.keys + other, smaller(a.run, a.count - other), a.keys[i] + is_second);
  const int64 place = i - is_second * a.run + ahead;
  a.sorted_keys[place] = a.keys[i], a.sorted_order[place] = a.order[i];
}

// Segment s takes the source's slices picks[starts[s]] up to picks[starts[s + 1] - 1].
template <class S, class R>
struct Segments {
  R* target;
  const S* source;
  const int64 *starts, *picks;
  const S* weights;  // one for each pick, or null
  Layout<3> layout;  // the target, the source without its picked axis, and the segment
  int64 size, step;  // of that axis
  int64 pick_count, skipped;

  template <class Visit>
  __device__ void each(const int64 (&at)[3], Visit visit) const {
    const int64 end = checked(starts[at[2] + 1], pick_count + 1);
    for (int64 j = checked(starts[at[2]], end + 1); j < end; ++j)
      if (picks[j] != skipped) visit(j, widened(source[at[1] + checked(picks[j], size) * step]));
  }
};

template <class S, class R>
KERNEL(THREADS) segment_sums(BY_VALUE Segments<S, R> a) {
  int64 at[3] = {};
  if (!locate(a.layout, at)) return;
  // Sums in two levels, since the rounding errors of one long run of equal terms would all agree.
  Wide<S> total = 0, recent = 0;
  a.each(at, [&](int64 j, Wide<S> x) {
    recent += a.weights ? widened(a.weights[j]) * x : x;
    if (j % 32 == 0) total += recent, recent = 0;
  });
  a.target[at[0]] = convert<R>(total + recent);
}

// The number of the pick with the greatest value, or -1 if the segment has none.
template <class S>
KERNEL(THREADS) segment_peaks(BY_VALUE Segments<S, int64> a) {
  int64 at[3] = {}, best = -1;
  if (!locate(a.layout, at)) return;
  Wide<S> peak = 0;
  a.each(at, [&](int64 j, Wide<S> x) {
    if (best < 0 || x > peak || x != x) peak = x, best = j;
  });
  a.target[at[0]] = best;
}
