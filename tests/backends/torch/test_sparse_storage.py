"""Sparse operands reach a kernel as sparse tensors, and results must keep their storage."""

import pytest
import torch
import torch.nn.functional as F

import opcheck
from opcheck.backends.torch.kernels import KERNELS

QUICK = {"dtypes": "float32", "level": "quick", "checks": "parity"}


def test_operands_are_real_sparse_tensors_of_every_density():
    seen = set()

    def kernel(input, other):
        if input.layout is not torch.strided and input.numel():
            share = input.values().numel() / input.numel()
            seen.add((input.layout, input.sparse_dim(), share if share in (0, 1) else 0.5))
        return KERNELS["sparse_add"](input, other)

    assert opcheck.check("sparse_add", kernel, dtypes="float32")
    kinds = ((torch.sparse_csr, 2), (torch.sparse_coo, 1))
    assert seen == {(*kind, share) for kind in kinds for share in (0, 0.5, 1)}


def past_the_last_row(input, rows):
    index, values = (
        torch.tensor([[len(input)]]),
        input.new_ones(1, *input.shape[1:], layout=torch.strided),
    )
    return torch.sparse_coo_tensor(index, values, input.shape, check_invariants=False)


@pytest.mark.parametrize(
    ("op", "kernel", "finding"),
    [
        ("sparse_add", lambda a, b: a.to_dense() + b.to_dense(), ("output", "storage")),
        ("sparse_retain", lambda x, rows: x, ("output", "value")),
        ("sparse_retain", past_the_last_row, ("output", "storage")),
        (
            "sparse_dot",
            lambda a, b, transpose=False: KERNELS["sparse_dot"](a.detach(), b, transpose),
            ("grad.input", "missing"),
        ),
        (
            "embedding",
            lambda *args, sparse=False, **more: F.embedding(*args, **more),
            ("grad.weight", "storage"),
        ),
        ("relu", lambda x: x.relu().to_sparse(), ("output", "storage")),
        (
            "sgd",
            lambda *args, lazy=False, **more: KERNELS["sgd"](*args, **more),
            ("params.0", "value"),
        ),
    ],
)
def test_planted_faults_fail(op, kernel, finding, findings_of, failure_of):
    options = QUICK | ({"level": "standard", "where": "*lazy*"} if op == "sgd" else {})
    assert finding in findings_of(failure_of(op, kernel, **options))
