// Pooling over three axes. A thread of a backward pass gathers from the windows that hold its
// element, so nothing is added into place.
#include "common.cuh"

struct Span { int64 begin, end; };

// The windows along one axis. With no reach they are adaptive.
struct Axis {
  int64 size, outputs, reach, stride, padding, dilation;
  int64 step;  // of the tensor that is read

  __device__ Span window(int64 o) const {
    if (!reach) return {o * size / outputs, ((o + 1) * size + outputs - 1) / outputs};
    return {o * stride - padding, smaller(o * stride - padding + reach, size + padding)};
  }

  __device__ Span taps(int64 o) const {
    Span span = window(o);
    if (span.begin < 0) span.begin += (dilation - 1 - span.begin) / dilation * dilation;
    return {span.begin, smaller(span.end, size)};
  }

  __device__ Span windows_over(int64 i) const {
    if (!reach) return {i * outputs / size, ((i + 1) * outputs + size - 1) / size};
    const int64 before = i + padding - reach;
    return {before < 0 ? 0 : before / stride + 1, smaller((i + padding) / stride + 1, outputs)};
  }
};

template <class S>
struct Pooling {
  S* target;
  const S* source;
  int64* places;     // of each maximum within its plane; contiguous, as the output's shape
  Layout<6> layout;  // for each element of the target: the members of `Where`
  Axis axes[3];
  int64 counts_padding, divisor;

  __device__ int64 offset(int64 z, int64 y, int64 x) const {
    return z * axes[0].step + y * axes[1].step + x * axes[2].step;
  }
  __device__ int64 input_place(int64 z, int64 y, int64 x) const {
    return (z * axes[1].size + y) * axes[2].size + x;
  }
  __device__ int64 output_place(int64 z, int64 y, int64 x) const {
    return (z * axes[1].outputs + y) * axes[2].outputs + x;
  }
  __device__ Wide<S> divisor_at(int64 z, int64 y, int64 x) const {
    const auto length = [&](const Axis& axis, int64 o) {
      const Span span = counts_padding ? axis.window(o) : axis.taps(o);
      return span.end - span.begin;
    };
    return divisor ? divisor : length(axes[0], z) * length(axes[1], y) * length(axes[2], x);
  }
};

enum Where { TARGET, SOURCE_PLANE, PLACES_PLANE, Z, Y, X };

template <class S, bool MAX>
KERNEL(THREADS) pool_forward(BY_VALUE Pooling<S> a) {
  int64 at[6] = {};
  if (!locate(a.layout, at)) return;
  const Span zs = a.axes[0].taps(at[Z]), ys = a.axes[1].taps(at[Y]), xs = a.axes[2].taps(at[X]);
  Wide<S> result = MAX ? -infinity<Wide<S>>() : 0;
  int64 place = -1;
  for (int64 z = zs.begin; z < zs.end; z += a.axes[0].dilation)
    for (int64 y = ys.begin; y < ys.end; y += a.axes[1].dilation)
      for (int64 x = xs.begin; x < xs.end; x += a.axes[2].dilation) {
        const Wide<S> value = widened(a.source[at[SOURCE_PLANE] + a.offset(z, y, x)]);
        if (!MAX) result += value;
        else if (value > result || value != value || place < 0)
          result = value, place = a.input_place(z, y, x);
      }
  if (MAX) a.places[at[PLACES_PLANE] + a.output_place(at[Z], at[Y], at[X])] = place;
  a.target[at[TARGET]] = convert<S>(MAX ? result : result / a.divisor_at(at[Z], at[Y], at[X]));
}

template <class S, bool MAX>
KERNEL(THREADS) pool_backward(BY_VALUE Pooling<S> a) {
  int64 at[6] = {};
  if (!locate(a.layout, at)) return;
  const Span zs = a.axes[0].windows_over(at[Z]), ys = a.axes[1].windows_over(at[Y]);
  const Span xs = a.axes[2].windows_over(at[X]);
  const int64 own = a.input_place(at[Z], at[Y], at[X]);
  Wide<S> total = 0;
  for (int64 z = zs.begin; z < zs.end; ++z)
    for (int64 y = ys.begin; y < ys.end; ++y)
      for (int64 x = xs.begin; x < xs.end; ++x) {
        if (MAX && a.places[at[PLACES_PLANE] + a.output_place(z, y, x)] != own) continue;
        const Wide<S> g = widened(a.source[at[SOURCE_PLANE] + a.offset(z, y, x)]);
        total += MAX ? g : g / a.divisor_at(z, y, x);
      }
  a.target[at[TARGET]] = convert<S>(total);
}
