"""Rules on whether each kernel can take its op's arguments. No kernel is called."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from inspect import Parameter, Signature
from typing import Any

from opcheck.backends import ArrayBackend, Backend, Kernel
from opcheck.backends.binding import get_parameters, invoke
from opcheck.backends.handwritten import call_backward
from opcheck.cases.generate import generate_parity_cases
from opcheck.core.case import Arguments, Case
from opcheck.reference.definition import Op
from opcheck.tools.selftest.candidate import Candidate


def check_kernels(candidate: Candidate) -> Iterator[str]:
    for name, op in candidate.ops.items():
        entry, calls = candidate.backend.ops[name], _list_arguments(candidate, op)
        for label, kernel in entry.items() if isinstance(entry, Mapping) else [("", entry)]:
            if error := _find_misfit(kernel, calls, partial(_call_forward, op)):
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
        if error := _find_misfit(
            function, _list_arguments(candidate, op), partial(_call_backward, op)
        ):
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


def _call_forward(op: Op, kernel: Kernel, arguments: Arguments) -> None:
    invoke(kernel, op.spec.signature, arguments)


def _call_backward(op: Op, function: Kernel, arguments: Arguments) -> None:
    call_backward(function, op.spec, arguments, [], None, [None])


def _find_misfit(
    kernel: Kernel, calls: list[Arguments], make: Callable[[Kernel, Arguments], None]
) -> TypeError | None:
    """Make the calls as a run does, on a stand-in that has only the kernel's signature."""
    signature = Signature(get_parameters(kernel))
    # A decorator may supply some of the arguments itself.
    bind = signature.bind_partial if hasattr(kernel, "__wrapped__") else signature.bind

    def stand_in(*args: Any, **kwargs: Any) -> list[Any]:
        bind(*args, **kwargs)
        return []

    vars(stand_in)["__signature__"] = signature
    try:
        for arguments in calls:
            make(stand_in, arguments)
    except TypeError as error:
        return error
    return None


def _format_signature(kernel: Kernel) -> str:
    return str(Signature([p.replace(annotation=Parameter.empty) for p in get_parameters(kernel)]))
