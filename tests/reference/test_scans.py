"""References that loop over slices of their tensors: their values, their cost and their budgets."""

from functools import partial, reduce
from random import Random
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import scans
from opcheck.api.torch import compared, dry_runs, memory
from opcheck.api.torch.arguments import CallTemplate
from opcheck.api.torch.compared import TorchReference
from opcheck.api.torch.tensors import make_given
from opcheck.checks.trial import Trial
from opcheck.core.arrays import move_to, to_host
from opcheck.core.dtypes import ignore_float_errors
from opcheck.core.precision import Precision
from opcheck.core.torch.array import TorchDevice, to_tensor, wrap
from opcheck.reference.engine import Var, arithmetic, backpropagate, using
from opcheck.reference.frontends.aten import operation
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
    "activation": lambda x, t: x[:, t].relu(),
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


@ignore_float_errors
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
def test_work_grows_linearly_with_the_steps(monkeypatch, name, device):
    monkeypatch.setattr(operation, "_FEW_ELEMENTS", 0)  # NumPy's work would not be counted
    counts = []
    for x in (draw(2, 8, 4), draw(2, 40, 4)):
        with SampleCounter() as counter:
            run_pass(LOOPS[name], x, device)
        counts.append(counter.count)
    assert 4 < counts[1] / counts[0] < 6


@pytest.mark.parametrize("name", LOOPS)
def test_a_gradients_noise_does_not_grow_with_the_steps(name):
    gradients = (run_pass(LOOPS[name], draw(2, steps, 4))[1] for steps in (12, 96))
    short, long = (np.linalg.norm(g[1:] - g[0]) / np.linalg.norm(g[1:]) for g in gradients)
    assert 0.6 < long / short < 1.4


def test_only_a_slice_that_meets_another_is_rounded():
    _, gradient = run_pass(lambda x: torch.cat([x[:10], x[10:20], x[10:20], x[20:]]), draw(30))
    assert np.flatnonzero((gradient != gradient[0]).any(0)).tolist() == list(range(10, 20))


def scan_by_index(decay, term):
    state, states = torch.zeros_like(term[:, 0], dtype=torch.float32), []
    for t in range(term.shape[1]):
        states.append(state := decay[:, t].float() * state + term[:, t].float())
    return torch.stack(states, 1).to(term.dtype)


def scale_gradient(x):
    return x.detach() + (x - x.detach()) * 1.01


SOUND = [scans.scan_in_sequence, scans.scan_in_chunks, scans.scan_in_parallel]
FAULTS = {
    "output": lambda decay, term: scans.scan_in_chunks(decay, term) * 1.01,
    "grad.decay": lambda decay, term: scans.scan_in_chunks(scale_gradient(decay), term),
    "grad.term": lambda decay, term: scans.scan_in_chunks(decay, scale_gradient(term)),
}


def make_trial(monkeypatch, steps, width, dtype, device=None):
    """Return the case of a plain scan, and its inputs. With a device it is large."""
    monkeypatch.setattr(dry_runs, "LARGE_ELEMENTS", 0 if device else 2**22)
    monkeypatch.setattr(dry_runs, "MANY_CALLS", 10)
    place, term = torch.empty(0, device=device).device, draw(1, steps, width)
    decay = (draw(*term.shape, seed=1) + 3).sigmoid()
    inputs = [x.to(place, dtype).requires_grad_() for x in (decay, term)]
    template = CallTemplate(scan_by_index, inputs, {})
    given = {name: make_given(name, x, place) for name, x in template.tensors.items()}
    reference = TorchReference(template.wrap(scan_by_index), given, place)
    op = reference.make_op("compare_scan", (reference.dtype,))
    return Trial(op, op.space.make_case("compare_scan", reference.dtype, {}), 0), inputs


