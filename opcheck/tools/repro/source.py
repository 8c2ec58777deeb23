"""Turns values into Python source, and gathers the imports and definitions that it needs."""

import ast
import math
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from opcheck.tools.repro.syntax import locals_in, module_named, with_globals, without_annotations

WIDTH = 100
# Where libraries offer their functions, and what users call those modules.
_PUBLIC = {
    **{"torch.nn.functional": "F", "torch": "", "torch.nn.attention": "attention"},
    **{"jax.numpy": "jnp", "jax.nn": "", "jax.lax": "", "jax.scipy.special": ""},
    **{"numpy": "np", "cupy": ""},
}


class Code(str):
    """Source text, where any other text is a value."""


class Inexpressible(Exception):
    """No source free of opcheck gives the value."""


class Source:
    """taken: the script's own names. linked: where to find names that a module only declares."""

    def __init__(self, taken: Iterable[str], linked: Mapping[str, tuple[str, str]]) -> None:
        self._linked, self._owners = linked, dict[str, object].fromkeys(taken)
        self._names: dict[object, str] = {}
        self.imports: list[str] = []
        self.definitions: list[str] = []
        self.folders: list[Path] = []
        self.declared: set[str] = set()

    def call(self, function: str, args: Sequence[Any], kwargs: Mapping[str, Any] = {}) -> Code:
        words = [*map(self.of, args), *(f"{key}={self.of(v)}" for key, v in kwargs.items())]
        line = f"{function}({', '.join(words)})"
        if len(line) > WIDTH - 24:
            line = f"{function}(\n" + "".join(f"{indented(word)},\n" for word in words) + ")"
        return Code(line)

    def of(self, value: Any) -> str:
        if isinstance(value, Code):
            return value
        if isinstance(value, Enum):
            return f"{self.of(type(value))}.{value.name}"
        if isinstance(value, np.generic):
            return self.of(value.item())
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if type(value) is str:
            return quoted(value)
        if value is None or type(value) in (bool, int, float):
            return repr(value)
        if type(value) is list:
            return f"[{', '.join(map(self.of, value))}]"
        if isinstance(value, tuple):
            return f"({', '.join(map(self.of, value))}{',' * (len(value) == 1)})"
        if type(value) is dict:
            return "{" + ", ".join(f"{self.of(k)}: {self.of(v)}" for k, v in value.items()) + "}"
        if type(value) is partial:
            function = self.imported("functools", "partial")
            return self.call(function, [value.func, *value.args], value.keywords)
        return self._library(value) or self._own(value) or self._elsewhere(value)

    def imported(self, module: str, member: str = "", alias: str = "") -> str:
        """The name that the script has for a module, or for one of its members."""
        top = module.partition(".")[0]
        if not (member or alias) and top != module:
            self._add_import(f"import {module}")
            return self.imported(top) + module.removeprefix(top)
        if (key := (module, member)) not in self._names:
            name = self._reserved(key, alias or member or module)
            line = f"from {module} import {member}" if member else f"import {module}"
            self._add_import(line if name == (member or module) else f"{line} as {name}")
        return self._names[key]

    def copied(self, module: str, name: str) -> str:
        """The name that the script has for a global of one of opcheck's modules."""
        statement = module_named(module).bindings.get(name)
        if statement is None:
            return name  # a built-in
        if isinstance(statement, ast.Import | ast.ImportFrom):
            origin, member, alias = _import_of(statement, name)
            if _is_ours(origin):
                return self.copied(origin, member)
            return self.imported(origin, member, alias).partition(".")[0]
        if isinstance(statement, ast.AnnAssign) and statement.value is None:
            self.declared.add(name)
            return self.copied(*self._linked[name]) if name in self._linked else name
        if (module, statement) not in self._names:
            self._names[module, statement] = name
            for bound, own in module_named(module).bindings.items():
                if own is statement:
                    self._reserved((module, bound), bound)
            for part in (statement, *module_named(module).attached_to(name)):
                text = self._resolved(module, module_named(module).text_of(part))
                self.definitions.append(text)
        return self._names[module, name]

    def _resolved(self, module: str, text: str) -> str:
        text = without_annotations(text)
        own = locals_in(text)

        def renamed(name: str, attribute: str | None) -> tuple[str, bool]:
            statement = module_named(module).bindings.get(name)
            if attribute and isinstance(statement, ast.ImportFrom):
                origin, member, _ = _import_of(statement, name)
                if _is_ours(origin) and _is_module(f"{origin}.{member}"):
                    copy = self.copied(f"{origin}.{member}", attribute)
                    return self._alias(copy) if copy in own else copy, True
            copy = self.copied(module, name)
            return self._alias(copy) if copy != name and copy in own else copy, False

        return with_globals(text, renamed)

    def _alias(self, name: str) -> str:
        """For where a local variable hides the name."""
        if (key := ("alias", name)) not in self._names:
            self.definitions.append(f"{self._reserved(key, name)} = {name}")
        return self._names[key]

    def _library(self, value: Any) -> str | None:
        for module, alias in _PUBLIC.items():
            members = vars(sys.modules[module]) if module in sys.modules else {}
            names = [name for name, member in members.items() if member is value]
            usual = [name for name in names if name == getattr(value, "__name__", "")]
            if public := [name for name in usual + names if not name.startswith("_")]:
                return f"{self.imported(module, alias=alias)}.{public[0]}"
        return None

    def _own(self, value: Any) -> str | None:
        module = getattr(value, "__module__", None) or ""
        if not _is_ours(module):
            return None
        for name, member in vars(sys.modules[module]).items():
            if member is value:
                return self.copied(module, name)
        if not isinstance(value, FunctionType):
            raise Inexpressible(repr(value))
        return self._nested(module, value)

    def _nested(self, module: str, function: FunctionType) -> str:
        """A lambda or an inner function, with the variables that it closes over."""
        code, found = function.__code__, module_named(module)
        parameters = code.co_varnames[: code.co_argcount]
        nodes = (n for n in ast.walk(found.tree) if isinstance(n, ast.Lambda | ast.FunctionDef))
        matches = [
            node
            for node in nodes
            if (node.lineno, getattr(node, "name", "<lambda>"))
            == (code.co_firstlineno, code.co_name)
            and tuple(a.arg for a in (*node.args.posonlyargs, *node.args.args)) == parameters
        ]
        if len(matches) != 1:
            raise Inexpressible(repr(function))
        text, free = found.text_of(matches[0]), ", ".join(code.co_freevars)
        if isinstance(matches[0], ast.FunctionDef):
            maker = self._reserved(object(), f"make_{code.co_name.lstrip('_')}")
            text = f"def {maker}({free}):\n{indented(text)}\n\n    return {code.co_name}"
            self.definitions.append(self._resolved(module, text))
        else:
            maker = self._resolved(module, f"(lambda {free}: {text})" if free else f"({text})")
            if not free:
                return maker
        return self.call(maker, [cell.cell_contents for cell in function.__closure__ or ()])

    def _elsewhere(self, value: Any) -> str:
        """In a module that does not import opcheck."""
        name = getattr(value, "__name__", "")
        module = sys.modules.get(getattr(value, "__module__", None) or "")
        if module is None or getattr(module, name, None) is not value:
            raise Inexpressible(repr(value))
        if file := getattr(module, "__file__", None):
            if file.endswith(".py") and _imports_ours(Path(file)):
                raise Inexpressible(repr(value))
            self.make_importable(module.__name__, Path(file))
        return self.imported(module.__name__, name)

    def make_importable(self, module: str, file: Path) -> None:
        folder = file.resolve().parents[module.count(".") + (file.stem == "__init__")]
        is_installed = module.partition(".")[0] in sys.stdlib_module_names
        if not (is_installed or folder.name.endswith("-packages") or folder in self.folders):
            self.folders.append(folder)

    def _reserved(self, key: object, wanted: str) -> str:
        while wanted in self._owners:
            wanted += "_"
        self._owners[wanted], self._names[key] = key, wanted
        return wanted

    def _add_import(self, line: str) -> None:
        if line not in self.imports:
            self.imports.append(line)


def quoted(text: str) -> str:
    """Whatever the text holds, this is one literal of printable ASCII."""
    literal = ascii(text)
    return f'"{literal[1:-1]}"' if '"' not in text and "'" not in text else literal


def indented(text: str) -> str:
    return textwrap.indent(text, "    ")


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "opcheck"


def _is_module(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except ModuleNotFoundError:
        return False


def _import_of(statement: ast.Import | ast.ImportFrom, name: str) -> tuple[str, str, str]:
    """The module, the member and the alias."""
    alias = next(a for a in statement.names if name == (a.asname or a.name.partition(".")[0]))
    if isinstance(statement, ast.Import):
        return alias.name, "", alias.asname or ""
    return str(statement.module), alias.name, alias.asname or ""


def _imports_ours(file: Path) -> bool:
    nodes = list(ast.walk(ast.parse(file.read_bytes())))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    return any(map(_is_ours, modules))
