"""Finds the mistakes in a backend's class that keep a run from starting, each with its fix."""

import re
from collections.abc import Iterator, Mapping
from os import PathLike
from typing import TypeGuard

from opcheck.backends.base import Backend, get_form_kernels
from opcheck.core.case import FORMS
from opcheck.core.contract import Contract
from opcheck.core.dtypes import TESTABLE_DTYPES
from opcheck.core.toggles import Toggle

NAME_RULE = "up to 64 letters, digits, '-', '_' and '.'"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


def is_name(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and bool(_NAME.fullmatch(value))


def is_entry(entry: object) -> bool:
    """True for a valid value of `ops`: a kernel, or a mapping of kernels by name."""
    if isinstance(entry, Mapping):
        return bool(entry) and all(is_name(name) and callable(k) for name, k in entry.items())
    return callable(entry)


def is_list_of(items: object, kind: type) -> bool:
    is_list = isinstance(items, list | tuple | set | frozenset)
    return is_list and all(isinstance(item, kind) for item in items)  # type: ignore[attr-defined]


def find_unimplemented(kind: type[Backend]) -> Iterator[str]:
    lacking = sorted(kind.__abstractmethods__)
    if lacking == ["execute"]:
        yield "it lacks `execute`. Derive it from TorchBackend or ArrayBackend, which have one"
    elif lacking:
        yield f"it lacks {', '.join(f'`{name}`' for name in lacking)}. Write each as a method"


def find_mistakes(backend: Backend) -> Iterator[str]:
    if not isinstance(backend.ops, Mapping):
        yield '`ops` must be a dict of kernels by op, such as {"relu": my_relu}'
    else:
        for op in (op for op, entry in backend.ops.items() if not is_entry(entry)):
            yield (
                f"ops[{op!r}] must be a function, or a dict of functions by name. "
                f"A name has {NAME_RULE}"
            )
    for form in FORMS:
        kernels = get_form_kernels(backend, form)
        if not (isinstance(kernels, Mapping) and all(map(callable, kernels.values()))):
            yield f'`{form}_ops` must be a dict of functions by op, such as {{"relu": my_relu}}'
        elif isinstance(backend.ops, Mapping):
            for op in (op for op in kernels if op not in backend.ops):
                yield f"`{form}_ops` has {op!r}, which `ops` does not list. Add its kernel there"
    if not is_list_of(backend.toggles, Toggle):
        yield "`toggles` must be a list of opcheck.Toggle"
    for member in ("nondeterministic", "forward_only"):
        if not is_list_of(getattr(backend, member), str):
            yield f"`{member}` must be a list of ops' names"
    if not _is_dtypes_by_op(backend.missing_dtypes):
        yield '`missing_dtypes` must be a dict of dtypes by op, such as {"ctc_loss": ["float16"]}'
    if not is_contracts_by_op(backend.contracts):
        yield '`contracts` must be a dict by op, such as {"*": opcheck.Contract(contiguous=True)}'
    if not isinstance(backend.known_issues, str | PathLike | None):
        yield "`known_issues` must be the path of one file, or None"


def is_contracts_by_op(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(op, str) and isinstance(contract, Contract) for op, contract in value.items()
    )


def _is_dtypes_by_op(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(op, str) and is_list_of(dtypes, str) and set(dtypes) <= set(TESTABLE_DTYPES)
        for op, dtypes in value.items()
    )
