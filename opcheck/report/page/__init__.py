"""The report as one HTML file that needs nothing else."""

import hashlib
import re
from base64 import b64encode
from functools import partial
from importlib.resources import files
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from opcheck.core.result import UNTELLING_STATUSES, WRONG_STATUSES
from opcheck.core.result_text import LABELS
from opcheck.core.wording import abbreviate
from opcheck.judge.budget import ERROR_CAP
from opcheck.report import timings
from opcheck.report.changes import KINDS, listed
from opcheck.report.failures import NEW, USUAL_CAUSES, Group
from opcheck.report.grid import Grid
from opcheck.report.observations import effects_in, habits_in
from opcheck.report.overall import Report
from opcheck.report.page import views
from opcheck.report.page.packs import packed, packs_of
from opcheck.report.summary import NOT_RUN, SIGNS

_SCRIPTS = ("data.js", "figures.js", "cases.js", "views.js")
_VIEWS = ("grid", "failures", "changes", "cases", "determinism", "toggles", "blocks", "accuracy")
_VIEWS_AT_THE_END = {"timings": "Timings", "known": "Known issues", "environment": "Environment"}
_STATUS_SETS = {"fail or crash": WRONG_STATUSES, "not checked": (*UNTELLING_STATUSES, NOT_RUN)}
_MOST_CHANGES = 200


def page_of(report: Report, grid: Grid, failures: dict[str, list[Group]]) -> str:
    columns = report.columns
    # Of several runs, that with the most passes stands.
    drawn = (pair for run in report.runs for pair in run.header.graphs.items())
    graphs = dict(sorted(drawn, key=lambda pair: len(pair[1])))
    blocks = list(views.block_rows(grid, graphs))
    is_empty = {"changes": not report.baseline, "blocks": not blocks, "timings": not report.benches}
    titles = {name: name.capitalize() for name in _VIEWS} | _VIEWS_AT_THE_END
    script = "\n".join(['"use strict";', *map(_source, _SCRIPTS)])
    return (
        _templates()
        .get_template("page.html.jinja")
        .render(
            report=report,
            columns=columns,
            signs=SIGNS,
            mood="incomplete" if report.gaps else "wrong" if report.problems else "clean",
            started=_moment(max(run.header.started for run in report.runs)),
            tiles=views.tiles_of(report),
            views={name: title for name, title in titles.items() if not is_empty.get(name)},
            filters={
                "backend": [column.label for column in columns],
                "dtype": dict.fromkeys(dtype for own in grid.dtypes.values() for dtype in own),
                "status": [*_STATUS_SETS, *SIGNS],
                "check": dict.fromkeys(check for run in report.runs for check in run.plan.checks),
            },
            grid=grid,
            failures=failures,
            changes={kind: listed(report.changes, kind, _MOST_CHANGES) for kind in KINDS},
            determinism={column: habits_in(column.results) for column in columns},
            toggles={column: effects_in(column.results) for column in columns},
            blocks=blocks,
            accuracy=list(views.accuracy_rows(grid)),
            timings=[
                (b, timings.build_timings_table(b.timings, list(b.header.backends)))
                for b in report.benches
            ],
            known=views.known_entries(report),
            facts=_facts(report, failures),
            packs=packs_of(grid, columns, (group for own in failures.values() for group in own)),
            graphs=packed(list(graphs.items())),
            style=Markup(_source("style.css")),
            script=Markup(script),
            script_hash=b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )


def _facts(report: Report, failures: dict[str, list[Group]]) -> dict[str, Any]:
    """For the scripts."""
    is_worse = any(change.is_regression for change in report.changes)
    return {
        "columns": [
            {"label": column.label, "known": list(column.run.header.known.items())}
            for column in report.columns
        ],
        "first_view": "failures" if NEW in failures else "changes" if is_worse else "grid",
        "signs": SIGNS,
        "ranks": {label: rank for rank, label in enumerate(LABELS)},
        "sets": _STATUS_SETS,
        "causes": USUAL_CAUSES,
    }


def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "number": "{:,}".format,
        "cases": lambda count: f"{count:,} case{'s' * (count != 1)}",
        "css": lambda label: label.replace(" ", "-"),
        "short": lambda dtype: re.sub("loat|nt", "", dtype),
        "share": _share_text,
        "moment": _moment,
        "few": abbreviate,
        "urlencode": partial(quote, safe="", errors="replace"),
    }
    return templates


def _source(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _moment(text: str) -> str:
    return re.sub(r"T(\d\d:\d\d):\d\d\+00:00$", r" \1 UTC", text)


def _share_text(share: float | None) -> str:
    """As `shareText` in data.js."""
    if share is None or share <= 1:
        return "" if share is None else f"{share:.0%}"
    times = f"{share:g}" if share < 1000 else re.sub(r"\+0?", "", f"{share:.0e}")
    return f"{times}\N{MULTIPLICATION SIGN}" if share < ERROR_CAP else "∞"
