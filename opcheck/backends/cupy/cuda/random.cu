// Random masks from Philox 4x32-10 (Salmon et al., 2011). The generator's state lives on the
// device and only kernels move it, so each replay of a captured graph draws a new mask.
#include "common.cuh"

struct Generator { uint64 seed, draws; };

__device__ inline void philox(unsigned (&x)[4], uint64 seed) {
  unsigned low_key = seed, high_key = seed >> 32;
  UNROLL for (int round = 0; round < 10; ++round) {
    const uint64 first = 0xD2511F53ull * x[0], second = 0xCD9E8D57ull * x[2];
    x[0] = unsigned(second >> 32) ^ x[1] ^ low_key, x[1] = second;
    x[2] = unsigned(first >> 32) ^ x[3] ^ high_key, x[3] = first;
    low_key += 0x9E3779B9, high_key += 0xBB67AE85;
  }
}

struct Mask {
  bool* kept;
  const Generator* generator;
  int64 count, threshold;  // an element is dropped if its 32 bits are below that
};

KERNEL(THREADS) draw_mask(BY_VALUE Mask a) {
  const uint64 thread = thread_index(), draw = a.generator->draws;
  unsigned bits[4] = {unsigned(thread), unsigned(thread >> 32),
                      unsigned(draw), unsigned(draw >> 32)};
  philox(bits, a.generator->seed);
  UNROLL for (int n = 0; n < 4; ++n)
    if (4 * thread + n < a.count) a.kept[4 * thread + n] = bits[n] >= a.threshold;
}
