"""Large and pathological TOML files. Work is counted, and nothing is timed."""

import tomllib
from collections import Counter

import pytest

from opcheck import UsageError
from opcheck.checks import CHECKS
from opcheck.core.files import finds
from opcheck.core.files.editable import read_toml
from opcheck.core.known import globs
from opcheck.core.known.entry import KnownIssue
from opcheck.core.known.file import FILE_NAME, load_issues
from opcheck.core.known.matching import IssueIndex, Scope, apply_known_issues, find_stale
from opcheck.core.result import Result
from opcheck.reference.ops import OPS
from opcheck.runner.settings import read_settings
from tests.support.results import result

COUNT = 15_000
ENTRY = """
[[issue]]
name = "e{0:05}"
ops = "neg"
dtypes = "float32"
cases = "rows={0},*"
symptoms = "value"
ceiling = 0.1
reason = "x"
"""
FAILURES = [result("fail", case=f"rows={rows},cols=3") for rows in range(0, COUNT, 150)]


@pytest.fixture
def large_file(here):
    path = here / FILE_NAME
    path.write_text("format = 1\n" + "".join(map(ENTRY.format, range(COUNT))))
    return path


@pytest.fixture
def work(monkeypatch):
    """Count comparisons of entries, matches of globs and the characters of TOML that are parsed."""
    counts = Counter()

    def count(owner, name, cost=lambda *_: 1):
        real = getattr(owner, name)

        def counted(*arguments):
            counts[name] += cost(*arguments)
            return real(*arguments)

        monkeypatch.setattr(owner, name, counted)

    count(KnownIssue, "__eq__")
    count(KnownIssue, "matches_op")
    count(globs, "fnmatchcase")
    count(tomllib, "loads", len)
    return counts


def test_the_work_of_a_run_grows_with_entries_plus_results(large_file, work):
    issues = IssueIndex(load_issues(large_file, OPS, CHECKS))
    results = [apply_known_issues(Result.from_json(fields), issues) for fields in FAILURES]
    assert [r.known for r in results] == [f"e{rows:05}" for rows in range(0, COUNT, 150)]
    stale = find_stale(issues, results, Scope("quick", ["parity"], [("neg", "float32")], []))
    assert len(stale) == COUNT - len(results)
    assert work["__eq__"] + work["matches_op"] + work["fnmatchcase"] < COUNT


@pytest.mark.long
def test_so_does_that_of_expect(large_file, work, here, cli, write_results):
    size = large_file.stat().st_size
    status, output = cli("expect", write_results(here / "run", FAILURES))
    assert (status, f"{COUNT - len(FAILURES)} removed" in output) == (0, True)
    assert work["__eq__"] + work["matches_op"] + work["fnmatchcase"] < 5 * COUNT
    assert work["loads"] < 2 * size


def test_a_whole_run_names_a_few_of_the_stale_entries(large_file, command, numpy_backend):
    backend = numpy_backend("{'neg': np.negative}", "forward_only = ['*']\n")
    run = command("opcheck", "run", "-b", backend, "--op=neg", "--dtype=float32", "-n", 0)
    assert (run.status, len(run.lines[0]["unmatched"]["own"])) == (1, COUNT)
    assert "14,997 more known issues no longer occur" in run.output


def test_an_entry_of_many_comments_and_false_headings_is_parsed_once(
    here, work, cli, write_results
):
    reason = "'''\n" + "[[issue]]\n# a\n\n" * 5000 + "'''"
    text = "format = 1\n" + "# b\n" * 5000 + ENTRY.format(0).replace('"x"', reason) + "\n" * 5000
    (here / FILE_NAME).write_text(text)
    assert cli("expect", write_results(here / "run", FAILURES[:1]))[0] == 0
    assert work["loads"] < 3 * len(text)


READERS = {
    FILE_NAME: lambda path: load_issues(path, OPS, CHECKS),
    finds.FILE_NAME: finds.load,
    "pyproject.toml": lambda path: read_settings(path.parent),
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "[[{}]]", "a = {{ {} = 1 }}"])
@pytest.mark.parametrize("part", ["a.", '"#" . ', "'\"'\t."])
def test_a_long_dotted_key_is_refused_before_it_is_parsed(tmp_path, work, name, form, part):
    (tmp_path / name).write_text("# opcheck's\nb = '''\n'''\n" + form.format(part * 20_000 + "a"))
    with pytest.raises(UsageError, match="the key on line 4 has over 32 parts"):
        READERS[name](tmp_path / name)
    assert not work["loads"]


@pytest.mark.parametrize(
    "value", ['"{}"', "'{}'", '"\\"{}"', '"""\n"{}""""', "'''\n''{}'''''", "1 # {}", "'\\' # {}"]
)
def test_dots_in_texts_and_comments_are_no_key(tmp_path, value):
    text = f"a.b.c = {value.format('a.' * 100)}\nd = [{'1.5, ' * 100}]\n"
    (tmp_path / "file.toml").write_text(text)
    assert read_toml(tmp_path / "file.toml", "anything") == tomllib.loads(text)
