"""Large cases on array backends, scaled down: here an offset wraps round at 2**16 elements."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from opcheck.backends import ArrayBackend, NumpyBackend, tiles
from opcheck.backends.driver import GIB, HEADROOM
from opcheck.backends.repeats import lay_out_repeats
from opcheck.checks import CHECKS
from opcheck.checks.trial import Trial
from opcheck.core.call import BOTH, FORWARD, Buffer
from opcheck.core.dtypes import numpy_dtype
from opcheck.core.tiling import Tile, Tiling
from opcheck.reference.ops import OPS

LIMIT = 2**16
CASES = CHECKS["large"].list_cases(OPS["neg"], "float16", "full")


class WithoutViews(ArrayBackend):
    """It has the three required members and no others."""

    upload, download = NumpyBackend.upload, NumpyBackend.download
    is_tensor = NumpyBackend.is_tensor


def negate(x):
    return -x


def negate_with_narrow_offsets(x):
    return -x.ravel()[np.arange(x.size).astype(np.uint16)].reshape(x.shape)


def make_backend(base=NumpyBackend, forward=negate, backward=negate, **members):
    members |= {"ops": {"neg": forward}, "backward": {"neg": lambda g, x: backward(g)}}
    return type("Own", (base,), members)()


def judge(backend, case=CASES[0], elements=LIMIT):
    tiling = replace(case.large.tiling, elements=(elements,))
    case = replace(case, large=replace(case.large, tiling=tiling))
    return CHECKS["large"].run(Trial(OPS["neg"], case, 0), backend)


@pytest.mark.parametrize("base", [NumpyBackend, WithoutViews])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.large.name)
def test_an_offset_that_wraps_fails_and_its_twin_passes(base, case):
    assert judge(make_backend(base), case).status == "pass"
    for which, tensor in (("forward", "output"), ("backward", "grad.input")):
        verdict = judge(make_backend(base, **{which: negate_with_narrow_offsets}), case)
        assert (verdict.status, verdict.findings[0].tensor) == ("fail", tensor)
        assert "right by itself" in verdict.note


def test_the_limit_is_2_gib_unless_the_backend_measures_its_memory(monkeypatch):
    monkeypatch.setattr(tiles, "measure_host_memory", lambda: 64 * GIB)
    assert "2 GiB may be used" in judge(make_backend(), elements=2**31).note
    verdict = judge(make_backend(measure_free_memory=lambda self: HEADROOM + LIMIT))
    assert verdict.status == "unsupported"
    assert "0 GiB may be used" in verdict.note


@pytest.mark.parametrize(
    ("card", "free", "copies"), [("host", None, 3), ("host", 80 * GIB, 3), ("gpu", 80 * GIB, 2)]
)
def test_the_hosts_memory_must_hold_the_copies(monkeypatch, card, free, copies):
    backend = make_backend(card=lambda self: card, measure_free_memory=lambda self: free)
    monkeypatch.setattr(tiles, "_estimate_bytes", lambda call, tiling: GIB)
    monkeypatch.setattr(tiles, "measure_host_memory", lambda: copies * GIB)
    assert judge(backend).status == "pass"
    monkeypatch.setattr(tiles, "measure_host_memory", lambda: copies * GIB - 1)
    verdict = judge(backend)
    assert verdict.status == "unsupported"
    assert "memory is short" in verdict.note


def test_a_kernel_that_runs_out_of_memory_is_unsupported():
    def greedy(x):
        if x.size > LIMIT:
            raise MemoryError
        return -x

    verdict = judge(make_backend(forward=greedy))
    assert verdict.status == "unsupported"
    assert "the kernel wants more" in verdict.note


@pytest.mark.parametrize(
    ("base", "passes"), [(NumpyBackend, {FORWARD, BOTH}), (WithoutViews, set())]
)
def test_only_a_library_that_can_be_waited_for_is_timed(base, passes):
    call = Trial(OPS["neg"], CASES[0], 0).evaluation.call
    tiling = Tiling({"input": Tile()}, counts=(3,))
    outcome = make_backend(base).execute(replace(call, tiling=tiling, timed=True))
    assert not outcome.error
    assert outcome.timings.keys() == passes


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "int32", "uint8", "bool"])
def test_extremes_from_the_bits_are_those_of_the_values(dtype):
    values = [-2, -1, 0, 1, 2, *([-np.inf, np.inf, np.nan, -np.nan] if "float" in dtype else [])]
    large = np.array([*itertools.product(values, repeat=3)]).T.astype(numpy_dtype(dtype))
    least, greatest = make_backend()._adapter.download_extremes(large, large.shape, (0,))
    wide = large.astype(np.float64)
    np.testing.assert_array_equal(least.astype(np.float64), wide.min(0))
    np.testing.assert_array_equal(greatest.astype(np.float64), wide.max(0))


def tile(small, how, count=2):
    strides = tuple(stride // small.itemsize for stride in small.strides)
    buffer = Buffer(small.ravel("K"), small.shape, strides)
    return make_backend()._adapter.upload_tiled(buffer, lay_out_repeats(buffer, how, count)).tensor


def test_repeats_lie_along_an_axis_by_blocks_or_on_the_diagonal():
    small = np.arange(1.0, 13).reshape(4, 3)
    assert np.array_equal(tile(small, Tile((1,))), np.tile(small, (1, 2)))
    assert np.array_equal(tile(small, Tile(blocks=2)), small[[0, 1, 0, 1, 2, 3, 2, 3]])
    assert np.array_equal(tile(small, Tile((0, 1))), np.kron(np.eye(2), small))


def test_channels_stay_last():
    small = np.arange(24.0).reshape(2, 4, 3).transpose(0, 2, 1)
    large = tile(small, Tile())
    assert np.array_equal(large, np.tile(small, (2, 1, 1)))
    assert large.strides == small.strides
