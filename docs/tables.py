"""The tables within the manual's pages, made from the code's docstrings and declarations.

A page asks for one with a line such as `<!--table:Contract-->`. A docstring describes a field, a
parameter or a member of an enum in a line that opens with its name and a colon.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
from typer.main import get_command

import opcheck
from opcheck.api.torch.hard_values import PATTERNS as HARD_INPUTS
from opcheck.backends import ArrayBackend, Backend
from opcheck.backends.arrays.library import ArrayLibrary
from opcheck.cases import values
from opcheck.causes import Kind
from opcheck.checks import CHECKS
from opcheck.checks.scenario import SCENARIOS
from opcheck.cli import app
from opcheck.cli.compare import _ENDINGS
from opcheck.core import toggles
from opcheck.core.files.calls import StoredCall
from opcheck.core.files.header import Header, StoredPlan
from opcheck.core.files.timings import Timing
from opcheck.core.grades import Grade
from opcheck.core.known.entry import IssueFields
from opcheck.core.options import DECLARATIONS
from opcheck.core.result import SYMPTOMS, Finding, Result, Status, Unjudged, Verdict
from opcheck.core.submission import Ending, SubmissionVerdict
from opcheck.reference.frontends.numpy import RULES

# The first row is the head.
Table = Sequence[Sequence[str]]

# A marker, and the rows that were last written under it.
GENERATED = re.compile(r"(?m)^<!--table:([\w-]+)-->\n((?:\|.*\n)*)")
_FIELD = re.compile(r"(?m)^([\w-]+(?:, [\w-]+)*): (.*(?:\n    .*)*)")
_UNSTORED = ("rejudge", "diagnose")
# opcheck's own subclasses implement these.
_INTERNAL = ("takes_torch_arrays", "captures", "kernels", "execute")


def fill_tables(page: str) -> str:
    return GENERATED.sub(lambda old: f"<!--table:{old[1]}-->\n{_format(TABLES[old[1]]())}", page)


def _format(table: Table) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in table]
    rows = [f"| {line} |\n" for line in lines]
    return "".join([rows[0], "|---" * len(table[0]) + "|\n", *rows[1:]])


def _quote(*names: object) -> str:
    return " ".join(f"`{name}`" for name in names)


def _summarise(thing: object) -> str:
    """Return the first paragraph of a docstring."""
    return " ".join((inspect.getdoc(thing) or "").partition("\n\n")[0].split())


def _read_fields(*documented: object) -> dict[str, str]:
    """Return what the docstrings say of each name. A later one overrides an earlier one."""
    return {
        name: " ".join(text.split())
        for thing in documented
        for names, text in _FIELD.findall(inspect.getdoc(thing) or "")
        for name in names.split(", ")
    }


def _describe(heading: str, names: Iterable[str], *documented: object) -> Table:
    return _group_names(heading, names, _read_fields(*documented))


def _group_names(heading: str, names: Iterable[str], fields: Mapping[str, str]) -> Table:
    """Make a row for each name. Names that are described together share one."""
    rows = defaultdict(list)
    for name in names:
        rows[fields.get(name, "")].append(name)
    return [(heading, "meaning"), *((_quote(*own), text) for text, own in rows.items())]


def _describe_members(heading: str, kind: type[Enum]) -> Table:
    return _describe(heading, [member.value for member in kind], kind)


def _describe_stored(kind: type, *bases: type) -> Table:
    names = [name for own in (kind, *bases) for name in inspect.get_annotations(own)]
    return _describe("field", [name for name in names if name not in _UNSTORED], kind, *bases)


def _describe_arguments(function: Callable[..., Any], *inherited: object) -> Table:
    """List the arguments that have a default or a description."""
    fields, rows = _read_fields(*inherited, function), [("argument", "default", "meaning")]
    for name, parameter in inspect.signature(function).parameters.items():
        has_default = parameter.default is not parameter.empty
        if name in fields or parameter.kind is parameter.KEYWORD_ONLY:
            default = repr(parameter.default).replace("<factory>", "{}").replace("'", '"')
            rows.append((_quote(name), _quote(default) * has_default, fields.get(name, "")))
    return rows


def _describe_class(kind: type, *others: type) -> Table:
    """List a backend's attributes, and then its methods."""
    attributes = [name for name in inspect.get_annotations(kind) if name not in _INTERNAL]
    methods = [
        (_quote(f"{name}({', '.join([*inspect.signature(own).parameters][1:])})"), _summarise(own))
        for name, own in vars(kind).items()
        if inspect.isfunction(own) and name not in _INTERNAL
    ]
    return [*_describe("member", attributes, kind, *others), *methods]


