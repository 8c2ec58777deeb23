"""Turns values into Python source, and gathers the imports and definitions that it needs.

A script cannot import opcheck, so a shipped kernel is copied into it whole, with the globals that
it reads. A user's kernel is imported from its own module.
"""

import ast
import builtins
import inspect
import math
import re
import symtable
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any, get_origin

import numpy as np

# The names that templates, calls and copied kernels may use without importing them.
IMPORTS = {
    **{name: f"import {name}" for name in ("faulthandler", "os", "re", "subprocess", "sys")},
    **{name: f"import {name}" for name in ("tempfile", "cupy", "jax", "ml_dtypes", "torch")},
    "np": "import numpy as np",
    "jnp": "import jax.numpy as jnp",
    "F": "import torch.nn.functional as F",
    "functorch_config": "from torch._functorch import config as functorch_config",
    **{name: f"from contextlib import {name}" for name in ("ExitStack", "contextmanager")},
    **{name: f"from contextlib import {name}" for name in ("nullcontext", "suppress")},
    **{name: f"from functools import {name}" for name in ("partial", "reduce")},
    "Any": "from typing import Any",
    "ContextVar": "from contextvars import ContextVar",
    "ModuleSpec": "from importlib.machinery import ModuleSpec",
    "Path": "from pathlib import Path",
    "SimpleNamespace": "from types import SimpleNamespace",
    "import_module": "from importlib import import_module",
}
# The modules in which libraries offer their functions, and how a script spells each.
_PUBLIC_MODULES = {
    **{"torch.nn.functional": "F", "torch": "torch", "jax.numpy": "jnp"},
    **{name: name for name in ("jax.nn", "jax.lax", "jax.scipy.special")},
    **{"numpy": "np", "cupy": "cupy"},
}
_IMPORT_OF_OPCHECK = re.compile(rb"^\s*(from|import) opcheck\b", re.MULTILINE)
_MAX_CALL_WIDTH = 76


class Code(str):
    """Source text. Any other str is a value, and is quoted."""


class Inexpressible(Exception):
    """No source that is free of opcheck gives the value."""


