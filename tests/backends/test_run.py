"""The one `Run`: its gradient modes, shared memory and guard bands, on more than one library."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from opcheck.backends import ArrayBackend, NumpyBackend
from opcheck.backends.run import Run
from opcheck.backends.torch import TorchBackend
from opcheck.backends.uploads import ReusedMemory, SharedBuffers
from opcheck.checks import CHECKS
from opcheck.checks.trial import Trial
from opcheck.core.call import Buffer, Call
from opcheck.core.case import ACCUMULATE, MICRO_BATCHES, REPEAT, REPEATED_CALLS, WRITE
from opcheck.reference.ops import OPS

X, G, INITIAL = np.float32([[1, 2, 3], [1, -2, 4], [10, 20, 30]])


def make_buffer(values, **fields):
    return Buffer(values, values.shape, (1,), **fields)


def make_call(x=X, **fields):
    arguments = {"input": make_buffer(x, requires_grad=True)}
    return Call(OPS["neg"].spec, "float32", arguments, (make_buffer(G),), **fields)


def on_numpy(forward, backward):
    members = {"ops": {"neg": lambda x: forward(x)}, "backward": {"neg": lambda g, x: backward(g)}}
    return type("Own", (NumpyBackend,), members)()


def on_torch(forward, backward):
    class Neg(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, g):
            return backward(g)

    return type("Own", (TorchBackend,), {"ops": {"neg": lambda x: Neg.apply(x)}})()


def negate(x):
    return -x


@pytest.fixture(params=[on_numpy, on_torch])
def make_backend(request):
    return request.param


def test_write_first_runs_backward_on_another_sign_and_size(make_backend):
    seen = []
    backend = make_backend(negate, lambda g: (seen.append(g.tolist()), -g)[1])
    outcome = backend.execute(make_call(mode=WRITE))
    assert seen == [(-3 * G).tolist(), G.tolist()]
    assert outcome.gradients["input"].tolist() == (-G).tolist()


def test_accumulate_adds_two_passes_to_the_initial_gradient(make_backend):
    call = make_call(mode=ACCUMULATE, initial_gradients={"input": make_buffer(INITIAL)})
    outcome = make_backend(negate, negate).execute(call)
    assert outcome.gradients["input"].tolist() == (INITIAL - 2 * G).tolist()


def test_repeat_reports_the_last_calls_outputs_and_the_sum_of_the_gradients(make_backend):
    calls = iter(range(1, 100))
    outcome = make_backend(lambda x: x * next(calls), negate).execute(make_call(mode=REPEAT))
    assert outcome.outputs[0].tolist() == (REPEATED_CALLS * X).tolist()
    assert outcome.gradients["input"].tolist() == (-REPEATED_CALLS * G).tolist()


def test_a_gradient_that_is_the_upstream_gradient_itself_adds_up_rightly(make_backend):
    outcome = make_backend(negate, lambda g: g).execute(make_call(mode=REPEAT))
    assert outcome.gradients["input"].tolist() == (REPEATED_CALLS * G).tolist()


def test_micro_batches_add_up_over_runs_that_share_an_input(make_backend):
    backend, call = make_backend(negate, negate), make_call(mode=MICRO_BATCHES)
    adapter, kernel = backend._adapter, backend.ops["neg"]
    shared = SharedBuffers(adapter)
    for count in (1, 2, 3):
        outcome = Run(adapter, lambda given: kernel(given["input"]), call, shared.upload).finish()
        assert outcome.gradients["input"].tolist() == (-count * G).tolist()


@pytest.mark.parametrize(("mode", "additions"), [(ACCUMULATE, 2), (REPEAT, REPEATED_CALLS)])
def test_on_torch_autograd_itself_accumulates(mode, additions):
    added = []

    def neg(x):
        if not x._post_accumulate_grad_hooks:
            x.register_post_accumulate_grad_hook(added.append)
        return -x

    initial = {"input": make_buffer(INITIAL)} if mode == ACCUMULATE else {}
    backend = type("Own", (TorchBackend,), {"ops": {"neg": neg}})()
    assert not backend.execute(make_call(mode=mode, initial_gradients=initial)).error
    assert len(added) == additions


def test_new_data_goes_into_the_very_same_tensor(make_backend):
    calls = make_call(), make_call(INITIAL)
    memory = ReusedMemory(make_backend(negate, negate)._adapter, calls)
    first, second = (memory.upload("input", call.buffers["input"]).tensor for call in calls)
    assert first is second
    assert first.tolist() == INITIAL.tolist()


def test_an_op_that_the_backend_lacks_is_unsupported(make_backend):
    call = replace(make_call(), op=OPS["abs"].spec)
    error = make_backend(negate, negate).execute(call).error
    assert error.kind == "unsupported"
    assert "no kernel for abs" in error.message


class ThirdParty(ArrayBackend):
    """A library with views, whose allocator opcheck knows nothing of."""

    upload, download = NumpyBackend.upload, NumpyBackend.download
    is_tensor, view = NumpyBackend.is_tensor, NumpyBackend.view


def judge_guards(base, kernel):
    members = {"ops": {"neg": kernel}, "backward": {"neg": lambda g, x: -g}}
    cases = CHECKS["memory"].list_cases(OPS["neg"], "float32", "quick")
    case = next(case for case in cases if case.ordeal == "guards")
    return CHECKS["memory"].run(Trial(OPS["neg"], case, 0), type("Own", (base,), members)())


def test_guards_do_not_pass_where_allocations_were_not_poisoned():
    assert judge_guards(NumpyBackend, negate).status == "pass"
    verdict = judge_guards(ThirdParty, negate)
    assert verdict.status == "unsupported"
    assert "does not poison" in verdict.note


def test_a_write_past_an_input_fails_even_there():
    def write_past(x):
        np.lib.stride_tricks.as_strided(x, [x.size + 1], [x.itemsize])[-1] = 0
        return -x

    verdict = judge_guards(ThirdParty, write_past)
    assert [(f.tensor, f.symptom) for f in verdict.findings] == [("input", "out-of-bounds")]


def test_a_library_without_float32_is_not_taken_for_a_lost_device():
    class Narrow(ThirdParty):
        ops = {"neg": lambda x: 1 // 0}

        def upload(self, array):
            if array.dtype == np.float32:
                raise NotImplementedError("no float32")
            return array.copy()

    call = Call(OPS["neg"].spec, "float64", {"input": make_buffer(np.ones(3))})
    assert Narrow().execute(call).error.kind == "exception"
