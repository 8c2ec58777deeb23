"""Shrinks a failing case to a small one with the same fault, and finds neighbours that pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from time import monotonic

from threadpoolctl import threadpool_limits

from opcheck.cases.large_calls import list_cut_lengths
from opcheck.cases.space import MAX_ELEMENTS, MAX_LONG_ELEMENTS, Point, Size
from opcheck.checks import find_checks
from opcheck.checks.trial import Trial
from opcheck.core.case import OFF, ON, ORDINARY, Case, format_value
from opcheck.core.result import GRADIENT, Result, Status
from opcheck.runner.handles import BackendHandle
from opcheck.runner.ids import choose_space, require_judgeable
from opcheck.runner.job import Job
from opcheck.runner.plan import Plan
from opcheck.runner.pool import Pool
from opcheck.runner.process import HUNG
from opcheck.tools.faults import find_main_fault, measure_faults

# Each try at a hang costs the timeout, so only the last try gets the plan's full one.
_HANG_TIMEOUT = 5.0
# A race may show in one run and hide in the next.
_RUNS_PER_RACE = 3
_SMALL_PRIMES = (3, 5, 7, 11, 13)
# With its toggles, these fields of a case decide which check it belongs to.
_CHECK_FIELDS = ("gradients", "identity", "large", "long", "ordeal")


@dataclass(frozen=True)
class Shrunk:
    """The smallest failing case that was found.

    result: may be of another check, if the fault needs no scenario, mode or toggle.
    boundary: a line for each neighbour that was seen to pass.
    is_smallest: False if the tries or the time ran out.
    """

    case: Case
    result: Result
    boundary: str = ""
    tries: int = 0
    is_smallest: bool = True

    @property
    def message(self) -> str:
        lines = [f"  {line}" for line in self.boundary.splitlines()]
        if not self.is_smallest:
            lines.append(f"  a smaller case may fail too: shrinking ended after {self.tries} tries")
        return "\n".join([self.result.message, *lines])


def shrink(
    case: Case,
    failure: Result,
    handle: BackendHandle,
    plan: Plan,
    *,
    where: Callable[[Case], object] = lambda case: True,
    tries: int = 100,
    seconds: float = 10,
    tiled: Mapping[str, int] = {},
) -> Shrunk:
    """Find a smaller case with the same fault. If there is none, return the case as it is.

    where: tells which cases may be run.
    tries, seconds: no try is started beyond these. One more run confirms what was found.
    tiled: the sizes that go by powers of two, since the kernel may need tiles, with their least.
    """
    given = Shrunk(case, failure)
    # In the caller's process, a crash has left the device or the library unusable.
    if handle.is_lost_by(failure) or case.invalid or not failure.findings:
        return given
    shrinker = _Shrinker(given, handle, plan, where, tries, monotonic() + seconds, tiled)
    with threadpool_limits(limits=1, user_api="blas"):
        # A kernel with a stale cache may fail a small case only because of the tries before it.
        small = shrinker.run(isolated=False) or shrinker.run(isolated=True)
    return small or replace(given, tries=shrinker.tries, is_smallest=False)


class _OutOfTries(Exception):
    """The tries or the time have run out, or a crash has left no process to try in."""


class _Shrinker:
    """A greedy search: it moves to each simpler case that still shows the fault."""

    def __init__(
        self,
        given: Shrunk,
        handle: BackendHandle,
        plan: Plan,
        where: Callable[[Case], object],
        max_tries: int,
        deadline: float,
        tiled: Mapping[str, int],
    ) -> None:
        self._tiled = tiled
        self._given, self._handle, self._plan, self._where = given, handle, plan, where
        self._op = plan.ops[given.case.op]
        self._pool = handle.runs_in if isinstance(handle.runs_in, Pool) else None
        self.tries, self._max_tries, self._deadline = 0, max_tries, deadline
        self._fault, self._threshold = find_main_fault(given.result, handle.known_issues)
        self._timeout = plan.case_timeout
        if self._fault.cause == HUNG:
            self._timeout = min(self._timeout, _HANG_TIMEOUT)

    def run(self, isolated: bool) -> Shrunk | None:
        """Shrink, with a new process for each try if `isolated`.

        Return None if the case that was found does not fail in a new process.
        """
        if isolated and not self._pool:
            return None
        self._check, self._case = self._given.result.check, self._given.case
        self._results: dict[str, Result | None] = {}
        self._is_isolated, is_smallest = isolated, False
        with suppress(_OutOfTries):
            self._descend()
            is_smallest = True
        result = self._given.result
        if self._case is not self._given.case:
            if self._pool:
                self._pool.renew()
            job = self._make_job(self._check, self._case, self._plan.case_timeout)
            result = job.run(diagnose_known=True)
            if not self._shows_fault(result):
                return None
        boundary = "\n".join(self._describe_boundary())
        return Shrunk(self._case, result, boundary, self.tries, is_smallest)

    def _make_job(self, check: str, case: Case, timeout: float) -> Job:
        trial = Trial(self._op, case, self._plan.options.seed)
        return Job(check, trial, self._handle, self._given.result.kernel, timeout)

    def _descend(self) -> None:
        """Simplify the case and lower its sizes, until nothing changes any more."""
        # Sizes that do not matter go first, since they make every other try costly.
        if not self._try_change({name: least for name, (_, least) in self._list_sizes().items()}):
            for name, (_, least) in self._list_sizes().items():
                self._try_change({name: least})
        searched: set[str] = set()
        before = None
        while before is not self._case:
            before = self._case
            for change in list(self._list_simplifications().values()):
                self._try_change(change)
            if not self._fault.tensor.startswith(GRADIENT) and self._case.gradients == ON:
                self._try_change({"gradients": OFF})
            for name, (size, least) in self._list_sizes().items():
                is_settled = name in searched and not self._try_change(
                    {name: self._list_nearest_first(name, size, least)[0]}
                )
                if not is_settled:
                    self._lower_size(name, least)
                searched.add(name)

    def _lower_size(self, name: str, least: int) -> None:
        """Try sizes from the least upwards: a fault at multiples of 64 shows at 64, not at 65."""
        low = least - 1
        for size in self._list_lower_values(name, self._case.params[name], least):
            if self._try_change({name: size}):
                break
            low = size
        if name in self._tiled:
            return
        # Bisecting finds nothing unless the neighbour fails too, or is a size that the op refuses.
        neighbour = {name: self._case.params[name] - self._get_size(name).multiple}
        if not self._try_change(neighbour) and self._passes(neighbour):
            return
        while (size := self._case.params[name]) - low > 1:
            if not self._try_change({name: (middle := (low + size) // 2)}):
                low = middle

    def _list_lower_values(self, name: str, size: int, least: int) -> list[int]:
        if name not in self._tiled:
            step = self._get_size(name).multiple
            return [step * n for n in _list_smaller_sizes(size // step, least // step)]
        cuts = (n for n in list_cut_lengths(size, 1) if n % self._get_size(name).multiple == 0)
        return [least, *(n for n in cuts if n > least)]

    def _get_size(self, name: str) -> Size:
        return choose_space(self._op, self._check, self._case.ordeal).sizes[name]

    def _list_nearest_first(self, name: str, size: int, least: int) -> list[int]:
        neighbour = [] if name in self._tiled else [size - self._get_size(name).multiple]
        return [*neighbour, *reversed(self._list_lower_values(name, size, least))]

    def _list_sizes(self) -> dict[str, tuple[int, int]]:
        """Map each size that can shrink to its value and its least. Zero would be another fault."""
        sizes = choose_space(self._op, self._check, self._case.ordeal).sizes
        lowest = {name: max(size.least, 1) for name, size in sizes.items()} | dict(self._tiled)
        found = {k: (self._case.params[k], sizes[k].round_up(n)) for k, n in lowest.items()}
        return {name: (size, least) for name, (size, least) in found.items() if size > least}

    def _list_simplifications(self) -> dict[str, Point]:
        """Return the changes that simplify the case, by the words that each drops from its id."""
        case, space = self._case, choose_space(self._op, self._check, self._case.ordeal)
        found: dict[str, Point] = {}
        if case.large:
            found[f"large={case.large.name}"] = {"large": None}
        if case.long and case.params[case.long] <= space.sizes[case.long].most:
            found[f"long={case.long}"] = {"long": None}
        # Only a new process tells a plain failure from one that earlier calls have caused.
        if case.ordeal and self._pool and (space is self._op.space or self._check == "replay"):
            found[f"ordeal={case.ordeal}"] = {"ordeal": None}
        if case.setting[1:]:
            found["the toggles"] = {f"+{name}": None for name, _ in case.setting}
        found |= {f"{name}={value}": {f"+{name}": None} for name, value in case.setting}
        if case.identity:
            found[f"identity={case.identity}"] = {"identity": None}
        if case.gradients not in (ON, OFF):
            found[f"gradients={case.gradients}"] = {"gradients": ON}
        if case.variation:
            found[f"variation={case.variation}"] = {"variation": None}
        if case.values != ORDINARY:
            found[f"values={case.values}"] = {"values": ORDINARY}
        found |= {f"{name}@{layout}": {f"@{name}": None} for name, layout in case.layouts.items()}
        return found | {
            f"{name}={format_value(case.params[name])}": {name: option.usual}
            for name, option in space.options.items()
            if name in case.changed
        }

    def _apply_change(self, change: Point) -> tuple[str, Case] | None:
        """Return the changed case and its check, if it is a new, valid case that may be run."""
        old = self._case
        point = {**old.params, **{f"@{name}": layout for name, layout in old.layouts.items()}}
        point |= {
            key: getattr(old, key) for key in ("values", "variation", *_CHECK_FIELDS)
        } | change
        point = {key: value for key, value in point.items() if key[0] != "@" or value}
        # A large case's sizes and options are what keeps its repeats independent.
        if point["large"]:
            return None
        setting = tuple(pair for pair in old.setting if f"+{pair[0]}" not in change)
        try:
            fields = {key: point[key] for key in _CHECK_FIELDS}
            checks = find_checks(replace(old, setting=setting, **fields))
            check = checks[0] if checks else "random" if self._check == "random" else "parity"
            space = choose_space(self._op, check, point["ordeal"])
            case = space.make_case(old.op, old.dtype, point)
            if case is None or (case := replace(case, setting=setting)).id == old.id:
                return None
            require_judgeable(self._op, check, case)
        except Exception:  # a user's op may refuse a point in any way
            return None
        most = MAX_LONG_ELEMENTS if case.long else MAX_ELEMENTS
        fits = case.is_given or sum(x.size for x in case.operands.values()) <= most
        return (check, case) if fits and self._where(case) else None

    def _try_change(self, change: Point) -> bool:
        """Move to the changed case if it shows the fault, and return whether it does."""
        sizes = choose_space(self._op, self._check, self._case.ordeal).sizes
        if any(change[name] < max(sizes[name].least, 1) for name in change.keys() & sizes.keys()):
            return False
        if (changed := self._apply_change(change)) is None:
            return False
        if (key := changed[1].id) not in self._results:
            for _ in range(_RUNS_PER_RACE if self._fault.symptom == "varies" else 1):
                self._results[key] = self._run_case(*changed)
                if not self._shows_fault(self._results[key]):
                    break
        if shows_fault := self._shows_fault(self._results[key]):
            self._check, self._case = changed
        return shows_fault

    def _run_case(self, check: str, case: Case) -> Result | None:
        if self.tries >= self._max_tries or monotonic() > self._deadline:
            raise _OutOfTries
        self.tries += 1
        if self._is_isolated and self._pool:
            self._pool.renew()
        try:
            result = self._make_job(check, case, self._timeout).run_undiagnosed()
        except Exception:  # the reference of a user's op may not take these sizes
            return None
        if self._handle.is_lost_by(result):
            raise _OutOfTries
        return result

    def _shows_fault(self, result: Result | None) -> bool:
        given = self._given.result
        if result is None or (result.status, result.known) != (given.status, given.known):
            return False
        faults = measure_faults(result, self._handle.known_issues)
        return faults.get(self._fault, 0) >= self._threshold

    def _passes(self, change: Point) -> bool:
        """True if the changed case has been run, and passed."""
        changed = self._apply_change(change)
        result = self._results.get(changed[1].id) if changed else None
        return result is not None and result.status is Status.PASS

    def _describe_boundary(self) -> Iterator[str]:
        for name, (size, least) in self._list_sizes().items():
            below = self._list_nearest_first(name, size, least)
            if passing := next((n for n in below if self._passes({name: n})), None):
                if name.endswith("s") and passing > 1:
                    yield f"passes with {passing:,} {name}, fails with {size:,}"
                else:
                    yield f"passes with {name}={passing}, fails with {size}"
        for words, change in self._list_simplifications().items():
            if self._passes(change):
                yield f"passes without {words}"


def _list_smaller_sizes(size: int, least: int) -> list[int]:
    """List each power of two, plus one and plus this size's tail, and the size's small factors."""
    tiles = [2**k for k in range(size.bit_length())]
    sizes = {least, *(n for tile in tiles for n in (tile, tile + 1, tile + size % tile))}
    sizes |= {prime for prime in _SMALL_PRIMES if size % prime == 0}
    return sorted(n for n in sizes if least <= n < size)
