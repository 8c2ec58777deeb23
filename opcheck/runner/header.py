"""The first line of a run's results: its plan, counted, and its environment."""

import os
import platform
from collections.abc import Iterable, Mapping

from opcheck.blocks.passes import Optimisations, optimise
from opcheck.cases.blocks import combine_optimisations
from opcheck.checks import parity
from opcheck.checks.shares import SHARES
from opcheck.core.case import format_setting
from opcheck.core.files.header import (
    Environment,
    FindsSummary,
    Header,
    Named,
    Shards,
    StoredPlan,
    StoredToggle,
    Tests,
)
from opcheck.core.installation import read_version
from opcheck.core.known.matching import Scope
from opcheck.core.options import Options
from opcheck.core.toggles import FOR_BLOCKS, KNOWN_VARIABLES, Toggle, format_toggle
from opcheck.runner.handles import list_rerun_options
from opcheck.runner.plan import Item, Plan
from opcheck.runner.session import Session
from opcheck.runner.shards import hash_text

_SHARES_HASH = hash_text(repr(SHARES))


def make_header(session: Session, counts: Mapping[Item, list[int]], started: str) -> Header:
    """Make the header. counts: `Session.count_cases` of each selected item."""
    plan, handles = session.plan, session.handles
    backends = [handle.description for handle in handles]
    ops = dict.fromkeys(item.op for item in counts)
    toggles = {name: toggle for backend in backends for name, toggle in backend.toggles.items()}
    scope = Scope(plan.options.level, plan.checks, counts, ())
    issues = [i for handle in handles for i in handle.known_issues if scope.touches(i)]
    request = plan.request
    return Header(
        started=started,
        plan=StoredPlan(
            backends=[backend.name for backend in backends],
            checks=plan.checks,
            level=plan.options.level,
            sample=plan.options.sample,
            shares=_SHARES_HASH,
            seed=plan.options.seed,
            strict=plan.options.strict,
            sanitizer=plan.sanitizer,
            shards=_describe_shard(plan),
            cases={":".join(item): own[0] for item, own in counts.items()},
            finds=FindsSummary(
                file=plan.options.finds,
                cases=sum(len(plan.get_finds(item)) for item in counts),
                unknown=plan.unknown_finds,
            ),
            toggled={
                backend.name: {":".join(item): own[index] for item, own in counts.items()}
                for index, backend in enumerate(backends, start=1)
            },
            toggles={
                b.name: [StoredToggle(**vars(t)) for t in b.toggles.values()] for b in backends
            },
            nondeterministic={b.name: b.nondeterministic for b in backends},
            named=Named(request.ops, request.dtypes, request.checks, request.toggles),
            missing_dtypes={b.name: b.missing_dtypes for b in backends},
            kernels={
                b.name: {op: list(filter(None, b.kernels(op))) for op in ops if any(b.kernels(op))}
                for b in backends
            },
            rerun_options={
                b.name: list_rerun_options(plan, pool)
                for b, pool in zip(backends, session.pools, strict=True)
            },
        ),
        environment=_describe_environment({b.name: b.environment for b in backends}, toggles),
        dropped=session.dropped,
        known={issue.name: issue.reason for issue in issues},
        known_in={issue.name: issue.file for issue in issues if not issue.shipped},
        graphs={op: _format_graphs(plan, op, toggles) for op in ops if plan.ops[op].spec.is_block},
    )


def make_header_without_suites(started: str) -> Header:
    """Make the header of a pytest session that has only the user's own tests."""
    plan = StoredPlan(
        backends=[],
        checks=[],
        level=Options.level,
        shares=_SHARES_HASH,
        seed=0,
        strict=False,
        cases={},
    )
    return Header(started, plan, _describe_environment({}, ()), tests=Tests())


def _describe_environment(
    backends: Mapping[str, Mapping[str, str]], toggles: Iterable[str]
) -> Environment:
    return Environment(
        opcheck=read_version("opcheck") or "not installed",
        numpy=read_version("numpy") or "not installed",
        scipy=read_version("scipy") or "not installed",
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
        backends=backends,
        inherited=_read_inherited(toggles),
    )


def _describe_shard(plan: Plan) -> Shards | None:
    """Describe the shard, with what all shards must agree on beyond the plan's other fields."""
    return plan.shard and Shards(
        of=plan.shard.of,
        held=[plan.shard.number],
        items=[":".join(item) for item in plan.items],
        toggles=sorted(map(format_toggle, plan.options.toggles)),
        finds=hash_text(repr(sorted((f.check, f.case.id, f.seed) for f in plan.finds))),
    )


def _format_graphs(plan: Plan, block: str, toggles: Mapping[str, Toggle]) -> dict[str, str]:
    """Format a block's graph as written, under the empty key, and as each setting changes it."""
    dtypes = [item.dtype for item in plan.items if item.op == block]
    dtype = "float32" if "float32" in dtypes else dtypes[0]
    graph = parity.list_cases(plan.ops[block], dtype, "quick")[0].graph
    alone = [((name, str(t.values[0])),) for name, t in FOR_BLOCKS.items() if name in toggles]
    settings = {graph.text: ""}
    is_optimised = {"toggles", "replay"} & set(plan.checks)
    for setting in [*alone, combine_optimisations(toggles)] if is_optimised else ():
        text = optimise(graph, Optimisations.from_variables(dict(setting))).text
        settings.setdefault(text, format_setting(setting))
    return {setting: text for text, setting in settings.items()}


def _read_inherited(toggles: Iterable[str]) -> dict[str, str]:
    """Read only known variables, since results are shared and an environment holds secrets."""
    names = {*toggles, *KNOWN_VARIABLES}
    return {name: os.environ[name] for name in sorted(names) if name in os.environ}
