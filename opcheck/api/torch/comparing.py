"""`opcheck.compare`: any function against the user's own PyTorch reference."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from opcheck.api.running import SAFE_CHECKS, Options, Results, checked, name_in_source, names_in
from opcheck.api.torch.arguments import Template, parameter_names
from opcheck.api.torch.compared import Compared
from opcheck.api.torch.tensors import device_of, given_of
from opcheck.backends.torch.function import FunctionBackend
from opcheck.case import Case
from opcheck.cases.space import MAX_ELEMENTS, require_size_name
from opcheck.dtypes import FLOATS
from opcheck.errors import UsageError, require
from opcheck.precision import Precision
from opcheck.spec import COMPARED
from opcheck.toggles import Toggle

# Few hand-written backward passes are meant to be differentiated, and fewer say so.
_USUAL_CHECKS = [name for name in SAFE_CHECKS if name != "second"]
_UNCHECKED = (
    "the kernel gives no gradient of {}, so none is checked. Set requires_grad on the inputs that "
    "must get one, or pass gradients=False"
)
_NO_BACKWARD = re.compile("no autograd formula|must implement|derivative for .* is not implemented")


def compare(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    /,
    *inputs: Any,
    kwargs: Mapping[str, Any] = {},
    dtypes: Iterable[Any] | str | None = None,
    sizes: Mapping[str, int] = {},
    level: str = "standard",
    seed: int = 0,
    precision: Precision | None = None,
    deterministic: bool = True,
    toggles: Iterable[Toggle] = (),
    known: str | PathLike[str] | None = None,
    where: Callable[[Case], object] | str | None = None,
    gradients: bool = True,
    checks: Iterable[str] | str | None = None,
    strict: bool = False,
    **keywords: Any,
) -> Results:
    """Check a function against a PyTorch function that says what it should compute.

    Both are called with the inputs and any further keyword arguments, which stay as they are.
    Raises CheckFailed if a case fails or nothing was checked, and UsageError on bad arguments or
    if the reference cannot be modelled. The options not named here are those of `check`.

    kwargs: keyword arguments for both functions that are named as one of these options is.
    dtypes: what the inputs of the coarsest floating-point type are converted to. By default theirs.
    sizes: by name, a length in the inputs' shapes. Cases vary every axis of that length.
    """
    __tracebackhide__ = True
    if not (callable(kernel) and callable(reference)):
        raise UsageError("give two functions and then their inputs: compare(kernel, reference, x)")
    options = Options.of(
        level=level,
        seed=seed,
        precision=precision,
        deterministic=deterministic,
        toggles=toggles,
        known=known,
        where=where,
        gradients=gradients,
        checks=checks,
        strict=strict,
    )
    _require_plain_meaning(reference, options, kwargs, keywords)
    template = Template(reference, inputs, {**kwargs, **keywords})
    tensors = _within_limits(template.tensors)
    device, run = device_of(list(tensors.values())), template.kernel(kernel)
    given = {name: given_of(name, x, device) for name, x in tensors.items()}
    compared = Compared(template.kernel(reference), given, _checked_sizes(sizes, tensors))
    for name, n in sizes.items():
        if not any(compared.takes(**{name: other}) for other in {n // 2 or 3, n + 1, 2 * n}):
            raise UsageError(f"the reference takes no {name} but {n}. Take that out of sizes=")

    not_run = {}
    if not any(x.requires_grad for x in tensors.values()) and gradients:
        free = [n for n, x in compared.tensors.items() if x.dtype in FLOATS and not x.updated]
        offered = _with_gradients(run, tensors, free)
        compared.tensors |= {n: replace(compared.tensors[n], learns=True) for n in offered}
        if others := [name for name in free if name not in offered]:
            not_run[f"gradients of {', '.join(others)}"] = "the kernel gives none"
            warnings.warn(_UNCHECKED.format(", ".join(others)), stacklevel=2)
    chosen = _dtypes(dtypes, compared.dtype)
    for dtype in chosen:
        compared.tried_out(dtype, gradients)

    names = [name_in_source(kernel, "kernel"), name_in_source(reference, "reference")]
    name = COMPARED + re.sub(r"\W", "_", names[0], flags=re.ASCII)
    plan = options.plan(_USUAL_CHECKS, unlisted={name: compared.op(name, chosen)})
    backend = FunctionBackend(name, run, str(device), precision, deterministic)
    words = [*names, "...", *([f"sizes={dict(sizes)!r}"] if sizes else [])]
    try:
        return checked(plan, backend, options, f"opcheck.compare({', '.join(words)}", not_run)
    finally:
        template.tensors.clear()  # caches of cases outlive the call
        compared.tensors.clear()


def _require_plain_meaning(
    reference: object, options: Options, kwargs: object, keywords: Mapping[str, Any]
) -> None:
    if not (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)):
        raise UsageError("kwargs= takes a dict of keyword arguments, such as {'seed': 3}")
    ours, theirs = compare.__kwdefaults__ or {}, parameter_names(reference)
    for name in (word.partition("=")[0] for word in options.words):
        if name in theirs and name not in kwargs:
            raise UsageError(
                f"{name}= is an option of compare, and a parameter of the reference too. "
                f"Pass the reference's as kwargs={{{name!r}: ...}}"
            )
    for name in keywords.keys() - set(theirs):
        if name == "device":
            raise UsageError("compare has no device=. It uses the device that the inputs are on")
        if nearest := get_close_matches(name, ours, 1, cutoff=0.8):
            raise UsageError(
                f"unknown option {name!r}. Nearest: {nearest[0]}. If it is meant for the "
                f"functions, pass kwargs={{{name!r}: ...}}"
            )


def _within_limits(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    if not tensors:
        raise UsageError("no input is a PyTorch tensor. Call it as: compare(kernel, reference, x)")
    if (count := sum(x.numel() for x in tensors.values())) > MAX_ELEMENTS:
        raise UsageError(
            f"the inputs hold {count:,} elements, over the limit of {MAX_ELEMENTS:,}. Pass fewer "
            "rows: most faults are plainer on small inputs"
        )
    return tensors


def _checked_sizes(sizes: object, tensors: Mapping[str, Tensor]) -> dict[str, int]:
    if not isinstance(sizes, Mapping):
        raise UsageError("sizes= takes lengths by name, such as {'rows': x.shape[0]}")
    lengths = sorted({n for x in tensors.values() for n in x.shape if n > 1})
    for name, n in sizes.items():
        require_size_name(name, also_taken=["scale"])
        if type(n) is not int or n not in lengths or list(sizes.values()).count(n) > 1:
            raise UsageError(
                f"the size {name} must be the length of some axes, and of no other size. "
                f"The inputs' lengths above 1: {', '.join(map(str, lengths)) or 'none'}"
            )
    return dict(sizes)


def _dtypes(dtypes: object, own: str) -> tuple[str, ...]:
    names = [own] if dtypes is None else names_in("dtypes", dtypes)
    valid = FLOATS if own in FLOATS else [own]
    return tuple(require("dtype for these inputs", name, valid) for name in dict.fromkeys(names))


def _with_gradients(
    kernel: Callable[..., list[Any]], tensors: Mapping[str, Tensor], floats: list[str]
) -> list[str]:
    """Those that the kernel gives a gradient. After an unforeseen error, the cases will tell."""

    def outputs_of(copies: dict[str, Tensor]) -> list[Tensor]:
        return [y for y in kernel(**copies) if isinstance(y, Tensor) and y.requires_grad]

    with torch.inference_mode(False), torch.enable_grad():
        copies = {
            name: x.detach().clone().requires_grad_(name in floats) for name, x in tensors.items()
        }
        try:
            outputs = outputs_of(copies)
        except Exception:  # as when it calls .numpy(). If it fails without gradients, cases show it
            return []
        if not outputs:
            return []
        try:
            upstream, inputs = list(map(torch.ones_like, outputs)), [copies[n] for n in floats]
            found = torch.autograd.grad(outputs, inputs, upstream, allow_unused=True)
        except Exception as error:
            is_absent = isinstance(error, NotImplementedError) or _NO_BACKWARD.search(str(error))
            return [] if is_absent else floats
    return [name for name, g in zip(floats, found, strict=True) if g is not None]
