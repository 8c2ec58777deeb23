"""The data of large cases, which stays on its device."""

from dataclasses import replace
from inspect import Parameter, Signature

import numpy as np
import pytest
import torch

from opcheck import UsageError
from opcheck.api.torch.tensors import have_equal_values, make_given, vary_uniform
from opcheck.backends.torch.function import FunctionBackend
from opcheck.cases.data import make_initial_gradient, make_inputs, make_upstream
from opcheck.cases.given import find_activations
from opcheck.cases.views import CONTIGUOUS, VIEWS, lay_out
from opcheck.core.arrays import DeviceArray, get_device, to_host
from opcheck.core.call import Call
from opcheck.core.case import FILLED, Case
from opcheck.core.dtypes import round_to, to_float64
from opcheck.core.spec import OpSpec
from opcheck.core.steps import run_once
from opcheck.core.torch.array import TorchArray, TorchDevice, to_tensor

ROWS, COLS = 600, 512


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return TorchDevice(torch.device(request.param))


@pytest.fixture
def x(device):
    torch.manual_seed(0)
    return torch.randn(ROWS, COLS, device=device.device).bfloat16()


@pytest.fixture
def stays_on_device(monkeypatch):
    """Fail if more than one number of an array goes to the host."""
    original = TorchArray.to_host

    def refuse(array):
        assert array.size == 1
        return original(array)

    monkeypatch.setattr(TorchArray, "to_host", refuse)


def give(tensor):
    return make_given("x", tensor, tensor.device)


def make_case(operand, device, **fields):
    arguments = {"x": replace(operand, device=device)}
    return Case("op", operand.dtype, {}, (), arguments, is_given=True, **fields)


def make_buffer(operand, device):
    return make_inputs(make_case(operand, device), 0)["x"]


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[8:, None]])
def test_a_dense_tensor_is_never_copied(x, device, view, stays_on_device):
    buffer = make_buffer(give(view(x)).vary({}, "bfloat16"), device)
    assert to_tensor(buffer.base).data_ptr() == view(x).data_ptr()
    assert torch.equal(to_tensor(buffer.view()), view(x))


def test_a_small_tensor_is_copied_to_the_host(x):
    source = give(x[:4]).source
    x.zero_()
    assert isinstance(source, np.ndarray)
    assert to_float64(source).all()


def test_a_view_keeps_its_strides_and_gets_poison_in_its_gaps(x, device, stays_on_device):
    buffer = make_buffer(give(x[:, 1:]), device)
    assert (buffer.strides, buffer.offset) == ((COLS, 1), 1)
    assert torch.equal(to_tensor(buffer.view()), x[:, 1:])
    assert np.isnan(buffer.base).sum() == ROWS


def test_only_a_span_far_beyond_the_tensors_size_is_refused():
    fused = torch.empty(2**14, 3 * 2**11, dtype=torch.int8)
    assert give(fused[:, : 2**11]).geometry == ((3 * 2**11, 1), 0)
    with pytest.raises(UsageError, match="Pass a clone"):
        give(fused[:, :2])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize("lengths", [{}, {ROWS: 3}, {ROWS: 599}, {ROWS: 700, COLS: 500}])
def test_a_varied_tensor_has_the_values_that_the_host_gives(x, device, lengths, dtype):
    given = give(x)
    on_host = replace(given, source=to_host(given.source), origin=None)
    got, wanted = (each.vary(lengths, dtype, 2.0**-10).prepare() for each in (given, on_host))
    assert get_device(got) == (None if lengths.get(ROWS) == 3 else device)
    assert (got.dtype.name, to_host(got).tobytes()) == (dtype, wanted.tobytes())


def test_a_small_tensor_grows_on_its_device(x, device):
    assert give(x[:4]).vary({4: ROWS}, "bfloat16").prepare().device == device


def test_large_indices_are_wrapped_into_a_shrunken_axis(device):
    indices = torch.arange(ROWS * COLS, device=device.device) % 1000 - 1
    wrapped = give(indices).vary({1000: 10}, "int64").prepare()
    assert torch.equal(to_tensor(wrapped), torch.where(indices < 0, indices, indices % 10))


def test_buffers_lie_where_the_case_does(x, device):
    given = give(x)
    assert isinstance(make_buffer(given, None).base, np.ndarray)
    assert isinstance(make_buffer(replace(given, on_host=True), device).base, np.ndarray)
    assert make_buffer(give(x[0, 0]), device).view().device == device


