"""Renders the report as one HTML file that needs nothing else.

The templates lay out all that is summed up, a view to each, so that it reads without scripts too.
Each row there names the filters that select its cases. That makes its link exact, and lets one
search over the cases narrow every view.
"""

import sys
from collections import Counter, defaultdict
from typing import Any

from opcheck.core.dtypes import TESTABLE_DTYPES
from opcheck.core.grades import Grade
from opcheck.core.result import UNCHECKED_STATUSES, WRONG_STATUSES
from opcheck.core.result_text import LABELS
from opcheck.report.changes import FIXED, select_changes
from opcheck.report.columns import CallsColumn, Column
from opcheck.report.failures import TIERS
from opcheck.report.grid import Grid
from opcheck.report.observations import summarise_determinism, summarise_toggles
from opcheck.report.omissions import list_omissions, list_unjudged
from opcheck.report.overall import Report
from opcheck.report.page import tables
from opcheck.report.page.payload import compress, compress_cases
from opcheck.report.page.templating import load_template, read_scripts, read_style, shorten_dtype
from opcheck.report.scope import describe_scope
from opcheck.report.summary import NOT_RUN, SIGNS, YOUR_TESTS
from opcheck.report.timings import build_timings_table

_SCRIPTS = (
    *("elements", "data", "search", "address", "figures", "graphs", "case", "list"),
    *("rows", "grid", "controls", "focus", "main"),
)
_VIEWS = (
    *("tests", "grid", "failures", "changes", "cases", "determinism", "toggles", "blocks"),
    *("accuracy", "timings", "contracts", "known", "environment"),
)
_TITLES = {name: name.capitalize() for name in _VIEWS} | {"known": "Known issues"}
_NOT_CHECKED = (NOT_RUN, *UNCHECKED_STATUSES)
_STATUS_SETS = {"fail or crash": WRONG_STATUSES, "not checked": _NOT_CHECKED}
# What the address calls each tier.
_TIERS = dict(zip(TIERS, ("new", "old", "expected", "known", "imprecise"), strict=True))
_MAX_CHANGES = 200


def render_page(report: Report, grid: Grid) -> str:
    columns = report.columns
    # Where several runs have a block, the one with the most optimised graphs of it is shown.
    drawn = (pair for run in report.runs for pair in run.header.graphs.items())
    graphs = dict(sorted(drawn, key=lambda pair: len(pair[1])))
    blocks = list(tables.list_block_rows(grid, graphs))
    contracts = list(tables.list_contracts(columns, "contract"))
    explanations = list(tables.list_contracts(columns, "explained_by"))
    losses = {row.text: row.losses for row in contracts}
    has_content = {
        "tests": report.calls or report.failed_tests,
        "changes": report.baseline,
        "blocks": blocks,
        "timings": report.benches,
        "contracts": contracts or explanations,
    }
    views = {name: title for name, title in _TITLES.items() if has_content.get(name, True)}
    groups_by_tier, groups_by_call = defaultdict(list), defaultdict(list)
    for group in report.groups:
        groups_by_tier[group.tier].append(group)
        groups_by_call[group.column.label, group.column.call_name].append(group)
    totals = sum((Counter(column.counts) for column in columns), Counter[str]())
    accuracy = list(tables.list_accuracy_rows(grid))
    is_graded = any(row.grades for row in accuracy)
    dtypes = dict.fromkeys(dtype for own in grid.dtypes.values() for dtype in own)
    return load_template().render(
        report=report,
        columns=columns,
        tone="incomplete" if report.gaps else "wrong" if report.problems else "clean",
        started=max(run.header.started for run in report.runs),
        scopes={column: describe_scope(column) for column in columns},
        totals=totals,
        unchecked={label: totals[label] for label in _NOT_CHECKED if totals[label]},
        unjudged=list_unjudged(columns),
        omissions=list_omissions(columns, most_names=sys.maxsize),
        views=views,
        filters={
            "backend": [column.label for column in columns],
            "dtype": dtypes,
            "status": [*_STATUS_SETS, *SIGNS],
            "check": dict.fromkeys(check for column in columns for check in column.checks),
            "grade": list(Grade) * is_graded,
        },
        grid=grid,
        groups_by_tier=groups_by_tier,
        tiers=_TIERS,
        groups_by_call=groups_by_call,
        changes=select_changes(report.changes, _MAX_CHANGES),
        fixes=sum(change.kind == FIXED for change in report.changes),
        determinism={column: summarise_determinism(column.results) for column in columns},
        toggles={column: summarise_toggles(column.results) for column in columns},
        blocks=blocks,
        accuracy=accuracy,
        grades=list(Grade) * is_graded,
        timings=[
            (b, build_timings_table(b.timings, list(b.header.backends))) for b in report.benches
        ],
        contracts=contracts,
        explanations=explanations,
        losses=losses,
        known=tables.list_known_issues(report),
        facts=_collect_facts(report) | {"views": [*views], "losses": [*losses.items()]},
        compressed_cases=compress_cases(report, grid),
        graphs=compress(list(graphs.items())),
        style=read_style(),
        script=read_scripts(*_SCRIPTS),
        theme_script=read_scripts("theme"),
    )


def _collect_facts(report: Report) -> dict[str, Any]:
    """Return what the page's scripts know as `facts`. Users' names are values, and never keys."""
    without_failures = "changes" if report.regressions else "grid"
    first_view = "failures" if report.new_failures else without_failures
    has_only_calls = report.calls and not any(run.plan.backends for run in report.runs)
    return {
        "columns": list(map(_describe_column, report.columns)),
        "groups": [
            {"key": g.key, "tier": _TIERS[g.tier], "headline": g.headline, "account": g.account}
            for g in report.groups
        ],
        "first_view": "tests" if has_only_calls or report.other_failures else first_view,
        "your_tests": YOUR_TESTS,
        "signs": SIGNS,
        "ranks": {label: rank for rank, label in enumerate(LABELS)},
        "sets": _STATUS_SETS,
        "dtypes": {shorten_dtype(dtype): dtype for dtype in TESTABLE_DTYPES},
        "grades": {grade: grade.meaning for grade in Grade},
    }


def _describe_column(column: Column) -> dict[str, Any]:
    plan = column.run.plan
    seed = ["--seed", str(plan.seed)] if plan.seed else []
    calls = [call.facts for call in column.run.calls if isinstance(column, CallsColumn)]
    return {
        "label": column.label,
        "rerun_options": plan.rerun_options.get(column.backend, seed),
        "calls": [
            {"name": c.call, "rerun": c.rerun, "takes_where": c.function != "check_model"}
            for c in calls
        ],
    }
