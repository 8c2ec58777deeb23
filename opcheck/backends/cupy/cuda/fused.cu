// A fused group with slices, reshapes or sums over broadcast axes. Python generates a struct F with
//   T: the type to compute in,   Outputs: `Types`,   INPUTS, NUMBERS, SCALARS: how many there are,
//   at(part, element, lane, lanes, ...): one lane's share of an element of the output `part`.
#include "formula.cuh"

template <class F>
struct Fused {
  void* data[F::INPUTS + F::Outputs::COUNT];
  // Each output has blocks of its own. Its elements are dense, and `lanes` threads share each.
  struct { int64 blocks, count, lanes; } parts[F::Outputs::COUNT];
  int64 numbers[F::NUMBERS + 1];  // the last ones are spare, since C++ has no empty arrays
  double scalars[F::SCALARS + 1];
};

template <class T, class... Ss>
__device__ inline void store_part(Types<Ss...>*, int part, void* data, int64 element, T value) {
  int n = 0;
  ((n++ == part ? void(((Ss*)data)[element] = convert<Ss>(value)) : void()), ...);
}

template <class F>
KERNEL(THREADS) fused(BY_VALUE Fused<F> a) {
  int part = 0;
  int64 block = blockIdx.x;
  while (block >= a.parts[part].blocks) block -= a.parts[part++].blocks;
  const int lanes = a.parts[part].lanes, lane = threadIdx.x % lanes;
  const int64 element = block * (THREADS / lanes) + threadIdx.x / lanes;
  const bool exists = element < a.parts[part].count;
  typename F::T total = 0;
  if (exists) total = F::at(part, element, lane, lanes, a.data, a.numbers, a.scalars);
  if (lanes > 1) total = across_lanes<Sum>(total, lanes);
  if (exists && lane == 0)
    store_part((typename F::Outputs*)nullptr, part, a.data[F::INPUTS + part], element, total);
}
