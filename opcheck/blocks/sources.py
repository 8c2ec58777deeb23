"""Finds the blocks in a user's Python file, given as `file.py` or `file.py:name`."""

import runpy
import sys
from pathlib import Path

from opcheck.blocks.definition import BlockDefinition
from opcheck.core.errors import UsageError, require


def find_blocks(source: str) -> list[BlockDefinition]:
    """Run the file, and return the named block or else all that it defines."""
    file, _, name = (source, "", "") if source.endswith(".py") else source.rpartition(":")
    if not (file.endswith(".py") and Path(file).is_file()):
        raise UsageError(f"{source!r} is no block. Give file.py, file.py:name or a saved file.json")
    sys.path.insert(0, str(Path(file).resolve().parent))  # as for a script
    blocks = {k: v for k, v in runpy.run_path(file).items() if isinstance(v, BlockDefinition)}
    if not blocks:
        raise UsageError(f"{file} has no block. Put @opcheck.block(...) on a function")
    if name:
        return [blocks[require(f"block in {file}", name, blocks)]]
    return list(dict.fromkeys(blocks.values()))
