"""The manual's length, its links, and its programs."""

import ast
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from io import StringIO

import pytest
import torch
from typer.main import get_command

from docs import generate
from docs.tables import GENERATED, TABLES
from opcheck.cli import app
from opcheck.core.files import finds
from opcheck.core.known.file import load_issues
from opcheck.runner.settings import resolve_options
from tests.support.manual import (
    EXAMPLE,
    README,
    ROOT,
    WRONG_EXAMPLE,
    find_blocks,
    find_missing_lines,
)

PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
MAX_WORDS = 15_000
# The README's program needs a GPU, and its commands install. See tests/gpu/test_readme.py.
WITH_PROGRAMS = [page for page in PAGES[1:] if {"python", "sh"} & dict(find_blocks(page)).keys()]


def count_words(page):
    """Count as `wc -w` does, less the rows of the tables that docs/generate.py writes."""
    text = page.read_text("utf-8")
    is_generated = page in generate.WHOLE_PAGES
    tables = (
        re.findall(r"(?m)^\|.*", text) if is_generated else dict(GENERATED.findall(text)).values()
    )
    return len(text.split()) - sum(len(table.split()) for table in tables)


def test_the_manual_is_short():
    words = {page.name: count_words(page) for page in PAGES}
    assert sum(words.values()) <= MAX_WORDS, words


def test_every_row_of_a_generated_table_has_its_description():
    tables = [table for page in PAGES for table in GENERATED.findall(page.read_text("utf-8"))]
    assert {name for name, _ in tables} == TABLES.keys()
    described = [table for name, table in tables if name != "commands"]
    assert [row for table in described for row in table.splitlines() if row.endswith("|  |")] == []


def test_each_page_that_the_code_names_exists():
    files = [path for path in (ROOT / "opcheck").rglob("*") if path.suffix in (".py", ".jinja")]
    named = {x for path in files for x in re.findall(r"docs/[\w-]+\.md", path.read_text("utf-8"))}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text("utf-8")))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = [
        (page.name, path, anchor)
        for page in [*PAGES, ROOT / "CHANGELOG.md", *(ROOT / "benchmarks").rglob("*.md")]
        for path, anchor in re.findall(
            r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")
        )
        for target in [page.parent / path if path else page]
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


def test_the_code_that_the_development_page_names_exists():
    text = (ROOT / "docs" / "development.md").read_text("utf-8")
    named = re.findall(r"`(\w+/[\w/]+)\.(?!py`|toml`)(\w+)`", text)
    assert len(named) > 20
    for path, name in named:
        assert hasattr(import_module(f"opcheck.{path.replace('/', '.')}"), name), (path, name)
    for path in re.findall(r"`(\w+/(?:[\w/]*|[\w/]+\.py))`", text):
        places = [ROOT, ROOT / "opcheck", ROOT / "opcheck" / "backends" / "torch"]
        assert any((place / path).exists() for place in places), path


def test_each_command_in_the_text_takes_its_options():
    commands = get_command(app).commands
    text = "".join(page.read_text("utf-8") for page in PAGES)
    shown = re.findall(r"`opcheck ([\w-]+)([^`]*)`", text)
    assert len(shown) > 20
    for name, arguments in shown:
        taken = {flag for option in commands[name].params for flag in option.opts}
        assert set(re.findall(r" (--?[a-z][\w-]*)", arguments)) <= taken, (name, arguments)


def test_the_readmes_program_is_the_example():
    def list_statements(source):
        """Leave out the docstring and the imports, which the README puts into one line."""
        module = ast.parse(source)
        body = module.body[1:] if ast.get_docstring(module) else module.body
        return [ast.dump(node) for node in body if not isinstance(node, ast.Import)]

    shown = dict(find_blocks(README))["python"]
    assert list_statements(shown) == list_statements(EXAMPLE.read_text("utf-8"))
    wrong = shown.replace(".contiguous()", "")
    assert list_statements(wrong) == list_statements(WRONG_EXAMPLE.read_text("utf-8"))


@pytest.fixture
def follow(here, cli, command, own_tests, run_standalone, forget_ops, monkeypatch):
    """Take one step of a page as a reader would, and return what it prints.

    A program that opens with a file's name is saved under it. A command must succeed, unless its
    comment says that it fails.
    """
    monkeypatch.syspath_prepend(here)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    shutil.copytree(ROOT / "examples" / "generated", here / "examples" / "generated")

    def forget_the_files():
        for path in here.glob("*.py"):
            sys.modules.pop(path.stem, None)

    def run_program(code):
        name = re.match(r"# (\w+\.py)\n", code)
        path = here / (name[1] if name else "example.py")
        path.write_text(code, "utf-8")
        forget_the_files()
        torch.manual_seed(0)
        with redirect_stdout(StringIO()) as output, redirect_stderr(output):
            runpy.run_path(str(path))
        return output.getvalue()

    def run_command(line):
        program, *arguments = shlex.split(line, comments=True)
        forget_the_files()
        if program == "pytest":
            done = own_tests("", *arguments, "--tb=short", "-rP")  # which shows what -s would
            status, output = done.status, done.output
        elif program == "python":
            done = run_standalone(here / arguments[0], here)
            status, output = done.returncode, done.stdout + done.stderr
        elif arguments[0] == "run":  # which starts pytest, and so needs a process of its own
            done = command(program, *arguments)
            status, output = done.status, done.output
        else:
            assert program == "opcheck"
            status, output = cli(*arguments)
        assert status == line.endswith("# fails"), f"{line}\n{output}"
        return output

    def take_step(language, code):
        if language == "python":
            return run_program(code)
        return "".join(map(run_command, code.splitlines()))

    yield take_step
    forget_the_files()


@pytest.mark.long
@pytest.mark.parametrize("page", WITH_PROGRAMS, ids=lambda page: page.stem)
def test_a_pages_programs_do_what_it_says(page, follow):
    output, wrong = "", []
    for language, code in find_blocks(page):
        if language in ("python", "sh"):
            output = follow(language, code)
        elif language == "text" and (missing := find_missing_lines(code, output)):
            wrong.append(f"{missing} are not in:\n{output}")
    assert not wrong, "\n".join(wrong)


def test_a_line_that_was_not_printed_is_noticed():
    printed = "E   softmax: the tail is wrong (20 cases)\nE     got -1.5e-03, wanted 2"
    assert (
        find_missing_lines("softmax: the tail ... (7 cases)\n...\n got 1, wanted 2", printed) == []
    )
    assert find_missing_lines("softmax: it overflows", printed) == ["softmax: it overflows"]


def test_the_toml_examples_load(here):
    blocks = [code for page in PAGES for language, code in find_blocks(page) if language == "toml"]
    assert len(blocks) >= 4
    for code in blocks:
        path, keys = here / "pyproject.toml", tomllib.loads(code)
        path.write_text(code, "utf-8")
        if "issue" in keys:
            assert len(load_issues(path, None, ["parity"])) == len(keys["issue"])
        elif "find" in keys:
            assert len(finds.load(path)) == len(keys["find"])
        else:
            options = resolve_options({}, list(keys["tool"]["opcheck"]))
            assert options.toggles or options.level == "standard"
