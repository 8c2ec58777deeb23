"""Values and shipped kernels as source that needs no opcheck."""

import ast
import enum
import inspect
import re
import sys
from functools import partial

import pytest
import torch

from opcheck.backends.discovery import load
from opcheck.backends.torch.kernels import KERNELS
from opcheck.core.identities import IDENTITIES
from opcheck.tools.repro.kernels import _unwrap_variant
from opcheck.tools.repro.source import IMPORTS, Inexpressible, Namespace, find_undefined_names


def rebuild(value, reserved=()):
    """Return the value that its source gives, and that source."""
    namespace = Namespace(reserved)
    expression = namespace.express(value)
    body = "\n".join([*namespace.definitions, f"result = {expression}"])
    source = "\n".join([*namespace.imports, body])
    source = "\n".join([*(IMPORTS[name] for name in find_undefined_names(source)), source])
    assert not re.search("(from|import) opcheck", source)
    exec(source, scope := {"__name__": __name__})
    return scope["result"], source


def list_instructions(function):
    """List what a kernel does, in a form that is equal for a faithful copy."""
    if isinstance(function, partial):
        return [*map(list_instructions, [function.func, *function.args]), function.keywords]
    if inspect.isfunction(function):
        return [function.__code__.co_varnames, function.__defaults__, function.__kwdefaults__]
    return function


def list_kernels(library):
    if library == "identities":
        return [identity.route for identity in IDENTITIES.values()]
    pytest.importorskip(library)
    if library == "jax":
        tables = [load("jax").ops]
    else:
        from opcheck.backends.torch import kernels

        tables = [kernels.ON_CPU, kernels.ON_CUDA, kernels.TRACEABLE]
    found = {
        _unwrap_variant(kernel, op): None
        for table in tables
        for op, entry in table.items()
        for kernel in ([entry] if callable(entry) else entry.values())
    }
    return list(found)


@pytest.mark.parametrize("library", ["torch", "jax", "identities"])
def test_every_shipped_kernel_can_be_copied(library):
    kernels = list_kernels(library)
    assert len(kernels) >= len(IDENTITIES)
    for kernel in kernels:
        assert list_instructions(rebuild(kernel)[0]) == list_instructions(kernel)


@pytest.mark.parametrize("format", ["int4", "mxfp8", "nvfp4"])
def test_a_copy_keeps_the_named_tuples_that_a_kernel_reads(format):
    x, kernel = torch.randn(3, 64), KERNELS["quantize_scaled"]
    for got, wanted in zip(rebuild(kernel)[0](x, format), kernel(x, format), strict=True):
        assert torch.equal(got.float(), wanted.float())


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_no_shipped_kernel_is_completed_outside_its_definition(library):
    """A copy would lack a later `f.defjvp(...)`, and so differentiate otherwise."""
    list_kernels(library)
    modules = [m for name, m in sys.modules.items() if f"backends.{library}.kernels." in name]
    assert modules
    for module in modules:
        for statement in ast.parse(inspect.getsource(module)).body[1:]:
            decorators = map(ast.unparse, getattr(statement, "decorator_list", ()))
            assert not isinstance(statement, ast.Expr), ast.unparse(statement)
            assert not any(re.search(r"\.def", text) for text in decorators), statement.name


def test_a_copy_is_renamed_where_its_name_is_taken():
    torch = pytest.importorskip("torch")
    kernel = load("torch-cpu").ops["rcbrt"]
    _, plain = rebuild(kernel)
    names = re.findall(r"^def (\w+)", plain, re.MULTILINE)
    copy, source = rebuild(kernel, reserved=names)
    assert re.findall(r"^def (\w+)", source, re.MULTILINE) == [f"{name}_" for name in names]
    assert copy(torch.tensor(-8.0)) == -0.5


@pytest.mark.parametrize(
    "value",
    [
        "a'\"\\\n\u2028é",
        (1,),
        [None, True, -0.5, float("-inf")],
        {"a": (1, 2)},
        enum.EnumCheck.UNIQUE,
    ],
)
def test_a_value_comes_back(value):
    copy, source = rebuild(value)
    assert (copy, type(copy), source.isascii()) == (value, type(value), True)


@pytest.mark.parametrize("value", [object(), lambda x: x, rebuild, partial(abs, **{"a=1); (b": 1})])
def test_what_has_no_source_without_opcheck_is_refused(value):
    with pytest.raises(Inexpressible):
        rebuild(value)