def judge_scan(scan, trial, inputs):
    """Judge a scan that keeps its state in float32."""
    y, device = scan(*(x.float() for x in inputs)).to(inputs[0].dtype), trial.case.device
    upstream = to_tensor(trial.evaluation.call.upstream[0].view()).to(y.device)
    tensors = zip(FAULTS, (y, *torch.autograd.grad(y, inputs, upstream)), strict=True)
    answer = {name: move_to(device, wrap(x.detach().double())) for name, x in tensors}
    return trial.judge.verdict(answer, Precision())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("steps", "width", "device"),
    [
        (40, 256, None),
        pytest.param(2048, 32, None, marks=pytest.mark.long),
        pytest.param(96, 64, "cpu", marks=pytest.mark.long),
        pytest.param(2048, 1024, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_sound_scans_pass_and_faults_of_one_percent_fail(monkeypatch, steps, width, device, dtype):
    trial, inputs = make_trial(monkeypatch, steps, width, dtype, device)
    assert [judge_scan(scan, trial, inputs).status for scan in SOUND] == ["pass"] * len(SOUND)
    for name, scan in FAULTS.items():
        verdict = judge_scan(scan, trial, inputs)
        assert verdict.status == "fail"
        assert name in {found.tensor for found in verdict.findings}


def test_only_a_loop_gives_small_gradients_a_typical_error():
    x = torch.cat([draw(8, 64), draw(8, 64) * 1e-6, torch.zeros(8, 64)], 1)
    x[0, 0] = 1e9  # an outlier must not widen the other elements' budgets
    for parts, is_loop in ((4, False), (8, True)):
        _, gradient = run_pass(lambda x, n=parts: torch.cat([y * y for y in x.chunk(n)]), x)
        _, small, zero = np.split(np.abs(gradient[1:] - gradient[0]), 3, -1)
        assert 2**-30 < small.mean() < 2**-20 if is_loop else small.mean() < 2**-30
        assert not zero.any()


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize(("room", "passes"), [(2**30, 1), (40_000, 2), (0, 8)])
def test_a_large_loop_draws_as_many_samples_in_a_pass_as_fit(monkeypatch, room, passes, device):
    monkeypatch.setitem(memory._BATCH_BYTES, device, room)
    evaluation = make_trial(monkeypatch, 8, 16, torch.float32, device)[0].evaluation
    with patch.object(evaluation, "run", wraps=evaluation.run) as run:
        drawn = [to_host(evaluation.draw_sample(Precision(), 1, n)["output"]) for n in range(8)]
        assert run.call_count == passes
    exact, noisy = np.stack(drawn, 1)
    assert (exact == exact[0]).all()
    assert len(np.unique(noisy, axis=0)) == 8
    assert 0.3 < np.linalg.norm(noisy - exact) / np.linalg.norm(exact) / 2**-24 < 3
    assert np.array_equal(to_host(evaluation.draw_sample(Precision(), 1, 5)["output"]), drawn[5])


@pytest.mark.parametrize("device", DEVICES[1:])
def test_only_the_first_half_of_a_devices_batch_rounds_equal_values_alike(device):
    rounding = Rounded.from_precision(Precision(), "float32", Random(0), 8)
    rows = to_host(rounding.store(TorchDevice(torch.device(device)).put(np.full((1, 5, 7), 0.3))))
    assert [len(np.unique(row)) for row in rows] == [1] * 5 + [35] * 4


def test_a_loop_whose_small_tensors_add_up_is_judged_as_large(monkeypatch):
    monkeypatch.setattr(dry_runs, "LARGE_ELEMENTS", 4)
    cpu = torch.device("cpu")
    for steps, is_large in ((20, False), (300, True)):
        repeat = partial(reduce, lambda x, _: x * 0.5, range(steps))
        given = {"x": make_given("x", draw(4), cpu)}
        reference = TorchReference(lambda x, repeat=repeat: [repeat(x)], given, cpu)
        assert bool(reference.first_run.device) == is_large


@pytest.mark.parametrize("device", DEVICES[:2])
def test_one_case_of_a_long_loop_makes_two_noisy_passes_at_its_length(monkeypatch, device):
    monkeypatch.setattr(dry_runs, "LARGE_ELEMENTS", 0 if device else 2**22)
    for module in (dry_runs, compared):
        monkeypatch.setattr(module, "MANY_CALLS", 10)
    samples = []

    def reference(decay, term):
        samples.extend([arithmetic().noise_samples] if arithmetic().is_rounded else [])
        return scan_by_index(decay, term)

    inputs = [draw(1, 12, 4, seed=n).float().tanh().requires_grad_() for n in range(2)]
    scans.run_one_case(scans.Scan(scans.scan_in_chunks, reference, None), inputs)
    assert samples == [1 if device else 2, 8]


def test_a_recurrences_noise_samples_have_no_common_scale_error(monkeypatch):
    evaluation = make_trial(monkeypatch, 64, 512, torch.bfloat16)[0].evaluation
    exact, *noisy = evaluation.draw_samples(Precision(), 1, 0, 8)["grad.decay"].reshape(9, -1)
    assert np.sqrt(np.mean(np.square((noisy - exact) @ exact / (exact @ exact)))) < 7e-4
