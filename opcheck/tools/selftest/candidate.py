"""A backend under the self-test, which may be wrong in any way."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from opcheck.backends.base import Backend
from opcheck.backends.declarations import is_entry
from opcheck.reference.definition import ALL_OPS, Op


class NotTried(Exception):
    """A rule cannot be tried, for the reason given. Another rule reports that as a problem."""


@dataclass
class Candidate:
    """is_made: its `__init__` has run. is_ready: it can run here, and has been set up."""

    source: str
    backend: Backend
    is_made: bool = False
    is_ready: bool = False

    @property
    def ops(self) -> dict[str, Op]:
        """Those that it lists soundly."""
        listed = self.backend.ops if isinstance(self.backend.ops, Mapping) else {}
        return {op: ALL_OPS[op] for op in listed if op in ALL_OPS and is_entry(listed[op])}

    def ready(self) -> Backend:
        if not self.is_ready:
            raise NotTried("it does not start")
        return self.backend

    def overrides(self, member: str, base: type) -> bool:
        return getattr(type(self.backend), member) is not getattr(base, member)

    def variant(self, **members: Any) -> Backend:
        """A copy with other class members."""
        backend = self.ready()
        copy: Backend = object.__new__(type(type(backend).__name__, (type(backend),), members))
        vars(copy).update({k: v for k, v in vars(backend).items() if k not in members})
        return copy


# It gives each problem in words, with its fix.
Rule = Callable[[Candidate], Iterator[str]]


def kind_of(value: object) -> str:
    name = f"{type(value).__module__}.{type(value).__name__}"
    return "None" if value is None else name.removeprefix("builtins.")
