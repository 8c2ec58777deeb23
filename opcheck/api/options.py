"""The options that `check`, `compare` and `check_model` share."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from os import fspath
from typing import Any, Self

from opcheck.checks import CHECKS
from opcheck.core.case import Case
from opcheck.core.contract import Contract
from opcheck.core.errors import UsageError
from opcheck.core.options import Options
from opcheck.core.precision import Precision
from opcheck.core.toggles import Toggle
from opcheck.reference.definition import Op
from opcheck.runner.contracts import require_valid
from opcheck.runner.plan import Plan, make_plan

SAFE_CHECKS = [name for name, entry in CHECKS.items() if entry.in_process]
_IN_RERUNS = (
    *("level", "seed", "precision", "contract", "deterministic"),
    *("toggles", "gradients", "checks", "extensions"),
)


@dataclass(frozen=True, kw_only=True)
class CallOptions(Options):
    """A run's options, and those that only a call from Python has. See `opcheck.check`."""

    level: str = "standard"
    precision: Precision | None = None
    contract: Contract | None = None
    deterministic: bool = True
    where: Callable[[Case], object] | str | None = None
    gradients: bool = True
    extensions: bool = False

    @classmethod
    def parse(
        cls, toggles: object = (), checks: Any = None, known: Any = None, **others: Any
    ) -> Self:
        """Validate a call's keyword arguments."""
        own = cls(
            toggles=_parse_toggles(toggles),
            checks=() if checks is None else tuple(parse_names("checks", checks)),
            known=() if known is None else (fspath(known),),
            **others,
        )
        if not (own.where is None or isinstance(own.where, str) or callable(own.where)):
            raise UsageError(
                f"where= takes a function of a case, or a glob on its id, not {own.where!r}"
            )
        if not isinstance(own.precision, Precision | None):
            raise UsageError("precision= takes one such as opcheck.Precision(matmul_input='tf32')")
        if own.precision and own.precision.grade and own.checks and "parity" not in own.checks:
            raise UsageError("only parity gives grades, and one is demanded. Add it to checks=")
        if not isinstance(own.contract, Contract | None):
            raise UsageError("contract= takes one such as opcheck.Contract(contiguous=True)")
        if own.contract and own.contract.backward_once and "second" in own.checks:
            raise UsageError("second derivatives keep the graph, which backward_once=True forbids")
        for name in ("deterministic", "gradients", "strict"):
            if not isinstance(value := getattr(own, name), bool):
                raise UsageError(f"{name}= takes True or False, not {value!r}")
        if own.toggles and own.checks and "toggles" not in own.checks:
            raise UsageError("toggles= is given, but would not be tried. Add 'toggles' to checks=")
        return own

    def make_plan(
        self,
        default_checks: Sequence[str] = SAFE_CHECKS,
        own_ops: Mapping[str, Op] = {},
        **selection: Any,
    ) -> Plan:
        """Plan the call. selection: further options, such as `ops` and `dtypes`."""
        plan = make_plan(replace(self, **selection), default_checks, own_ops)
        # A filter may leave out the cases of the dtype that does most of the work.
        plan = replace(plan, has_shares=False) if self.where else plan
        is_block = plan.items and plan.ops[plan.items[0].op].spec.is_block
        if is_block and self.precision and self.precision.grade:
            raise UsageError("a block rounds after each node, and gets no grade. Leave out grade=")
        if not self.contract:
            return plan
        name = plan.items[0].op
        require_valid(self.contract, [plan.ops[name]])
        return plan.with_contract(name, self.contract)

    def keeps(self, case: Case) -> bool:
        """True if the case passes the `where=` filter."""
        if isinstance(self.where, str):
            return fnmatchcase(case.id, self.where)
        return self.where is None or bool(self.where(case))

    def format_arguments(self) -> list[str]:
        """Write, as source text, the arguments that a rerun needs and that are not defaults."""
        return [
            re.sub(
                r"\b(?=(Contract|Precision|Toggle)\()",
                "opcheck.",
                f"{name}={getattr(self, name)!r}",
            )
            for name in _IN_RERUNS
            if getattr(self, name) != getattr(CallOptions, name)
        ]


def _parse_toggles(given: object) -> tuple[Toggle, ...]:
    toggles = tuple(given) if isinstance(given, Iterable) else (given,)
    for toggle in toggles:
        if not isinstance(toggle, Toggle):
            raise UsageError("toggles= takes such as [opcheck.Toggle('FAST', ['1'], fresh=False)]")
        if toggle.fresh:
            raise UsageError(
                f"{toggle.name} needs a fresh process, which is not started here. If the kernel "
                "reads it on each call, give it fresh=False. If not, use `opcheck run --toggle`"
            )
    return toggles


def parse_names(argument: str, given: Any) -> list[str]:
    """Return the names in an argument that takes one or several, such as `dtypes=`."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    # NumPy's and JAX's scalar types are classes.
    names = [str(getattr(item, "__name__", item)).removeprefix("torch.") for item in items]
    if not names:
        raise UsageError(f"{argument}= is empty, so nothing would be checked. Name at least one")
    return names
