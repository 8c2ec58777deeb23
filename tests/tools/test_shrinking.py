import os

import numpy as np
import pytest

from opcheck import Toggle
from opcheck.backends import NumpyBackend
from opcheck.core.options import Options
from opcheck.runner.child import describe
from opcheck.runner.execution import run_cases
from opcheck.runner.handles import BackendHandle, start_backends
from opcheck.runner.ids import parse_id
from opcheck.runner.plan import make_plan
from opcheck.tools.shrinking import shrink

PLAN = make_plan(Options())


def negation_wrong_if(is_wrong):
    return lambda x: -x * x.dtype.type(1.5 if is_wrong(x) else 1)


def shrunk(kernel, words, op="neg", check="parity", members=(), **limits):
    backend = type("Own", (NumpyBackend,), {"name": "own", "ops": {op: kernel}, **dict(members)})()
    handle = BackendHandle(describe(backend), backend, [], lambda result_id, case: result_id)
    case = parse_id(f"own:{check}:{op}:float32:{words}").case
    [result] = run_cases([(check, case)], [handle], PLAN)
    small = shrink(case, result, handle, PLAN, **{"seconds": 600} | limits)
    assert parse_id(small.result.id).case.id == small.case.id
    return small


def shrunk_in_a_child(source, result_id, timeout=None):
    plan = PLAN.with_options(backends=(source,), timeout=timeout)
    _, _, check, case = parse_id(result_id)
    with start_backends(plan) as [handle]:
        [result] = run_cases([(check, case)], [handle], plan)
        return shrink(case, result, handle, plan, seconds=600)


@pytest.mark.parametrize(
    ("is_wrong", "start", "end"),
    [
        (lambda n: n > 256, 4097, 257),
        (lambda n: n >= 300, 769, 300),
        (lambda n: n % 64 == 0, 4096, 64),
        (lambda n: n > 32 and n % 32 == 7, 1031, 39),
        (lambda n: n % 7 == 0, 1001, 7),
    ],
)
def test_a_size_shrinks_to_its_boundary_even_if_larger_ones_pass(is_wrong, start, end):
    kernel = negation_wrong_if(lambda x: is_wrong(len(x)))
    small = shrunk(kernel, f"rows={start},cols=19,values=large,input@stepped,gradients=off")
    assert small.case.id == f"neg:float32:rows={end},cols=1,gradients=off"
    assert small.boundary == f"passes with {end - 1} rows, fails with {end}"
    assert small.is_smallest
    assert small.tries < 50


def test_a_layout_that_the_fault_needs_stays_and_is_named():
    kernel = negation_wrong_if(lambda x: not x.flags.c_contiguous)
    small = shrunk(kernel, "rows=33,cols=19,input@transposed")
    assert small.case.id == "neg:float32:rows=2,cols=2,input@transposed,gradients=off"
    assert "passes without input@transposed" in small.boundary


def test_it_does_not_slip_into_another_failure():
    def kernel(x):
        if len(x) < 10:
            raise ValueError("too few rows")
        return -x + 1

    small = shrunk(kernel, "rows=100,cols=3,gradients=off")
    assert (small.case.params["rows"], small.result.findings[0].symptom) == (10, "value")
    assert small.boundary == ""


def test_it_stops_well_above_the_budget():
    small = shrunk(
        lambda x: np.exp(x.astype(float)).astype(x.dtype) * np.float32(1 + len(x) * 2.0**-22),
        "rows=3000,cols=1,gradients=off",
        op="exp",
    )
    assert small.case.params["rows"] < 3000
    assert small.result.budget_used >= 4
    assert f"with {small.case.params['rows'] - 1} rows" not in small.boundary


def test_needless_toggles_and_modes_go():
    toggles = {"toggles": [Toggle(name, fresh=False) for name in ("FAST", "IDLE")]}
    kernel = negation_wrong_if(lambda x: "FAST" in os.environ)
    small = shrunk(kernel, "rows=5,cols=19,+FAST=1,+IDLE=1", check="toggles", members=toggles)
    assert (small.result.check, small.case.setting) == ("toggles", (("FAST", "1"),))

    backward = {"backward": {"neg": lambda gradient, x: gradient}}
    small = shrunk(np.negative, "rows=5,cols=19,gradients=repeat", check="modes", members=backward)
    assert small.result.id == "own:parity:neg:float32:rows=1,cols=1"


def test_it_keeps_to_its_limits():
    kernel, words = negation_wrong_if(lambda x: len(x) > 256), "rows=4097,cols=19,gradients=off"
    small = shrunk(kernel, words, tries=5)
    assert (small.tries, small.is_smallest, small.result.status) == (5, False, "fail")
    assert "a smaller case may fail too" in small.message
    assert shrunk(kernel, words, where=lambda c: c.params["cols"] > 3).case.params["cols"] == 4


def test_a_case_that_passes_stays_as_it_is():
    small = shrunk(np.negative, "rows=5,cols=19,gradients=off")
    assert (small.result.status, small.tries) == ("pass", 0)


@pytest.mark.parametrize(
    ("end", "timeout"), [("os.abort()", None), ("__import__('time').sleep(60)", 1)]
)
def test_crashes_and_hangs_shrink(bare_backend, end, timeout):
    source = bare_backend(f"{{'neg': lambda x: {end} if len(x) > 4 else -x}}")
    small = shrunk_in_a_child(
        source, "bare:parity:neg:float32:rows=9,cols=1,gradients=off", timeout
    )
    assert (small.result.status, small.boundary) == ("crash", "passes with 4 rows, fails with 5")


def test_the_small_case_fails_without_the_tries_before_it(bare_backend):
    spoilt_for_good = "lambda x, seen=[]: seen.append(len(x)) or (x if max(seen) > 2 else -x)"
    source = bare_backend(f"{{'neg': {spoilt_for_good}}}")
    small = shrunk_in_a_child(source, "bare:parity:neg:float32:rows=9,cols=1,gradients=off")
    assert small.boundary == "passes with 2 rows, fails with 3"
