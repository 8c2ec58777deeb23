// Connectionist temporal classification. A sample's states are its labels, with a blank before,
// between and after them.
//
// The forward pass keeps, for each state and frame, the share of its probability that came from
// each of the three states before it. The backward pass hands the paths back by those shares, so
// it needs no logarithm, and no difference of two large ones.
#include "common.cuh"

template <class S>
struct Ctc {
  using T = Wide<S>;
  const S* log_probs;
  int64 frame_step, sample_step, class_step;
  const int64 *labels, *first_labels, *frame_counts, *label_counts;
  int64 frames, samples, classes, states, blank;  // states: of the longest sample
  T* losses;
  T* shares;  // by sample, frame, way in and state, or null. One more frame holds the ways out.

  __device__ int64 label(int64 sample, int state) const {
    return state % 2 ? checked(labels[first_labels[sample] + state / 2], classes) : blank;
  }
  __device__ T* shares_at(int64 sample, int64 frame) const {
    return shares + (sample * (frames + 1) + frame) * 3 * states;
  }
};

// Returns log(exp(a) + exp(b) + exp(c)), and replaces each term by its share of the sum.
template <class T>
__device__ inline T log_add(T (&terms)[3]) {
  T peak = larger(terms[0], larger(terms[1], terms[2])), total = 0;
  if (peak == -infinity<T>()) peak = 0;
  UNROLL for (T& term : terms) total += term = exp(term - peak);
  const T scale = total == 0 ? T(0) : 1 / total;
  UNROLL for (T& term : terms) term *= scale;
  return peak + log(total);
}

// A block for each sample. Shared memory holds two frames, and then each state's label.
template <class S>
KERNEL(1024) ctc_forward(BY_VALUE Ctc<S> a) {
  using T = Wide<S>;
  const T never = -infinity<T>();
  const int64 sample = blockIdx.x, frames = a.frame_counts[sample];
  const int states = 2 * a.label_counts[sample] + 1;
  T *before = (T*)dynamic_shared(), *now = before + states;
  int* const labels = (int*)(now + states);
  for (int s = threadIdx.x; s < states; s += blockDim.x)
    labels[s] = a.label(sample, s), before[s] = s ? never : 0;
  __syncthreads();

  for (int64 t = 0; t < frames; ++t) {
    const S* const frame = a.log_probs + t * a.frame_step + sample * a.sample_step;
    for (int s = threadIdx.x; s < states; s += blockDim.x) {
      const T emitted = widened(frame[labels[s] * a.class_step]);
      const bool may_skip = s > 1 && labels[s] != labels[s - 2];
      T ways[3] = {before[s], s ? before[s - 1] : never, may_skip ? before[s - 2] : never};
      now[s] = log_add(ways) + emitted;
      if (a.shares)
        UNROLL for (int w = 0; w < 3; ++w) a.shares_at(sample, t)[w * a.states + s] = ways[w];
    }
    __syncthreads();
    T* const free = before;
    before = now, now = free;
  }

  if (threadIdx.x) return;
  T ways[3] = {before[states - 1], states > 1 ? before[states - 2] : never, never};
  a.losses[sample] = -log_add(ways);
  if (a.shares) UNROLL for (int w = 0; w < 2; ++w) a.shares_at(sample, frames)[w] = ways[w];
}

template <class S>
struct CtcGradient {
  Ctc<S> ctc;
  Wide<S>* visits;  // by sample, frame and state: the share of all paths that pass there
  // By sample and state: the next state with that label, or the count. Negated but for the first.
  int* repeats;
  const Wide<S>* upstream;
  S* gradient;  // contiguous and zero
};

template <class S>
KERNEL(1024) ctc_visits(BY_VALUE CtcGradient<S> g) {
  using T = Wide<S>;
  const Ctc<S>& a = g.ctc;
  const int64 sample = blockIdx.x, frames = a.frame_counts[sample];
  const int states = 2 * a.label_counts[sample] + 1;
  T *later = (T*)dynamic_shared(), *now = later + states;
  int* const labels = (int*)(now + states);
  for (int s = threadIdx.x; s < states; s += blockDim.x) {
    labels[s] = a.label(sample, s);
    now[s] = s + 2 < states ? 0 : a.shares_at(sample, frames)[states - 1 - s];
  }
  __syncthreads();

  for (int s = 2 * threadIdx.x + 1; s < states; s += 2 * blockDim.x) {
    int previous = s - 2, next = s + 2;
    while (previous > 0 && labels[previous] != labels[s]) previous -= 2;
    while (next < states && labels[next] != labels[s]) next += 2;
    g.repeats[sample * a.states + s] = previous > 0 ? -next : next;
  }

  for (int64 t = frames - 1; t >= 0; --t) {
    const T* const shares = a.shares_at(sample, t + 1);
    for (int s = threadIdx.x; s < states; s += blockDim.x) {
      if (t + 1 < frames) {
        T total = 0;
        UNROLL for (int w = 0; w < 3; ++w)
          if (s + w < states) total += later[s + w] * shares[w * a.states + s + w];
        now[s] = total;
      }
      g.visits[(sample * a.frames + t) * a.states + s] = now[s];
    }
    __syncthreads();
    T* const free = later;
    later = now, now = free;
  }
}

// A warp for each frame of each sample. The first state with a label sums all that have it.
template <class S>
KERNEL(THREADS) ctc_gradient(BY_VALUE CtcGradient<S> g) {
  using T = Wide<S>;
  const Ctc<S>& a = g.ctc;
  const int64 row = thread_index() / WARP, sample = row / a.frames, t = row % a.frames;
  if (sample >= a.samples || t >= a.frame_counts[sample]) return;
  const int lane = threadIdx.x % WARP, states = 2 * a.label_counts[sample] + 1;
  const T* const visits = g.visits + row * a.states;
  const int* const repeats = g.repeats + sample * a.states;
  S* const gradient = g.gradient + (t * a.samples + sample) * a.classes;

  T blanks = 0;
  for (int s = 2 * lane; s < states; s += 2 * WARP) blanks += visits[s];
  for (int s = 2 * lane + 1; s < states; s += 2 * WARP) {
    if (repeats[s] < 0) continue;
    T total = 0;
    for (int same = s; same < states; same = larger(repeats[same], -repeats[same]))
      total += visits[same];
    const int64 label = a.label(sample, s);
    if (label == a.blank) blanks += total;
    else gradient[label] = convert<S>(-total * g.upstream[sample]);
  }
  blanks = across_lanes<Sum>(blanks, WARP);
  if (lane == 0) gradient[a.blank] = convert<S>(-blanks * g.upstream[sample]);
}
