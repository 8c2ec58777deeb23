"""Runs a large call of `compare`: at the user's own shape first, and then on a smaller version."""

import gc
import math
from collections import defaultdict, deque
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from glob import has_magic
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from opcheck.api.options import CallOptions
from opcheck.api.progress import report_progress
from opcheck.api.schedule import Results, Schedule, parse_case
from opcheck.api.shortfalls import discount_hard_cases
from opcheck.api.torch.arguments import FlatFunction, make_name
from opcheck.api.torch.compared import (
    MAX_GROWN,
    NO_ROOM,
    TorchReference,
    ran_out_of_memory,
)
from opcheck.api.torch.smaller_versions import VersionSearch, count_calls
from opcheck.backends.base import execute_call, is_out_of_memory
from opcheck.backends.torch.dynamo import force_eager
from opcheck.cases.given import Given
from opcheck.cases.given_space import MAX_SIZE
from opcheck.cases.large_calls import (
    SmallerCaseGenerator,
    list_climbing_points,
    list_full_size_points,
)
from opcheck.cases.space import Params, Point, Size, Space
from opcheck.checks.trial import Trial
from opcheck.checks.verdicts import judge_error
from opcheck.core.call import ExecutionError
from opcheck.core.case import Arguments, Case, find_leaves
from opcheck.core.coverage import Lack, Request, Shortfall, measure_coverage
from opcheck.core.errors import CheckFailed, DoesNotFit
from opcheck.core.operand import Operand
from opcheck.core.result import Result, Status, Unjudged
from opcheck.core.torch.array import to_tensor
from opcheck.runner.handles import BackendHandle
from opcheck.runner.integrity import forbid_stray_writes
from opcheck.runner.job import Job
from opcheck.runner.plan import Cases, Item, Plan
from opcheck.tools.shrinking import Shrunk, shrink

# The ladder of a size that the reference loops over ends here.
_MAX_STEPS = 129
# Shrinking may take as long as this many runs of the failing case, and at least these seconds.
_SHRINK_RUNS, _SHRINK_SECONDS = 5, 20.0
_FORBID = (
    "If the kernel is not meant for such shapes, have it raise an error on them, as an assert "
    "does. opcheck then chooses others"
)


