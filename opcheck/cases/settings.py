"""Chooses the settings, each a value for some toggles, under which a backend is checked."""

from collections.abc import Mapping
from urllib.parse import unquote

from opcheck.cases.cover import build_cover
from opcheck.core.case import Setting
from opcheck.core.toggles import NOTHING, SHIPPED_TOGGLES, Toggle


def list_settings(toggles: Mapping[str, Toggle], level: str) -> list[Setting]:
    """List each value alone, to show its effect, and then rows in which all pairs of values meet.

    To save processes, `quick` has no pairs, and runs shipped toggles together where it can.
    """
    factors = {name: [str(value) for value in toggle.values] for name, toggle in toggles.items()}
    if level == "quick":
        shared = {name: factors[name] for name in factors if _may_share_process(toggles[name])}
        rows = build_cover(shared, lambda row: row, "toggles")
    else:
        shared, rows = {}, build_cover(factors, lambda row: row, "toggles", lambda a, b: True)
    alone = [{name: value} for name in factors if name not in shared for value in factors[name]]
    if level == "full":
        # Toggles can switch off the code that others act on, so the fresh ones also meet alone.
        rows += [{name: row[name] for name in row if toggles[name].fresh} for row in rows]
    return list(dict.fromkeys(tuple(sorted(row.items())) for row in alone + rows if row))


def select_startup_setting(setting: Setting, toggles: Mapping[str, Toggle]) -> Setting:
    """Return the part of a setting that a process must be started with."""
    return tuple((name, value) for name, value in setting if toggles[name].fresh)


def split_setting(words: str) -> tuple[str, Setting]:
    """Split the last part of an id into the case's own words and the `+NAME=VALUE` setting."""
    rest, *toggles = f",{words}".split(",+")
    pairs = (toggle.partition("=") for toggle in toggles)
    return rest[1:], tuple(sorted({name: unquote(value) for name, _, value in pairs}.items()))


def _may_share_process(toggle: Toggle) -> bool:
    return toggle.name in SHIPPED_TOGGLES and toggle.fresh and toggle.may_change != NOTHING
