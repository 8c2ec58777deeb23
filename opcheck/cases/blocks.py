"""The cases and settings of blocks. Few are needed, since each op is checked by itself too."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import Any

from opcheck.cases.generate import CaseGenerator
from opcheck.cases.settings import list_settings
from opcheck.cases.space import Point
from opcheck.cases.views import CONTIGUOUS, VIEWS
from opcheck.core.case import OFF, UPSTREAM, Setting
from opcheck.core.dtypes import HALF_DTYPES
from opcheck.core.toggles import AMP, FOR_BLOCKS, SHIPPED_TOGGLES, Toggle

_ALIGNED = 8
_FEW_ELEMENTS = 4
_FIRST_VIEWS = ("transposed", "stepped", "offset")


class BlockCaseGenerator(CaseGenerator):
    """Generates a few cases for a block, with no ladders of sizes and no hard values."""

    lag = 1

    def quick(self) -> Iterator[Point]:
        yield {}
        if self.dtype not in HALF_DTYPES:
            return
        # In training, 16-bit rounding can make a deep block's first gradients too noisy to judge.
        if "mode" in self.options:
            yield {"mode": self.options["mode"][-1]}
        # A gradient of a few elements may cancel to nearly zero by chance, so it gets more data.
        usual = self.single_option_cases[0]
        if any(usual.operands[name].size < _FEW_ELEMENTS for name in usual.grad_operands):
            yield from (dict.fromkeys(self.layouts, view) for view in _FIRST_VIEWS)

    def standard(self) -> Iterator[Point]:
        sizes = self.space.sizes
        yield from self.cover(self.options, "modes")
        yield {name: values[-1] for name, values in self.options.items()} | {"gradients": OFF}
        yield {name: size.least for name, size in sizes.items()}
        # Where sizes are equal, a wrong axis raises no error and gives wrong values.
        yield {name: _ALIGNED for name, size in sizes.items() if size.allows(_ALIGNED)}
        yield from (dict.fromkeys(self.layouts, view) for view in ("transposed", "stepped"))

    def full(self) -> Iterator[Point]:
        yield from self.cover(self.options | self.layouts, "full")
        for name, size in self.space.sizes.items():
            yield from ({name: n} for n in (size.least, size.usual + 1, size.most))

    @cached_property
    def grad_arguments(self) -> list[str]:
        """The first and the last tensor with a gradient. A model has too many to try all."""
        names = self.single_option_cases[0].grad_operands
        return list(dict.fromkeys(names[:1] + names[-1:]))

    @cached_property
    def layouts(self) -> dict[str, Sequence[Any]]:
        """The layouts of the inputs. Parameters and state stay contiguous."""
        operands = self.single_option_cases[0].operands
        names = [name for name, operand in operands.items() if operand.role in ("data", "constant")]
        return {f"@{name}": (CONTIGUOUS, *VIEWS) for name in (*names, UPSTREAM)}


def combine_optimisations(toggles: Mapping[str, Toggle]) -> Setting:
    """Return the setting with all of a backend's optimisations that keep the precision."""
    return tuple((name, "1") for name in sorted(FOR_BLOCKS) if name in toggles and name != AMP.name)


def list_block_settings(toggles: Mapping[str, Toggle], level: str) -> list[Setting]:
    """Return each optimisation alone, all together, and all crossed with the other toggles.

    The settings of the other toggles are those that ops get, so blocks need no extra process.
    """
    own = {name: toggles[name] for name in sorted(FOR_BLOCKS) if name in toggles}
    choices = [[(), *(((name, str(v)),) for v in toggle.values)] for name, toggle in own.items()]
    every = [sum(parts, ()) for parts in product(*choices)]
    combined = [s for s in every if set(combine_optimisations(toggles)) <= set(s)]
    others = list_settings({name: t for name, t in toggles.items() if name not in own}, level)
    user_settings = [s for s in others if len(s) == 1 and s[0][0] not in SHIPPED_TOGGLES]
    if level == "quick":
        found = combined[:2] + user_settings
    else:
        additions = [(), *(combined[1:] or combined)]
        crossed = [row + s for row in others if len(row) > 1 for s in additions]
        alone = [s for s in every if len(s) == 1]
        found = alone + combined + user_settings + crossed
        found += every + others if level == "full" else []
    return list(dict.fromkeys(tuple(sorted(setting)) for setting in found if setting))
