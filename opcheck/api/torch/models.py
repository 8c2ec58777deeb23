"""`opcheck.check_model`: each distinct call in one step of a model, on the model's own values."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

import torch

from opcheck.api.running import Options, Results, subject_of
from opcheck.api.torch.calls import Checkable, of_catalogue, of_function
from opcheck.api.torch.recording import Recorded, recorded
from opcheck.api.torch.translation import translated
from opcheck.backends import discovery
from opcheck.backends.base import Backend
from opcheck.backends.torch.function import FunctionBackend
from opcheck.backends.torch.kernels import KERNELS
from opcheck.case import Operand
from opcheck.errors import CheckFailed, UsageError, require
from opcheck.precision import Precision
from opcheck.reference.ops import OPS
from opcheck.report.summary import examples, few
from opcheck.result import Result, checked_something
from opcheck.runner.execution import run_cases
from opcheck.runner.plan import Plan

_FEW_LAYERS = 3


class ModelResults(Results):
    """layers: by a result's id, the layers that make its call.

    lacking: by the name of a function that the catalogue lacks, the layers that call it.
    """

    def __init__(self) -> None:
        super().__init__({})
        self.layers: dict[str, list[str]] = {}
        self.lacking: dict[str, list[str]] = {}
        self._rows: list[str] = []

    def __str__(self) -> str:
        return "\n".join([*self._rows, *self._gaps, repr(self)])

    @property
    def _gaps(self) -> list[str]:
        lines = [f"not in the catalogue: {name}, in {_few(x)}" for name, x in self.lacking.items()]
        return lines + [f"not checked: {what}: {why}" for what, why in self.not_run.items()]


def check_model(
    model: torch.nn.Module,
    /,
    *inputs: Any,
    kwargs: Mapping[str, Any] = {},
    kernels: Mapping[str, Callable[..., Any]] = {},
    backend: str | Backend | type[Backend] | None = None,
    every_call: bool = False,
    seed: int = 0,
    precision: Precision | None = None,
    known: str | PathLike[str] | None = None,
    gradients: bool = True,
    strict: bool = False,
    **keywords: Any,
) -> ModelResults:
    """Run the model on the inputs and any further keywords, and check the calls that it makes.

    Raises CheckFailed, naming the first layer that is wrong, or if nothing was checked.

    kwargs: keyword arguments for the model that are named as one of these options is.
    kernels: by op, functions to check on those calls in place of PyTorch's.
    backend: one to check on all of them, in this process.
    every_call: also check the calls that differ from an earlier one only in their values.
    """
    __tracebackhide__ = True
    _require_eager(model)
    options = Options.of(
        seed=seed, precision=precision, known=known, gradients=gradients, strict=strict
    )
    plan, chosen = options.plan(["parity"]), _chosen(backend, kernels, precision)
    step = recorded(model, inputs, {**kwargs, **keywords}, gradients, every_call)
    results = ModelResults()
    for name in step.functions:
        results.not_run[f"the autograd Function {name}"] = "check it with opcheck.compare"
    # The calls were cast as they were recorded.
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        for number, call in enumerate(step.calls, start=1):
            if checkable := _checkable(call, number, results, on_pytorch=chosen is None):
                op = checkable.case.op
                kernel = checkable.kernel or kernels.get(op) or KERNELS[op]
                own = chosen or FunctionBackend(op, kernel, str(checkable.device), precision)
                _check(call, checkable, own, plan, results)
    if unused := [name for name in kernels if all(result.op != name for result in results)]:
        raise CheckFailed(f"the model makes no call of {', '.join(unused)}:\n{results}", results)
    _raise_unless_clean(results, strict)
    return results


def _require_eager(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise UsageError("give a torch.nn.Module and then its inputs: check_model(model, x)")
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) or hasattr(module, "_orig_mod"):
            raise UsageError(
                f"{name or 'the model'} is compiled, which hides its calls. Pass the plain module, "
                "with backend='torch-compile' to check them compiled"
            )


def _chosen(backend: object, kernels: object, precision: Precision | None) -> Backend | None:
    if not (isinstance(kernels, Mapping) and all(map(callable, kernels.values()))):
        raise UsageError("kernels= takes functions by op, such as {'gelu': my_gelu}")
    for name in kernels:
        require("op", name, OPS)
    if backend is None:
        return None
    if kernels or precision:
        raise UsageError("a backend has its own kernels and precision. Leave those options out")
    if isinstance(backend, str):
        return discovery.load(backend)
    backend = backend() if isinstance(backend, type) and issubclass(backend, Backend) else backend
    if not isinstance(backend, Backend):
        raise UsageError("backend= takes a backend's name, file.py:Class, or the class itself")
    return backend


def _checkable(
    call: Recorded, number: int, results: ModelResults, on_pytorch: bool
) -> Checkable | None:
    try:
        if (op := translated(call)) and (found := of_catalogue(call, number, *op)):
            return found
        results.lacking.setdefault(f"{call.name} in this form" if op else call.name, []).extend(
            call.layers
        )
        if not on_pytorch:
            raise UsageError("a backend has no such op")
        return of_function(call, number)
    except UsageError as error:
        results.not_run[f"{call.name} in {_few(call.layers)}"] = str(error).splitlines()[0]
        return None


def _check(
    call: Recorded, checkable: Checkable, backend: Backend, plan: Plan, results: ModelResults
) -> None:
    case = checkable.case
    text = f"{case.op}({', '.join(map(_argument_text, case.arguments.items()))})"
    text = f"{_few(call.layers)}: {text}{checkable.change and f', {checkable.change}'}"
    own = replace(plan, ops={case.op: checkable.op})
    for result in run_cases([("parity", case)], [subject_of(backend, own, lambda *_: "")], own):
        note = "\n".join(filter(None, [f"in {text}", result.note]))
        results.append(replace(result, note=note, rerun=None))
        results.layers[result.id] = call.layers
        results._rows.append(f"{result.status:<12} {text}")


def _raise_unless_clean(results: ModelResults, strict: bool) -> None:
    __tracebackhide__ = True
    failures: list[Result] = [result for result in results if result.fails(strict)]
    if failures:
        first = f"the first layer that is wrong: {results.layers[failures[0].id][0]}"
        parts = [f"{first} ({failures[0].op}). {results!r}", examples(failures, 4)]
        raise CheckFailed("\n\n".join([*parts, "\n".join(results._gaps)]).strip(), results)
    if not checked_something(results):
        raise CheckFailed(f"nothing was checked:\n{results}", results)


def _few(layers: list[str]) -> str:
    return few(list(dict.fromkeys(layers)), _FEW_LAYERS)


def _argument_text(argument: tuple[str, Any]) -> str:
    name, value = argument
    if isinstance(value, list):
        return f"{name}=[{len(value)} tensors]"
    if not isinstance(value, Operand):
        return f"{name}={value!r}"
    strides = f" strides {list(value.geometry[0])}" if value.geometry else ""
    return f"{name}=<{value.dtype} {list(value.shape)}{strides}>"
