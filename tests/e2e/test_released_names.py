"""Every name, argument and option that release 0.1.0's manual shows is still there."""

import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

import opcheck
from opcheck.reference.ops import OPS
from tests.support.released_manual import FILES, PAGES, PYTHON, SHELL

ROOT = Path(__file__).parents[2]
# A group of entry points, and the suites, which only an installed package has under that name.
NO_IMPORTS = {"opcheck.ops", "opcheck.suites"}
# The manual calls all that these modules export public.
EXPORTS = {
    "opcheck": "Block CheckFailed Input Precision Toggle UsageError block check check_model"
    " compare load_block op",
    "opcheck.backends": "ArrayBackend Backend Kernel NumpyBackend OpSpec",
    "opcheck.backends.jax": "JaxBackend next_key",
}


def find_names(text):
    names = set(re.findall(r"(?<![\w./])opcheck(?:\.\w+)+", text))
    for module, imported in re.findall(r"from (opcheck[\w.]*) import ([\w, ]+)", text):
        names |= {f"{module}.{name.strip()}" for name in imported.split(",")}
    return names - NO_IMPORTS


def read_first_column(page, heading):
    """Return what is in backticks in the first column of the table with that first heading."""
    table = PAGES[page].partition(f"\n| {heading} |")[2].partition("\n\n")[0]
    cells = " ".join(re.findall(r"(?m)^\| (.*?) \|", table))
    names = re.findall(r"`([\w.]+)(?:\((.*?)\))?`", cells)
    assert names
    return dict(names)


def test_each_name_imports():
    today = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    texts = [*FILES.values(), *(p.read_text("utf-8") for p in today if p.stem != "development")]
    names = {name for text in texts for name in find_names(text)}
    assert {"opcheck.check", "opcheck.backends.cupy.CupyBackend"} <= names
    for name in names:
        resolve_name(name)


@pytest.mark.parametrize("module", EXPORTS)
def test_each_export_is_still_exported(module):
    for name in EXPORTS[module].split():
        assert name in resolve_name(module).__all__
        resolve_name(f"{module}:{name}")


@pytest.mark.parametrize(
    ("function", "page", "heading"),
    [
        ("check", "check", "argument"),
        ("compare", "compare", "argument"),
        ("check_model", "models", "argument"),
        ("op", "new-ops", "argument"),
        ("Precision", "judge", "field"),
    ],
)
def test_each_argument_is_still_taken(function, page, heading):
    taken = inspect.signature(getattr(opcheck, function)).parameters
    assert read_first_column(page, heading).keys() <= taken.keys()


@pytest.mark.parametrize(
    ("base", "page", "heading"),
    [
        ("opcheck.backends:ArrayBackend", "backends", "method"),
        ("opcheck.backends:ArrayBackend", "backends", "member"),
        ("opcheck.backends.torch:TorchBackend", "backends", "member"),
        ("opcheck.backends.torch:TorchBackend", "toggles", "optional member of a backend"),
    ],
)
def test_a_backend_has_each_member_with_as_many_arguments(base, page, heading):
    for name, arguments in read_first_column(page, heading).items():
        member = getattr(resolve_name(base), name)
        if callable(member):
            inspect.signature(member).bind("self", *re.findall(r"\w+", arguments))


def test_a_filter_sees_each_attribute_of_a_case():
    seen = []
    options = {"dtypes": "float32", "level": "quick", "checks": ["parity", "memory"]}
    results = opcheck.check("neg", torch.neg, where=lambda c: seen.append(c) or True, **options)
    for case in seen:
        assert (case.dtype, isinstance(case.id, str)) == ("float32", True)
        assert all(isinstance(operand.shape, tuple) for operand in case.operands.values())
    assert any(case.params for case in seen)
    assert any(case.layouts for case in seen)
    assert len({case.values for case in seen}) > 1
    assert "guards" in {case.ordeal for case in seen}
    assert results.not_run is not None
    for field in read_first_column("results", "of a result"):
        assert hasattr(results[0], field)


def test_a_models_results_have_each_attribute():
    results = opcheck.check_model(torch.nn.Mish(), torch.linspace(-1, 1, 6))
    for name in read_first_column("models", "of the list that it returns"):
        assert hasattr(results, name)


def test_the_recurrent_layers_take_their_arguments():
    calls = re.findall(r"(?s)(\w+)\((.*?)\)", PYTHON["ops.0"])
    assert [op for op, _ in calls] == ["rnn_tanh", "lstm"]
    for op, arguments in calls:
        names = set(re.findall(r"(?<![=\w])[a-z]\w*", arguments))
        assert names <= OPS[op].spec.signature.parameters.keys()


def test_each_command_takes_each_option_of_its_synopsis(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    text = re.sub(r"\n +\[", " [", "".join(SHELL.values()))
    lines = re.findall(r"(?m)^opcheck ([\w-]+)([^#\n]*)", text)
    assert len({name for name, _ in lines}) == 10
    for name, arguments in lines:
        status, output = cli(name, "--help")
        options = [set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", x)) for x in (arguments, output)]
        assert (status, options[0] - options[1]) == (0, set()), name


def test_pytest_takes_each_option(pytestconfig):
    listed = PAGES["usage"].partition("The options are\n`--opcheck-backend`")[2]
    names = ["backend", *re.findall(r"`-(\w+)`", listed)]
    assert len(names) == 18
    taken = {
        name
        for option in pytestconfig._parser.getgroup("opcheck").options
        for name in option.names()
    }
    assert {f"--opcheck-{name}" for name in names} <= taken
