"""Rules on the members that a class declares. They need no device."""

import dis
import inspect
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from types import CodeType
from typing import Any

from opcheck.backends import ArrayBackend, NumpyBackend, declarations
from opcheck.backends.discovery import SHIPPED, find_known_issues, find_name_mistakes
from opcheck.checks import CHECKS
from opcheck.core.errors import UsageError, unknown_name
from opcheck.core.known.file import load_issues
from opcheck.reference.definition import ALL_OPS
from opcheck.runner.catalogue import load_catalogue
from opcheck.tools.selftest.candidate import Candidate, name_type

_MIN_SIMILARITY = 0.8


def check_types(candidate: Candidate) -> Iterator[str]:
    backend = candidate.backend
    yield from find_name_mistakes(candidate.source, backend)
    yield from declarations.find_mistakes(backend)
    if not isinstance(backend.extensions, bool):
        yield f"`extensions` must be True or False, not {backend.extensions!r:.50}"
    if isinstance(backend, NumpyBackend) and getattr(backend, "device", None) not in (None, "cpu"):
        yield "`device` is ignored, since NumPy runs on the CPU. For a GPU, use CupyBackend"


def check_spelling(candidate: Candidate) -> Iterator[str]:
    """Find misspelt members. One that the class's own code reads is not misspelt."""
    own, inherited = _split_members(type(candidate.backend))
    own |= {name: value for name, value in vars(candidate.backend).items() if name not in inherited}
    unset = [name for name in inherited if name not in own and not name.startswith("_")]
    read = {name for value in own.values() for name in _list_attributes_read(value)}
    for name in own:
        if name in inherited or name in read or name.startswith("_"):
            continue
        if nearest := get_close_matches(name.lower(), unset, 1, _MIN_SIMILARITY):
            yield (
                f"nothing reads `{name}`. Rename it to `{nearest[0]}`, or to `_{name}` if it is "
                "your own"
            )
        elif hasattr(ArrayBackend, name):
            yield f"nothing reads `{name}`, which only an ArrayBackend has. Remove it"


def check_overrides(candidate: Candidate) -> Iterator[str]:
    """Check that each overriding method takes what opcheck passes to it."""
    own, inherited = _split_members(type(candidate.backend))
    for name in own:
        if name.startswith("_") or not inspect.isfunction(inherited.get(name)):
            continue
        names = list(inspect.signature(inherited[name]).parameters)
        wanted = f"def {name}({', '.join(names)})"
        is_property = isinstance(own[name], property | cached_property)
        method = own[name] if is_property else getattr(candidate.backend, name)
        if not callable(method):
            hint = ". Kernels belong in `ops`" if name == "kernels" else ""
            yield f"`{name}` must be a method, not {name_type(method)}. Write: {wanted}{hint}"
            continue
        try:
            inspect.signature(method, follow_wrapped=False).bind(*names[1:])
        except TypeError as error:
            yield f"`{name}` cannot be called ({error}). Write: {wanted}"
        except ValueError:  # a built-in function, or a method without `self`
            if inspect.ismethod(method):
                yield f"`{name}` cannot be called (it has no `self`). Write: {wanted}"


def check_ops(candidate: Candidate) -> Iterator[str]:
    backend = candidate.backend
    if not isinstance(backend.ops, Mapping):
        return
    if not backend.ops:
        yield 'it has no ops, so nothing would be checked. List some: ops = {"relu": my_relu}'
    for op in (op for op in backend.ops if op not in ALL_OPS):
        yield f"{unknown_name('op in `ops`:', op, ALL_OPS)} An op of your own needs: --define FILE"
    for member in ("nondeterministic", "forward_only", "missing_dtypes"):
        globs = getattr(backend, member)
        if declarations.is_list_of(list(globs) if isinstance(globs, Mapping) else globs, str):
            for glob in globs:
                yield from _check_glob(candidate, member, glob)


def check_backward(candidate: Candidate) -> Iterator[str]:
    backend = candidate.backend
    if not isinstance(backend, ArrayBackend):
        return
    if not isinstance(backend.backward, Mapping):
        yield '`backward` must be a dict of functions by op, such as {"relu": my_relu_backward}'
        return
    for op, function in backend.backward.items():
        if isinstance(backend.ops, Mapping) and op not in backend.ops:
            nearest = get_close_matches(str(op), list(map(str, backend.ops)), 1)
            fix = f"Rename it to {nearest[0]!r}" if nearest else "Add its kernel to `ops`"
            yield f"`backward` has {op!r}, which `ops` does not list. {fix}"
        if not callable(function):
            yield f"backward[{op!r}] must be one function, not {name_type(function)}"


def check_known_issues(candidate: Candidate) -> Iterator[str]:
    backend = candidate.backend
    if any("known_issues" in mistake for mistake in declarations.find_mistakes(backend)):
        return
    if not hasattr(backend, "name") or not (path := find_known_issues(backend)):
        return
    try:
        issues = load_issues(path, load_catalogue(), CHECKS, candidate.source in SHIPPED)
    except UsageError as error:
        where = "" if path.is_file() else ". The path starts at the folder of the class's file"
        yield f"{str(error).removesuffix('.')}{where}"
        return
    facts = backend.environment() if candidate.is_ready else None
    for issue in issues if isinstance(facts, Mapping) else ():
        for library in (library for library in issue.versions if library not in (facts or {})):
            yield (
                f"the known issue {issue.name!r} needs the version of {library}. "
                "Return it from `environment`"
            )


def _check_glob(candidate: Candidate, member: str, glob: str) -> Iterator[str]:
    op_glob, slash, _ = glob.partition("/")
    ops = load_catalogue() if member == "missing_dtypes" else ALL_OPS  # it can also name blocks
    if not any(fnmatchcase(op, op_glob) for op in ops):
        yield str(unknown_name(f"op in `{member}`:", glob, ALL_OPS))
    elif slash:
        listed = [op for op in candidate.ops if fnmatchcase(op, op_glob)]
        names = [f"{op}/{k}" for op in listed for k in candidate.backend.kernels(op) if k]
        if listed and not any(fnmatchcase(name, glob) for name in names):
            yield str(unknown_name(f"kernel in `{member}`:", glob, names or listed))


def _split_members(kind: type) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the members that the author's classes define, and those that opcheck's do."""
    own: dict[str, Any] = {}
    inherited: dict[str, Any] = {}
    for base in reversed(kind.__mro__[:-1]):
        if base.__module__.startswith("opcheck."):
            inherited |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
        else:
            own |= vars(base)
    return own, inherited


def _list_attributes_read(member: object) -> Iterator[str]:
    for wrapper in ("fget", "func", "__func__", "__wrapped__", "__code__"):
        member = getattr(member, wrapper, member)
    if isinstance(member, CodeType):
        steps = dis.get_instructions(member)
        yield from (step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD"))
        for inner in member.co_consts:
            yield from _list_attributes_read(inner)
