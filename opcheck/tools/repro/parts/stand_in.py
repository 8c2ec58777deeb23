"""Loads a user's backend where opcheck is not installed."""

import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from typing import Any


class StandIn:
    """Takes the place of whatever the backend's file imports from opcheck."""

    ops = backward = dict[str, Any]()
    toggles = nondeterministic = ()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, function: Any) -> Any:
        return function

    def switched(self, name: str, value: str) -> Any:
        return nullcontext()

    setup, compile = __init__, __call__


def backend_from(module: str, name: str) -> Any:
    def member(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return StandIn

    def find_spec(name: str, *_: Any) -> Any:
        is_ours = name.partition(".")[0] == "opcheck"
        return ModuleSpec(name, importer, is_package=True) if is_ours else None

    importer: Any = SimpleNamespace(find_spec=find_spec, create_module=lambda spec: None)
    importer.exec_module = lambda module: setattr(module, "__getattr__", member)
    sys.meta_path.insert(0, importer)
    backend = getattr(import_module(module), name)()
    backend.setup()
    return backend
