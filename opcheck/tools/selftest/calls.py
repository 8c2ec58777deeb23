"""Rules that make small calls: on `vjp`, `detached`, `compile`, `seed` and `execute`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opcheck.backends import ArrayBackend, Backend
from opcheck.backends.programs import has_compiler
from opcheck.cases.views import CONTIGUOUS, lay_out
from opcheck.checks import randomness
from opcheck.core.arrays import Shape
from opcheck.core.call import Call, Outcome
from opcheck.core.steps import repeat_runs
from opcheck.judge.bits import describe_differences
from opcheck.reference.evaluation import Evaluation
from opcheck.reference.ops import OPS
from opcheck.tools.selftest.candidate import Candidate, NotTried, name_type
from opcheck.tools.selftest.transfers import count_up, enter_scope, for_arrays, require_transfers

_VJP_FIX = (
    "Return (outputs, pull), where pull maps a gradient for each output to one for each input"
)


@for_arrays
def check_vjp(candidate: Candidate, backend: ArrayBackend) -> Iterator[str]:
    """Differentiate a linear function. It needs only `+`, with which gradients add up too."""
    if not (candidate.overrides("vjp", ArrayBackend) or backend.backward):
        return
    require_transfers(backend)
    a, b, g, h = (count_up((2, 3), start=start) for start in (1, 10, 100, 1000))
    with enter_scope(backend, "float32", "int32"):
        inputs = [backend.upload(a), backend.upload(b)]
        try:
            inputs[0] + inputs[1]
        except TypeError:
            yield f"gradients are added with `+`, which {name_type(inputs[0])} lacks. Add `__add__`"
            return
        found: Any = backend.vjp(lambda x, y: [x + x + y, y + y + y], inputs)
        if found is None:
            return
        if not (_is_list(found, 2) and _is_list(found[0], 2) and callable(found[1])):
            yield f"`vjp` of a function that gives a list of 2 returned {found!r:.80}. {_VJP_FIX}"
            return
        if not _have_values(backend, found[0], [2 * a + b, 3 * b]):
            yield "`vjp` returned other outputs than its function did. Return them in their order"
        for again, (p, q) in enumerate([(g, h), (h, g)]):
            try:
                gradients = found[1]([backend.upload(p), backend.upload(q)])
                fault = None if _have_values(backend, gradients, [2 * p, p + 3 * q]) else "is wrong"
            except Exception as error:
                fault = f"raised {type(error).__name__}: {error}"
            if fault and again:
                yield f"called again, the pull of `vjp` {fault}. Keep its graph, and no gradient"
            elif fault:
                yield f"the pull of `vjp` {fault}, for [x + x + y, y + y + y]. {_VJP_FIX}"
                return
        yield from _check_integer_output(backend, inputs[0])
        needs_detached = any(op.spec.rules.constants for op in candidate.ops.values())
        if needs_detached or candidate.overrides("detached", ArrayBackend):
            yield from _check_detached(backend, inputs[0])


def _check_integer_output(backend: ArrayBackend, x: Any) -> Iterator[str]:
    g = count_up((2, 3))
    try:
        indices = backend.upload(count_up((2, 3), "int32"))
        found = backend.vjp(lambda x: [x + x, indices], [x])
        if found is None or _have_values(backend, found[1]([backend.upload(g), None]), [2 * g]):
            return
        fault = "is wrong"
    except NotImplementedError:
        return
    except Exception as error:
        fault = f"raised {type(error).__name__}: {error}"
    yield f"with an integer output, `vjp` {fault}. Skip an output whose gradient is None"


def _check_detached(backend: ArrayBackend, x: Any) -> Iterator[str]:
    g = count_up((2, 3))
    found = backend.vjp(lambda x: [x + backend.detached(x)], [x])
    if found and not _have_values(backend, found[0], [2 * backend.download(x)]):
        yield "`detached` changes the values. Return the same ones"
    elif found and not _have_values(backend, found[1]([backend.upload(g)]), [g]):
        yield "gradients flow through `detached`. Write it with the library's stop-gradient"


def check_compile(candidate: Candidate) -> Iterator[str]:
    """Compare one program, compiled and not, on changing data and shapes."""
    if not has_compiler(candidate.backend):
        return
    members = {"ops": {"add": _add_unevenly}, "backward": {}}
    plain = candidate.copy_with(**members, compile=Backend.compile)
    compiled = candidate.copy_with(**members)
    trials: list[tuple[str, Shape, int]] = [
        ("", (2, 3), 1),
        (" on other data", (2, 3), 50),
        (" on another shape", (1, 5), 1),
    ]
    for when, shape, start in trials:
        call = _make_addition(shape, start)
        wanted, got = plain.execute(call), compiled.execute(call)
        if not isinstance(wanted, Outcome) or not wanted.outputs:
            raise NotTried("a call fails without `compile` too")
        if got.error and got.error.kind == "unsupported":
            got = replace(got, error=None, gradients=wanted.gradients)
            if not got.outputs:
                return
        error = got.error if not (wanted.error and got.outputs) else None
        if len(got.outputs) != 1 and not error:
            fault = f"it gave {len(got.outputs)} tensors for 1"
        elif error:
            fault = error.message.splitlines()[0]
        elif changed := describe_differences(wanted, got, call):
            fault = f"it changed {', '.join(changed)}"
        else:
            continue
        yield (
            f"what `compile` returned went wrong{when}: {fault}. Return a function that takes the "
            "program's tensors, of any shape, and gives the same list with the same gradients"
        )
        return


@for_arrays
def check_seed(candidate: Candidate, backend: ArrayBackend) -> Iterator[str]:
    random = {name: op for name, op in candidate.ops.items() if op.mask_probes}
    if not candidate.overrides("seed", ArrayBackend):
        if "dropout" in random:
            yield "dropout's masks cannot be checked without `seed`. Write: def seed(self, number)"
        return
    for number in (0, 2**31):
        backend.seed(number)
    require_transfers(backend)
    for name in sorted(random, key=lambda name: name != "dropout"):
        case = randomness.list_cases(random[name], "float32", "quick")[0].without_gradients()
        call = replace(Evaluation(random[name], case, 0).call, steps=repeat_runs([1, 1, 2]))
        runs = candidate.copy_with().execute(call).all_runs
        if any(run.error for run in runs):  # a run reports what the kernel does
            continue
        if not np.array_equal(*(run.outputs[0] == 0 for run in runs[:2])):
            yield f"{name} draws other masks after the same `seed`. Seed the generator that it uses"
        elif not describe_differences(runs[0], runs[2], call):
            yield f"{name} gives the same after another `seed`. Pass the number to its generator"
        return


def check_execute(candidate: Candidate) -> Iterator[str]:
    owner = next(base for base in type(candidate.backend).__mro__ if "execute" in vars(base))
    if owner.__module__.startswith("opcheck."):
        return
    backend = candidate.copy_with(ops={"add": _add_unevenly})
    outcome: object = backend.execute(_make_addition((2, 3), 1))
    if not isinstance(outcome, Outcome):
        yield f"`execute` returned {name_type(outcome)}. Return what super().execute(call) does"


def _add_unevenly(input: Any, other: Any) -> Any:
    """Return a sum in which swapped operands or gradients show."""
    return input + input + other


def _make_addition(shape: Shape, start: int) -> Call:
    x, y, g = (count_up(shape, start=start + step) for step in (0, 100, 1000))
    operands = {"input": x, "other": y}
    arguments = {k: lay_out(v, CONTIGUOUS, requires_grad=True) for k, v in operands.items()}
    return Call(OPS["add"].spec, "float32", arguments, (lay_out(g, CONTIGUOUS),))


def _is_list(value: Any, length: int) -> bool:
    return isinstance(value, list | tuple) and len(value) == length


def _have_values(backend: ArrayBackend, tensors: Any, wanted: Sequence[Any]) -> bool:
    return _is_list(tensors, len(wanted)) and all(
        tensor is not None and np.array_equal(backend.download(tensor), values)
        for tensor, values in zip(tensors, wanted, strict=True)
    )
