"""Times the checks beside their peers: python -m benchmarks.speed [PART]...

The parts are run (a whole `opcheck run`), one_op (`opcheck.check` in one dtype, on the costliest
ops or on those of --op), parity, gradients and scaling.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import tracemalloc
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
from torch import Tensor

import opcheck
from benchmarks.peers import gradcheck_rejects, is_plain, list_ordinary_calls, our_cases
from opcheck.api.running import wrap_backend
from opcheck.backends.binding import flatten, invoke
from opcheck.backends.torch.function import FunctionBackend
from opcheck.backends.torch.kernels import KERNELS
from opcheck.backends.torch.tensors import upload
from opcheck.cases.generate import CaseGenerator
from opcheck.core.call import Call
from opcheck.core.case import Case, substitute
from opcheck.core.dtypes import TESTABLE_DTYPES
from opcheck.core.options import Options
from opcheck.core.result import Result
from opcheck.reference.evaluation import Evaluation
from opcheck.reference.ops import OPS
from opcheck.report.reading import read_report
from opcheck.runner.execution import run_cases
from opcheck.runner.ids import parse_id
from opcheck.runner.plan import make_plan
from opcheck.runner.workers import count_cores

# PyTorch takes seconds to import these, which would count against whichever op came first.
_IMPORTED_AT_FIRST_USE = ("torch._dynamo", "torch._decomp.decompositions_for_jvp")
_SLOWEST = 8
# `one_op --op '*'` shows whether these are still the costliest.
_COSTLIEST = ("lstm", "gru", "gated_delta_rule", "conv_transpose3d", "scaled_dot_product_attention")
GRADIENT_INPUTS = 4096
SCALED = {"tanh": 2**17, "sum": 2**17, "softmax": 2**17, "layer_norm": 2**16, "conv2d": 2**15}


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    def once() -> float:
        start = perf_counter()
        work()
        return perf_counter() - start

    return min(once() for _ in range(repeats))


def time_peer(cases: Iterable[Case]) -> float:
    """Return the time of a test by hand on those cases that PyTorch takes."""
    calls = (Evaluation(OPS[case.op], case, 0).call for case in cases if is_plain(case))
    return sum(seconds(by_hand(call)) for call in calls)


def time_ordinary_peer(ops: Iterable[str], device: str = "cpu") -> str:
    """Time the test that people write by hand, which tries far less."""
    tests = (by_hand(call, device) for op in ops for call in list_ordinary_calls(op))
    times = [seconds(test, repeats=2) for test in tests]  # a first call may import or compile
    return f"{sum(times):.2f} s for {len(times):,} cases"


def list_passed(results: Iterable[Result]) -> list[Case]:
    """List the parity cases that passed. On the others PyTorch may crash this process."""
    passed = (r for r in results if r.check == "parity" and r.status == "pass" and r.op in KERNELS)
    return [parse_id(text).case for text in {":parity:" + r.id.split(":", 2)[2] for r in passed}]


def run(options: argparse.Namespace) -> None:
    selection = [f"--backend={name}" for name in options.backend or ()]
    selection += [f"--op={glob}" for glob in options.op or ()]
    with tempfile.TemporaryDirectory() as folder:
        start = perf_counter()
        command = [sys.executable, "-m", "opcheck", "run", "--out", folder, *selection]
        done = subprocess.run(command, capture_output=True, text=True)
        taken = perf_counter() - start
        if done.returncode not in (0, 1):  # the run is incomplete, so its time says nothing
            raise SystemExit(done.stdout + done.stderr)
        [summary] = read_report([Path(folder)]).runs
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"opcheck run: {taken:.0f} s for {len(summary.results):,} cases on "
        f"{' and '.join(summary.plan.backends)}, {len(summary.failures)} failed, with "
        f"{count_cores()} cores and {used.ru_utime + used.ru_stime:.0f} s of their time. "
        f"Largest process {used.ru_maxrss / 1024:.0f} MB",
        flush=True,
    )
    if not options.no_peer:
        device = "cuda" if "torch-cuda" in summary.plan.backends else "cpu"
        peer = time_ordinary_peer({r.op for r in summary.results} & KERNELS.keys(), device)
        print(
            f"    assert_close on the same ops and dtypes, but with ordinary inputs only, in one "
            f"process on {device} and without its start: {peer}"
        )


def one_op(options: argparse.Namespace) -> None:
    def check(op: str) -> list[Result]:
        try:
            return opcheck.check(op, KERNELS[op], dtypes=dtypes[op])
        except opcheck.CheckFailed as failure:  # only a backend lists PyTorch's faults as known
            return list(failure.results)

    ops = [op for op in KERNELS if any(fnmatchcase(op, glob) for glob in options.op or _COSTLIEST)]
    offered = {op: OPS[op].spec.dtypes for op in ops}
    dtypes = {op: options.dtype if options.dtype in own else own[0] for op, own in offered.items()}
    for module in _IMPORTED_AT_FIRST_USE:
        import_module(module)
    times, results = {}, {}
    for op in ops:
        start = perf_counter()
        results[op] = check(op)
        times[op] = perf_counter() - start
        print(f"{op}: {times[op]:.1f} s", file=sys.stderr, flush=True)
    print(
        f"opcheck.check, {len(ops)} ops: a median of {median(times.values()):.1f} s. The slowest:"
    )
    for op in sorted(times, key=times.__getitem__, reverse=True)[:_SLOWEST]:
        words = [f"    {op} in {dtypes[op]}: {times[op]:.1f} s for {len(results[op])} cases"]
        words += ["with failures"] * any(result.fails() for result in results[op])
        if not options.no_peer:
            cases = list_passed(results[op])
            words += [f"assert_close on the {len(cases)} of parity: {time_peer(cases):.1f} s"]
        print(*words, sep=", ", flush=True)


def by_hand(call: Call, device: str = "cpu") -> Callable[[], None]:
    """The test alone: its tensors are made beforehand."""
    tensors = {name: upload(b, torch.device(device)).tensor for name, b in call.buffers.items()}
    upstream = [b and upload(b, torch.device(device)).tensor for b in call.upstream]
    state = [name for name, buffer in call.buffers.items() if buffer.is_state]

    def results(own: dict[str, Tensor]) -> list[Tensor]:
        returned = invoke(KERNELS[call.op.name], call.op.signature, substitute(call.arguments, own))
        outputs = [] if returned is None else flatten(returned)
        pairs = [(y, g.to(y)) for y, g in zip(outputs, upstream, strict=False) if y.requires_grad]
        learning = [x for x in own.values() if x.requires_grad]
        ys, gs = zip(*pairs, strict=True) if pairs else ((), ())
        found = torch.autograd.grad(ys, learning, gs, allow_unused=True) if pairs else ()
        return [*outputs, *(own[name] for name in state), *(g for g in found if g is not None)]

    def test() -> None:
        exact = {
            name: x.detach().double().requires_grad_(x.requires_grad)
            if x.is_floating_point()
            else x
            for name, x in tensors.items()
        }
        with suppress(AssertionError, IndexError, RuntimeError, ValueError):
            for got, wanted in zip(results(tensors), results(exact), strict=True):
                torch.testing.assert_close(got, wanted.to(got.dtype), equal_nan=True)

    return test


def checked(op: str, cases: list[Case], backends: int = 1) -> None:
    """With the making of the data, the reference and the budgets."""
    plan, backend = make_plan(Options(ops=[op])), FunctionBackend(op, KERNELS[op], "cpu", None)
    handles = [wrap_backend(backend, plan, lambda result_id, _: result_id)] * backends
    list(run_cases([("parity", case) for case in cases], handles, plan))


def parity() -> None:
    times = {}
    for op in KERNELS:
        cases = our_cases(OPS[op], "float32", "quick")
        tests = [by_hand(Evaluation(OPS[op], case, 0).call) for case in cases]
        checked(op, cases[:1])
        peer = sum(map(seconds, tests))
        one, three = (seconds(partial(checked, op, cases, count)) for count in (1, 3))
        times[op] = one, (three - one) / 2, peer
    for index, words in enumerate(("the first backend", "each further one")):
        ratios = {op: own[index] / own[2] for op, own in times.items()}
        worst = ", ".join(f"{op} {ratios[op]:.1f}" for op in sorted(ratios, key=ratios.get)[-3:])
        print(f"parity, {words}: {median(ratios.values()):.1f} times the peer. At worst: {worst}")
    print(f"{len(times)} ops, at a median of {median(own[0] for own in times.values()):.2f} s")


def grown(op: str, dtype: str, elements: int) -> Case:
    space = OPS[op].space
    return space.make_case(op, dtype, CaseGenerator(space, dtype).grow({}, elements))


def gradients() -> None:
    for op in ("conv2d", "lstm", "layer_norm"):
        case = next(
            case
            for elements in range(256, 2 * GRADIENT_INPUTS, 64)
            for case in [grown(op, "float64", elements)]
            if sum(case.operands[name].size for name in case.grad_operands) >= GRADIENT_INPUTS
        )
        check = partial(opcheck.check, op, KERNELS[op], dtypes="float64", checks="parity")
        ours = seconds(partial(check, where=case.id), repeats=3)
        peer = seconds(partial(gradcheck_rejects, KERNELS[op], Evaluation(OPS[op], case, 0).call))
        inputs = sum(case.operands[name].size for name in case.grad_operands)
        print(
            f"{op}, {inputs} inputs: {ours:.3f} s, gradcheck {peer:.1f} s, {peer / ours:.0f} times"
        )


def cost_of(case: Case) -> tuple[float, int]:
    """Seconds, and the peak of the memory that NumPy and Python take."""
    taken = seconds(partial(checked, case.op, [case]), repeats=3)
    tracemalloc.start()
    checked(case.op, [case])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return taken, peak


def scaling() -> None:
    for op, elements in SCALED.items():
        space, small = OPS[op].space, grown(op, "float32", elements)
        first = next(iter(space.sizes))
        large = space.make_case(op, "float32", {**small.params, first: 10 * small.params[first]})
        (time, memory), (more_time, more_memory) = cost_of(small), cost_of(large)
        print(
            f"{op}, from {small.operands['input'].size} elements: "
            f"{more_time / time:.1f} times the time ({time:.3f} s), "
            f"{more_memory / memory:.1f} times the memory ({memory / 2**20:.0f} MB)"
        )


PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    "run": run,
    "one_op": one_op,
    "parity": lambda _: parity(),
    "gradients": lambda _: gradients(),
    "scaling": lambda _: scaling(),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--op", action="append", metavar="GLOB", help="for run and one_op")
    parser.add_argument("--backend", action="append", help="for run")
    parser.add_argument("--dtype", default="float32", choices=TESTABLE_DTYPES, help="for one_op")
    parser.add_argument("--no-peer", action="store_true", help="for run and one_op")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}. Choose from {', '.join(PARTS)}")
    if idle := [g for g in options.op or () if not any(fnmatchcase(op, g) for op in KERNELS)]:
        parser.error(f"no op matches {idle[0]!r}")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # as NumPy has, on both sides
    for name in options.parts or PARTS:
        PARTS[name](options)