class LargeCall:
    """A costly call, with a size for each length of its arguments, and a smaller version of it.

    constants: its arguments that are no tensors. gradients: the kernel's backward pass is checked.
    multiples: by size, what the kernel's contract wants its lengths to be multiples of.
    """

    def __init__(
        self,
        reference: TorchReference,
        kernel: FlatFunction,
        constants: Iterable[object],
        gradients: bool,
        multiples: Mapping[str, int],
    ) -> None:
        self.reference, self._kernel, self._gradients = reference, kernel, gradients
        named = list(reference.sizes)
        self.implicit = {} if reference.factory else _name_other_lengths(reference)
        _keep_widths_of_weights(reference, self.implicit.values())
        reference.sizes |= self.implicit
        for name, n in multiples.items():
            reference.multiples[name] = math.lcm(n, reference.multiples.get(name, 1))
        reference.max_grown = math.inf  # the generator keeps its own cases small
        self._search = VersionSearch(reference, named, constants, self._kernel_takes)

    @cached_property
    def version(self) -> Point:
        """The sizes of the smaller version. It is sought only once the given shape has run."""
        report_progress("looking for a smaller version of the call")
        with forbid_stray_writes():
            return {**self.reference.sizes, **self._search.find_version()}

    def adapt_space(self, space: Space) -> Space:
        """Return the space with its generated cases on the smaller version."""

        def build(p: Params) -> Arguments | None:
            cuts = {name: vars(p)[name] for name, n in self.implicit.items() if vars(p)[name] != n}
            is_valid = self._search.keeps_data_valid(cuts) or all(
                vars(p)[name] == self.version[name] for name in self.implicit
            )
            return space.build(p) if is_valid else None

        sizes = {k: replace(s, is_implicit=k in self.implicit) for k, s in space.sizes.items()}
        return replace(space, build=build, sizes=sizes, generator=self._make_generator)

    def describe_cuts(self, case: Case) -> str:
        """Say which of a case's tensors opcheck has cut unasked. It is empty if none."""
        is_cut = any(case.params[name] != n for name, n in self.implicit.items())
        return self._describe_shapes(case.operands) if is_cut else ""

    def _describe_shapes(self, operands: Mapping[str, Operand]) -> str:
        given = self.reference.tensors
        return ", ".join(
            f"{name} is {list(x.shape)} in place of {list(given[name].shape)}"
            for name, x in operands.items()
            if name in given and x.shape != given[name].shape
        )

    def _make_generator(self, whole: Space, dtype: str) -> SmallerCaseGenerator:
        reference, version = self.reference, self.version
        start = reference.try_sizes(reference.dtype, version) or reference.first_run
        most = max(MAX_GROWN, 2 * start.largest)

        def build(p: Params) -> Arguments | None:
            params = version | vars(p)
            has_room = reference.try_sizes(dtype, params, most)
            return whole.build(Params(**params)) if has_room else None

        def choose_size(name: str) -> Size:
            longer = reference.try_sizes(reference.dtype, version | {name: 2 * version[name]}, most)
            is_looped = longer and count_calls(longer) > 1.5 * count_calls(start)
            return reference.make_size(name, version[name], _MAX_STEPS if is_looped else MAX_SIZE)

        sizes = {name: choose_size(name) for name in whole.sizes if name not in self.implicit}
        return SmallerCaseGenerator(replace(whole, build=build, sizes=sizes), dtype, whole, version)

    def _kernel_takes(self, arguments: Arguments) -> bool:
        """Run the kernel forward and backward, and return False if it raises."""
        device, is_taken = self.reference.device, True
        operands = dict(find_leaves(arguments, Operand))
        with torch.inference_mode(False), torch.enable_grad(), force_eager():
            tensors = {name: self._make_tensor(x) for name, x in operands.items()}
            try:
                outputs = self._kernel(**arguments | tensors)
                ends = [y for y in outputs if isinstance(y, Tensor) and y.requires_grad]
                if ends and (leaves := [x for x in tensors.values() if x.requires_grad]):
                    upstream = list(map(torch.ones_like, ends))
                    torch.autograd.grad(ends, leaves, upstream, allow_unused=True)
            except Exception:
                is_taken = False
        try:
            torch.zeros((), device=device).item()
        except RuntimeError as error:
            raise CheckFailed(
                "the kernel crashed on a smaller version of the call that opcheck chose: "
                f"{self._describe_shapes(operands)}. {_FORBID}.\n{error}"
            ) from None
        return is_taken

    def _make_tensor(self, operand: Operand) -> Tensor:
        prepare: Any = operand.prepare
        device = "cpu" if operand.on_host else self.reference.device
        x = to_tensor(prepare()).to(device, copy=True, memory_format=torch.contiguous_format)
        if isinstance(operand, Given) and (geometry := operand.lay_out_densely(operand.shape)):
            x = x.new_empty_strided(operand.shape, geometry[0]).copy_(x)
        return x.requires_grad_(self._gradients and operand.requires_grad and operand.is_float)


