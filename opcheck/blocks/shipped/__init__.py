"""The blocks that every run checks. A block's docstring is its line in the manual."""

from opcheck.blocks.definition import BLOCK_PREFIX
from opcheck.blocks.shipped import fusion, graphs, layout, models, near_misses, usage

_GROUPS = (fusion, near_misses, layout, usage, graphs, models)
SHIPPED = [block for group in _GROUPS for block in group.BLOCKS]
SUMMARIES = {BLOCK_PREFIX + block.name: str(block.function.__doc__) for block in SHIPPED}
