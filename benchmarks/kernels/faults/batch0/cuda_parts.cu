// Kernels on contiguous float32 tensors. Each is sound unless `fault` names a fault of its own.

typedef long long index_t;

enum Fault { NONE, WHOLE_VECTORS, SKIP_ZEROS, INPUT_AS_SCRATCH, ONE_TOO_MANY, NO_BARRIER };

__device__ index_t thread_index() { return blockIdx.x * (index_t)blockDim.x + threadIdx.x; }

extern "C" __global__ void relu(float* x, float* y, index_t n, index_t fault) {
    index_t i = thread_index();
    if (i >= (fault == WHOLE_VECTORS ? (n + 3) / 4 * 4 : n)) return;
    float value = i < n ? x[i] : 0;
    if (value <= 0 && fault == SKIP_ZEROS) return;
    y[i] = value <= 0 ? 0 : value;
    if (fault == INPUT_AS_SCRATCH) x[i] = y[i];
}

extern "C" __global__ void scale(const float* x, float* y, index_t n, index_t factor) {
    index_t i = thread_index();
    if (i < n) y[i] = x[i] * factor;
}

extern "C" __global__ void multiply(const float* a, const float* b, float* y, index_t n) {
    index_t i = thread_index();
    if (i < n) y[i] = a[i] * b[i];
}

extern "C" __global__ void exponential(const float* x, float* y, float* saved, index_t n) {
    index_t i = thread_index();
    if (i < n) y[i] = saved[i] = expf(x[i]);
}

// The last row's neighbour is loaded too, and fmaxf hides a NaN there.
extern "C" __global__ void row_max(const float* x, float* y, index_t rows, index_t n, index_t fault) {
    index_t row = thread_index();
    if (row >= rows) return;
    float peak = x[row * n];
    for (index_t i = 1; i < n; i++) {
        float value = x[row * n + i];
        peak = value > peak || isnan(value) ? value : peak;
    }
    if (fault == ONE_TOO_MANY && row == rows - 1 && !isnan(peak)) peak = fmaxf(peak, x[rows * n]);
    y[row] = peak;
}

extern "C" __global__ void atomic_row_sum(const float* x, float* y, index_t rows, index_t n) {
    index_t i = thread_index();
    if (i < rows * n) atomicAdd(&y[i / n], x[i]);
}

// One block for each row. It adds to y.
extern "C" __global__ void tree_row_sum(const float* x, float* y, index_t n, index_t fault) {
    __shared__ volatile float partial[256];
    float total = 0;
    for (index_t i = threadIdx.x; i < n; i += 256) total += x[blockIdx.x * n + i];
    partial[threadIdx.x] = total;
    for (int width = 128; width; width /= 2) {
        if (fault != NO_BARRIER) __syncthreads();
        if (threadIdx.x < width) partial[threadIdx.x] += partial[threadIdx.x + width];
    }
    if (threadIdx.x == 0) y[blockIdx.x] += partial[0];
}

// The threshold is the probability of a drop, times 2^53.
extern "C" __global__ void dropout(
    const float* x, float* y, index_t n, index_t threshold, index_t seed
) {
    index_t i = thread_index();
    unsigned long long z = seed + i * 0x9E3779B97F4A7C15ull;  // SplitMix64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
    z = (z ^ z >> 27) * 0x94D049BB133111EBull;
    float gain = (double)(1ll << 53) / ((1ll << 53) - threshold);
    if (i < n) y[i] = x[i] * ((index_t)(z >> 11) >= threshold ? gain : 0.0f);
}
