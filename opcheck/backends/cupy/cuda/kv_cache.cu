// Writes tokens' keys and values into the slots of a paged cache, whose type is C.
#include "quantize.cu"

template <class S, class C, class I>
struct CacheWrite {
  struct {
    C* cache;
    const S* tokens;
    const Wide<S>* scale;  // or null
    int64 page_step, token_step;
  } sides[2];  // the keys and the values
  const I* slots;
  Layout<5> layout;  // of vectors: each side's tokens and place in its slot, and then the slots
  int64 pages, page_size;
};

template <class S, class C, class I, int V>
KERNEL(THREADS) write_slots(BY_VALUE CacheWrite<S, C, I> a) {
  int64 at[5] = {};
  if (!locate(a.layout, at)) return;
  const int64 slot = a.slots[at[4]];
  if (slot < 0) return;
  const Pack<S, V> given[2] = {load<V>(a.sides[0].tokens + at[0]), load<V>(a.sides[1].tokens + at[2])};
  const int64 page = uint64(checked(slot, a.pages * a.page_size)) / uint64(a.page_size);
  UNROLL for (int n = 0; n < 2; ++n) {
    const auto& side = a.sides[n];
    const int64 start = page * side.page_step + (slot - page * a.page_size) * side.token_step;
    C* const target = side.cache + start + at[2 * n + 1];
    if constexpr (is_same<S, C>) {
      store(target, given[n]);
    } else if constexpr (const Wide<S> scale = side.scale ? *side.scale : 1; V >= 4) {
      store_codes<Float8Codes<C>, float>((uint8*)target, 0, given[n], find_peak(given[n]), scale);
    } else {
      Pack<C, V> codes;
      UNROLL for (int v = 0; v < V; ++v) codes.set(v, given[n][v] / scale);
      store(target, codes);
    }
  }
}
