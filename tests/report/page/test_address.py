"""Links and filters are exact, belong to their view, and are all in the address."""

from urllib.parse import quote

from tests.support.page import RESULTS
from tests.support.results import result


def test_a_known_issue_opens_its_own_cases_on_its_own_backend(tab, larger):
    tab.open(larger, "view=known&occurs=yes")
    assert tab.texts("#known td.number") == ["1"] * 4
    tab.click("#known a:text-is('sums')")
    assert tab.listed == ["acme:parity:lstm:float16:rows=6"]
    assert tab.texts("#pins button") == ["known: sums"]
    tab.choose(backend="")
    assert len(tab.listed) == 2
    tab.click("#pins button")
    assert tab.text("#found").startswith("261 cases")


def test_a_setting_opens_the_cases_with_its_own_value(tab, larger):
    tab.open(larger, "view=toggles")
    for setting, ends in {
        "AMP=float16": ["+AMP=float16", "+AMP=float16,+CONFIG=%3A16%3A8"],
        "CONFIG=:16:8": ["+AMP=float16,+CONFIG=%3A16%3A8"],
    }.items():
        tab.click(f"#toggles a:text-is('{setting}')")
        assert [name.rpartition(":")[2] for name in tab.listed] == ends
        tab.back()


def test_a_link_and_a_menu_leave_no_filter_on_the_next_tab(tab, larger):
    tab.open(larger, "view=known")
    tab.click("#known a")
    tab.choose(dtype="float16")
    tab.click("nav >> text=Toggles")
    assert (tab.page.url.partition("#")[2], tab.texts("#pins button")) == ("view=toggles", [])
    assert len(tab.texts("#toggles tbody tr")) == 4
    tab.search("lstm")
    tab.click("nav >> text=Failures")
    assert set(tab.texts("#failures summary b")) == {"lstm"}


def test_a_filter_that_no_menu_offers_applies_in_plain_sight(tab, larger):
    tab.open(larger, "view=accuracy&op=lstm&dtype=float17")
    assert tab.texts("#pins button") == ["op: lstm", "dtype: float17"]
    assert tab.text("#found").startswith("Nothing here matches")
    tab.click("text=dtype: float17")
    assert tab.texts("#accuracy tbody th") == ["lstm"] * 3


def test_an_open_group_follows_the_filters(tab, larger):
    tab.open(larger)
    tab.click("#failures summary:has-text('softmax')")
    assert tab.text(".case .id").endswith("float32:length=19")
    tab.choose(dtype="float16")
    assert tab.texts("#failures details[open] .id") == ["acme:parity:softmax:float16:length=4097"]
    tab.click("details[open] .matches")
    assert tab.listed == ["acme:parity:softmax:float16:length=4097"]
    tab.back()
    tab.choose(dtype="")
    assert len(tab.texts("details[open] tbody tr")) == 2


def test_each_tile_opens_what_it_counts(tab, small, larger):
    tab.open(small)
    tab.click(".tile:has-text('Fixed')")
    assert tab.texts("main h3") == ["Fixes: 1"]
    tab.click(".tile:has-text('New failures')")
    assert tab.texts("main h3") == ["New failures"]
    tab.open(larger)
    tab.click(".tile:has-text('Fixed')")
    assert tab.texts("#known tbody th") == ["mended"]
    tab.click(".tile:has-text('Known issues') >> nth=1")
    assert "mended" not in tab.texts("#known tbody th")
    tab.click(".tile:has-text('Imprecise')")
    assert tab.texts("#failures summary b") == ["lstm", "sin"]


def test_open_groups_blocks_and_lists_survive_a_reload(tab, small, larger):
    tab.open(small)
    tab.click("summary:has-text('tanh')")
    tab.click("summary:has-text('2 cases')")
    tab.reload()
    assert len(tab.texts(".case")) == 2
    tab.click("summary:has-text('tanh')")
    tab.reload()
    assert tab.texts("details[open] > summary b") == ["softmax"]
    tab.click("nav >> text=Blocks")
    tab.click("#blocks summary")
    tab.click("button:text('L=1')")
    tab.reload()
    assert (tab.text("[aria-pressed=true]"), tab.texts(".graph .group")) == ("L=1", [])
    tab.open(larger, "view=cases&op=abs")
    assert len(tab.listed) == 200
    tab.click("text=Show more")
    assert tab.focused == tab.listed[200]
    tab.reload()
    assert len(tab.listed) == 231


def test_the_search_and_the_filters_survive_a_reload_until_they_are_cleared(tab, small):
    tab.open(small, "cases")
    tab.search("EXP")
    tab.choose(status="not checked", dtype="float16")
    tab.reload()
    assert tab.texts("#list .chip") == ["? inconclusive"]
    assert tab.page.input_value("[name=q]") == "EXP"
    tab.click("text=Clear")
    assert tab.text("#found").startswith("15 cases")
    tab.back()
    assert tab.texts("#list .chip") == ["? inconclusive"]


def test_a_link_leads_to_one_case(tab, small):
    tab.open(small, f"case={quote(RESULTS[9]['id'])}")
    assert "off -> on" in tab.text("dialog .case")
    link = tab.copy("text=Copy a link")
    tab.go(small, "case=absent")
    assert "has no case absent" in tab.text("dialog")
    tab.go(*link.split("#"))
    assert tab.text("dialog .id") == RESULTS[9]["id"]


def test_changes_beyond_those_that_are_listed_can_be_found(tab, report_on):
    new, old = ([result(s, case=f"rows={n}") for n in range(205)] for s in ("pass", "fail"))
    tab.open(report_on(new, old), "view=changes&q=rows=204")
    tab.click("#changes .matches")
    assert tab.listed == [new[204]["id"]]
