"""A browser's tab on a report, and the results of the reports that the page's tests share."""

from tests.support.results import PICTURE, result

DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 390, "height": 700}
HOSTILE = """</script><img src=x onerror=alert(1)>"'&amp;{{7*7}}<!--"""
FAILED = result("fail", "softmax", "rows=257", picture=PICTURE, note="behaves like TF32")
TOGGLED = {"FAST": "off -> on", "bits": "changed", "error_growth": 1200}
RESULTS = [
    result(budget_used=0.42, contract={"empty": False}, grades={"output": "16-bit chain"}),
    result(dtype="float16"),
    FAILED,
    result("fail", "softmax", "rows=258", budget_used=2),
    result("fail", "softmax", "rows=0", symptom="exception", tensor="forward"),
    result("unsupported", "exp"),
    result("inconclusive", "exp", dtype="float16"),
    result("fail", "tanh", known="slow-tanh"),
    result("imprecise", "sin"),
    result(op="sin", check="toggles", case="rows=5,+FAST=1", observed=TOGGLED),
    result(op="sin", check="determinism", observed={"default": "varies: grad.input"}),
    result(op="block_a", check="toggles", case="+OPCHECK_FUSION=1", counts={"fused": 2}),
    result(backend="other", budget_used=0.07, grades={"output": "correctly rounded"}),
]
GRAPH = "input x: float32[3]\n{0}neg_1 = neg(input=x) -> float32[3]\nreturn neg_1"
GRAPHS = {
    "block_a": {
        "": GRAPH.format(""),
        "L=1": GRAPH.format(""),
        "F=1": GRAPH.format("fused, giving neg_1:\n    "),
    }
}
TF32_OPS = [*(f"conv{n}d" for n in range(1, 12)), "matmul"]
_TF32 = {"bits": "changed", "precision": "Precision(matmul_input='tf32')"}
LARGER = [
    *(result(op="lstm", dtype=dtype) for dtype in ("float32", "float16", "bfloat16")),
    result("fail", "lstm", "rows=6", "float16", known="sums"),
    result("imprecise", "lstm", "rows=7", "float16"),
    result("fail", "lstm", "rows=8", "bfloat16", known="sums-wide", note="unlike float16"),
    result("fail", "gru", "rows=9", known="sums sums-wide", backend="other"),
    result(op="gru", backend="other"),
    result("fail", "softmax", "length=19", budget_used=900),
    result("fail", "softmax", "length=4097", "float16", budget_used=3),
    result("fail", "cumsum", "length=40970"),
    result("imprecise", "sin"),
    *(result(op="abs", case=f"rows={rows}") for rows in range(230)),
    *(result(op=op, check="toggles", case="+TF32=1", observed=_TF32) for op in TF32_OPS),
    result(check="toggles", case="+AMP=float16"),
    result(check="toggles", case="+AMP=float16,+CONFIG=%3A16%3A8"),
    result(check="toggles", case="+AMP=bfloat16"),
    result(op="abs", check="determinism", case="ordeal=repeats"),
    result("fail", "sin", "ordeal=repeats", check="determinism", symptom="exception"),
    result("fail", "cumsum", "ordeal=fresh", check="determinism", symptom="varies"),
    result(op="lstm", check="determinism", case="ordeal=batch", observed={"batch": "invariant"}),
]


class Tab:
    """A Playwright page whose actions wait until the report has drawn what they ask for."""

    def __init__(self, page):
        self.page, self.troubles = page, []
        page.set_default_timeout(20_000)
        note = self.troubles.append
        page.on("pageerror", note)
        page.on("console", lambda message: note(message.text))
        page.on("dialog", lambda dialog: note(dialog.message) or dialog.dismiss())
        page.on("request", lambda r: r.url.endswith("index.html") or note(r.url))

    def reset(self):
        self.troubles.clear()
        self.page.set_viewport_size(DESKTOP)
        self.page.emulate_media(color_scheme="light")

    def settle(self):
        """Wait for a task too, since an opened row or a closed dialog reports itself in one."""
        self.page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        self.page.wait_for_selector("main[aria-busy=false]", state="attached")

    def open(self, report, state=""):
        """Load a report afresh."""
        self.page.goto("about:blank")
        self.go(report, state)

    def go(self, report, state):
        self.page.goto(f"{report}#{state}")
        self.settle()

    def reload(self):
        self.page.reload()
        self.settle()

    def back(self):
        self.page.go_back()
        self.settle()

    def click(self, selector):
        self.page.locator(selector).locator("visible=true").first.click()
        self.settle()

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.settle()

    def search(self, words):
        self.page.fill("[name=q]", words)
        self.settle()

    def choose(self, **filters):
        for name, value in filters.items():
            self.page.select_option(f"[name={name}]", value)
            self.settle()

    def texts(self, selector):
        """The text of each visible element, with its white space collapsed."""
        found = self.page.locator(selector).locator("visible=true").all_text_contents()
        return [" ".join(text.split()) for text in found]

    def text(self, selector):
        [found] = self.texts(selector)
        return found

    def copy(self, selector):
        button = self.page.locator(selector).first
        button.click()
        self.page.wait_for_selector("button:text-is('Copied')")
        return self.page.evaluate("navigator.clipboard.readText()")

    @property
    def listed(self):
        return self.texts("#list .id")

    @property
    def focused(self):
        return self.text(":focus")

    def is_on_screen(self, selector):
        """True if the element's top left corner can be seen, and nothing covers it."""
        return self.page.locator(selector).first.evaluate(
            """node => {
              const { left, top } = node.getClientRects()[0];
              return node.contains(document.elementFromPoint(left + 4, top + 4));
            }"""
        )
