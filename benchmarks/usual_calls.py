"""The call that a kernel's author would hand to `opcheck.compare`, by one rule for all faults.

It has the ordinary inputs of the peers, and takes from the fault's witness what an author knows:
the dtypes, ranks, optional tensors and keyword options. It takes no length, layout or value.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.faults import Planted
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, tensors_in
from opcheck.backends.binding import invoke
from opcheck.backends.torch.kernels import KERNELS
from opcheck.backends.torch.tensors import upload
from opcheck.cases.space import Point
from opcheck.core.case import Arguments, find_leaves, substitute
from opcheck.core.operand import Operand
from opcheck.reference.definition import Op
from opcheck.reference.evaluation import Evaluation


class _Called(Exception):
    pass


class _Listener(Probe):
    def errors(self, *args: Any, upstream: Tensor | None = None, **kwargs: Any) -> Any:
        return self.kernel(*args, **kwargs)


def witnessed(fault: Planted, op: Op) -> Arguments:
    """The arguments of the witness's first call."""

    def stop(*args: Any, **kwargs: Any) -> None:
        raise _Called(op.spec.signature.bind(*args, **kwargs).arguments)

    torch.manual_seed(0)
    try:
        fault.witness(_Listener(fault.op, stop))
    except _Called as call:
        return call.args[0]
    raise ValueError("the witness never calls the kernel")


def with_signature(op: Op, kernel: Kernel) -> Kernel:
    """As an author's kernel and reference do, both name the op's parameters and defaults."""
    signature = op.spec.signature

    def function(*args: Any, **kwargs: Any) -> Any:
        return invoke(kernel, signature, signature.bind(*args, **kwargs).arguments)

    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


@dataclass(frozen=True)
class UsualCall:
    """point: the options of the op's ordinary case. keywords: values that no such option has."""

    op: Op
    dtype: str
    point: Point
    keywords: Arguments
    device: str
    seed: int

    @classmethod
    def like_witness(cls, fault: Planted, op: Op, seed: int = 0) -> "UsualCall":
        wanted = witnessed(fault, op)
        dtypes = [dtype for dtype in fault.dtypes if dtype in op.spec.dtypes]
        own = [_name(x.dtype) for x in tensors_in(wanted)]
        floats_first = sorted(own, key=lambda name: "float" not in name)
        dtype = next(name for name in (*floats_first, "float32", *dtypes) if name in dtypes)
        device = "cuda" if fault.device == "cuda" else "cpu"
        call = cls(op, dtype, _find_nearest_point(op, dtype, wanted), {}, device, seed)
        for name, value in wanted.items():
            is_optional = op.spec.signature.parameters[name].default is not Parameter.empty
            if is_optional and not any(True for _ in tensors_in(value)):
                with suppress(Exception):  # the value may not fit the ordinary shapes
                    changed = replace(call, keywords=call.keywords | {name: value})
                    with_signature(op, KERNELS[fault.op])(**changed.make())
                    call = changed
        # An option may put NaN into a tensor that it leaves unread, and a keyword then undo it.
        if any(x.isnan().any() for x in tensors_in(call.make()) if x.itemsize > 1):
            call = replace(
                call, point={k: x for k, x in call.point.items() if k not in call.keywords}
            )
        return call

    @property
    def sizes(self) -> dict[str, int]:
        return {name: size.usual for name, size in self.op.space.sizes.items() if size.usual}

    def has_lengths_of_its_own(self) -> bool:
        """Whether each size is all the axes of one length, as `sizes=` takes it."""

        def list_lengths(**sizes: int) -> list[int]:
            case = self.op.space.make_case(self.op.spec.name, self.dtype, self.point | sizes)
            return [n for x in case.operands.values() for n in x.shape] if case else []

        usual = list_lengths()
        return all(
            list_lengths(**{name: 2 * n}) == [2 * n if own == n else own for own in usual]
            for name, n in self.sizes.items()
        )

    def make(self, **sizes: int) -> Arguments:
        case = self.op.space.make_case(self.op.spec.name, self.dtype, self.point | sizes)
        if case is None:
            raise ValueError("these sizes make no valid call")
        call, device = Evaluation(self.op, case, self.seed).call, torch.device(self.device)
        tensors = {
            name: upload(buffer, device).tensor.detach().requires_grad_(buffer.requires_grad)
            for name, buffer in call.buffers.items()
        }
        return substitute(call.arguments, tensors) | self.keywords


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _find_nearest_point(op: Op, dtype: str, wanted: Arguments) -> Point:
    """Change one option after another, while that makes the call more like the witness's."""
    facts = set(_list_facts(op, dtype, wanted))

    def likeness(point: Point) -> int:
        case = op.space.make_case(op.spec.name, dtype, point)
        return len(facts.intersection(_list_facts(op, dtype, case.arguments))) if case else -1

    point: Point = {}
    while True:
        others = (
            point | {name: value}
            for name, option in op.space.options.items()
            for value in (*option.crossed, *option.apart)
        )
        if (nearest := max([point, *others], key=likeness)) is point:
            return point
        point = nearest


def _list_facts(op: Op, dtype: str, arguments: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
    for name, parameter in op.spec.signature.parameters.items():
        value = arguments.get(name, parameter.default)
        leaves = [x for kind in (Tensor, Operand) for _, x in find_leaves({name: value}, kind)]
        if leaves:
            yield name, "is a tensor"
            yield name, "has the rank", len(leaves[0].shape)
            # The width of indices is no choice of the author's.
            if "int" not in (own := _name(leaves[0].dtype or dtype)) or "8" in own:
                yield name, own
        elif parameter.default is not Parameter.empty:
            yield name, "is the default", value == parameter.default
            yield name, "is", repr(value)
