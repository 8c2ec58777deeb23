"""The reader keeps their place, with a keyboard and on a small screen."""

from tests.support.page import FAILED, PHONE

# The cells and figures that reach beyond the screen, or whose figure has no heading.
MISPLACED = """[...document.querySelectorAll("main :is(td, th, figure, dd)")].filter((node) => {
  const isBare = node.matches("td.number:not(:empty), .grid td[title]")
    && getComputedStyle(node, "::before").content.length < 4;
  return node.checkVisibility() && (isBare || node.getBoundingClientRect().right > innerWidth);
}).map((node) => node.textContent)"""


def test_the_keyboard_alone_reaches_a_case_and_comes_back_to_each_place(tab, small):
    tab.open(small)
    tab.page.focus("nav a")
    tab.press("Enter", "/", *["Tab"] * 6, "ArrowDown")
    cell = tab.focused
    tab.press("Enter")
    assert tab.focused.startswith("3 cases")
    tab.press("Tab", "Enter")
    assert tab.text("dialog .id") == FAILED["id"]
    tab.press("Escape")
    tab.page.wait_for_url(lambda url: "case=" not in url)
    assert (tab.texts("dialog"), tab.focused) == ([], FAILED["id"])
    tab.back()
    assert (cell[0], tab.focused) == ("✗", cell)
    tab.press("ArrowUp")
    assert tab.focused == "✓ 42%"


def test_back_returns_to_the_link_that_was_followed_far_down(tab, larger):
    tab.page.set_viewport_size(PHONE)
    tab.open(larger, "view=accuracy")
    tab.click("#accuracy a:text('cumsum')")
    tab.click("nav >> text=Grid")
    tab.back()
    tab.back()
    assert (tab.focused, tab.is_on_screen(":focus")) == ("cumsum", True)


def test_the_focus_is_never_under_the_sticky_bar(tab, larger):
    tab.open(larger, "view=cases")
    tab.page.locator("#list a").nth(40).evaluate("link => { link.focus(); link.scrollIntoView(); }")
    for _ in range(6):
        tab.press("Shift+Tab")
        assert tab.is_on_screen(":focus")


def test_a_tapped_tile_or_count_brings_its_list_on_screen(tab, larger):
    tab.page.set_viewport_size(PHONE)
    for link, first in {".tile.bad": "#failures summary", ".counts a": "#list tbody a"}.items():
        tab.open(larger, "view=grid")
        tab.click(link)
        assert tab.is_on_screen(first), link


def test_no_view_hides_a_figure_on_a_phone(tab, small, open_views):
    tab.page.set_viewport_size(PHONE)
    for view in open_views(small):
        assert tab.page.evaluate("document.documentElement.scrollWidth") == PHONE["width"], view
        assert tab.page.evaluate(MISPLACED) == [], view


def test_the_theme_follows_the_system_and_the_button_and_survives_a_reload(tab, small):
    def is_dark():
        colour = tab.page.evaluate("getComputedStyle(document.body).backgroundColor")
        return colour != "rgb(255, 255, 255)"

    tab.page.emulate_media(color_scheme="dark")
    tab.open(small)
    seen = [(tab.text("#theme"), is_dark())]
    for _ in range(3):
        tab.click("#theme")
        tab.reload()
        seen.append((tab.text("#theme"), is_dark()))
    themes = [f"Theme: {name}" for name in ("auto", "dark", "light", "auto")]
    assert seen == list(zip(themes, [True, True, False, True], strict=True))
