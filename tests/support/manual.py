"""Reads the programs in today's manual, and the output that it shows."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
EXAMPLE = ROOT / "examples" / "triton_softmax.py"
WRONG_EXAMPLE = EXAMPLE.with_stem("triton_softmax_wrong")
_NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?"


def find_blocks(page):
    """Return the language and the text of each code block, in order."""
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text("utf-8"))


def find_program(page, containing):
    """Return the one Python block of a page in docs/ that holds some text."""
    blocks = find_blocks(ROOT / "docs" / f"{page}.md")
    [code] = [code for language, code in blocks if language == "python" and containing in code]
    return code


def find_missing_lines(shown, printed):
    """List the lines that were not printed. Numbers may differ, and "..." stands for any text."""
    printed = re.sub(_NUMBER, "0", printed)
    return [
        line
        for line in shown.splitlines()
        for parts in [re.sub(_NUMBER, "0", line.strip()).split("...")]
        if not re.search(".*".join(re.escape(part.strip()) for part in parts), printed)
    ]
