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
    """A backend under test.

    is_initialised: its `__init__` has run. is_ready: it can run here, and has been set up.
    """

    source: str
    backend: Backend
    is_initialised: bool = False
    is_ready: bool = False

    @property
    def ops(self) -> dict[str, Op]:
        """The known ops for which the backend has a well-formed entry."""
        listed = self.backend.ops if isinstance(self.backend.ops, Mapping) else {}
        return {op: ALL_OPS[op] for op in listed if op in ALL_OPS and is_entry(listed[op])}

    def require_ready(self) -> Backend:
        if not self.is_ready:
            raise NotTried("it does not start")
        return self.backend

    def overrides(self, member: str, base: type) -> bool:
        return getattr(type(self.backend), member) is not getattr(base, member)

    def copy_with(self, **members: Any) -> Backend:
        """Return a copy of the backend whose class has these members."""
        backend = self.require_ready()
        copy: Backend = object.__new__(type(type(backend).__name__, (type(backend),), members))
        vars(copy).update({k: v for k, v in vars(backend).items() if k not in members})
        return copy


# A rule yields each problem that it finds, in words and with its fix.
Rule = Callable[[Candidate], Iterator[str]]


def name_type(value: object) -> str:
    name = f"{type(value).__module__}.{type(value).__name__}"
    return "None" if value is None else name.removeprefix("builtins.")