def test_large_tensors_are_inspected_to_their_last_element(x, stays_on_device):
    bounded, other = x.tanh(), x.clone()
    bounded[0, :2] = torch.tensor([torch.nan, -torch.inf])
    assert not find_activations({"x": give(bounded)})
    assert have_equal_values(bounded, bounded.float())
    bounded[-1, -1] = other[-1, -1] = 7
    assert find_activations({"x": give(bounded)}) == {"x"}
    assert not have_equal_values(x, other)


def test_a_large_uniform_weight_is_varied_by_its_seed(x):
    first, again, other = (vary_uniform(torch.ones_like(x), seed) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert (first.min(), first.max(), first[0, 3]) == (0.5, 1.5, 1)


@pytest.mark.parametrize(
    "draw",
    [
        lambda case, seed: make_upstream(case, seed, "output", (ROWS, COLS), "bfloat16"),
        lambda case, seed: make_initial_gradient(case, seed, "x"),
    ],
)
def test_gradients_are_drawn_on_the_device_from_the_seed(x, device, draw, stays_on_device):
    case = make_case(give(x), device)
    first, again, other = (to_tensor(draw(case, seed).base) for seed in (0, 0, 1))
    assert (first.device, first.dtype) == (x.device, x.dtype)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert first.float().std().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("dtype", ["bfloat16", "int32", "bool"])
@pytest.mark.parametrize("shape", [(2, 3, 4), (), (0, 3)])
@pytest.mark.parametrize("layout", [CONTIGUOUS, FILLED, *VIEWS])
def test_layouts_are_the_same_as_on_the_host(device, layout, shape, dtype):
    values = round_to(np.arange(np.prod(shape), dtype=float).reshape(shape), dtype)
    wanted, got = lay_out(values, layout), lay_out(device.put(values), layout)
    assert replace(got, base=None) == replace(wanted, base=None)
    for actual, expected in ((got.base, wanted.base), (got.view(), wanted.view())):
        np.testing.assert_array_equal(to_float64(to_host(actual)), to_float64(expected))


@pytest.mark.parametrize("is_answer_on_host", [False, True])
def test_writes_between_the_elements_are_found(device, is_answer_on_host):
    buffer = lay_out(device.put(np.ones(4, np.float32)), "stepped")
    after = buffer.base.copy()
    after[2:4] = 5
    found = buffer.find_writes_outside(to_host(after) if is_answer_on_host else after)
    assert found.tolist() == [3]


@pytest.fixture
def call(x, device):
    case = make_case(give(x.requires_grad_()), device)
    signature = Signature([Parameter("x", Parameter.KEYWORD_ONLY)])
    spec = OpSpec("op", "compared", signature, ("bfloat16",), ("output",))
    upstream = make_upstream(case, 0, "output", (ROWS, COLS), "bfloat16")
    return Call(spec, "bfloat16", make_inputs(case, 0), (upstream,))


@pytest.mark.parametrize("memory", ["own", "reused", "shared"])
@pytest.mark.parametrize("mode", ["on", "write"])
def test_a_kernel_gets_copies_and_its_results_are_copied(
    x, device, call, mode, memory, stays_on_device
):
    returned, before = [], x.detach().clone()

    def kernel(x):
        returned.append(x * 2)
        x.data.zero_()
        return returned[-1]

    steps = run_once("1", memory=memory) + run_once("2", memory=memory)
    backend = FunctionBackend("op", kernel, str(device), None)
    run = backend.execute(replace(call, mode=mode, steps=steps)).runs[
        "1" if memory == "shared" else "2"
    ]
    for y in returned:
        y.data.zero_()
    assert torch.equal(x, before)
    assert run.outputs[0].device == run.gradients["x"].device == device
    assert torch.equal(to_tensor(run.outputs[0]), 2 * x)
    assert torch.equal(to_tensor(run.gradients["x"]), 2 * to_tensor(call.upstream[0].view()))


def test_a_call_moves_to_the_host_whole(call, device):
    whole = replace(call, others={"other": call}, initial_gradients={"x": call.upstream[0]})
    moved = whole.to_host()
    assert (whole.device, moved.device) == (device, None)
    assert moved.others["other"].buffers["x"] is moved.buffers["x"]
    assert moved.initial_gradients["x"] is moved.upstream[0]
    assert not isinstance(moved.upstream[0].base, DeviceArray)
    assert moved.buffers["x"].base.tobytes() == to_host(call.buffers["x"].base).tobytes()
