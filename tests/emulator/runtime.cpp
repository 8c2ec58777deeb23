// Runs a kernel's threads as fibers, one block after another. A thread runs until it meets a
// barrier, and half of the launches take the threads backwards, so a barrier that is missing shows
// as a wrong answer.
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

struct Index3 { unsigned x, y; };
struct Copy { void* target; const void* source; int group, size = 16; };

namespace {
constexpr int MOST_THREADS = 1024, WARP = 32, STACK = 1 << 17;
enum State { READY, IN_WARP_WAIT, AT_BARRIER, DONE };

struct Fiber {
  jmp_buf place;
  char* stack;
  State state;
  int groups, exchanges;
  std::vector<Copy> copies;
} fibers[MOST_THREADS];
jmp_buf scheduler;
void (*kernel)(const void*);
const void* arguments;
void* shared;
bool backwards;
// Two sets, so that a lane may post its next values while others still read its last.
unsigned posts[2][MOST_THREADS][8];
float operands[MOST_THREADS / WARP][24][16];

template <class To, class From> To bits_as(From x) { return __builtin_bit_cast(To, x); }

// Unless it may assume the instruction, g++ widens a float16 in a slow library call.
const struct Widened {
  float of[1 << 16];
  Widened() {
    for (int bits = 0; bits < 1 << 16; ++bits) of[bits] = bits_as<_Float16>((unsigned short)bits);
  }
} widened;

// Byte k of a line with the 128-byte swizzle.
unsigned char read_swizzled(const void* first, int line, int k) {
  const size_t address = size_t(first) + 128 * line + k;
  return *(const unsigned char*)(address ^ (address >> 7 & 7) << 4);
}

// 32 float8 codes of such a line: their values, and their exponents' powers.
struct Float8Line {
  float values[32], powers[32];

  void read(const void* first, int line, int mantissa) {
    for (int k = 0; k < 32; ++k) {
      const unsigned code = read_swizzled(first, line, k);
      if (mantissa == 2) values[k] = widened.of[code << 8];
      else values[k] = code % 128 == 127 ? NAN : 256 * widened.of[(code & 128) << 8 | code % 128 << 7];
      powers[k] = code % 128 ? std::max(power_of(values[k]), mantissa == 2 ? 0x1p-14f : 0x1p-6f) : 0;
    }
  }
  static float power_of(float x) { return bits_as<float>(bits_as<unsigned>(x) & 0x7f800000); }
};
}  // namespace

