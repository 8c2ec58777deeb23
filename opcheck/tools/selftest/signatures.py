"""Rules on whether each kernel can take its op's arguments. No kernel is called."""

from collections.abc import Iterable, Iterator, Mapping
from inspect import Parameter, Signature
from typing import Any

from opcheck.backends import ArrayBackend, Backend, Kernel
from opcheck.backends.binding import bind_arguments, get_parameters
from opcheck.backends.handwritten import bind_backward
from opcheck.cases.generate import generate_parity_cases
from opcheck.core.case import Arguments, Case
from opcheck.reference.definition import Op
from opcheck.tools.selftest.candidate import Candidate


def check_kernels(candidate: Candidate) -> Iterator[str]:
    for name, op in candidate.ops.items():
        calls = _list_arguments(candidate, op)
        for label, kernel in candidate.backend.kernels(name).items():
            bound = (bind_arguments(kernel, op.spec.signature, call) for call in calls)
            if error := _find_misfit(kernel, bound):
                where = f"ops[{name!r}]" + (f"[{label!r}]" if label else "")
                yield (
                    f"{where} takes {_format_signature(kernel)}, which does not fit {name}"
                    f"{op.spec.signature}: {error}. Take those arguments, and raise "
                    "NotImplementedError for any value that it does not offer"
                )


def check_backward_passes(candidate: Candidate) -> Iterator[str]:
    backend = candidate.backend
    if not (isinstance(backend, ArrayBackend) and isinstance(backend.backward, Mapping)):
        return
    for name, op in candidate.ops.items():
        function = backend.backward.get(name)
        if not callable(function):
            continue
        calls = _list_arguments(candidate, op)
        bound = (bind_backward(function, op.spec, call, None, None) for call in calls)
        if error := _find_misfit(function, bound):
            yield (
                f"backward[{name!r}] takes {_format_signature(function)}: {error}. It must take "
                f"the upstream gradient, and then {op.spec.signature}"
            )


def _list_arguments(candidate: Candidate, op: Op) -> list[Arguments]:
    """List the arguments of the op's `quick` cases, which hold each value of each option."""
    cases = generate_parity_cases(op.space, op.spec.name, op.spec.dtypes[0], "quick")
    return [case.arguments for case in cases if _reaches_a_kernel(case, candidate.backend)]


def _reaches_a_kernel(case: Case, backend: Backend) -> bool:
    is_sparse = case.arguments.get("sparse") or any(x.sparse for x in case.operands.values())
    if is_sparse and isinstance(backend, ArrayBackend):
        return False
    return backend.extensions or not case.extension


def _find_misfit(kernel: Kernel, calls: Iterable[tuple[list[Any], Arguments]]) -> TypeError | None:
    """Return the error that the first call would raise that does not fit the kernel's signature."""
    signature = Signature(get_parameters(kernel))
    # A decorator may supply some of the arguments itself.
    bind = signature.bind_partial if hasattr(kernel, "__wrapped__") else signature.bind
    try:
        for args, kwargs in calls:
            bind(*args, **kwargs)
    except TypeError as error:
        return error
    return None


def _format_signature(kernel: Kernel) -> str:
    return str(Signature([p.replace(annotation=Parameter.empty) for p in get_parameters(kernel)]))
