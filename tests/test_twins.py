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