class LargeSchedule(Schedule):
    """Runs the given shape, the smaller version and the climbing sizes, one judge at a time."""

    def __init__(
        self,
        call: LargeCall,
        plan: Plan,
        handle: BackendHandle,
        options: CallOptions,
        results: Results,
    ) -> None:
        super().__init__(plan, handle, options, results)
        self._call, self._op = call, plan.ops[plan.items[0].op]
        self._seconds: dict[str, float] = {}
        self._at_full_size, self._tied = list[Result](), list[Result]()

    def list_stages(self, item: Item) -> Iterator[tuple[str, Cases]]:
        plan, space, where = self.plan, self._op.space, self.options.where
        # A rerun names its case, so nothing needs to be listed.
        if isinstance(where, str) and where.count(":") == 2 and not has_magic(where):
            yield "", self.drop_unwanted(parse_case(plan, item, where))
            return
        own = self._make_cases(item, list_full_size_points(space, item.dtype))
        if "parity" not in plan.checks:
            # Each check that is asked for must see the user's own shape.
            firsts = dict(reversed(self.list_cases(item)))
            lacking = [pair for pair in firsts.items() if pair[0] not in dict(own)]
            sizes = self._call.reference.sizes
            own += [(check, x) for check, case in lacking if (x := self._resize(case, sizes))]
        if not (own := self._select(own)):
            self.results.not_run[f"the given shape in {item.dtype}"] = "loosen the where= filter"
        yield " at the given shape", own
        plain = (r for r in self._at_full_size if r.check == "parity" and "@" not in r.id)
        if any(r.dtype == item.dtype and r.status is Status.UNSUPPORTED for r in plain):
            return  # the kernel declines the user's own call, which no other case makes up for
        done = {(check, case.id) for check, case in own}
        is_cut = self._call.version != self._call.reference.sizes
        stage = " on smaller versions" if is_cut else " of the rest"
        yield stage, self._select_new(self.list_cases(item), done)
        points = list_climbing_points(space, self._call.version, plan.options.level)
        climbing = self._make_cases(item, (("parity", point) for point in points))
        yield " at climbing sizes", self._select_new(climbing, done)

    def run(self, cases: Cases, plan: Plan) -> Generator[Result | None, None, None]:
        waiting = deque(cases)
        while waiting:
            with closing(super().run(list(waiting), plan)) as running:
                while waiting and (result := self._take_result(waiting[0][1], running)):
                    waiting.popleft()
                    yield result
            if waiting:
                yield self._explain_shortage(*waiting.popleft())

    def is_costly(self, case: Case) -> bool:
        return bool(case.device) or self._is_full_size(case)

    def shrink(self, case: Case, failure: Result) -> Shrunk:
        tiled = {name: self._call.version[name] for name in self._call.implicit}
        report_progress("shrinking the first failure")
        seconds = max(_SHRINK_SECONDS, _SHRINK_RUNS * self._seconds.get(case.id, 0))
        plan, keeps = self.plan, self.options.keeps
        return shrink(case, failure, self.handle, plan, where=keeps, seconds=seconds, tiled=tiled)

    def explain(self, case: Case, failure: Result) -> list[str]:
        if not (shapes := self._call.describe_cuts(case)):
            return []
        text = f"The first of these is on a smaller version that opcheck chose: {shapes}."
        whole = self._resize(case, self._call.implicit)
        if whole and failure.status is not Status.CRASH:
            report_progress("trying the first failure at the given shape")
            earlier = [r for r in self.results if r.id.endswith(f":{failure.check}:{whole.id}")]
            [result] = earlier or self.run([(failure.check, whole)], self.plan)
            if result and result.fails(self.options.strict):
                return [f"{text} It fails without those cuts too."]
            text += " Without those cuts it does not fail." if result else ""
        return [f"{text} {_FORBID}."]

    def find_other_shortfalls(self, request: Request) -> list[Shortfall]:
        """A smaller version does not make up for a tensor that goes unjudged at the given shape."""
        request = replace(request, is_filtered=False)
        evidence = discount_hard_cases(self._at_full_size, self._op.space)
        found = measure_coverage(evidence, request).unjudged if evidence else []
        due = [each for each in found if each.lack not in (Lack.CHECK, Lack.TOGGLE)]
        # In a large case this means that the answer fits no choice that was tried: it may be wrong.
        tied = [
            replace(each, why=f"in the case {result.settings}, {each.why}")
            for result in self._tied[:1]
            for each in measure_coverage([result], request).unjudged
            if each.cause == Unjudged.TIED
        ]
        return [replace(each, why=f"at the given shape, {each.why}") for each in due] or tied

    def _select(self, cases: Cases) -> Cases:
        return self.drop_unwanted(self.filter_cases(cases))

    def _select_new(self, cases: Cases, done: set[tuple[str, str]]) -> Cases:
        """Select the cases that are not among `done`, which gains them."""
        by_id = {(check, case.id): (check, case) for check, case in self._select(cases)}
        new = [pair for key, pair in by_id.items() if key not in done]
        done |= by_id.keys()
        return _group_by_data(new)

    def _make_cases(self, item: Item, points: Iterable[tuple[str, Point]]) -> Cases:
        make_case = self._op.space.make_case
        wanted = ((check, point) for check, point in points if check in self.plan.checks)
        return [(check, case) for check, point in wanted if (case := make_case(*item, point))]

    def _resize(self, case: Case, sizes: Mapping[str, int]) -> Case | None:
        found = self._op.space.make_case(case.op, case.dtype, {**case.params, **sizes})
        return found and replace(
            found,
            layouts=case.layouts,
            gradients=case.gradients,
            ordeal=case.ordeal,
            setting=case.setting,
        )

    def _is_full_size(self, case: Case) -> bool:
        return self._call.reference.sizes.items() <= case.params.items()

    def _take_result(self, case: Case, running: Iterator[Result | None]) -> Result | None:
        """Return the next result, or None if memory ran out, in the kernel or around it."""
        began = monotonic()
        try:
            result = next(running)
        except Exception as error:
            if not ran_out_of_memory(error):
                raise
            return None
        self._seconds[case.id] = monotonic() - began
        assert result is not None
        errors = (ExecutionError("crash", finding.text) for finding in result.findings)
        if case.device and any(map(is_out_of_memory, errors)):
            return None
        self._at_full_size += [result] * self._is_full_size(case)
        if (
            case.device
            and result.check == "parity"
            and Unjudged.TIED in (result.unjudged or {}).values()
        ):
            self._tied.append(result)
        return result

    def _explain_shortage(self, check: str, case: Case) -> Result | None:
        """Return a crash if the kernel runs out of memory with no judge beside it.

        Otherwise leave the case out, or raise DoesNotFit if it is the first at the given shape.
        """
        gc.collect()
        reference = self._call.reference
        has_grown = any(case.params[name] > n for name, n in reference.sizes.items())
        if not has_grown and (crash := self._run_alone(check, case)):
            return crash
        if self._is_full_size(case) and all(r.dtype != case.dtype for r in self._at_full_size):
            raise DoesNotFit(reference.device)
        self.results.not_run[f"{check}:{case.id}"] = NO_ROOM
        return None

    def _run_alone(self, check: str, case: Case) -> Result | None:
        """Make the case's plain call, and return a result only if it runs out of memory."""
        trial = Trial(self._op, case, self.plan.options.seed)
        job = Job(check, trial, self.handle, None, self.plan.case_timeout)
        backend: Any = self.handle.runs_in
        error = execute_call(backend, trial.evaluation.call).error
        return job.make_result(judge_error(error)) if error and is_out_of_memory(error) else None


def _group_by_data(cases: Cases) -> Cases:
    """Put together the cases that have one answer, so that its judge is made once."""
    groups = defaultdict(list)
    for check, case in cases:
        groups[case.data_id].append((check, case))
    return [pair for group in groups.values() for pair in group]


def _name_other_lengths(reference: TorchReference) -> dict[str, int]:
    """Name each length of the arguments that has no name yet, after the first axis that has it."""
    sizes = dict(reference.sizes)
    for name, x in reference.tensors.items():
        for axis, n in enumerate(x.shape):
            if n > 1 and n not in sizes.values() and not x.is_captured:
                sizes[make_name(f"{name}_axis{axis}", sizes, "")] = n
    return {name: n for name, n in sizes.items() if name not in reference.sizes}


def _keep_widths_of_weights(reference: TorchReference, lengths: Collection[int]) -> None:
    """Let the rows of an argument be cut though they are as many as a weight's columns."""
    tensors = reference.tensors
    fixed = {n for x in tensors.values() if x.is_captured for n in x.shape if n in lengths}
    for name, x in tensors.items():
        if not x.is_captured and x.ndim > 1 and x.shape[-1] in fixed:
            tensors[name] = replace(x, keeps_width=True)