def _list_options() -> Table:
    return [("option", "under pytest", "setting", "meaning")] + [
        (
            _quote(*filter(None, [flag.short, f"--{flag.name} {flag.metavar or ''}".strip()])),
            _quote(f"--opcheck-{flag.name}") * flag.in_pytest,
            _quote(name) * flag.in_settings,
            option.help,
        )
        for name, option in DECLARATIONS.items()
        for flag in [option.flag]
    ]


def _list_commands() -> Table:
    rows = [("command", "what it does", "its options")]
    for name, command in get_command(app).commands.items():
        given = [p for p in command.params if p.param_type_name == "argument"]
        words = ["opcheck", name, *(p.metavar or p.name.upper() for p in given)]
        flags = [p.opts[0] for p in command.params if p not in given]
        rows.append((_quote(" ".join(words)), _summarise(command.callback), _quote(*flags)))
    return rows


def _list_own_options(name: str) -> Table:
    """List the options of a command that are not those of every run."""
    options = [p for p in get_command(app).commands[name].params if p.param_type_name == "option"]
    return [("option", "default", "meaning")] + [
        (
            _quote(f"{' / '.join(p.opts + p.secondary_opts)} {p.metavar or ''}".strip()),
            _quote(p.default) * bool(p.default is not None and not p.is_flag),
            p.help,
        )
        for p in options
    ]


def _list_toggles() -> Table:
    users = {
        "GPU": toggles.FOR_GPUS,
        "CPU": toggles.FOR_CPUS,
        "blocks": toggles.FOR_BLOCKS.values(),
    }
    return [("toggle", "tried with", "may change", "fresh process", "for")] + [
        (
            _quote(name),
            _quote(*toggle.values),
            toggle.may_change,
            "yes" if toggle.fresh else "no",
            ", ".join(user for user, own in users.items() if toggle in own),
        )
        for name, toggle in toggles.SHIPPED_TOGGLES.items()
    ]


def _list_patterns() -> Table:
    texts = {name: _summarise(pattern.fill) for name, pattern in values.PATTERNS.items()}
    return _group_names("pattern", values.PATTERNS, texts | _read_fields(values))


def _list_numpy_functions() -> Table:
    names = {function.__name__ for function in RULES}
    in_numpy = {name for name in names if hasattr(np, name)}
    own = {"numpy": in_numpy, "scipy.special": names - in_numpy - {"sliding_window_view"}}
    own["numpy.lib.stride_tricks"] = names & {"sliding_window_view"}
    return [("from", "functions"), *((_quote(key), _quote(*sorted(x))) for key, x in own.items())]


TABLES: dict[str, Callable[[], Table]] = {
    "compare": lambda: _describe_arguments(opcheck.compare, opcheck.check),
    "check_model": lambda: _describe_arguments(opcheck.check_model, opcheck.check),
    **{
        name: lambda name=name: _describe_arguments(getattr(opcheck, name))
        for name in ("check", "op", "register_rule", "Input", "Contract", "Precision", "Toggle")
    },
    "hard-inputs": lambda: [
        ("change", "what it does to the input X"),
        *((_quote(name), pattern.words.format("X")) for name, pattern in HARD_INPUTS.items()),
    ],
    "numpy": _list_numpy_functions,
    "checks": lambda: [
        ("check", "it passes if"),
        *((_quote(name), check.summary) for name, check in CHECKS.items()),
    ],
    "patterns": _list_patterns,
    "scenarios": lambda: [
        ("scenario", "check", "what is done"),
        *((_quote(n), _quote(x.check), _summarise(x)) for n, x in SCENARIOS.items()),
    ],
    "toggles": _list_toggles,
    "statuses": lambda: _describe_members("status", Status),
    "unjudged": lambda: _describe_members("reason", Unjudged),
    "grades": lambda: [("grade, best first", "meaning"), *((_quote(g), g.meaning) for g in Grade)],
    "causes": lambda: _describe_members("kind of cause", Kind),
    "known-issues": lambda: _describe("key", IssueFields.__struct_fields__, IssueFields),
    "symptoms": lambda: [("symptoms",), (_quote(*SYMPTOMS),)],
    "commands": _list_commands,
    "options": _list_options,
    "compare-options": lambda: _list_own_options("compare"),
    "verdicts": lambda: [
        ("verdict", "exit status", "meaning"),
        *((_quote(name), str(status), text) for name, (status, text) in _ENDINGS.items()),
    ],
    "verdict-keys": lambda: _describe(
        "key", SubmissionVerdict(Ending.PASS).to_json(), SubmissionVerdict.to_json
    ),
    "timing": lambda: _describe_stored(Timing),
    "result": lambda: _describe_stored(Result, Verdict),
    "finding": lambda: _describe_stored(Finding),
    "header": lambda: _describe_stored(Header),
    "plan": lambda: _describe_stored(StoredPlan),
    "call": lambda: _describe_stored(StoredCall),
    "Backend": lambda: _describe_class(Backend),
    "ArrayBackend": lambda: _describe_class(ArrayLibrary, ArrayBackend),
}
