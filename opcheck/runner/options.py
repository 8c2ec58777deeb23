"""What a run is asked for: on the command line or of pytest, and else in the settings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from opcheck.core.known import FILE_NAME
from opcheck.runner.finds import with_finds
from opcheck.runner.plan import Plan
from opcheck.runner.settings import locate_in_project, read_settings, users_toggles

# By field, the option of pytest that follows `--opcheck-`.
_FLAGS = {"backends": "backend", "ops": "op", "blocks": "block", "dtypes": "dtype"}
_FLAGS |= {"checks": "check", "toggles": "toggle"}


@dataclass(frozen=True, kw_only=True)
class Options:
    """None or an empty list: it was not given."""

    backends: Sequence[str] | None = None
    ops: Sequence[str] | None = None
    blocks: Sequence[str] | None = None
    define: Sequence[str] | None = None
    dtypes: Sequence[str] | None = None
    checks: Sequence[str] | None = None
    known: Sequence[str] | None = None
    toggles: Sequence[str] | None = None
    level: str | None = None
    sample: int | None = None
    seed: int | None = None
    strict: bool | None = None
    finds: str | Path | None = None
    timeout: float | None = None
    sanitizer: str | bool | None = None
    shard: str | None = None
    workers: str | int | None = None
    out: str | Path | None = None

    @classmethod
    def of_pytest(cls, option: object) -> Self:
        given = {name: vars(option).get(_flag(name)) for name in vars(cls())}
        return cls(**given | {"sanitizer": given["sanitizer"] or vars(option)["opcheck_sanitize"]})

    def with_settings(self, *names: str) -> Self:
        """Fills in those of the names, or of all fields, that were not given."""
        given = {name for name, value in vars(self).items() if value not in (None, [], ())}
        # Together these two say what is checked.
        given |= {"ops", "blocks"} if given & {"ops", "blocks"} else set()
        usual = [str(path) for path in [locate_in_project(FILE_NAME)] if path.exists()]
        found: dict[str, Any] = {"known": usual} | read_settings(Path.cwd())
        wanted = set(names or found) - given - {"toggles"}
        return replace(self, **{name: value for name, value in found.items() if name in wanted})

    @property
    def folder(self) -> Path:
        return Path(self.out or "reports")

    def plan(self) -> Plan:
        return with_finds(self.bare_plan(), None if self.finds is None else Path(self.finds))

    def bare_plan(self) -> Plan:
        """Without the saved finds."""
        return Plan.of(
            backends=self.backends or (),
            ops=self.ops or (),
            blocks=self.blocks or (),
            definitions=self.define or (),
            dtypes=self.dtypes or (),
            checks=self.checks or (),
            level="quick" if self.level is None else self.level,
            sample=self.sample,
            seed=self.seed or 0,
            strict=bool(self.strict),
            known_files=self.known or (),
            toggles=users_toggles(self.toggles or (), self.checks or ()),
            timeout=self.timeout,
            sanitizer=self.sanitizer or False,
            shard=self.shard,
        )

    def for_workers(self, plan: Plan) -> list[str]:
        """The arguments of pytest that give the same cases."""
        own = replace(self, strict=None, workers=None, out=None, sanitizer=plan.sanitizer)
        return [
            f"--{_flag(name).replace('_', '-')}={value}"
            for name, given in vars(own).items()
            for value in (given if isinstance(given, list | tuple) else [given])
            if value is not None
        ]


def _flag(name: str) -> str:
    return f"opcheck_{_FLAGS.get(name, name)}"
