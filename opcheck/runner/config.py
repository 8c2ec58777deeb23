"""The user's own toggles: from the command line, and from pyproject.toml."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opcheck.errors import UsageError, require
from opcheck.toggles import ROUNDING, SHIPPED_TOGGLES, Toggle
from opcheck.userfiles import read_toml

CONFIG_FILE = "pyproject.toml"
_EXAMPLE = 'MY_FAST_PATH = ["0", "1"]'


def users_toggles(texts: Sequence[str] = (), checks: Sequence[str] = ()) -> list[Toggle]:
    if texts and checks and "toggles" not in checks:
        raise UsageError("a toggle is given, but would not be tried. Add the check toggles")
    return [*configured_toggles(Path.cwd()), *map(parse_toggle, texts)]


def parse_toggle(text: str) -> Toggle:
    """From NAME=A,B or NAME:may_change=A,B."""
    head, equals, values = text.partition("=")
    if not equals:
        raise UsageError(f"give the toggle {text!r} its values, as in {head or 'NAME'}=0,1")
    name, colon, may_change = head.partition(":")
    return _toggle(
        name, {"values": values.split(",")} | ({"may_change": may_change} if colon else {})
    )


def toggle_text(toggle: Toggle) -> str:
    promise = "" if toggle.may_change == ROUNDING else f":{toggle.may_change}"
    return f"{toggle.name}{promise}={','.join(map(str, toggle.values))}"


def project_file(folder: Path) -> Path | None:
    """The nearest pyproject.toml, in the folder or above it."""
    paths = (parent / CONFIG_FILE for parent in (folder, *folder.parents))
    return next(filter(Path.is_file, paths), None)


def configured_toggles(folder: Path) -> list[Toggle]:
    path = project_file(folder)
    if path is None:
        return []
    tools = read_toml(path, "settings", only_with="opcheck").get("tool", {})
    try:
        settings = _table("tool.opcheck", _table("tool", tools).get("opcheck", {}))
        for key in settings:
            require("key in [tool.opcheck]", key, ["toggles"])
        entries = _table("tool.opcheck.toggles", settings.get("toggles", {}))
        return [
            _toggle(name, entry if isinstance(entry, dict) else {"values": entry})
            for name, entry in entries.items()
        ]
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _table(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{name} must be a table. Under [tool.opcheck.toggles], write {_EXAMPLE}")
    return value


def _toggle(name: str, fields: dict[str, Any]) -> Toggle:
    """A shipped toggle keeps whatever the user leaves out."""
    for key in fields:
        require(f"key of {name}", key, ("values", "may_change", "fresh"))
    return Toggle(**vars(SHIPPED_TOGGLES.get(name) or Toggle(name)) | fields)
