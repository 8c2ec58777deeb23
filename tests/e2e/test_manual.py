"""The manual's links, and the examples that open its pages."""

import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = [
        (page.name, path, anchor)
        for page in PAGES
        for path, anchor in re.findall(
            r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")
        )
        for target in [page.parent / path if path else page]
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


@pytest.mark.long
@pytest.mark.parametrize("name", ["check", "compare", "models"])
def test_a_pages_first_example_is_short_and_passes(command, tmp_path, name):
    code = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs" / f"{name}.md").read_text("utf-8"))[
        1
    ]
    (tmp_path / "example.py").write_text(code, "utf-8")
    run = command("example")
    assert (run.status, len(list(filter(None, code.splitlines()))) <= 5) == (0, True), run.output


def test_the_code_that_the_development_page_names_exists():
    text = (ROOT / "docs" / "development.md").read_text("utf-8")
    named = [pair for pair in re.findall(r"`(\w+/[\w/]+)\.(\w+)`", text) if pair[1] != "py"]
    assert len(named) > 20
    for path, name in named:
        assert hasattr(import_module(f"opcheck.{path.replace('/', '.')}"), name), (path, name)
