"""Finds the backend that `-b` names: a shipped one, an entry point, or `file.py:Class`."""

import importlib.util
import inspect
import sys
from collections.abc import Iterator
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from pkgutil import resolve_name

from opcheck.backends import declarations
from opcheck.backends.base import Backend
from opcheck.core.errors import UsageError, require, unknown_name

SHIPPED = {
    "torch-cpu": "opcheck.backends.torch.shipped:TorchCpu",
    "torch-cuda": "opcheck.backends.torch.shipped:TorchCuda",
    "torch-compile": "opcheck.backends.torch.compiled:TorchCompile",
    "cupy": "opcheck.backends.cupy.backend:Cupy",
    "jax": "opcheck.backends.jax.shipped:Jax",
}
GROUP = "opcheck.backends"


class NoSuchClass(UsageError):
    """The file has no class of that name, so the mistake is in the command."""


def list_installed() -> list[str]:
    """List the shipped backends' names, and then the plug-ins'. Nothing is imported."""
    return [*SHIPPED, *sorted(_find_plugins().keys() - SHIPPED.keys())]


def describe_hidden(name: str) -> str | None:
    """Say which plug-ins cannot be reached because a shipped backend has their name."""
    if name not in SHIPPED or name not in _find_plugins():
        return None
    return (
        f"{name} is the shipped backend, which hides that of {_describe_packages(name)}. "
        "Give the entry point another name"
    )


def validate(source: str) -> None:
    """Refuse what is plainly no backend, without importing anything."""
    _require_one(source)
    if hidden := describe_hidden(source):
        _warn_once(hidden)


def load(source: str) -> Backend:
    kind = load_class(source)
    _refuse(source, declarations.find_unimplemented(kind))
    backend = kind()
    _refuse(source, find_name_mistakes(source, backend), declarations.find_mistakes(backend))
    return backend


def load_class(source: str) -> type[Backend]:
    _require_one(source)
    if source in SHIPPED:
        found = resolve_name(SHIPPED[source])
    elif points := _find_plugins().get(source):
        found = points[0].load()
    else:
        found = _load_from_file(source)
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise UsageError(
            f"{source} is no backend, but {found!r:.100}. Name a class that derives from one such "
            "as opcheck.backends.torch.TorchBackend"
        )
    return found


def find_name_mistakes(source: str, backend: Backend) -> Iterator[str]:
    """Check the class's `name`, which results go by. It must not be another backend's."""
    name = getattr(backend, "name", None)
    if not declarations.is_name(name):
        yield f"it needs a `name` of {declarations.NAME_RULE}"
    elif name in SHIPPED and source != name:
        yield f"it is named {name!r}, as a shipped backend is. Give it its own name"
    elif name != source:
        ours, theirs = (_find_plugins().get(key) for key in (source, name))
        if ours and theirs and ours[0].value != theirs[0].value:
            packages = _describe_packages(name)
            yield f"it is named {name!r}, as the backend of {packages} is. Rename one"


def _refuse(source: str, *mistakes: Iterator[str]) -> None:
    if found := [text for texts in mistakes for text in texts]:
        raise UsageError(f"{source}: {'; '.join(found)}")


def _require_one(source: str) -> None:
    """Refuse a source that names no backend, or more than one."""
    path, colon, _ = source.rpartition(":")
    if source in SHIPPED:
        return
    if points := _find_plugins().get(source):
        if not declarations.is_name(source):
            raise UsageError(
                f"{_describe_packages(source)} has an entry point named {source!r}. "
                f"Give it a name of {declarations.NAME_RULE}"
            )
        if len({point.value for point in points}) > 1:
            raise UsageError(
                f"{source} names a backend in each of {_describe_packages(source)}. "
                "Uninstall one, or give its entry point another name"
            )
    elif source.endswith(".py"):
        raise UsageError(f"name the backend's class too, as in {source}:MyBackend")
    elif not colon:
        require("backend", source, list_installed())
    elif not (path.endswith(".py") and Path(path).is_file()):
        raise UsageError(f"{path!r} is not a Python file. Write a backend as path/to/file.py:Class")


def _find_plugins() -> dict[str, list[EntryPoint]]:
    found: dict[str, list[EntryPoint]] = {}
    for point in entry_points(group=GROUP):
        found.setdefault(point.name, []).append(point)
    return found


def _describe_packages(name: str) -> str:
    points = _find_plugins()[name]
    return " and ".join(sorted(f"{p.dist.name if p.dist else '?'} ({p.value})" for p in points))


@cache
def _warn_once(text: str) -> None:
    print(f"opcheck: {text}", file=sys.stderr)


def find_known_issues(backend: Backend) -> Path | None:
    """Return a backend's known-issues file. A shipped backend's is not inherited."""
    owner = next(cls for cls in type(backend).__mro__ if "known_issues" in vars(cls))
    shipped = owner.__module__.startswith("opcheck.")
    if backend.known_issues is None or (shipped and backend.name not in SHIPPED):
        return None
    return Path(inspect.getfile(owner)).parent / backend.known_issues


def _load_from_file(source: str) -> object:
    text, _, class_name = source.rpartition(":")
    path = Path(text).resolve()
    spec = importlib.util.spec_from_file_location(f"opcheck_backend_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as for a script, its neighbours can be imported
    spec.loader.exec_module(module)
    if not isinstance(getattr(module, class_name, None), type):
        kinds = {name: value for name, value in vars(module).items() if isinstance(value, type)}
        classes = [name for name, kind in kinds.items() if issubclass(kind, Backend)]
        raise NoSuchClass(unknown_name(f"class in {text}", class_name, classes))
    return getattr(module, class_name)
