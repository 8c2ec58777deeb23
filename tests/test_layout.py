"""Tests share code through fixtures, and through the few packages that are made for importing."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
IMPORTABLE = ("support", "emulator")


def list_forbidden_imports(source, package):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    ours = [name for name in names if name.startswith("tests.")]
    return [name for name in ours if name.split(".")[1] not in IMPORTABLE]


def test_no_test_module_is_imported():
    for path in TESTS.rglob("*.py"):
        package = ".".join(path.parent.relative_to(TESTS.parent).parts)
        assert not list_forbidden_imports(path.read_text("utf-8"), package), path
    assert not [path for name in IMPORTABLE for path in (TESTS / name).rglob("test_*.py")]


@pytest.mark.parametrize(
    "source",
    [
        "from tests.api.test_check import QUICK",
        "from tests.api import test_check",
        "import tests.conftest",
        "def test():\n    from . import test_check",
    ],
)
def test_each_form_of_import_is_seen(source):
    assert list_forbidden_imports(source, "tests.api")
