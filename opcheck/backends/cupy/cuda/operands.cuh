// How a product's operands get from global memory into its tiles.
#pragma once
#include "tiles.cuh"

// Where an element lies: in memory, and as a point whose coordinates are bit fields of one number.
// Both are sums of a part for its line and a part for its depth. The part of a depth past the end
// has a point far below zero.
struct alignas(16) Place { int64 offset, point; };
constexpr int64 PAST_THE_END = -(1ll << 60);

// Each field holds its coordinate plus a guard bit, which is therefore set unless the coordinate
// is negative. The highest field is the one that PAST_THE_END makes negative.
struct Bounds {
  int64 guards, extents;
  __device__ bool hold(int64 point) const {
    return (point & ~(point - extents) & guards) == guards;
  }
};

// IN_CHUNKS: every 16 bytes of a tile's line are aligned neighbours in memory.
// PADDED: it is zero outside some bounds.
template <bool ALONG_DEPTH, bool IN_CHUNKS, bool PADDED>
struct Operand {
  template <class Math>
  using TileFor = Tile<typename Math::S, Math::SIDE, Math::DEPTH, ALONG_DEPTH>;

  // One thread's part in filling a tile. Other work goes between its `start` and its `finish`.
  template <class Math>
  struct Fetch {
    using S = typename Math::S;
    using Target = TileFor<Math>;
    static constexpr int WIDTH = IN_CHUNKS ? Target::CHUNK : 1, LANES = Target::INNER / WIDTH;
    static constexpr int AT_ONCE = Math::BLOCK / LANES, OWN = Target::OUTER / AT_ONCE;
    S items[IN_CHUNKS ? 1 : OWN];

    __device__ static int inner() { return threadIdx.x % LANES * WIDTH; }
    __device__ static int outer(int n) { return threadIdx.x / LANES + n * AT_ONCE; }

    __device__ void start(Target& tile, const void* data, const Place* lines, const Place* depth,
                          Bounds bounds) {
      const S* sources[OWN];
      bool real[OWN];
      UNROLL for (int n = 0; n < OWN; ++n) {
        const Place line = lines[ALONG_DEPTH ? outer(n) : inner()];
        const Place k = depth[ALONG_DEPTH ? inner() : outer(n)];
        sources[n] = (const S*)data + line.offset + k.offset;
        real[n] = PADDED ? bounds.hold(line.point + k.point) : k.point >= 0;
        if constexpr (!IN_CHUNKS) items[n] = real[n] ? *sources[n] : S();
      }
      if constexpr (IN_CHUNKS)
        UNROLL for (int n = 0; n < OWN; ++n)
          copy_async(&tile.items[outer(n)][inner()], sources[n], real[n]);
    }

    __device__ void finish(Target& tile) const {
      if constexpr (!IN_CHUNKS)
        UNROLL for (int n = 0; n < OWN; ++n) tile.items[outer(n)][inner()] = items[n];
    }
  };
};
