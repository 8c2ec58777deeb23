"""The settings in pyproject.toml, and the user's own toggles."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opcheck.checks import CHECKS
from opcheck.core.case import LEVELS
from opcheck.core.dtypes import TESTABLE_DTYPES
from opcheck.core.errors import UsageError, require
from opcheck.core.toggles import ROUNDING, SHIPPED_TOGGLES, Toggle
from opcheck.core.userfiles import read_toml

CONFIG_FILE = "pyproject.toml"
_EXAMPLE = 'MY_FAST_PATH = ["0", "1"]'
_LISTS = ("backends", "ops", "blocks", "define", "dtypes", "checks", "known")
_TEXT, _WHOLE = ((str,), "a quoted text"), ((int,), "a whole number, without quotes")
_SINGLES: dict[str, tuple[tuple[type, ...], str]] = {
    "level": _TEXT,
    "sample": _WHOLE,
    "seed": _WHOLE,
    "strict": ((bool,), "true or false, without quotes"),
    "finds": _TEXT,
    "timeout": ((int, float), "a number of seconds, without quotes"),
    "workers": ((int, str), 'a whole number, or "auto"'),
    "out": _TEXT,
}
_NAMES = {"dtypes": TESTABLE_DTYPES, "checks": tuple(CHECKS), "level": LEVELS}
_PATHS = ("blocks", "define", "known", "finds", "out")


def project_file(folder: Path) -> Path | None:
    """The nearest pyproject.toml, in the folder or above it."""
    paths = (parent / CONFIG_FILE for parent in (folder, *folder.parents))
    return next(filter(Path.is_file, paths), None)


def locate_in_project(name: str) -> Path:
    """Beside the nearest pyproject.toml, or else in the current folder."""
    project = project_file(Path.cwd())
    return Path(os.path.relpath(project.with_name(name)) if project else name)


def read_settings(folder: Path) -> dict[str, Any]:
    """[tool.opcheck] of the nearest pyproject.toml. Its paths now lead from the current folder."""
    path = project_file(folder)
    if path is None:
        return {}
    tools = read_toml(path, "settings", only_with="opcheck").get("tool", {})
    try:
        table = _table("tool.opcheck", _table("tool", tools).get("opcheck", {}))
        return {key: _setting(key, value, path.parent) for key, value in table.items()}
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _setting(key: str, value: Any, folder: Path) -> Any:
    require("key in [tool.opcheck]", key, (*_LISTS, *_SINGLES, "toggles"))
    if key == "toggles":
        return [
            _toggle(name, entry if isinstance(entry, dict) else {"values": entry})
            for name, entry in _table("tool.opcheck.toggles", value).items()
        ]
    items = value if key in _LISTS and isinstance(value, list) else [value]
    kinds, words = _SINGLES.get(key, ((str,), "a quoted text, or a list of them"))
    if any(type(item) not in kinds or "\0" in str(item) for item in items):
        raise UsageError(f"{key} must be {words}, not {value!r:.80}")
    for item in items if key in _NAMES else ():
        require(key.removesuffix("s"), item, _NAMES[key])
    items = [
        os.path.relpath(folder / item) if key in _PATHS or _is_in_a_file(key, item) else item
        for item in items
    ]
    return items if key in _LISTS else items[0]


def _is_in_a_file(key: str, item: object) -> bool:
    return key == "backends" and ":" in str(item)


def users_toggles(texts: Sequence[str] = (), checks: Sequence[str] = ()) -> list[Toggle]:
    if texts and checks and "toggles" not in checks:
        raise UsageError("a toggle is given, but would not be tried. Add the check toggles")
    return [*read_settings(Path.cwd()).get("toggles", ()), *map(parse_toggle, texts)]


def parse_toggle(text: str) -> Toggle:
    """From NAME=A,B or NAME:may_change=A,B."""
    head, equals, values = text.partition("=")
    if not equals:
        raise UsageError(f"give the toggle {text!r} its values, as in {head or 'NAME'}=0,1")
    name, colon, may_change = head.partition(":")
    return _toggle(
        name, {"values": values.split(",")} | ({"may_change": may_change} if colon else {})
    )


def format_toggle(toggle: Toggle) -> str:
    promise = "" if toggle.may_change == ROUNDING else f":{toggle.may_change}"
    return f"{toggle.name}{promise}={','.join(map(str, toggle.values))}"


def _table(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{name} must be a table. Under [tool.opcheck.toggles], write {_EXAMPLE}")
    return value


def _toggle(name: str, fields: dict[str, Any]) -> Toggle:
    """A shipped toggle keeps whatever the user leaves out."""
    for key in fields:
        require(f"key of {name}", key, ("values", "may_change", "fresh"))
    return Toggle(**vars(SHIPPED_TOGGLES.get(name) or Toggle(name)) | fields)
