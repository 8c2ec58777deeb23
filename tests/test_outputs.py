"""JUnit XML and the Markdown summary."""

from xml.etree import ElementTree

from markdown_it import MarkdownIt

from tests.runs import opcheck, result, write

HOSTILE = "</x>]]><img src=x> ``` `a` | [l](http://x) @all\n````\n# h \x00\x1b\udcff"
RESULTS = [
    result(),
    result("fail", "abs"),
    result("unsupported", "exp"),
    result("fail", "sin", known="entry"),
    result("imprecise", "cos"),
]


def outcomes(folder):
    root = ElementTree.parse(folder / "reports" / "junit.xml").getroot()
    found = {
        case.get("name").removesuffix("[float32]"): case[0].tag for case in root.iter("testcase")
    }
    totals = [int(root.get(name)) for name in ("failures", "errors", "skipped")]
    assert totals == [list(found.values()).count(tag) for tag in ("failure", "error", "skipped")]
    return {name: tag for name, tag in found.items() if tag != "system-out"}


def test_junit_passes_only_what_passed(here):
    opcheck("report", write(here / "run", RESULTS))
    assert outcomes(here) == {
        "verdict": "failure",
        "abs": "failure",
        "exp": "skipped",
        "sin": "skipped",
    }
    opcheck("report", "run", "--baseline", "run")
    assert outcomes(here) == dict.fromkeys(("abs", "exp", "sin"), "skipped")
    opcheck("report", write(here / "run", RESULTS[4:], {"strict": True}))
    assert outcomes(here) == {"verdict": "failure", "cos": "failure"}


def test_junit_fails_on_what_no_case_shows(here):
    opcheck("report", write(here / "run", RESULTS[:1], {"cases": {"neg:float32": 1}}))
    assert outcomes(here) == {"verdict": "error", "neg": "error"}
    opcheck("report", write(here / "run", RESULTS[2:3]))
    assert outcomes(here) == {"verdict": "failure", "exp": "skipped"}


def test_a_backends_text_stays_text_in_both(here):
    write(here / "old", [result(backend=HOSTILE, op="abs", case=HOSTILE)])
    write(here / "run", [result("fail", HOSTILE, backend=HOSTILE, text=HOSTILE)], device=HOSTILE)
    assert opcheck("report", "run", "--baseline", "old")[0] == 1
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


def test_the_summary_fits_a_comment_however_much_fails(here):
    opcheck(
        "report",
        write(here / "run", [result("fail", f"op{n}", text="x" * 9000) for n in range(99)]),
    )
    text = (here / "reports" / "summary.md").read_text("utf-8")
    assert (len(text) < 65_536, "New failures: 99" in text, "84 more kinds" in text) == (True,) * 3
