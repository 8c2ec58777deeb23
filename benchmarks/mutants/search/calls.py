"""A random valid call of an op, from a generator for its family."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from benchmarks.mutants.search.fuzz import Fuzz

Arguments = dict[str, Any]
Generator = Callable[[Fuzz, str], Arguments]
_GENERATORS: dict[str, Generator] = {}


def generates(ops: str) -> Callable[[Generator], Generator]:
    def register(generator: Generator) -> Generator:
        _GENERATORS.update(dict.fromkeys(ops.split(), generator))
        return generator

    return register


def list_generators() -> dict[str, Generator]:
    for module in ("tensors", "layers", "serving"):
        import_module(f"{__package__}.{module}")
    return _GENERATORS
