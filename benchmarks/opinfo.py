"""Each of PyTorch's OpInfo ops against itself through `opcheck.compare`, and then a little off.

python -m benchmarks.opinfo [--device cuda] [--dtype bfloat16] [--op GLOB] [--samples N]

PyTorch's samples need the package `expecttest`. Every op that supports the dtype on the device
counts, unless `compare` is not for it by definition: see `find_exclusion`.
"""

import argparse
import warnings
from collections import defaultdict
from fnmatch import fnmatchcase
from itertools import chain, islice
from unittest.mock import patch

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import opcheck

# The relative error that is planted in an output or a gradient.
ERRORS = {"float64": 2.0**-30, "float32": 2.0**-10, "float16": 2.0**-5, "bfloat16": 2.0**-3}
# Their results depend on memory outside their inputs.
UNDEFINED = ("empty*", "new_empty*", "resize_*", "as_strided.partial_views")
# An op gets the last of these that one of its samples has. So it is unjudged only if all are.
OUTCOMES = ("unjudged", "pass", "imprecise", "refused", "error", "fail")
VERDICTS = ("pass", "imprecise", "fail")
MAX_SAMPLES, MAX_ELEMENTS = 60, 20_000


def list_tensors(value):
    return [x for x in tree_leaves(value) if isinstance(x, torch.Tensor)]


def make_call(op, sample):
    """Return the op as a function of the sample's tensors, and those tensors."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))

    def function(*tensors):
        own = iter(tensors)
        filled = [next(own) if isinstance(x, torch.Tensor) else x for x in leaves]
        first, args, kwargs = tree_unflatten(filled, structure)
        return op.op(first, *args, **kwargs)

    return function, list_tensors(leaves)


def choose_samples(op, device, dtype, count):
    """Return the largest sample, and then others at even steps down the order of size."""
    torch.manual_seed(0)
    samples = op.sample_inputs(device, dtype, requires_grad=op.supports_autograd)
    calls = (make_call(op, sample) for sample in samples)
    first = list(islice(calls, MAX_SAMPLES))
    has_data = (call for call in chain(first, calls) if all(x.numel() for x in call[1]))
    calls = list(islice(has_data, MAX_SAMPLES)) or first
    sized = [(sum(x.numel() for x in call[1]), call) for call in calls]
    usable = [(n, call) for n, call in sized if n <= MAX_ELEMENTS and is_telling(*call)]
    ranked = [call for _, call in sorted(usable, key=lambda each: -each[0])]
    if not ranked:  # as for `isnan`, whose samples are all finite
        small = [each for each in sized if each[0] <= MAX_ELEMENTS] or sized[:1]
        return [max(small, key=lambda each: each[0])[1]]
    return ranked[:: max(len(ranked) // count, 1)][:count]


def run_on_copies(function, tensors):
    return function(*(x.detach().clone() for x in tensors))


def is_varied(y):
    values = y.to_dense()
    return bool((values != 0).any() and (values != 1).any() and values.isfinite().any())


def is_telling(function, tensors):
    """False for a sample that is random, or that a kernel which computes nothing would pass."""
    if find_exclusion(function, tensors):
        return False
    return any(map(is_varied, list_tensors(run_on_copies(function, tensors))))


def find_exclusion(function, tensors):
    """Return why a call is no function from tensors to tensors, or None. opcheck has no say."""
    if not tensors:
        return "takes no tensor"
    try:
        with sdpa_kernel(SDPBackend.MATH), WatchingOps() as mode:
            returned = run_on_copies(function, tensors)
    except (RuntimeError, AssertionError):
        return "does not run on this device"
    return mode.reason or (None if list_tensors(returned) else "returns no tensor")


class WatchingOps(TorchDispatchMode):
    reason = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.reason = "draws random numbers"
        return func(*args, **kwargs or {})


def judge_itself(function, tensors):
    """Judge the sample as it is given. If that tells nothing, add `compare`'s other cases."""
    found = judge(function, function, tensors)
    return judge(function, function, tensors, as_given=False) if found[0] == "unjudged" else found


def judge(kernel, reference, tensors, as_given=True):
    """Return the outcome, what was said, and the wrong tensors."""
    gradients = any(x.requires_grad for x in tensors)
    given = "*:" if gradients else "*:gradients=off"
    cases = {"where": given, "level": "quick"} if as_given else {}
    try:
        results = opcheck.compare(
            kernel,
            reference,
            *tensors,
            checks="parity",
            gradients=gradients,
            **cases,
        )
    except opcheck.CheckFailed as failure:
        failed = [result for result in failure.results if result.fails()]
        wrong = [finding.tensor for result in failed for finding in result.findings]
        return (
            "fail" if failed else "unjudged",
            str(failure),
            wrong,
        )
    except opcheck.UsageError as error:
        return "refused", str(error), []
    except Exception as error:
        return "error", repr(error), []
    return "imprecise" if any(r.status == "imprecise" for r in results) else "pass", "", []


