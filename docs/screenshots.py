"""Makes the manual's pictures of the report: python -m docs.screenshots"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.browser import chromium

DOCS = Path(__file__).parent
STORED = DOCS.parent / "reports"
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


def opcheck(folder, *arguments):
    subprocess.run([sys.executable, "-m", "opcheck", *map(str, arguments)], cwd=folder)
    return Path(folder, "reports", "index.html").as_uri()


def main():
    with TemporaryDirectory() as folder, chromium() as browser:
        page = browser.new_page(viewport={"width": 1400, "height": 880})
        stored = [
            STORED / f"{name}.jsonl.xz" for name in ("torch-cuda", "cupy", "jax", "torch-compile")
        ]
        page.goto(opcheck(folder, "report", *stored) + "#view=grid&q=norm")
        page.screenshot(path=DOCS / "report.png")

        Path(folder, "acme.py").write_text(WRONG_TAIL)
        page = browser.new_page(viewport={"width": 1100, "height": 2000})
        page.goto(opcheck(folder, "run", "-b", "acme.py:Acme", "--op=softmax", "--dtype=float16"))
        page.click("summary")
        page.wait_for_selector(".case")
        box, last = (page.locator(part).first.bounding_box() for part in ("details", ".command"))
        box["height"] = last["y"] + last["height"] - box["y"] + 4
        page.screenshot(path=DOCS / "failure.png", clip=box)


if __name__ == "__main__":
    main()
