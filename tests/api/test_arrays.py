"""`opcheck.check` on other libraries' arrays, and with a hand-written backward pass."""

from functools import partial

import numpy as np
import pytest
import torch

import opcheck

QUICK = {"level": "quick", "dtypes": ["float32", "bfloat16"]}


def silu(x):
    wide = x.astype(np.float64)
    return (wide / (1 + np.exp(-wide))).astype(x.dtype)


def silu_backward(g, x):
    wide = x.astype(np.float64)
    gate = 1 / (1 + np.exp(-wide))
    return (g.astype(np.float64) * gate * (1 + wide * (1 - gate))).astype(x.dtype)


def test_a_forward_only_numpy_kernel_passes_without_gradients():
    options = {"dtypes": [np.float32, "bfloat16"], "level": "quick", "gradients": False}
    results = opcheck.check("silu", silu, arrays="numpy", **options)
    assert {result.status for result in results if result.check == "parity"} == {"pass"}


def test_numpy_kernels_get_real_views_and_guard_bands(failure_of):
    def flat(x):
        return silu(np.lib.stride_tricks.as_strided(x, [x.size], [x.itemsize])).reshape(x.shape)

    def unwritten(x):
        y = np.empty(x.size, x.dtype)
        y[:-1] = silu(x).ravel()[:-1]
        return y.reshape(x.shape)

    assert failure_of("silu", flat, arrays="numpy", where="*@transposed*", **QUICK)
    failure = failure_of(
        "silu", unwritten, arrays="numpy", checks="memory", where="*guards*", **QUICK
    )
    assert "never wrote" in str(failure)


def test_a_hand_written_backward_pass_on_numpy_arrays(failure_of, findings_of):
    results = opcheck.check("silu", silu, arrays="numpy", backward=silu_backward, **QUICK)
    assert {"parity", "modes"} <= {result.check for result in results if result.status == "pass"}
    failure = failure_of("silu", silu, arrays="numpy", backward=lambda g, x: g * silu(x), **QUICK)
    assert {tensor for tensor, _ in findings_of(failure)} == {"grad.input"}
    assert "arrays='numpy'" in str(failure)


def linear(x, weight, bias=None):
    with torch.no_grad():
        return torch.nn.functional.linear(x, weight, bias)


def linear_backward(g, x, weight, bias=None):
    rows, inputs = (t.reshape(t.shape[:-1].numel(), t.shape[-1]) for t in (g, x))
    return g @ weight, rows.T @ inputs, None if bias is None else rows.sum(0)


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.usefixtures("undiagnosed")
def test_a_hand_written_backward_pass_on_tensors(by_name, failure_of, findings_of):
    def backward(*arguments, factor=1, **keywords):
        to_input, to_weight, to_bias = linear_backward(*arguments, **keywords)
        found = {"input": to_input, "weight": to_weight * factor, "bias": to_bias}
        return found if by_name else tuple(found.values())

    options = {"level": "quick", "dtypes": "float32"}
    assert opcheck.check("linear", linear, backward=backward, **options)[0].status == "pass"
    failure = failure_of("linear", linear, backward=partial(backward, factor=1.001), **options)
    assert findings_of(failure) == {("grad.weight", "value")}


def test_a_backward_pass_may_ask_for_the_output():
    def backward(g, x, output):
        return g * output

    assert opcheck.check("exp", torch.exp, backward=backward, **QUICK)[0].status == "pass"


@pytest.mark.parametrize(
    ("backward", "words"),
    [
        (lambda g, x: {"x": g}, "The arguments of silu are input"),
        (lambda g, x: (g, g), "2 gradients"),
    ],
)
def test_gradients_that_fit_no_argument_are_named(backward, words, failure_of):
    assert words in str(failure_of("silu", silu, arrays="numpy", backward=backward, **QUICK))


def test_an_array_of_another_library_is_no_answer(failure_of):
    failure = failure_of("silu", lambda x: torch.zeros(x.shape), arrays="numpy", **QUICK)
    assert "returned torch.Tensor" in str(failure)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"arrays": "nunpy"}, "Nearest: numpy"),
        ({"arrays": "numpy", "device": "cuda"}, "arrays='cupy'"),
        ({"backward": silu_backward, "gradients": False}, "does not go with"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(opcheck.UsageError, match=words):
        opcheck.check("silu", silu, **options)
