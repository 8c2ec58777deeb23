"""The exceptions that users meet."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any

_FEW_NAMES = 10


class UsageError(ValueError):
    """Bad input. The message names the cause and the fix."""


class Incomplete(UsageError):
    """The given results files do not make up a whole run."""


class Unmodelled(UsageError):
    """The user's reference does something whose rounding errors opcheck cannot bound."""

    def __init__(self, what: str, fix: str) -> None:
        super().__init__(f"cannot model the rounding of {what}. {fix}")
        self.what = what


class DoesNotFit(UsageError):
    """A case needs more memory than its device has free. `needed` counts bytes."""

    def __init__(self, device: object, needed: int | None = None, free: int | None = None) -> None:
        amounts = f"ran out of memory on {device}"
        if needed and free is not None:
            amounts = (
                f"needs at least {needed / 1e9:,.1f} GB on {device}, and {free / 1e9:,.1f} GB "
                "are free"
            )
        super().__init__(
            f"judging this call {amounts}. Free some memory, use a larger device or pass fewer rows"
        )
        self.needed = needed


class CheckFailed(AssertionError):
    """A kernel failed, or nothing was checked. `results` holds every result obtained."""

    def __init__(self, message: str, results: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.results = results


def unknown_name(kind: str, name: object, valid: Iterable[str]) -> UsageError:
    """Return the error for a mistyped name, which lists the nearest valid ones."""
    names = list(valid)
    few = len(names) <= _FEW_NAMES
    nearest = get_close_matches(str(name)[:100].lower(), names, n=3, cutoff=0.6 if few else 0.0)
    message = f"unknown {kind} {name!r}."
    if nearest:
        message += f" Nearest: {', '.join(nearest)}."
    if few:
        message += f" Valid: {', '.join(names) or 'none'}."
    return UsageError(message)


def require(kind: str, name: str, valid: Iterable[str]) -> str:
    """Return the name if it is valid, and else raise `unknown_name`."""
    names = list(valid)
    if name not in names:
        raise unknown_name(kind, name, names)
    return name
