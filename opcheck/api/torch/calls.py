"""Turns a recorded call into a case: of a catalogue op, or else of a PyTorch reference."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opcheck.api.torch.arguments import CallTemplate
from opcheck.api.torch.compared import TorchReference
from opcheck.api.torch.gradients import find_kernel_gradients
from opcheck.api.torch.large_ops import MAX_NUMPY_ELEMENTS, count_largest, make_large_case
from opcheck.api.torch.recording import RecordedCall
from opcheck.api.torch.shared_functions import refuse_shared_functions
from opcheck.api.torch.tensors import find_device, imitate, is_differentiable, make_given
from opcheck.backends.base import Kernel
from opcheck.backends.binding import flatten, invoke
from opcheck.backends.torch.dynamo import force_eager
from opcheck.cases.given import Given, choose_main_dtype
from opcheck.cases.views import CONTIGUOUS
from opcheck.core.case import UPSTREAM, Arguments, Case, find_leaves, substitute
from opcheck.core.dtypes import TESTABLE_FLOATS
from opcheck.core.errors import DoesNotFit, UsageError
from opcheck.core.spec import COMPARED, OpSpec
from opcheck.reference.definition import Op
from opcheck.reference.evaluation import Evaluation
from opcheck.reference.frontends.aten.operation import dtype_name
from opcheck.reference.ops import OPS


@dataclass(frozen=True)
class CallCase:
    """A recorded call as a case of an op.

    kernel: the model's own function, if the catalogue lacks the op.
    has_dropout: the recorded call has, and the case goes without.
    """

    op: Op
    case: Case
    device: torch.device
    kernel: Kernel | None = None
    has_dropout: bool = False


def make_catalogue_case(
    call: RecordedCall, spec: OpSpec, arguments: Arguments, with_gradients: Collection[str]
) -> CallCase | None:
    """Return the call as a case of a catalogue op, or None if that op computes something else.

    with_gradients: tensors whose gradients are judged though the model takes none.
    """
    tensors, has_dropout = dict(find_leaves(arguments, Tensor)), False
    if spec.rules.rate and arguments.get(spec.rules.rate):
        if spec.family == "random":
            raise UsageError("its mask is random. Check the op with opcheck.check, or call eval()")
        arguments, has_dropout = arguments | {spec.rules.rate: 0.0}, True
    given, device = _make_operands(tensors, with_gradients), find_device(tensors.values())
    for name in given.keys() & {*spec.rules.state, *spec.rules.constants}:
        given[name] = replace(given[name], requires_grad=False, updated=name in spec.rules.state)
    dtype = choose_main_dtype(given)
    dtype = dtype if dtype in TESTABLE_FLOATS else next(iter(given.values())).dtype
    if dtype not in spec.dtypes:
        return None
    op, case = OPS[spec.name], _make_case(call, spec.name, dtype, substitute(arguments, given))
    largest = count_largest(spec, arguments, call.outputs)
    try:
        if largest > MAX_NUMPY_ELEMENTS:
            op, case = make_large_case(op, case, device, largest)
        reference = Evaluation(op, case, 0)
        got = [(reference.shape(name), reference.dtype(name)) for name in reference.outputs]
    except DoesNotFit:
        raise
    except Exception:
        return None
    if got != [(y.shape, dtype_name(y.dtype)) for y in call.outputs]:
        return None
    return CallCase(op, case, device, has_dropout=has_dropout)


def make_function_case(call: RecordedCall) -> CallCase:
    """Make a PyTorch function its own reference. Raises UsageError if it cannot be modelled."""
    template = CallTemplate(call.function, call.args, call.kwargs)
    function = template.wrap(call.function)
    is_in_place = bool(
        re.fullmatch(r".*[^_]_|__(i\w+|setitem)__", call.name) or call.kwargs.get("inplace")
    )

    def kernel(**tensors: Tensor) -> list[Any]:
        """Run an in-place function on clones, since autograd forbids writes to a leaf."""
        written = {
            name: x.clone() for name, x in tensors.items() if is_in_place and x.requires_grad
        }
        return function(**tensors | written) or list(written.values())[:1]

    return _make_compared_case(call, template, kernel, kernel)


def make_custom_case(call: RecordedCall, reference: Kernel, finds_gradients: bool) -> CallCase:
    """Pair an autograd Function or a custom op with its reference.

    finds_gradients: the model takes no gradient from it, so all that it gives are judged.
    """
    template = CallTemplate(reference, call.args, call.kwargs)
    tensors = template.tensors

    def call_as_recorded(function: Kernel, /, **copies: Tensor) -> list[Any]:
        return function(**{name: imitate(x, tensors[name]) for name, x in copies.items()})

    function = getattr(call.function, "apply", call.function)
    actual = partial(call_as_recorded, template.wrap_kernel(function))
    expected = partial(call_as_recorded, force_eager()(template.wrap_reference(reference)))
    modelled = TorchReference(expected, _make_operands(tensors), find_device(tensors.values()))
    updated = [name for name, x in modelled.tensors.items() if x.updated]
    returned = [name for name, x in tensors.items() if x in set(call.returned_in_place)]
    extra = [name for name in updated if tensors[name].requires_grad and name not in returned]

    def call_on_clones(function: Kernel, /, **arguments: Tensor) -> list[Any]:
        """Pass clones of the leaves that the function writes, and return those as outputs."""
        clones = {name: arguments[name].clone() for name in [*returned, *extra]}
        return [*function(**arguments | clones), *(clones[name] for name in extra)]

    kernel, with_gradients = partial(call_on_clones, actual), []
    if finds_gradients:
        floats = [n for n, x in tensors.items() if is_differentiable(x)]
        free = [name for name in floats if name in returned or name not in updated]
        with_gradients = find_kernel_gradients(kernel, tensors, free)
    return _make_compared_case(
        call, template, kernel, partial(call_on_clones, expected), with_gradients
    )


def find_gradients_to_judge(spec: OpSpec, arguments: Arguments, kernel: Kernel | None) -> list[str]:
    """Return the tensors that a kernel gives gradients, or for a backend the first that can."""
    tensors = dict(find_leaves(arguments, Tensor))
    fixed = {*spec.rules.state, *spec.rules.constants}
    floats = [name for name, x in tensors.items() if is_differentiable(x) and name not in fixed]
    if kernel is None:
        return floats[:1]

    def run(**copies: Tensor) -> list[Any]:
        return flatten(invoke(kernel, spec.signature, substitute(arguments, copies)))

    return find_kernel_gradients(run, tensors, floats)


def _make_compared_case(
    call: RecordedCall,
    template: CallTemplate,
    kernel: Kernel,
    reference: Kernel,
    with_gradients: Collection[str] = (),
) -> CallCase:
    device = find_device(template.tensors.values())
    compared = TorchReference(reference, _make_operands(template.tensors, with_gradients), device)
    with refuse_shared_functions(kernel, compared, template.tensors):
        compared.try_out(compared.dtype, with_gradients=True)
    name = COMPARED + re.sub(r"\W+", "_", call.name.strip("_"), flags=re.ASCII)
    op = compared.make_op(name, (compared.dtype,))
    case = _make_case(call, name, compared.dtype, compared.tensors)
    return CallCase(op, case, device, kernel)


def _make_case(call: RecordedCall, op: str, dtype: str, arguments: Arguments) -> Case:
    layouts = {} if call.upstream == CONTIGUOUS else {UPSTREAM: call.upstream}
    return Case(
        op, dtype, {"call": call.number}, ("call",), arguments, layouts=layouts, is_given=True
    )


def _make_operands(
    tensors: Mapping[str, Tensor], with_gradients: Collection[str] = ()
) -> dict[str, Given]:
    device = find_device(tensors.values())
    given = {name: make_given(name, x, device) for name, x in tensors.items()}
    return given | {name: replace(given[name], requires_grad=True) for name in with_gradients}
