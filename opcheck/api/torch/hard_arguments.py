"""Hard inputs that change which tensors a call has, or their index types or memory."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, islice, product

from opcheck.api.torch.arguments import FORM, CallForm
from opcheck.api.torch.changes import (
    MAX_TARGETS,
    GivenCall,
    Technique,
    Techniques,
    attempt,
    have_same_values,
    set_values,
)
from opcheck.api.torch.compared import Tried
from opcheck.api.torch.indices import read_values
from opcheck.cases.data import scale_to
from opcheck.cases.views import lay_out, layout_applies
from opcheck.core.arrays import LARGE_ELEMENTS, to_host
from opcheck.core.case import Arguments
from opcheck.core.contract import Contract
from opcheck.core.dtypes import INDEX_DTYPES
from opcheck.core.operand import Operand

# Fused kernels take some 30 to 128 tensors of a list in one launch.
_LONGEST_LIST, _MOST_TENSORS = 131, 200
_REPEATING_VIEWS = {
    "expanded": "is expanded along its first axis",
    "expanded_second": "is expanded along its second axis",
    "expanded_last": "is expanded along its last axis",
    "overlapping": "has rows that overlap in memory",
}


def list_aliases(call: GivenCall) -> Techniques:
    tensors = call.tensors
    written = [name for name in call.floats if tensors[name].updated]
    read = [name for name in call.floats if name not in written]
    free = combinations(filter(call.free.__contains__, read), 2)
    # A kernel may read and write any other state in an order of its own.
    shapes = call.reference.first_run.shapes
    is_in_place = len(written) == 1 and shapes in ([], [tensors[written[0]].shape])
    for pairs in (
        product(written if is_in_place else call.outs, read),
        ((b, a) for a, b in free),
    ):
        alike = ((a, b) for a, b in pairs if _are_alike(tensors[a], tensors[b]))
        for a, b in islice(alike, MAX_TARGETS):
            make, words = partial(_alias, call, a, b), f"{b} is passed as {a} too"
            yield f"{a}.{b}", Technique(make, words, is_refusable=True)


def _alias(
    call: GivenCall, name: str, other: str, dtype: str, arguments: Arguments
) -> Tried | None:
    """Pass one tensor twice, if the reference then gives what it gives for a copy."""
    own, source = arguments[name], arguments[other]
    if not _are_alike(own, source):
        return None
    is_written = own.updated
    # A kernel need not have a gradient for an argument that the user has frozen.
    needs_gradient = own.requires_grad and source.requires_grad and not is_written
    aliased = {key: x for key, x in arguments.items() if key != name}
    aliased[other] = replace(source, updated=is_written, requires_grad=needs_gradient)
    aliased[FORM] = call.get_form(arguments).with_alias(name, other)
    if not call.is_defined(run := call.reference.evaluate(aliased, dtype), aliased):
        return None
    if is_written:
        apart = call.reference.evaluate(arguments | {name: source}, dtype).values
        if not have_same_values(run.values, {other if k == name else k: apart[k] for k in apart}):
            return None
    return aliased, run


def _are_alike(a: Operand, b: Operand) -> bool:
    return (a.shape, a.dtype, a.on_host) == (b.shape, b.dtype, b.on_host)


def list_repeating_views(call: GivenCall, contract: Contract) -> Techniques:
    """List the views that change a tensor's values, and so are no mere layouts of a user's call."""
    masks = [name for name, x in call.tensors.items() if x.dtype == "bool"]
    rules = call.reference.index_rules
    indices = [n for n in call.tensors if call.is_index(n) and rules.may_repeat(n)]
    # The index of a gather is mostly an expanded one.
    gathered = indices[:1] * call.runs("gather")
    for name in (*call.free[: MAX_TARGETS + 1], *masks[:1], *gathered):
        is_kept = contract.needs_contiguous(name) or contract.may_overwrite(name)
        for view, words in (
            () if is_kept or call.tensors[name].updated else _REPEATING_VIEWS.items()
        ):
            # Rows of equal values are what the pattern `constant` tries, with its allowance.
            if view != "expanded_last" or name not in call.free[:1]:
                make = partial(_repeat_memory, call, name, view)
                yield f"{view}.{name}", _make_rare(make, f"{name} {words}")


def _repeat_memory(
    call: GivenCall, name: str, view: str, dtype: str, arguments: Arguments
) -> Tried | None:
    x = arguments[name]
    if x.size > LARGE_ELEMENTS or not layout_applies(view, x.shape):
        return None
    buffer = lay_out(to_host(x.prepare()), view)
    values = buffer.view().copy()
    repeating = replace(x, geometry=(buffer.strides, buffer.offset), prepare=lambda *_: values)
    return call.try_call(dtype, arguments | {name: repeating})


def list_other_arguments(call: GivenCall, optional: Collection[str]) -> Techniques:
    """optional: the parameters that both functions leave at None unless they are given.

    Ranks stay, since many sound kernels take theirs for granted and do not assert it.
    """
    for name in filter(call.tensors.__contains__, optional):
        yield f"without.{name}", _make_rare(partial(_leave_out, call, name), f"{name} is None")
    for name in [*filter(call.is_index, call.tensors)][:MAX_TARGETS]:
        [other] = set(INDEX_DTYPES) - {call.tensors[name].dtype}
        make = partial(_convert, call, name, other)
        yield f"{other}.{name}", _make_rare(make, f"{name} is of the type {other}")
    if call.form.list_tensor_lists():
        yield "lone_items", _make_rare(partial(_shorten_lists, call), "lists hold one tensor")
        many = _make_rare(partial(_lengthen_lists, call), "lists hold many tensors")
        yield "many_items", many._replace(is_costly=True)
        for place, word in enumerate(("last", "first"), -1):
            make = partial(_empty_items, call, place)
            yield (
                f"empty_{word}_items",
                _make_rare(make, f"the {word} tensor of each list is empty"),
            )


def list_added_names(form: CallForm) -> list[str]:
    """Name the tensors that longer lists may have."""
    lists = form.list_tensor_lists()
    return [name for names in lists for name in _name_added(names, len(lists))]


def _name_added(names: Sequence[str], lists: int) -> list[str]:
    length = min(_LONGEST_LIST, _MOST_TENSORS // lists)
    return [f"{names[0]}_item{index}" for index in range(len(names), length)]


def _make_rare(make: Callable[[str, Arguments], Tried | None], words: str) -> Technique:
    return Technique(make, words, is_refusable=True, is_rare=True)


def _use_form(call: GivenCall, form: CallForm, dtype: str, arguments: Arguments) -> Tried | None:
    """Try a call with other tensors. Those that the form no longer passes are dropped."""
    gone = call.tensors.keys() - form.slots.values()
    kept = {name: x for name, x in arguments.items() if name not in gone}
    return call.try_call(dtype, kept | {FORM: form})


def _leave_out(call: GivenCall, name: str, dtype: str, arguments: Arguments) -> Tried | None:
    """Pass None, unless the reference ignores the tensor, which the kernel may still need."""
    tried = _use_form(call, call.get_form(arguments).without(name), dtype, arguments)
    plain = call.reference.evaluate(arguments, dtype)
    return None if not tried or have_same_values(tried[1].values, plain.values) else tried


def _convert(
    call: GivenCall, name: str, other: str, dtype: str, arguments: Arguments
) -> Tried | None:
    converted = replace(
        arguments[name], dtype=other, prepare=lambda *_: scale_to(arguments[name].prepare(), other)
    )
    tried = call.try_call(dtype, arguments | {name: converted})
    plain = call.reference.evaluate(arguments, dtype)
    is_alike = tried and tried[1].dtypes == plain.dtypes
    return tried if tried and is_alike and have_same_values(tried[1].values, plain.values) else None


def _shorten_lists(call: GivenCall, dtype: str, arguments: Arguments) -> Tried | None:
    return _use_form(call, call.get_form(arguments).with_lists(lambda x: x[:1]), dtype, arguments)


def _lengthen_lists(call: GivenCall, dtype: str, arguments: Arguments) -> Tried | None:
    form, added = call.get_form(arguments), dict[str, Operand]()
    lists = form.list_tensor_lists()
    for names in lists:
        more = _name_added(names, len(lists))
        if len(more) * max(arguments[name].size for name in names) > LARGE_ELEMENTS // 4:
            return None
        for index, name in enumerate(more):
            source = arguments[names[index % len(names)]]
            added[name] = set_values(source, read_values(source).roll(index + 1))
    longer = form.with_lists(lambda names: [*names, *_name_added(names, len(lists))])
    return _use_form(call, longer, dtype, arguments | added) if added else None


def _empty_items(call: GivenCall, place: int, dtype: str, arguments: Arguments) -> Tried | None:
    lists = call.get_form(arguments).list_tensor_lists()
    # A longer list may hold several tensors for each of the shortest, as gradients of steps.
    period = min(map(len, lists))
    names = [name for own in lists for name in own[place % period :: period]]
    items = {name: read_values(arguments[name]) for name in names if arguments[name].ndim}
    for axis in range(min((x.ndim for x in items.values()), default=0)):
        empty = {n: set_values(arguments[n], x.narrow(axis, 0, 0)) for n, x in items.items()}
        if tried := attempt(call.try_call, dtype, arguments | empty):
            return tried
    return None
