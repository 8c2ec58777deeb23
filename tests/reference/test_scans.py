"""References that loop over slices of their tensors: their values, their cost and their budgets."""

from functools import partial
from random import Random

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opcheck.core.arrays import move_to, to_host
from opcheck.core.precision import Precision
from opcheck.core.torch.array import TorchDevice
from opcheck.reference.engine import Var, backpropagate, using
from opcheck.reference.frontends.aten.bridge import Pass
from opcheck.reference.frontends.aten.operation import list_tensors
from opcheck.reference.rounding import Rounded

# None is the host, where small cases are judged.
DEVICES = [None, "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
READS = {
    "index": lambda x, t: x[:, t],
    "from the end": lambda x, t: x[:, -1 - t],
    "slice": lambda x, t: x[:, t : t + 1].squeeze(1),
    "overlapping slices": lambda x, t: x[:, max(t - 2, 0) : t + 1].sum(1),
    "narrow": lambda x, t: x.narrow(1, t, 1)[:, 0],
    "nested": lambda x, t: x[1, t, ::2].repeat(2, 2),
    "new axis": lambda x, t: x[:, None, t][:, 0],
    "transposed": lambda x, t: x.permute(1, 2, 0)[t].T,
    "nested and transposed": lambda x, t: x[0].T[:, t].expand(2, 4),
    "reshaped": lambda x, t: x.flatten(1)[:, 4 * t : 4 * t + 4],
    "index tensor": lambda x, t: x[:, torch.tensor(t)],
}


def read_each_step(read, x):
    state, states = torch.zeros(2, 4, dtype=x.dtype), []
    for t in range(x.shape[1]):
        states.append(state := state * 0.75 + read(x, t))
    return torch.stack(states, 1)


def assign_each_step(x):
    y = torch.empty_like(x)
    for t, row in enumerate(x.unbind(1)):
        y[:, t] = row * 3
    return y


def accumulate_each_step(x):
    y = torch.ones_like(x)
    for t in range(x.shape[1]):
        y[:, t : t + 2] += x[:, t, None] * 3
    return y


def read_own_output(x):
    y = x.new_zeros(x.shape[1], 2, 4).transpose(0, 1)
    for t in range(x.shape[1]):
        y[:, t] = y[:, t - 1].clone() * 0.75 + x[:, t]
    return y


LOOPS = {name: partial(read_each_step, read) for name, read in READS.items()} | {
    function.__name__: function
    for function in (assign_each_step, accumulate_each_step, read_own_output)
}


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).double()


def run_pass(function, x, device=None, order=1):
    """Return the float32 noise samples of an output, and of its derivatives along `x`."""
    device = device and TorchDevice(torch.device(device))
    rounding = Rounded.from_precision(Precision(), "float32", Random(0), 1 if device else 8)
    with using(rounding):
        source = Var(move_to(device, x.numpy()[None]), requires_grad=True)
        found = Pass("float32")(lambda x: [function(x)], {"x": source}, {"x": "float32"})
        for n in range(order):
            upstream = Var(move_to(device, draw(1, *found[-1].shape, seed=1 + n).numpy()))
            found += backpropagate([(found[-1], upstream)], [source], n + 1 < order)
    return [to_host(y.samples) for y in found]


def assert_values_are_pytorchs(function, x, device, order=1):
    source = x.clone().requires_grad_()
    expected = [function(source)]
    for n in range(order):
        upstream = draw(*expected[-1].shape, seed=1 + n)
        expected += torch.autograd.grad(expected[-1], source, upstream, create_graph=True)
    for samples, y in zip(run_pass(function, x, device, order), expected, strict=True):
        np.testing.assert_allclose(samples[0], y.detach(), rtol=1e-11, atol=1e-11)
        np.testing.assert_allclose(samples[-1], y.detach(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_has_pytorchs_first_and_second_derivatives(name, device):
    assert_values_are_pytorchs(lambda x: LOOPS[name](x.sin()) ** 2, draw(2, 6, 4), device, order=2)


def shuffle_slices(seed, x):
    """Read, write and add random slices of random views, and keep some earlier versions."""
    rng, tensors, total = Random(seed), [x * 1, x.flip(0) * 2], 0

    def take(y):
        for _ in range(rng.randrange(1, 4)):
            axis = rng.randrange(y.ndim)
            start = rng.randrange(y.shape[axis])
            y = rng.choice([
                y.transpose(0, axis),
                y.unsqueeze(axis),
                y.view(2, -1) if y.is_contiguous() and y.numel() % 2 == 0 else y,
                y.select(axis, start) if y.ndim > 1 else y,
                y[(slice(None),) * axis + (slice(start, None, rng.choice([1, 2])),)],
            ])  # fmt: skip
        return y

    for step in range(12):
        term = take(rng.choice(tensors)).cumsum(0).mean()
        match rng.randrange(5):
            case 0:
                take(rng.choice(tensors)).copy_(term)
            case 1:
                take(rng.choice(tensors)).add_(term)
            case 2:
                tensors.append(rng.choice(tensors) + rng.choice(tensors))
            case _:
                total = total + term * step
    return sum(tensors) + total


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("first", [0, 20])
def test_random_reads_and_writes_of_slices_have_pytorchs_gradients(first, device):
    for seed in range(first, first + 20):
        assert_values_are_pytorchs(partial(shuffle_slices, seed), draw(3, 4, 6), device)


def test_a_backward_pass_that_leaves_pytorch_sees_the_gradient_of_slices():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, g: torch.tensor(g.tolist()) * 2)

    x = draw(2, 6, 4)
    for loop in (LOOPS["index"], read_own_output):
        got = run_pass(lambda x, loop=loop: loop(Double.apply(x)), x)[1][0]
        np.testing.assert_allclose(got, run_pass(loop, x)[1][0] * 2, rtol=1e-5, atol=1e-5)


class SampleCounter(TorchDispatchMode):
    """Counts the float64 elements that PyTorch allocates or writes, which are all samples."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        returned = func(*args, **kwargs or {})
        for y in [] if func.is_view else list_tensors(returned):
            if y.dtype is torch.float64:
                is_written = func._schema.is_mutable
                self.count += y.numel() if is_written else y.untyped_storage().nbytes() // 8
        return returned


@pytest.mark.parametrize("device", DEVICES[:2])
@pytest.mark.parametrize("name", LOOPS)
def test_work_grows_linearly_with_the_steps(name, device):
    counts = []
    for x in (draw(2, 8, 4), draw(2, 40, 4)):
        with SampleCounter() as counter:
            run_pass(LOOPS[name], x, device)
        counts.append(counter.count)
    assert 4 < counts[1] / counts[0] < 6


@pytest.mark.parametrize("name", LOOPS)
def test_a_gradients_noise_does_not_grow_with_the_steps(name):
    gradient = run_pass(LOOPS[name], draw(2, 100, 4))[1]
    error = np.linalg.norm(gradient[1:] - gradient[0]) / np.linalg.norm(gradient[1:])
    assert 0.3 < error / 2**-24 < 2.5


def test_only_a_slice_that_meets_another_is_rounded():
    _, gradient = run_pass(lambda x: torch.cat([x[:10], x[10:20], x[10:20], x[20:]]), draw(30))
    assert np.flatnonzero((gradient != gradient[0]).any(0)).tolist() == list(range(10, 20))
