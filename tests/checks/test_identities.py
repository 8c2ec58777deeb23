"""The check `identities`: each holds on PyTorch, and fails when its other side is wrong."""

import pytest
import torch
import torch.nn.functional as F

import opcheck
from opcheck.backends.torch import TorchBackend
from opcheck.backends.torch.kernels import KERNELS
from opcheck.checks import identities
from opcheck.checks.trial import Trial
from opcheck.core.identities import IDENTITIES
from opcheck.reference.ops import OPS


def verdicts(op, name, **changed):
    backend = type("Changed", (TorchBackend,), {"ops": KERNELS | changed})()
    chosen = [
        c for c in identities.list_cases(OPS[op], "float64", "standard") if c.identity == name
    ]
    return [identities.run(Trial(OPS[op], case, 0), backend) for case in chosen]


@pytest.mark.parametrize(("name", "op"), [(n, op) for n, i in IDENTITIES.items() for op in i.ops])
def test_it_holds(name, op):
    assert {verdict.status for verdict in verdicts(op, name)} == {"pass"}


def test_the_other_kernels_may_name_their_parameters_as_they_like():
    def batch_norm(x, mean, variance, gain, shift, learning, rate, epsilon):
        return F.batch_norm(x, mean, variance, gain, shift, learning, rate, epsilon)

    found = verdicts("sync_batch_norm", "whole_batch", batch_norm=batch_norm)
    assert {verdict.status for verdict in found} == {"pass"}


def gru_wrong_if(condition):
    def kernel(input, weights, **options):
        return KERNELS["gru"](input * (1.001 if condition(options) else 1), weights, **options)

    return kernel


@pytest.mark.parametrize(
    ("name", "op", "changed"),
    [
        ("unrolled", "lstm", {"sigmoid": F.hardsigmoid}),
        ("unrolled", "rnn_tanh", {"flatten": lambda x: x.t().flatten()}),
        ("two_ways", "gru", {"gru": gru_wrong_if(lambda options: "bidirectional" not in options)}),
        ("alone", "gru", {"gru": gru_wrong_if(lambda options: "lengths" not in options)}),
        ("whole_batch", "sync_batch_norm", {"batch_norm": lambda x, *_, **__: torch.tanh(x)}),
    ],
)
def test_a_fault_on_the_other_side_fails_and_is_placed_there(name, op, changed):
    failed = [verdict for verdict in verdicts(op, name, **changed) if verdict.status == "fail"]
    assert failed
    assert all(verdict.note.startswith("the op itself is right") for verdict in failed)


def test_shards_that_keep_their_own_statistics_fail():
    def unsynchronised(inputs, *args, **options):
        return [F.batch_norm(x, *args, training=True, **options) for x in inputs]

    found = verdicts("sync_batch_norm", "whole_batch", sync_batch_norm=unsynchronised)
    assert {"output.0", "running_var", "grad.inputs.0"} <= {f.tensor for f in found[0].findings}


def test_one_function_gets_the_identities_that_need_no_other_kernel():
    results = opcheck.check("gru", KERNELS["gru"], checks="identities", dtypes="float32")
    assert {(r.id.rpartition("=")[2], r.status) for r in results} == {
        ("unrolled", "unsupported"),
        ("two_ways", "pass"),
        ("alone", "pass"),
    }
