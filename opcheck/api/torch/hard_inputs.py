"""The hard inputs of `compare`: changes to the user's call under which its answer stays defined."""

from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

from opcheck.api.torch.arguments import make_name
from opcheck.api.torch.changes import (
    GivenCall,
    Technique,
    Techniques,
)
from opcheck.api.torch.compared import Tried
from opcheck.api.torch.constants import Constant, list_constant_changes
from opcheck.api.torch.extreme_values import list_extreme_values
from opcheck.api.torch.hard_arguments import (
    list_added_names,
    list_aliases,
    list_other_arguments,
    list_repeating_views,
)
from opcheck.api.torch.hard_floats import list_hard_floats
from opcheck.api.torch.hard_indices import list_hard_indices
from opcheck.api.torch.parameters import STATE_OPTION
from opcheck.api.torch.poisoning import Poisoner
from opcheck.cases.given_space import Aspect, HardOption
from opcheck.cases.space import KEYWORDS
from opcheck.core.case import Arguments, format_value
from opcheck.core.contract import Contract

_ADVICE = "If the kernel is not meant for such inputs, have it or the reference raise on them"


class HardInputs:
    """The options that `compare` adds to a call, and the arguments that each value leads to.

    optional: the parameters that both functions leave at None unless they are given.
    added_names: those of the tensors that only some cases have.
    """

    def __init__(
        self,
        call: GivenCall,
        constants: Mapping[str, Constant],
        optional: Collection[str],
        contract: Contract,
    ) -> None:
        self._sizes, self.added_names = call.reference.sizes, list_added_names(call.form)
        self._techniques: dict[str, dict[Any, Technique]] = {}
        self.options: dict[str, HardOption] = {}
        values = chain(
            list_hard_floats(call),
            Poisoner(call).list_techniques(),
            list_hard_indices(call),
            list_extreme_values(call),
            list_repeating_views(call, contract),
        )
        self._add_option("inputs", "given", values, Aspect.VALUES)
        self._add_option("alias", "none", list_aliases(call), Aspect.VALUES)
        for name, constant in constants.items():
            changes = list_constant_changes(call, name, constant)
            self._add_option(name, constant.usual, changes, Aspect.CONSTANT)
        others = list_other_arguments(call, optional)
        self._add_option("arguments", "given", others, Aspect.ARGUMENTS)

    def apply(self, name: str, value: Any, dtype: str, arguments: Arguments) -> Tried | None:
        return self._techniques[name][value].make(dtype, arguments)

    def explain(self, ids: list[str]) -> list[str]:
        """Say what the hard inputs in these ids of failures are."""
        words = {word for each in ids for word in each.rpartition(":")[2].split(",")}
        lines = [
            f"  {word}: {technique.words}"
            for name, techniques in self._techniques.items()
            for value, technique in techniques.items()
            if (word := f"{name}={format_value(value)}") in words
        ]
        head = "These cases change your inputs, and the reference's answer stays defined:"
        return ["\n".join([head, *lines, f"{_ADVICE}."])] if lines else []

    def _add_option(self, name: str, usual: Any, techniques: Techniques, aspect: Aspect) -> None:
        taken = [*self._sizes, *self.options, *KEYWORDS, "dtype", "scale", STATE_OPTION]
        name = make_name(name, taken, "")
        # Ids are in lower case, which may make one word of two tensors' names.
        own = dict({format_value(value): (value, each) for value, each in techniques}.values())
        self._techniques[name] = own
        self.options[name] = HardOption(
            usual,
            aspect,
            apart=[value for value in own if not own[value].is_rare],
            rare=[value for value in own if own[value].is_rare],
            long=[value for value in own if own[value].is_long],
            refusable=[value for value in own if own[value].is_refusable],
            costly=[value for value in own if own[value].is_costly],
            due=[value for value in own if own[value].is_due],
        )