def plant(function, error):
    """Return a kernel whose floating-point results and gradients are a little too large."""

    def spoil(y):
        if not (y.is_floating_point() or y.is_complex()):
            return y
        y = y + y.detach().nan_to_num(0, 0, 0) * error
        if y.requires_grad:
            y.register_hook(lambda g: None if g is None else g * (1 + error))
        return y

    return lambda *tensors: tree_map_only(torch.Tensor, spoil, function(*tensors))


def can_be_off(function, tensors, place):
    """True if there is a finite, nonzero float for a relative error to show in."""
    copies = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]
    found = [y for y in list_tensors(function(*copies)) if y.is_floating_point() or y.is_complex()]
    if place == "grad":
        if not (outputs := [y for y in found if y.requires_grad]):
            return False
        inputs, upstream = [x for x in copies if x.requires_grad], map(torch.randn_like, outputs)
        try:
            gradients = torch.autograd.grad(outputs, inputs, [*upstream], allow_unused=True)
        except RuntimeError:  # `eig` refuses a loss that depends on its vectors' phases
            return True
        found = list_tensors(gradients)
    return any((y.isfinite() & (y != 0)).any() for y in found)


def measure_errors(function, tensors):
    """Return PyTorch's RMS error over that of rounding its float64 result, for each tensor.

    This uses no opcheck. A ratio far above 1 shows that a failure is PyTorch's.
    """

    def run(convert):
        inputs = [convert(x.detach().clone()).requires_grad_(x.requires_grad) for x in tensors]
        outputs = [y for y in list_tensors(function(*inputs)) if y.is_floating_point()]
        torch.manual_seed(0)
        for y in outputs:
            if y.requires_grad:
                y.backward(torch.randn(y.shape).bfloat16().to(y), retain_graph=True)
        return [*outputs, *(x.grad for x in inputs if x.grad is not None)]

    pairs = zip(
        run(lambda x: x), run(lambda x: x.double() if x.is_floating_point() else x), strict=True
    )
    return [f"{(got - y).norm() / (y.to(got.dtype) - y).norm():.3g}" for got, y in pairs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=ERRORS)
    parser.add_argument("--op", action="append", help="a glob on the ops' names")
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--no-faults", action="store_true", help="plant no errors")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    dtype, error = getattr(torch, options.dtype), ERRORS[options.dtype]
    excluded, outcomes, planted, missed = (defaultdict(list) for _ in range(4))
    partly = []
    for op in op_db:
        name, globs = op.full_name, options.op or ["*"]
        if not (
            op.supports_dtype(dtype, options.device) and any(fnmatchcase(name, g) for g in globs)
        ):
            continue
        calls = choose_samples(op, options.device, dtype, options.samples)
        is_undefined = any(fnmatchcase(name, glob) for glob in UNDEFINED)
        if reason := "reads other memory" if is_undefined else find_exclusion(*calls[0]):
            excluded[reason].append(name)
            continue
        found = [judge_itself(*call) for call in calls]
        outcome, words, _ = max(found, key=lambda each: OUTCOMES.index(each[0]))
        outcomes[outcome].append(name)
        if outcome in VERDICTS and any(each[0] == "unjudged" for each in found):
            partly.append(name)
        if outcome != "pass":
            print(f"{name}: {outcome}: {words[:700]}\n", flush=True)
        for call, each in zip(calls, found, strict=True):
            if each[0] == "fail":
                print("its errors over those of one rounding:", *measure_errors(*call), flush=True)
        if outcome not in ("pass", "imprecise") or options.no_faults:
            continue
        function, tensors = calls[0]
        places = [place for place in ("output", "grad") if can_be_off(function, tensors, place)]
        wrong = judge(plant(function, error), function, tensors)[2] if places else []
        for place in places:
            planted[place].append(name)
            if not any(tensor.startswith(place) for tensor in wrong):
                missed[place].append(name)

    for reason, names in excluded.items():
        print(f"left out, {reason} ({len(names)}): {' '.join(names)}")
    for outcome in OUTCOMES:
        names = outcomes[outcome]
        print(f"{outcome} ({len(names)})", *names * (outcome != "pass"))
    total, judged = sum(map(len, outcomes.values())), sum(len(outcomes[o]) for o in VERDICTS)
    print(f"{judged} of {total} ops get a verdict ({judged / max(total, 1):.1%})")
    print(f"of those, {len(partly)} have a sample that tells nothing:", *partly)
    for place, names in planted.items():
        caught = len(names) - len(missed[place])
        print(f"{place} off by {error:.1e}: {caught} of {len(names)} fail. Missed:", *missed[place])


if __name__ == "__main__":
    # Finding the lower precision that explains a failure takes most of its time, and is not read.
    with patch("opcheck.judge.diagnosis._list_lower_precisions", return_value=()):
        main()
