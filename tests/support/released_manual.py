"""The manual and the examples of release 0.1.0, as `git archive 2d2bf75` gives them.

They are kept packed, so that no formatter or search-and-replace brings them up to date.
"""

import re
import tarfile
from pathlib import Path

ARCHIVE = Path(__file__).parents[1] / "e2e" / "manual-0.1.0.tar.xz"

with tarfile.open(ARCHIVE) as archive:
    FILES = {m.name: archive.extractfile(m).read().decode() for m in archive if m.isfile()}

PAGES = {Path(name).stem: text for name, text in FILES.items() if name.endswith(".md")}


def find_blocks(language):
    """Return the language's code blocks, by page and number: `check.0` is that page's first."""
    return {
        f"{page}.{number}": code
        for page, text in PAGES.items()
        for number, code in enumerate(re.findall(rf"(?ms)^```{language}\n(.*?)^```", text))
    }


PYTHON, SHELL, TOML = map(find_blocks, ("python", "sh", "toml"))
