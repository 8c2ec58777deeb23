"""From what follows `--block` to ops: `file.py`, `file.py:name`, or a saved `file.json`."""

import runpy
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from opcheck.blocks.block import Block, definition_of, load_block
from opcheck.core.errors import UsageError, require
from opcheck.reference.definition import Op


def users_blocks(sources: Iterable[str | Block]) -> dict[str, Op]:
    ops: dict[str, Op] = {}
    for source in dict.fromkeys(sources):
        try:
            found = [_traced_in_each_dtype(block) for block in _blocks_in(source)]
        except UsageError:
            raise
        except Exception:
            if isinstance(source, Block):
                raise
            raise UsageError(f"{source} failed:\n{traceback.format_exc(-2)}") from None
        for op in found:
            if ops.setdefault(op.spec.name, op) is not op:
                raise UsageError(f"two blocks are named {op.spec.name}. Give each its own name")
    return ops


def _traced_in_each_dtype(block: Block) -> Op:
    """So that a mistake is refused before the run starts."""
    op = definition_of(block).op()
    for dtype in op.spec.dtypes:
        try:
            op.space.build_at(dtype, {})
        except UsageError as error:
            raise UsageError(f"{error}\nThat was in {dtype}, one of the block's `dtypes`") from None
    return op


def _blocks_in(source: str | Block) -> list[Block]:
    if isinstance(source, Block):
        return [source]
    if source.endswith(".json"):
        return [load_block(source)]
    text, _, name = (source, "", "") if source.endswith(".py") else source.rpartition(":")
    if not (text.endswith(".py") and Path(text).is_file()):
        raise UsageError(f"{source!r} is no block. Give file.py, file.py:name or a saved file.json")
    sys.path.insert(0, str(Path(text).resolve().parent))  # as for a script
    blocks = {k: v for k, v in runpy.run_path(text).items() if isinstance(v, Block)}
    if not blocks:
        raise UsageError(f"{text} has no block. Put @opcheck.block(...) on a function")
    return (
        [blocks[require(f"block in {text}", name, blocks)]]
        if name
        else list(dict.fromkeys(blocks.values()))
    )