extern "C" {
Index3 threadIdx, blockIdx, blockDim, gridDim;

static void pause(State state) {
  fibers[threadIdx.x].state = state;
  if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

static void live() {
  for (;;) kernel(arguments), pause(DONE);
}

static void __attribute__((noinline)) resume(int thread) {
  threadIdx.x = thread;
  Fiber& fiber = fibers[thread];
  if (_setjmp(scheduler)) return;
  if (fiber.stack) _longjmp(fiber.place, 1);
  static ucontext_t first;
  getcontext(&first);
  first.uc_stack.ss_sp = fiber.stack = (char*)malloc(STACK), first.uc_stack.ss_size = STACK;
  makecontext(&first, live, 0);
  setcontext(&first);
}

void __trap() { fputs("the kernel trapped\n", stderr), abort(); }

// Until all of its lanes are done or at a barrier. Lanes must meet at a warp's operations.
static bool run_warp(int first) {
  for (;;) {
    int waiting = 0, alive = 0;
    for (int lane = 0; lane < WARP; ++lane) {
      const int thread = first + (backwards ? WARP - 1 - lane : lane);
      if (fibers[thread].state != DONE) resume(thread);
      waiting += fibers[thread].state == IN_WARP_WAIT, alive += fibers[thread].state != DONE;
    }
    if (!waiting) return alive;
    if (waiting < WARP) fputs("a warp diverged at a shuffle\n", stderr), abort();
  }
}

void launch(void (*entry)(const void*), const void* given, unsigned blocks, unsigned parts,
            unsigned threads, int shared_bytes) {
  kernel = entry, arguments = given, gridDim = {blocks, parts}, blockDim = {threads, 1};
  shared = malloc(shared_bytes), backwards = rand() % 2;
  for (blockIdx.y = 0; blockIdx.y < parts; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
      memset(shared, 0xFF, shared_bytes);
      for (unsigned thread = 0; thread < threads; ++thread)
        fibers[thread].state = READY, fibers[thread].exchanges = 0, fibers[thread].copies.clear();
      for (bool alive = true; alive;) {
        alive = false;
        for (unsigned first = 0; first < threads; first += WARP)
          alive |= run_warp(backwards ? threads - WARP - first : first);
      }
    }
  free(shared);
}

void __syncthreads() { pause(AT_BARRIER); }
void* dynamic_shared() { return shared; }

// What each lane of this warp has posted.
static auto exchanged(const void* own, int size) -> unsigned (*)[8] {
  auto* const all = posts[fibers[threadIdx.x].exchanges++ % 2];
  memcpy(all[threadIdx.x], own, size);
  pause(IN_WARP_WAIT);
  return all + threadIdx.x / WARP * WARP;
}

void* shuffled(const void* own, int size, int gap) { return exchanged(own, size)[threadIdx.x % WARP ^ gap]; }

float from_float16(unsigned short bits) { return widened.of[bits]; }
unsigned short to_float16(float x) { return bits_as<unsigned short>(_Float16(x)); }
unsigned to_tf32(float x) { return x != x ? 0x7fffe000 : (bits_as<unsigned>(x) + 0x1000) & ~0x1fffu; }
unsigned short to_bfloat16(float x) {
  const unsigned bits = bits_as<unsigned>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// A copy arrives as late as it may, and its target holds NaN until then.
void copy_async(void* target, const void* source, bool real) {
  static const char zeros[16] = {};
  if ((size_t(target) | size_t(source)) % 16) __trap();
  memset(target, 0xFF, 16);
  fibers[threadIdx.x].copies.push_back({target, real ? source : zeros, fibers[threadIdx.x].groups});
}
void copy_word_async(float* target, const float* source) {
  *target = NAN;
  fibers[threadIdx.x].copies.push_back({target, source, fibers[threadIdx.x].groups, sizeof(float)});
}
void end_copy_group() { ++fibers[threadIdx.x].groups; }
void await_copies(int pending) {
  Fiber& fiber = fibers[threadIdx.x];
  std::erase_if(fiber.copies, [&](const Copy& copy) {
    return copy.group < fiber.groups - pending && memcpy(copy.target, copy.source, copy.size);
  });
}

void load_lines(unsigned* m, const void* line, bool transposed) {
  if (size_t(line) % 16) __trap();
  const auto* lines = exchanged(line, 16);
  const int group = threadIdx.x % WARP / 4, member = threadIdx.x % 4;
  for (int n = 0; n < 4; ++n) {
    const auto item = [&](int row) { return lines[8 * n + row][group / 2] >> group % 2 * 16 & 0xffff; };
    m[n] = transposed ? item(2 * member) | item(2 * member + 1) << 16 : lines[8 * n + group][member];
  }
}

// The lane that runs first unpacks the 16 lines of a and the 8 of b for all.
void multiply_add(float* c, const unsigned* a, unsigned b0, unsigned b1, char type) {
  const unsigned own[6] = {a[0], a[1], a[2], a[3], b0, b1};
  const auto* all = exchanged(own, sizeof own);
  auto& lines = operands[threadIdx.x / WARP];
  const int per_word = type == 't' ? 1 : 2, lane = threadIdx.x % WARP;
  for (int from = 0; lane == (backwards ? WARP - 1 : 0) && from < WARP; ++from)
    for (int n = 0; n < 6; ++n)
      for (int half = 0; half < per_word; ++half) {
        const unsigned word = all[from][n] >> 16 * half;
        const int line = from / 4 + (n < 4 ? n % 2 * 8 : 16), far = n < 4 ? n / 2 : n % 2;
        lines[line][(far * 4 + from % 4) * per_word + half] =
            type == 'h' ? from_float16(word) : bits_as<float>(type == 'b' ? word << 16 : word);
      }
  for (int n = 0; n < 4; ++n) {
    const float *left = lines[lane / 4 + n / 2 * 8], *right = lines[16 + lane % 4 * 2 + n % 2];
    double total = c[n];
    for (int k = 0; k < 8 * per_word; ++k) total += double(left[k]) * right[k];
    c[n] = total;
  }
}

// This thread's part of a wgmma. As on an H100, each product and the sum so far is cut to 13 bits
// below the greatest of their exponents, and the new sum to 13 bits of fraction.
void multiply_float8(float* d, const void* a, const void* b, int a_mantissa, int b_mantissa, bool adds) {
  Float8Line rows[2];
  for (int half = 0; half < 2; ++half)
    rows[half].read(a, threadIdx.x % 128 / WARP * 16 + threadIdx.x % WARP / 4 + 8 * half, a_mantissa);
  for (int column = 0; column < 32; ++column) {
    Float8Line right;
    right.read(b, column / 2 * 8 + threadIdx.x % 4 * 2 + column % 2, b_mantissa);
    for (int half = 0; half < 2; ++half) {
      const Float8Line& left = rows[half];
      float& sum = d[column / 2 * 4 + half * 2 + column % 2];
      sum = adds ? sum : 0;
      float plain = sum, top = Float8Line::power_of(sum);
      for (int k = 0; k < 32; ++k)
        plain += left.values[k] * right.values[k], top = std::max(top, left.powers[k] * right.powers[k]);
      if (!std::isfinite(plain) || !top) {
        sum = plain;
        continue;
      }
      const float per_step = 0x1p13f / top;
      int steps = sum * per_step;
      for (int k = 0; k < 32; ++k) steps += int(left.values[k] * right.values[k] * per_step);
      sum = bits_as<float>(bits_as<unsigned>(steps / per_step) & ~0x3ffu);
    }
  }
}

void wgmma_int8(int* d, const void* a, const void* b, bool adds) {
  for (int n = 0; n < 64; ++n) {
    const int row = threadIdx.x % 128 / WARP * 16 + threadIdx.x % WARP / 4 + n / 2 % 2 * 8;
    const int column = n / 4 * 8 + threadIdx.x % 4 * 2 + n % 2;
    d[n] = adds ? d[n] : 0;
    for (int k = 0; k < 32; ++k)
      d[n] += (signed char)read_swizzled(a, row, k) * (signed char)read_swizzled(b, column, k);
  }
}

double inverse_erf(double x) {
  if (!(std::fabs(x) < 1)) return std::fabs(x) == 1 ? x * INFINITY : NAN;
  const long double size = std::fabs(x), log_rest = log1pl(-size), half_root_pi = 0.88622692545275801365L;
  long double y = size * half_root_pi;
  for (int step = 0; step < 12; ++step)  // Newton's method on log(erfc), which is concave
    y += ((y < 0.5 ? log1pl(-erfl(y)) : logl(erfcl(y))) - log_rest) * erfcl(y) * expl(y * y) * half_root_pi;
  return std::copysign(double(y), x);
}
}
