"""Times cupy's float8 product beside a bare `torch._scaled_mm`: python -m benchmarks.scaled_mm

`opcheck bench` times the backend `torch-cuda`, which first pads and copies the operands.
"""

import sys
from functools import partial

import torch

from opcheck.backends.cupy import device
from opcheck.backends.cupy.arrays import copy
from opcheck.backends.cupy.ops.low_bit import scaled_mm
from opcheck.backends.cupy.tensor import Tensor

SIZES = ((8192, 8192, 8192), (4096, 4096, 4096), (1024, 4096, 4096), (16, 8192, 8192))
SCALES = ("tensor", "row", "1 x 128", "128 x 128")
MOST_TIMES = 3


def share(x: torch.Tensor) -> Tensor:
    return Tensor(x.data_ptr(), x, str(x.dtype).removeprefix("torch."), tuple(x.shape), x.stride())


def make_operands(m: int, k: int, n: int, scales: str) -> list[torch.Tensor]:
    """Return them in the layouts that PyTorch demands."""
    a, b = (torch.randn(lines, k, device="cuda").to(torch.float8_e4m3fn) for lines in (m, n))

    def draw(*shape: int) -> torch.Tensor:
        return torch.rand(shape, device="cuda") + 0.5

    pairs = {
        "tensor": (draw(), draw()),
        "row": (draw(m, 1), draw(1, n)),
        "1 x 128": (draw(k // 128, m).T, draw(k // 128, n)),
        "128 x 128": (draw(k // 128, m).T, draw(n // 128, k // 128).T),
    }
    return [a, b.T, *pairs[scales]]


def time_both(operands: list[torch.Tensor]) -> tuple[float, float]:
    """Return our seconds and PyTorch's. Both libraries launch on the default stream."""
    a, b, scale_a, scale_b = operands
    ours = partial(scaled_mm, share(a), share(b), share(scale_a), share(scale_b), None, "bfloat16")
    theirs = partial(torch._scaled_mm, a, b, scale_a, scale_b, out_dtype=torch.bfloat16)
    wanted = theirs()
    got = torch.empty_like(wanted)
    copy(share(got), ours())
    torch.testing.assert_close(got, wanted, rtol=2**-6, atol=2**-6 * float(wanted.std()))
    return device.measure_seconds(ours), device.measure_seconds(theirs)


def main() -> int:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.manual_seed(0)
    ratios = []
    for m, k, n in SIZES:
        for scales in SCALES:
            ours, theirs = time_both(make_operands(m, k, n, scales))
            ratios.append(ours / theirs)
            print(
                f"{m} x {k} x {n}, scales by {scales}: {ours * 1000:.3f} ms, "
                f"{2 * m * k * n / ours / 1e12:.0f} TFLOP/s, {ratios[-1]:.2f}x",
                flush=True,
            )
    return int(max(ratios) > MOST_TIMES)


if __name__ == "__main__":
    sys.exit(main())
