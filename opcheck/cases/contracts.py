"""Narrows a space to a contract, and tells which cases lie outside one."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from opcheck.cases.space import Size, Space
from opcheck.cases.variations import list_sharing
from opcheck.cases.views import OFFSETS, keeps_contract, layout_applies
from opcheck.core.case import SECOND, UPSTREAM, Case
from opcheck.core.contract import NO_CONTRACT, Contract
from opcheck.core.dtypes import numpy_dtype
from opcheck.core.errors import UsageError, unknown_name
from opcheck.core.operand import Operand


def narrow_space(space: Space, contract: Contract) -> Space:
    """Return the part of a space that a contract allows. Its cases carry the contract."""

    def narrow(name: str, size: Size) -> Size:
        multiple = math.lcm(size.multiple, contract.multiple_of.get(name, 1))
        size = replace(size, multiple=multiple, least=max(size.least, int(not contract.empty)))
        usual = size.round_up(size.usual)
        return replace(size, usual=usual, most=max(size.most - size.most % multiple, usual))

    sizes = {name: narrow(name, size) for name, size in space.sizes.items()}
    return replace(space, sizes=sizes, contract=contract)


def list_operands(space: Space, dtype: str) -> dict[str, Operand]:
    """List the tensors of the usual call, and those that only some option's value brings."""
    options = {} if space.is_given else space.options
    points = [{name: value} for name, o in options.items() for value in (*o.crossed, *o.apart)]
    built = filter(None, (space.build_at(dtype, point) for point in [*points, {}]))
    return {name: x for each in built for name, x in each.operands.items()}


def require_names(
    contract: Contract, operands: Collection[tuple[str, Operand]], sizes: Collection[str]
) -> None:
    """Refuse a name that is no tensor or size, and `overwrites` on what is a result."""
    arguments = [(name.partition(".")[0], x) for name, x in operands]
    valid = dict.fromkeys([*(name for name, _ in arguments), UPSTREAM])
    for key, names in contract.list_tensors().items():
        for name in names:
            stem, _, index = name.partition(".")
            if name in valid or name in dict(operands) or (stem == UPSTREAM and index.isdecimal()):
                continue
            raise UsageError(
                f"Contract({key}=) names {name!r}, which is no tensor of the call. "
                f"Choose from: {', '.join(valid)}"
            )
    for name in contract.list_tensors().get("overwrites", ()):
        if {x.is_state for own, x in (*arguments, *operands) if own == name} == {True}:
            raise UsageError(
                f"the reference writes {name}, so it is a result and is judged. Take it out of "
                "Contract(overwrites=)"
            )
    for name in (name for name in contract.multiple_of if name not in sizes):
        error = unknown_name("size in Contract(multiple_of=):", name, sizes)
        raise UsageError(f"{error}{' Name its length in sizes=' * (not sizes)}")


def require_kept(contract: Contract, case: Case) -> None:
    """Refuse a contract that the user's own call breaks."""
    # A field that covers all tensors at once leaves the user's own layouts as they are.
    named = contract.list_tensors()
    loosened = {k: getattr(NO_CONTRACT, k) for k in ("contiguous", "aligned") if k not in named}
    for breach in describe_breaches(replace(contract, **loosened), case):
        raise UsageError(f"the call breaks its contract: {breach}")


def describe_breaches(contract: Contract, case: Case) -> Iterator[str]:
    """Say how the sizes and strides of a user's own call break the contract."""
    for name, n in contract.multiple_of.items():
        if case.params.get(name, 0) % n:
            yield f"{name} is {case.params[name]}, which is no multiple of {n}"
    for name, x in case.operands.items():
        if not (contract.empty or x.size):
            yield f"{name} is empty. Take out empty=False"
        if x.geometry is None:
            continue
        strides, offset = x.geometry
        is_strided = not is_contiguous(x.shape, strides)
        if is_strided and contract.needs_contiguous(name):
            yield f"{name} has the strides {list(strides)}. Pass it contiguous"
        start, due = offset * _count_bytes(x, case), contract.get_alignment(name)
        if start % due:
            yield f"{name} starts {start % due} bytes past a multiple of {due}. Pass a clone"


def is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    dense = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return 0 in shape or all(
        n == 1 or a == b for n, a, b in zip(shape, strides, dense, strict=True)
    )


def list_aliased(case: Case) -> list[str]:
    """List the arguments that share memory in this case, by `alias=out.a` or by its variation."""
    alias = str(case.params.get("alias", "")) if case.is_given and "alias" in case.changed else ""
    return alias.split(".") if "." in alias else list_sharing(case.variation)


def find_broken_field(contract: Contract, case: Case) -> str | None:
    """Name a field of the contract that the case breaks, as far as that shows without its data."""
    if not contract.empty and not all(x.size for x in case.operands.values()):
        return "empty"
    if any(case.params.get(name, 0) % n for name, n in contract.multiple_of.items()):
        return "multiple_of"
    if contract.backward_once and case.gradients == SECOND:
        return "backward_once"
    if (aliased := list_aliased(case)) and not contract.aliasing:
        return "aliasing"
    if any(map(contract.may_overwrite, aliased)):
        return "overwrites"
    # An identity hands the kernel slices of other sizes, and some of them twice.
    keys = ("contiguous", "aligned", "multiple_of", "overwrites") if case.identity else ()
    if key := next(filter(contract.to_json().__contains__, keys), None):
        return key
    if case.contract == contract:  # its layouts were chosen under this contract
        return None
    views = [(UPSTREAM, case.layouts[UPSTREAM])] if UPSTREAM in case.layouts else []
    for name, x in case.operands.items():
        layout = case.layouts.get(name.partition(".")[0])
        views += [(name, layout)] if layout and layout_applies(layout, x.shape) else []
    for name, layout in views:
        if not keeps_contract(contract, name, layout):
            return "aligned" if layout in OFFSETS else "contiguous"
    return None


def _count_bytes(operand: Operand, case: Case) -> int:
    return numpy_dtype(operand.dtype or case.dtype).itemsize