class Namespace:
    """A script's globals, apart from those `reserved` for its templates.

    folders: where the user's modules lie, which must be on `sys.path`.
    """

    def __init__(self, reserved: Iterable[str]) -> None:
        self._values = dict[str, object].fromkeys([*reserved, *IMPORTS, *vars(builtins)], self)
        self.imports: set[str] = set()
        self.definitions: list[Code] = []
        self.folders: list[Path] = []

    def express(self, value: Any) -> Code:
        """Return an expression for a value. Raise Inexpressible if there is none."""
        if isinstance(value, Code):
            return value
        return Code(self._express_data(value) or self._express_function(value))

    def format_call(
        self, function: str, args: Sequence[Any], kwargs: Mapping[str, Any] = {}
    ) -> Code:
        """Return a call of `function`, which is source text, on values."""
        _require_identifiers(kwargs)
        words = [*map(self.express, args), *(f"{k}={self.express(v)}" for k, v in kwargs.items())]
        function = f"({function})" if function.startswith("lambda ") else function
        if len(line := f"{function}({', '.join(words)})") <= _MAX_CALL_WIDTH:
            return Code(line)
        return Code(f"{function}(\n" + "".join(f"{indent(word)},\n" for word in words) + ")")

    def add_folder(self, module: str, file: Path) -> None:
        """Make a module importable from its file, unless it is installed."""
        folder = file.resolve().parents[module.count(".") + (file.stem == "__init__")]
        is_standard = module.partition(".")[0] in sys.stdlib_module_names
        if not (is_standard or folder.name.endswith("-packages") or folder in self.folders):
            self.folders.append(folder)

    def _express_data(self, value: Any) -> str | None:
        if isinstance(value, Enum):
            return f"{self.express(type(value))}[{quote(value.name)}]"
        if isinstance(value, np.generic):
            return self.express(value.item())
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if type(value) is str:
            return quote(value)
        if value is None or type(value) in (bool, int, float, re.Pattern):
            return repr(value)
        if type(value) is list:
            return f"[{', '.join(map(self.express, value))}]"
        if isinstance(value, tuple) and is_shipped(type(value)):
            return self.format_call(self.express(type(value)), value)
        if isinstance(value, tuple):
            return f"({', '.join(map(self.express, value))}{',' * (len(value) == 1)})"
        if type(value) is dict:
            items = (f"{self.express(k)}: {self.express(v)}" for k, v in value.items())
            return f"{{{', '.join(items)}}}"
        return f"ContextVar({quote(value.name)})" if type(value) is ContextVar else None

    def _express_function(self, function: Any) -> str:
        if type(function) is partial:
            return self.format_call("partial", [function.func, *function.args], function.keywords)
        name = getattr(function, "__name__", "")
        for module, spelling in _PUBLIC_MODULES.items():
            members = vars(sys.modules[module]) if module in sys.modules else {}
            names = [n for n, member in members.items() if member is function and n[0] != "_"]
            if names:
                return f"{spelling}.{name if name in names else names[0]}"
        if name == "<lambda>" and is_shipped(function):
            return self._copy(function, _read_lambda(function))
        if not _is_global(function):
            raise Inexpressible(repr(function))
        return self._bind(name, function)

    def _bind(self, name: str, value: Any) -> str:
        """Define a global, and return its name, which gains underscores if it is taken."""
        while self._values.get(name, value) is not value:
            name += "_"
        if name not in self._values:
            self._values[name] = value
            try:
                self._define(name, value)
            except Inexpressible:
                del self._values[name]
                raise
        return name

    def _define(self, name: str, value: Any) -> None:
        if inspect.ismodule(value):
            package, _, member = value.__name__.rpartition(".")
            self._import(package, member, name)
        elif get_origin(value) or value is Any:  # a type alias, which only annotations use
            self.definitions.append(Code(f"{name} = Any"))
        elif not _is_global(value):
            self.definitions.append(Code(f"{name} = {self.express(value)}"))
        elif is_shipped(value):
            source = self._copy(value, inspect.getsource(value).rstrip())
            source = re.sub(rf"^(def|class) {value.__name__}\b", rf"\1 {name}", source, flags=re.M)
            self.definitions.append(Code(source))
        else:
            if file := getattr(sys.modules[value.__module__], "__file__", None):
                if _IMPORT_OF_OPCHECK.search(Path(file).read_bytes()):
                    raise Inexpressible(repr(value))
                self.add_folder(value.__module__, Path(file))
            self._import(value.__module__, value.__name__, name)

    def _import(self, package: str, member: str, name: str) -> None:
        _require_identifiers([*filter(None, package.split(".")), member])
        statement = f"from {package} import {member}" if package else f"import {member}"
        self.imports.add(statement if name == member else f"{statement} as {name}")

    def _copy(self, function: Any, source: str) -> str:
        """Bind the globals that a shipped function reads, and return its source for the script."""
        module = vars(sys.modules[function.__module__])
        for name in find_undefined_names(source):
            if name not in IMPORTS and (bound := self._bind(name, module[name])) != name:
                source = re.sub(rf"(?<![.\w]){name}\b", bound, source)
        return source


def find_undefined_names(source: str) -> list[str]:
    """List the globals that the source reads and does not define, other than built-in ones."""
    tables = [top := symtable.symtable(source, "", "exec")]
    for table in tables:
        tables += table.get_children()
    read = (s.get_name() for table in tables for s in table.get_symbols() if s.is_global())
    defined = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
    return [n for n in dict.fromkeys(read) if n not in {*defined, *vars(builtins), "__file__"}]


def quote(text: str) -> str:
    """Return one literal of printable ASCII, whatever the text holds."""
    literal = ascii(text)
    return f'"{literal[1:-1]}"' if '"' not in text and "'" not in text else literal


def indent(code: str) -> Code:
    return Code(textwrap.indent(code, "    "))


def is_shipped(value: object) -> bool:
    """True for a function or class that opcheck defines."""
    return str(getattr(value, "__module__", "")).partition(".")[0] == "opcheck"


def _is_global(value: Any) -> bool:
    """True for a function or class that its module holds under its own name."""
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    return module is not None and getattr(module, getattr(value, "__name__", ""), None) is value


def _read_lambda(function: Any) -> str:
    """Return a lambda's own text, for which `inspect.getsource` gives the whole line."""
    nodes = ast.walk(ast.parse(inspect.getsource(sys.modules[function.__module__])))
    line = function.__code__.co_firstlineno
    found = [node for node in nodes if isinstance(node, ast.Lambda) and node.lineno == line]
    if len(found) != 1 or function.__closure__:
        raise Inexpressible(repr(function))
    return ast.unparse(found[0])


def _require_identifiers(names: Iterable[str]) -> None:
    for name in names:
        if not name.isidentifier():
            raise Inexpressible(f"the name {name!r}")
