"""Each fault of memory, state, streams or repeatability is caught, and its sound twin passes."""

import pytest
import torch

import opcheck
from benchmarks.kernels.twins import ON_HOST
from benchmarks.kernels.twins_cuda import ON_CUDA
from tests.helpers import failure_of

ON_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
TWINS = [pytest.param(twins, "cpu", id=name) for name, twins in ON_HOST.items()]
TWINS += [pytest.param(t, "cuda", id=f"CUDA: {name}", marks=ON_GPU) for name, t in ON_CUDA.items()]


def options(twins, device):
    dtypes = ["float32", "float16"] if twins.ordeal == "after_dtype" else "float32"
    return {"device": device, "dtypes": dtypes, "gradients": twins.gradients}


@pytest.mark.parametrize(("twins", "device"), TWINS)
def test_the_fault_fails_its_ordeal(twins, device):
    failure = failure_of(
        twins.op,
        twins.make(True),
        checks=twins.check,
        where=lambda case: (case.ordeal or "").startswith(twins.ordeal),
        **options(twins, device),
    )
    assert any(twins.words in result.message for result in failure.results if result.fails())


@pytest.mark.parametrize(("twins", "device"), TWINS)
def test_its_twin_passes_every_ordeal(twins, device):
    checks = {"determinism", "memory", twins.check}
    results = opcheck.check(twins.op, twins.make(False), checks=checks, **options(twins, device))
    assert any(r.status == "pass" and twins.ordeal in r.id for r in results)


@pytest.mark.parametrize(
    "name", [name for name, twins in ON_HOST.items() if twins.ordeal not in ("guards", "seeded")]
)
def test_comparing_values_once_misses_it(name):
    twins = ON_HOST[name]
    assert opcheck.check(twins.op, twins.make(True), checks="parity", **options(twins, "cpu"))


def grows_its_output(x):
    return torch.neg(x, out=torch.empty(1, dtype=x.dtype).resize_(x.shape))


def test_guard_bands_let_an_allocation_grow():
    options = {"checks": "memory", "dtypes": "float32", "gradients": False, "level": "quick"}
    assert {result.status for result in opcheck.check("neg", grows_its_output, **options)} == {
        "pass"
    }


def test_a_kernel_is_called_in_no_dtype_that_was_left_out():
    seen = set()
    results = opcheck.check(
        "neg", lambda x: seen.add(x.dtype) or -x, checks="memory", dtypes=["float64", "float16"]
    )
    assert seen == {torch.float64, torch.float16}
    assert sum("after_dtype" in result.id for result in results) == 2
