"""`opcheck.check_model`: each distinct call in one step of a model, on the model's own values."""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any

import torch

from opcheck.api.options import CallOptions
from opcheck.api.progress import report_progress, show_progress
from opcheck.api.reporting import note_results, note_unjudged, reported
from opcheck.api.torch.captures import Captures
from opcheck.api.torch.gaps import Gaps
from opcheck.api.torch.layers import LayerChecker, ModelResults
from opcheck.api.torch.model_contracts import ModelContracts
from opcheck.api.torch.recording import keep_random_state, name_function, record_step
from opcheck.backends import discovery
from opcheck.backends.base import Backend
from opcheck.backends.torch.dynamo import compile_watch
from opcheck.causes import format_failures
from opcheck.core.contract import Contract
from opcheck.core.errors import CheckFailed, UsageError, require
from opcheck.core.precision import Precision
from opcheck.core.result_text import format_counts
from opcheck.reference.ops import OPS

_REFERENCES = (
    "references= takes functions by autograd Function or custom op: {MyFunction: my_maths}"
)


@reported
def check_model(
    model: torch.nn.Module,
    /,
    *inputs: Any,
    kwargs: Mapping[str, Any] = {},
    kernels: Mapping[str, Callable[..., Any]] = {},
    references: Mapping[Any, Callable[..., Any]] = {},
    skip: Iterable[Any] | str = (),
    backend: str | Backend | type[Backend] | None = None,
    every_call: bool | None = None,
    seed: int = 0,
    precision: Precision | None = None,
    contract: Contract | Mapping[Any, Contract] | None = None,
    known: str | PathLike[str] | None = None,
    gradients: bool = True,
    strict: bool = False,
    **keywords: Any,
) -> ModelResults:
    """Run the model on the inputs and any further keywords, and check the calls that it makes.

    Raises CheckFailed, naming the first layer that is wrong, or any call that was not judged.

    kwargs: keyword arguments for the model that are named as one of these options is.
    kernels: by op, functions to check on those calls in place of PyTorch's.
    references: by autograd Function or custom op, or its name, what it should compute.
    skip: the functions, layers and classes of modules that may go unchecked.
    backend: one to check on all of them, in this process.
    contract: that of all your kernels, or one for each, by its key in `kernels` or `references`.
    every_call: also check the calls that differ from an earlier one only in their values. By
        default, those that go to `kernels`, `references` or `backend`.
    """
    __tracebackhide__ = True
    _require_eager(model)
    options = CallOptions.parse(
        seed=seed, precision=precision, known=known, gradients=gradients, strict=strict
    )
    chosen, named = _choose_backend(backend, kernels, precision), _name_references(references)
    plan, kwargs = options.make_plan(["parity"]), {**kwargs, **keywords}
    gaps, contracts = Gaps(skip), ModelContracts(contract)
    results = ModelResults(gaps.not_run)
    note_results(results, plan)
    checker = LayerChecker(
        plan, kernels, named, chosen, gaps, precision, gradients, every_call, results, contracts
    )
    if any(map(torch.nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        with torch.no_grad(), keep_random_state(model):
            model(*inputs, **kwargs)
    with show_progress("opcheck.check_model"), Captures([model]).preserve(), compile_watch.scope():
        report_progress("recording one step")
        step = record_step(model, inputs, kwargs, gradients, checker.keeps_repeats)
        called = {call.name for call in step.calls}
        # The calls were cast as they were recorded.
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            checker.check_step(step)
    contracts.require_names()
    note_unjudged(lambda: _require_all_judged(checker, called))
    _require_no_failure(results, strict)
    _require_all_judged(checker, called)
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


def _choose_backend(
    backend: object, kernels: object, precision: Precision | None
) -> Backend | None:
    if not (isinstance(kernels, Mapping) and all(map(callable, kernels.values()))):
        raise UsageError("kernels= takes functions by op, such as {'gelu': my_gelu}")
    for name in kernels:
        if not isinstance(name, str) or "::" in name:
            raise UsageError(f"kernels= takes the catalogue's ops. {_REFERENCES}")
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


def _name_references(references: object) -> dict[str, Callable[..., Any]]:
    if not (isinstance(references, Mapping) and all(map(callable, references.values()))):
        raise UsageError(_REFERENCES)
    named = {
        k if isinstance(k, str) else name_function(k): value for k, value in references.items()
    }
    for name, reference in named.items():
        owner = getattr(reference, "__self__", None)
        if isinstance(owner, type) and owner.__name__ == name:
            raise UsageError(
                f"{name} is given as its own reference, which would pass any backward pass. Write "
                f"what it should compute in PyTorch's operations, or pass skip=[{name!r}]"
            )
    return named


def _require_no_failure(results: ModelResults, strict: bool) -> None:
    __tracebackhide__ = True
    if failures := [result for result in results if result.fails(strict)]:
        first = f"the first layer that is wrong: {results.layers[failures[0].id][0]}"
        parts = [f"{first} ({failures[0].op}). {results!r}", format_failures(failures, results, 4)]
        raise CheckFailed(
            "\n\n".join([*parts, "\n".join(results.describe_gaps())]).strip(), results
        )


def _require_all_judged(checker: LayerChecker, called: set[str]) -> None:
    __tracebackhide__ = True
    results = checker.results
    ops = called | {result.op for result in results}
    named = [*checker.kernels, *checker.references]
    lines = [f"the model makes no call of {name}" for name in named if name not in ops]
    idle = [name for name in named if name in ops and name not in checker.judged]
    lines += [f"no call of {name} was judged" for name in idle]
    if not (checker.judged or lines):
        lines.append("nothing was checked")
    is_excusable = not lines
    lines += dict.fromkeys(checker.gaps.complaints)
    if checker.gaps.complaints and is_excusable:
        lines.append(f"To go without, pass {checker.gaps.suggest_skip(checker.judged)}")
    if lines:
        raise CheckFailed("\n".join([*lines, f"<{format_counts(results)}>"]), results)
