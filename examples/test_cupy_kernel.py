"""A CuPy RawKernel and its backward pass. Run it with: pytest examples/test_cupy_kernel.py"""

import pytest

import opcheck

cp = pytest.importorskip("cupy", exc_type=ImportError)
if not cp.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

# Both passes scale something by the slope where x is not positive.
scale = cp.RawKernel(
    """
    extern "C" __global__
    void scale(float* y, const float* v, const float* x, float slope, long long n) {
        long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n) y[i] = x[i] > 0 ? v[i] : v[i] * slope;
    }
    """,
    "scale",
)


def scaled(values, x, slope):
    """A RawKernel gets bare pointers, so views must be copied."""
    y = cp.empty(x.shape, x.dtype)
    if y.size:
        dense = cp.ascontiguousarray(values), cp.ascontiguousarray(x)
        scale((-(-y.size // 256),), (256,), (y, *dense, cp.float32(slope), cp.int64(y.size)))
    return y


def leaky_relu(x, negative_slope=0.01):
    return scaled(x, x, negative_slope)


def backward(grad, x, negative_slope=0.01):
    return scaled(grad, x, negative_slope)


def test_leaky_relu():
    opcheck.check("leaky_relu", leaky_relu, arrays="cupy", backward=backward, dtypes="float32")
