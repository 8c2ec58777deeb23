"""JUnit XML and the Markdown summary."""

import re
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from tests.support.results import result

HOSTILE = "</x>]]><img src=x> ``` `a` | [l](http://x) @all\n````\n# h \x00\x1b\udcff"
RESULTS = [
    result(),
    result("fail", "abs"),
    result("unsupported", "exp"),
    result("fail", "sin", known="entry"),
    result("imprecise", "cos"),
]


# Of what opcheck could write, what junit-10.xsd of Jenkins' xUnit plugin takes: by element, the
# attributes that it needs, its other attributes, and its children.
COUNTS = {"name", "tests", "failures", "errors"}
ELEMENTS = {
    "testsuites": (set(), {*COUNTS, "time"}, {"testsuite"}),
    "testsuite": (COUNTS, {"time", "skipped"}, {"testcase"}),
    "testcase": ({"name"}, {"classname", "time"}, {"failure", "error", "skipped", "system-out"}),
    "system-out": (set(), set(), set()),
    **dict.fromkeys(("failure", "error", "skipped"), (set(), {"message", "type"}, set())),
}


def assert_valid_for_jenkins(root):
    for element in root.iter():
        needed, optional, children = ELEMENTS[element.tag]
        assert needed <= element.attrib.keys() <= needed | optional
        assert {child.tag for child in element} <= children
        if children:
            assert re.fullmatch(r"\d+\.\d{1,3}", element.get("time"))
            assert not (element.text or "").strip()


def outcomes(folder):
    root = ElementTree.parse(folder / "reports" / "junit.xml").getroot()
    found = {
        case.get("name").removesuffix("[float32]"): case[0].tag for case in root.iter("testcase")
    }
    assert_valid_for_jenkins(root)
    totals = [int(root.get(name)) for name in ("failures", "errors")]
    totals.append(sum(int(suite.get("skipped")) for suite in root))
    assert totals == [list(found.values()).count(tag) for tag in ("failure", "error", "skipped")]
    return {name: tag for name, tag in found.items() if tag != "system-out"}


def test_junit_passes_only_what_passed(here, cli, write_results):
    cli("report", write_results(here / "run", RESULTS))
    assert outcomes(here) == {
        "verdict": "failure",
        "abs": "failure",
        "exp": "skipped",
        "sin": "skipped",
    }
    cli("report", "run", "--baseline", "run")
    assert outcomes(here) == dict.fromkeys(("abs", "exp", "sin"), "skipped")
    cli("report", write_results(here / "run", RESULTS[4:], {"strict": True}))
    assert outcomes(here) == {"verdict": "failure", "cos": "failure"}


def test_junit_fails_on_what_no_case_shows(here, cli, write_results):
    cli("report", write_results(here / "run", RESULTS[:1], {"cases": {"neg:float32": 1}}))
    assert outcomes(here) == {"verdict": "error", "neg": "error"}
    cli("report", write_results(here / "run", RESULTS[2:3]))
    assert outcomes(here) == {"verdict": "failure", "exp": "failure"}


@pytest.mark.parametrize(
    ("left_out", "named", "failing"),
    [
        (result("unsupported", "exp"), {}, []),
        (result("unsupported", "exp"), {"ops": ["neg", "exp"]}, ["exp"]),
        (result("unsupported", "exp"), {"ops": ["neg", "ex*"]}, ["exp"]),
        (result("unsupported", dtype="float16"), {}, []),
        (result("unsupported", dtype="float16"), {"dtypes": ["float16"]}, ["neg[float16]"]),
        (result("unsupported", "exp", dtype="int8"), {"dtypes": ["int8"]}, ["exp[int8]"]),
        (
            result("inconclusive", dtype="float16", unjudged={"output": "zeros-pass"}),
            {},
            ["neg[float16]"],
        ),
        (result(op="exp", judged=["output"], unjudged={"grad.input": "no-backward"}), {}, ["exp"]),
    ],
)
def test_junit_fails_what_was_asked_for_and_not_judged(
    here, left_out, named, failing, cli, write_results
):
    plan = {"named": {"ops": [], "dtypes": [], "checks": []} | named}
    status, _ = cli("report", write_results(here / "run", [result(), left_out], plan))
    found = outcomes(here)
    assert status == bool(failing)
    assert [name for name in found if found[name] == "failure"] == ["verdict"] * status + failing


def test_junit_fails_the_test_that_is_worse_than_in_the_baseline(here, write_results, cli):
    write_results(here / "old", [result(), result(case="rows=6"), result(op="abs")])
    write_results(here / "new", [result(), result("unsupported", case="rows=6"), result(op="abs")])
    cli("report", "new", "--baseline", "old")
    assert outcomes(here) == {"verdict": "failure", "neg": "failure"}


def test_junits_verdict_names_all_that_was_left_out(here, cli, write_results):
    results = [result(), result("unsupported", "exp", note="it has no exp")]
    status, output = cli(
        "report", write_results(here / "run", results, dropped={"cupy": "no CuPy"})
    )
    text = ElementTree.parse(here / "reports" / "junit.xml").find(".//*[@name='verdict']")[0].text
    assert (status, "it has no exp" in text, "cupy: no CuPy" in text) == (0, True, True)
    assert all(line in output for line in text.splitlines())


def test_junit_adds_up_the_times_of_the_cases(here, cli, write_results):
    results = [result(seconds=0.25), result(case="rows=6", seconds=1), result(op="abs", seconds=2)]
    cli("report", write_results(here / "run", results))
    root = ElementTree.parse(here / "reports" / "junit.xml").getroot()
    times = [element.get("time") for element in (root, root[1], *root[1])]
    assert times == ["3.250", "3.250", "1.250", "2.000"]


def test_a_run_records_the_time_that_its_kernels_take(command, signs_backend, tmp_path):
    source = signs_backend("{'neg': lambda x: time.sleep(0.05) or -x}")
    selection = ("--op=neg", "--dtype=float32", "--check=parity", "--sample=4", "-n0")
    passes = [r["status"] for r in command("opcheck", "run", "-b", source, *selection).results]
    root = ElementTree.parse(tmp_path / "reports" / "junit.xml").getroot()
    assert float(root.get("time")) >= 0.05 * passes.count("pass") > 0


def test_a_backends_text_stays_text_in_both(here, write_results, cli):
    write_results(here / "old", [result(backend=HOSTILE, op="abs", case=HOSTILE)])
    write_results(
        here / "run", [result("fail", HOSTILE, backend=HOSTILE, text=HOSTILE)], device=HOSTILE
    )
    assert cli("report", "run", "--baseline", "old")[0] == 1
    root = ElementTree.parse(here / "reports" / "junit.xml").getroot()
    assert "<img src=x>" in root.findall(".//failure")[1].text
    tokens = (
        MarkdownIt().enable("table").parse((here / "reports" / "summary.md").read_text("utf-8"))
    )
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline"}
    assert not any("@all" in child.content for child in inline if child.type == "text")
    assert [token.tag for token in tokens if token.type == "heading_open"] == ["h2", "h3", "h3"]
    assert sum(token.type == "td_open" for token in tokens) == 4


def test_the_summary_fits_a_comment_however_much_fails(here, cli, write_results):
    cli(
        "report",
        write_results(here / "run", [result("fail", f"op{n}", text="x" * 9000) for n in range(99)]),
    )
    text = (here / "reports" / "summary.md").read_text("utf-8")
    assert (len(text) < 65_536, "New failures: 99" in text, "84 more kinds" in text) == (True,) * 3
