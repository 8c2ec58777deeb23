"""Makes the manual's pictures of the report: python -m docs.screenshots"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import Page

from benchmarks.browser import chromium

DOCS = Path(__file__).parent
STORED = DOCS.parent / "reports"
BACKENDS = ("torch-cuda", "cupy", "jax", "torch-compile")
WRONG_TAIL = """
import torch
from opcheck.backends.torch import TorchBackend

def softmax(x, dim):
    y = torch.softmax(x, dim)
    tail = x.shape[-1] // 32 * 32 if x.ndim else 0
    return torch.cat([y[..., :tail], y[..., tail:] * 1.02], -1) if tail else y

class Acme(TorchBackend):
    name = "acme"
    ops = {"softmax": softmax}
"""


def open_report(page: Page, folder: Path, arguments: list[str], state: str = "") -> None:
    """Run opcheck in a folder of its own, and show its report."""
    subprocess.run([sys.executable, "-m", "opcheck", *arguments], cwd=folder)
    page.goto(f"{(folder / 'reports' / 'index.html').as_uri()}#{state}")
    page.wait_for_selector("main[aria-busy=false]")


def picture_the_grid(page: Page, folder: Path) -> None:
    stored = [str(STORED / f"{name}.jsonl.xz") for name in BACKENDS]
    page.set_viewport_size({"width": 1400, "height": 960})
    open_report(page, folder, ["report", *stored], "view=grid&q=norm")
    page.evaluate("scrollTo(0, 0)")
    page.screenshot(path=DOCS / "report.png")


def picture_a_failure(page: Page, folder: Path) -> None:
    (folder / "acme.py").write_text(WRONG_TAIL)
    page.set_viewport_size({"width": 1100, "height": 2000})
    selection = ["--op=softmax", "--dtype=float16", "--check=parity", "-n0"]
    open_report(page, folder, ["run", "-b", "acme.py:Acme", *selection])
    page.click("#failures summary")
    first, last = (
        page.wait_for_selector(f"#failures {part}") for part in ("details", ".case .command")
    )
    box, end = first.bounding_box(), last.bounding_box()
    box["height"] = end["y"] + end["height"] - box["y"] + 4
    page.screenshot(path=DOCS / "failure.png", clip=box)


def main() -> None:
    with chromium() as browser:
        for take in (picture_the_grid, picture_a_failure):
            with TemporaryDirectory() as folder:
                take(browser.new_page(), Path(folder))


if __name__ == "__main__":
    main()
