"""One search finds the same cases in every view."""

from tests.support.page import TF32_OPS
from tests.support.results import result

CELLS = ".grid tbody :is(th, td)"


def test_the_grid_finds_an_op_in_a_dtype_and_lists_just_that(tab, larger):
    tab.open(larger, "view=grid")
    for words in ("lstm float16", "F16 lstm"):
        tab.search(words)
        assert tab.texts(".grid th[data-dtype]") == ["f16"]
        assert tab.texts(".grid tbody th") == ["lstm"]
    tab.search("lstm rows=5 float16")
    assert tab.texts(CELLS) == ["lstm", "✓ 10%"]
    tab.click(".grid td[title]")
    assert tab.listed == ["acme:parity:lstm:float16:rows=5"]


def test_a_status_finds_the_cells_that_have_a_worse_one_too(tab, larger):
    tab.open(larger, "view=grid&op=lstm&dtype=float16")
    assert tab.text(".grid td[title]").startswith("◆")
    tab.go(larger, "view=grid&status=imprecise")
    assert tab.texts(".grid tbody th") == ["lstm", "sin"]
    assert [text[0] for text in tab.texts(".grid td[title]")] == ["≈", "≈"]


def test_failures_finds_a_size_that_is_not_in_a_groups_worst_case(tab, larger):
    tab.open(larger, "view=failures&q=length=4097")
    assert tab.texts("#failures summary b") == ["softmax"]
    tab.click("#failures summary")
    assert tab.text(".case .id").endswith(":length=4097")


def test_each_op_under_a_toggle_can_be_found_and_listed(tab, larger):
    names = "#toggles .names a"
    tab.open(larger, "view=toggles")
    assert "matmul" not in tab.texts(names)
    tab.search("matmul")
    assert (tab.texts("#toggles th > a:first-child"), tab.texts(names)) == (["TF32=1"], ["matmul"])
    tab.search("")
    tab.click("text=all 12")
    assert tab.texts(names) == sorted(TF32_OPS)
    tab.click(f"{names}:text('matmul')")
    assert tab.listed == ["acme:toggles:matmul:float32:+TF32=1"]


def test_every_view_finds_a_case_by_its_settings_and_by_its_known_issue(tab, larger):
    tab.open(larger)
    for words in ("rows=8 lstm", "overflows lstm"):
        for view, rows, wanted in (
            ("grid", ".grid tbody th", "lstm"),
            ("failures", "summary b", "lstm"),
            ("cases", "#list .id", "acme:parity:lstm:bfloat16:rows=8"),
            ("accuracy", "tbody th", "lstm"),
            ("known", "tbody th > a:first-child", "sums-wide"),
        ):
            tab.go(larger, f"view={view}&q={words}")
            assert tab.texts(rows) == [wanted], (view, words)


def test_a_row_without_cases_is_found_by_its_text(tab, larger):
    tab.open(larger, "view=known&q=gone")
    assert tab.texts("tbody th") == ["mended"]
    tab.go(larger, "view=environment&q=other")
    assert tab.texts("main h3") == ["other"]


def test_an_ops_name_is_not_found_inside_a_word_of_a_message(tab, report_on):
    texts = {"layer_norm": "got 1", "abs": "normalised error 1", "neg": "its norm is 2"}
    results = [result("fail", op, text=text) for op, text in texts.items()]
    tab.open(report_on(results), "view=failures&q=norm")
    assert tab.texts("summary b") == ["layer_norm", "neg"]
    tab.search("normal")
    assert tab.texts("summary b") == ["abs"]


def test_what_is_typed_is_no_pattern(tab, larger):
    tab.open(larger, "view=cases")
    for words, count in {"[": 0, ".*": 0, "\\": 0, "+amp=bfloat16": 1, "config=:16:8": 1}.items():
        tab.search(words)
        assert len(tab.listed) == count, words
