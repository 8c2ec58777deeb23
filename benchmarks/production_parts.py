"""The measurements of benchmarks/production.py. The tests of production sizes make them too."""

import gc
import resource
import warnings
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from time import perf_counter
from unittest.mock import patch

import torch

import opcheck
from benchmarks.kernels.fused import LAYERS
from opcheck.api import failures, schedule
from opcheck.cases.values import Draw, draw_values
from opcheck.checks.reruns import Rerunner
from opcheck.core.case import ORDINARY
from opcheck.core.operand import Operand
from opcheck.core.result import Verdict

PASSES, FAILS, UNJUDGED = "passes", "fails", "is not judged"
# Within this factor of its limit, a result may fall on either side with another seed.
CLOSE = 2


@dataclass
class Call:
    """What one call of opcheck gave, and what it cost.

    message: the text of its failure. case_seconds: the part of the time that its cases took.
    peak: the most bytes that the process's tensors held on a GPU, or its peak RSS on a CPU.
    """

    results: list
    message: str
    seconds: float
    case_seconds: float
    peak: int

    @property
    def verdict(self):
        if any(result.fails() for result in self.results):
            return FAILS
        return UNJUDGED if self.message else PASSES

    @property
    def budget_used(self):
        return max((result.budget_used or 0 for result in self.results), default=0)


def read_clock(device):
    if device != "cpu":
        torch.cuda.synchronize()
    return perf_counter()


def read_peak(device):
    if device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return torch.cuda.max_memory_allocated()


def free_memory(device):
    gc.collect()
    if device != "cpu":
        torch.cuda.empty_cache()


@contextmanager
def limit_memory(limit):
    """Hold this process to so many bytes of the GPU."""
    free_memory("cuda")
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(limit / total, 1.0))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@contextmanager
def skip_diagnosis():
    """Leave out the search for a failure's cause, which takes most of a failing call's time."""
    with (
        patch.object(Verdict, "with_diagnosis", lambda self, _: replace(self, diagnose=None)),
        patch.object(Rerunner, "rerun", lambda *_: None),
        patch.object(failures, "_explain_by_sizes", lambda failing, _: failing),
    ):
        yield


def measure(device, check, /, *args, **kwargs):
    """Call `opcheck.compare` or `opcheck.check_model`."""
    run_cases, spans = schedule.run_cases, []

    def run_timed(*args, **kwargs):
        began = read_clock(device)
        for result in run_cases(*args, **kwargs):
            spans.append(read_clock(device) - began)
            yield result
            began = perf_counter()

    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
    began = read_clock(device)
    try:
        with patch.object(schedule, "run_cases", run_timed):
            results, message = check(*args, **kwargs), ""
    except opcheck.CheckFailed as failure:
        results, message = failure.results, str(failure)
    return Call(results, message, read_clock(device) - began, sum(spans), read_peak(device))


def compare_whole(workload, device, seed=0, fault=None, **options):
    """Make a default call of `opcheck.compare`, under the kernel's contract."""
    kernel = workload.faults[fault] if fault else workload.kernel
    inputs = workload.make_inputs(device, seed)
    options = workload.options | options
    return measure(
        device, opcheck.compare, kernel, workload.reference, *inputs, seed=seed, **options
    )


def compare_given(workload, device, seed=0, fault=None):
    """Make a call that is limited to the parity case at the given shape, with gradients."""
    with skip_diagnosis():
        call = compare_whole(workload, device, seed, fault, checks="parity", where="*:bfloat16:")
    assert len(call.results) == 1, call.results
    return call


def time_peer(workload, device):
    """Return the seconds that a hand-written float64 test of the output and gradients takes."""
    inputs = workload.make_inputs(device)

    def differentiate(function, inputs, upstream=None):
        y = function(*inputs)
        upstream = torch.randn_like(y) if upstream is None else upstream.to(y.dtype)
        gradients = torch.autograd.grad(y, [x for x in inputs if x.requires_grad], upstream)
        return [y.detach(), *gradients], upstream

    began = read_clock(device)
    found, upstream = differentiate(workload.kernel, inputs)
    wide = [x.detach().double().requires_grad_() if x.requires_grad else x for x in inputs]
    exact, _ = differentiate(workload.reference, wide, upstream)
    for got, wanted in zip(found, exact, strict=True):
        with suppress(AssertionError):  # only its time matters, and no tolerance suits all five
            torch.testing.assert_close(got.double(), wanted, rtol=2e-2, atol=2.0)
    return read_clock(device) - began


def list_fused_kernels():
    """List each kernel of kernels/fused.py as its layer's name and its own."""
    return [(name, label) for name, x in LAYERS.items() for label in x.sound | x.faulty]


def compare_on_both_judges(name, label, dtype, device):
    """Return the parity calls of a small fused kernel, judged on NumPy and on the device."""
    layer, calls = LAYERS[name], []
    kernel, inputs = (
        (layer.sound | layer.faulty)[label],
        layer.inputs(getattr(torch, dtype), device),
    )
    for is_large in (False, True):

        def require_judge(case, is_large=is_large):
            assert bool(case.device) == is_large, f"{case.id} would get the other judge"
            return True

        options = {"checks": "parity", "level": "quick", "where": require_judge}
        with (
            patch("opcheck.api.torch.dry_runs.LARGE_ELEMENTS", 0 if is_large else 2**62),
            patch("opcheck.cases.data._draw_on_device", _draw_on_host),
            patch.object(failures, "_ENOUGH_FAILURES", 4),
            skip_diagnosis(),
            warnings.catch_warnings(action="ignore"),
        ):
            calls += [measure(device, opcheck.compare, kernel, layer.reference, *inputs, **options)]
    return calls


def _draw_on_host(device, shape, dtype, rng):
    """Give both judges the same upstream gradient."""
    return draw_values(Draw(Operand(shape, "parameter"), dtype, rng), ORDINARY)


def pair_results(host, device):
    """Return the two judges' results for each case that both calls ran."""
    by_id = {result.id: result for result in device.results}
    return [(result, by_id[result.id]) for result in host.results if result.id in by_id]


def is_close_call(first, second):
    """True if both results lie so near their limits that the noise samples' draw decides."""
    return all(1 / CLOSE <= (result.budget_used or 0) <= CLOSE for result in (first, second))
