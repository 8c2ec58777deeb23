"""The blocks that every run checks. A block's docstring is its line in the manual."""

from functools import cache

from opcheck.blocks.block import definition_of
from opcheck.blocks.definition import PREFIX
from opcheck.blocks.shipped import fusion, graphs, layout, models, near_misses, usage
from opcheck.reference.definition import Op

_GROUPS = (fusion, near_misses, layout, usage, graphs, models)
SHIPPED = [block for group in _GROUPS for block in group.BLOCKS]
SUMMARIES = {PREFIX + block.name: str(definition_of(block).function.__doc__) for block in SHIPPED}


@cache
def shipped_blocks() -> dict[str, Op]:
    return {PREFIX + block.name: definition_of(block).op() for block in SHIPPED}
