"""From what follows `-b` to a backend: a shipped name, an entry point, or `file.py:Class`."""

import importlib.util
import inspect
import re
import sys
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name

from opcheck.backends.base import Backend
from opcheck.errors import UsageError, require, unknown
from opcheck.toggles import Toggle

SHIPPED = {
    "torch-cpu": "opcheck.backends.torch.shipped:TorchCpu",
    "torch-cuda": "opcheck.backends.torch.shipped:TorchCuda",
    "torch-compile": "opcheck.backends.torch.compiled:TorchCompile",
    "cupy": "opcheck.backends.cupy.backend:Cupy",
    "jax": "opcheck.backends.jax.shipped:Jax",
}
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


def installed() -> dict[str, str]:
    """Where each named backend's class is. Nothing is imported."""
    plugged = {point.name: point.value for point in entry_points(group="opcheck.backends")}
    return SHIPPED | {name: plugged[name] for name in sorted(plugged) if name not in SHIPPED}


def validate(source: str) -> None:
    """Refuse what is plainly no backend, without importing anything."""
    path, colon, _ = source.rpartition(":")
    if source.endswith(".py"):
        raise UsageError(f"name the backend's class too, as in {source}:MyBackend")
    if not colon:
        require("backend", source, installed())
    elif not (path.endswith(".py") and Path(path).is_file()):
        raise UsageError(f"{path!r} is not a Python file. Write a backend as path/to/file.py:Class")


def load(source: str) -> Backend:
    validate(source)
    found = _from_file(source) if ":" in source else resolve_name(installed()[source])
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise UsageError(
            f"{source} is no backend. Derive it from opcheck.backends.torch.TorchBackend"
        )
    backend = found()
    name = getattr(backend, "name", None)
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise UsageError(f"{source} needs a `name` of up to 64 letters, digits, '-', '_' and '.'")
    if name in SHIPPED and source != name:
        raise UsageError(
            f"{source} is named {name!r}, as a shipped backend is. Give it its own name"
        )
    for op, entry in backend.ops.items():
        several = isinstance(entry, Mapping) and entry and all(map(_is_named_kernel, entry.items()))
        if not (callable(entry) or several):
            raise UsageError(
                f"{source}: ops[{op!r}] must be a function, or a dict of functions by name. "
                "A name has up to 64 letters, digits, '-', '_' and '.'"
            )
    for member, kind in (("toggles", Toggle), ("nondeterministic", str)):
        items = getattr(backend, member)
        is_list = isinstance(items, list | tuple | set | frozenset)
        if not (is_list and all(isinstance(item, kind) for item in items)):
            wanted = "opcheck.Toggle" if kind is Toggle else "ops' names"
            raise UsageError(f"{source}: `{member}` must be a list of {wanted}")
    return backend


def _is_named_kernel(item: tuple[object, object]) -> bool:
    name, kernel = item
    return isinstance(name, str) and bool(_NAME.fullmatch(name)) and callable(kernel)


def known_issues_file(backend: Backend) -> Path | None:
    """A subclass of a shipped backend does not inherit its excuses."""
    owner = next(cls for cls in type(backend).__mro__ if "known_issues" in vars(cls))
    shipped = owner.__module__.startswith("opcheck.")
    if backend.known_issues is None or (shipped and backend.name not in SHIPPED):
        return None
    return Path(inspect.getfile(owner)).parent / backend.known_issues


def _from_file(source: str) -> object:
    text, _, class_name = source.rpartition(":")
    path = Path(text).resolve()
    spec = importlib.util.spec_from_file_location(f"opcheck_backend_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as for a script, its neighbours can be imported
    spec.loader.exec_module(module)
    classes = [name for name, value in vars(module).items() if isinstance(value, type)]
    if class_name not in classes:
        raise unknown(f"class in {text}", class_name, classes)
    return getattr(module, class_name)
