"""Loads a task and a solution in KernelBench's form, and hands their models to `compare`.

Each public function is one step, which `api.submissions` calls in a child process.
"""

import random
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from opcheck.api.torch.comparing import compare
from opcheck.api.torch.task_weights import drop_running_stats, share_weights
from opcheck.api.torch.tensors import is_differentiable, list_tensors
from opcheck.backends.torch.flags import read_precision
from opcheck.backends.torch.function import FunctionBackend
from opcheck.causes import format_failures
from opcheck.core.errors import CheckFailed, DoesNotFit, UsageError
from opcheck.core.result import OUTSIDE_CONTRACT, Result, Status
from opcheck.core.submission import Ending, Submission, SubmissionVerdict
from opcheck.reference.frontends.aten.codes import is_narrow
from opcheck.reference.frontends.aten.operation import dtype_name
from opcheck.reference.frontends.aten.shadow_storage import PAIRS

Step = Callable[..., SubmissionVerdict]

_TASK_NAMES = ("Model", "get_inputs", "get_init_inputs")
# What PyTorch and Python say if the machine, and not the solution, lacks something.
_MACHINE_LACKS = re.compile(
    r"Ninja is required|CUDA_HOME environment variable is not set|No module named '(triton|cupy)'"
    r"|not compiled with CUDA|No CUDA GPUs are available|Found no NVIDIA driver|0 active drivers"
)
# A note's advice for `compare`, which the command takes as a flag.
_KEYWORD = re.compile(r"\b(contract|precision)=opcheck\.\w+\((.*?)\)")
# The ids of cases that only change values. A sentinel or another flag may be declined.
_OTHER_VALUES = re.compile(r"\b(inputs=(?!sentinels)|scale=|state_dict=)")
_DECLINED = "a solution must take any values at the task's shapes"


class _Stop(Exception):
    """Ends a step with the verdict that is its argument."""


def _step(function: Step) -> Step:
    @wraps(function)
    def run(*arguments: Any) -> SubmissionVerdict:
        try:
            verdict = function(*arguments)
        except _Stop as stop:
            verdict = stop.args[0]
        if lack := _MACHINE_LACKS.search(verdict.message):
            message = f"something that the code needs is missing here ({lack[0]}):\n"
            return replace(verdict, ending=Ending.USAGE_ERROR, message=message + verdict.message)
        return verdict

    return run


@contextmanager
def _blame(ending: Ending, path: Path) -> Iterator[None]:
    """End the step with this verdict on any error, `sys.exit` included."""
    try:
        yield
    except BaseException as error:
        raise _Stop(SubmissionVerdict(ending, _describe_error(error, path))) from None


def _describe_error(error: BaseException, path: Path) -> str:
    """Return an error's text, after the last lines of this file that led to it."""
    if isinstance(error, UsageError):
        return f"{path}: {error}"
    own = [
        f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename) == path.absolute()
    ]
    lines = [*traceback.format_list(own[-2:]), *traceback.format_exception_only(error)]
    return f"{path}:\n{''.join(lines)}".rstrip()


def open_device(name: str) -> SubmissionVerdict:
    backend = FunctionBackend("task", None, name, None)
    if reason := backend.missing():
        return SubmissionVerdict(Ending.USAGE_ERROR, reason)
    if (device := torch.device(name)).index is not None and device.type != "cpu":
        torch.accelerator.set_device_index(device.index)  # where Triton and `.cuda()` go
    return SubmissionVerdict(Ending.PASS, environment=backend.environment())


@_step
def try_task(submission: Submission) -> SubmissionVerdict:
    """Run the task's model, and fix the precision before a solution can set PyTorch's flags."""
    with _blame(Ending.TASK_ERROR, submission.task):
        task, seed = _load_task(submission.task), submission.seeds[0]
        model, inputs = _build(task.Model, submission, seed), _draw_inputs(submission, seed)
        with torch.no_grad(), _OperationWatch() as watch:  # type: ignore[no-untyped-call]
            outputs = model(*inputs)
        if watch.has_dropout and submission.training:
            raise UsageError(
                "Model has dropout in training mode, and so no one right answer. To compare both "
                "models in eval mode, pass --eval"
            )
    floats = [x.dtype for x in list_tensors([inputs, *model.parameters()]) if is_differentiable(x)]
    dtype = dtype_name(min(floats, key=lambda each: each.itemsize, default=torch.int64))
    allowed = read_precision(torch.device(submission.device).type, watch.family, dtype)
    contract = submission.contract
    if not all(_is_finite(x) for x in list_tensors([inputs, outputs])):
        contract = replace(contract, finite=False)  # or it would remove the task's own call
    precision = submission.precision or allowed
    return SubmissionVerdict(Ending.PASS, contract=contract, precision=precision)


@_step
def load_solution(submission: Submission) -> SubmissionVerdict:
    with _blame(Ending.LOAD_ERROR, submission.solution):
        _load_class(submission.task, submission.solution, submission.class_name)
    return SubmissionVerdict(Ending.PASS)


@_step
def compare_models(submission: Submission, seed: int) -> SubmissionVerdict:
    """Build both models and the inputs under one seed, and compare them."""
    with _blame(Ending.TASK_ERROR, submission.task):
        reference = _build(_load_task(submission.task).Model, submission, seed)
        inputs = _draw_inputs(submission, seed)
    with _blame(Ending.LOAD_ERROR, submission.solution):
        kind = _load_class(submission.task, submission.solution, submission.class_name)
        kernel = _build(kind, submission, seed)
    hints = share_weights(kernel, reference)
    drop_running_stats(kernel, reference, only_counters=submission.running_stats)
    _hold_to_shapes(reference, inputs)
    try:
        verdict = _compare(kernel, reference, inputs, submission, seed)
    except SystemExit as error:
        return SubmissionVerdict(Ending.CRASH, _describe_error(error, submission.solution))
    if verdict.ending is Ending.PASS:
        return verdict
    if re.search(r"running_(mean|var)", verdict.message):
        hints.append("To leave a batch norm's statistics unjudged, pass --no-running-stats.")
    return replace(verdict, message="\n\n".join([verdict.message, *hints]))


def _compare(
    kernel: nn.Module, reference: nn.Module, inputs: Sequence[Any], asked: Submission, seed: int
) -> SubmissionVerdict:
    is_first, only = seed == asked.seeds[0], asked.only_cases
    results: Sequence[Result]
    shortfall = ""
    try:
        results = compare(
            kernel,
            reference,
            *inputs,
            seed=seed,
            contract=asked.contract,
            precision=asked.precision,
            gradients=asked.gradients,
            strict=asked.strict,
            deterministic=False,  # the benchmark allows atomics
            level=asked.level,
            checks=None if is_first else "parity",
            where=(lambda case: any(each.endswith(case.id) for each in only)) if only else None,
        )
    except CheckFailed as failure:
        shortfall, results = str(failure), failure.results
    except DoesNotFit as error:
        return SubmissionVerdict(Ending.TASK_ERROR, str(error))
    except UsageError as error:
        return SubmissionVerdict(Ending.UNJUDGED, str(error))
    kept = [_strip(result) for result in results]
    failures = [result for result in kept if result.fails(asked.strict)]
    if any(result.status is Status.CRASH for result in failures):
        ending = Ending.CRASH
    else:
        ending = Ending.FAIL if failures else Ending.UNJUDGED if shortfall else Ending.PASS
    message = _KEYWORD.sub(r'--\1 "\2"', format_failures(failures, kept, 4)) or shortfall
    not_run = ["gradients"] * (not asked.gradients) + ["running stats"] * (not asked.running_stats)
    not_run += getattr(results, "not_run", ())
    return SubmissionVerdict(ending, message, kept, failures, not_run)


def _strip(result: Result) -> Result:
    """Return a result that can be sent to the parent, in which declined values have failed."""
    is_declined = result.check == "parity" and result.status is Status.UNSUPPORTED
    is_declined &= not (result.note or "").startswith(OUTSIDE_CONTRACT)
    if is_declined and _OTHER_VALUES.search(result.settings):
        result = replace(result, status=Status.FAIL, note=f"{result.note}\n{_DECLINED}")
    findings = tuple(replace(f, rejudge=None, picture=None) for f in result.findings)
    note = result.note and _KEYWORD.sub(r'--\1 "\2"', result.note)
    return replace(result, findings=findings, note=note, diagnose=None, rerun=None)


def _hold_to_shapes(reference: nn.Module, inputs: Sequence[Any]) -> None:
    """Keep `compare` from cutting the inputs: a solution may be written for the task's shapes."""
    shapes = [x.shape for x in list_tensors(inputs)]

    def refuse_others(_: nn.Module, arguments: object) -> None:
        if [x.shape for x in list_tensors(arguments)] != shapes:
            raise NotImplementedError("the task has other shapes")

    reference.register_forward_pre_hook(refuse_others)


class _OperationWatch(TorchDispatchMode):
    """Notes which of PyTorch's precision flags govern a model, and whether it has dropout."""

    family, has_dropout = "products", False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Return False, or PyTorch would import Dynamo within the task's timeout."""
        return False

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if re.search("convolution|cudnn_rnn", func.name()):
            self.family = "convolution"
        self.has_dropout |= bool(re.search("bernoulli|native_dropout", func.name()))
        return func(*args, **kwargs or {})


@cache
def _load_task(path: Path) -> ModuleType:
    return _execute(path, "opcheck_task", _TASK_NAMES, {})


@cache
def _load_class(task: Path, solution: Path, name: str) -> Any:
    # KernelBench runs a solution in the task's namespace, so some use its imports and sizes.
    inherited = {k: v for k, v in vars(_load_task(task)).items() if k != name and k[:2] != "__"}
    return getattr(_execute(solution, "opcheck_solution", [name], inherited), name)


def _execute(path: Path, name: str, wanted: Sequence[str], inherited: dict[str, Any]) -> ModuleType:
    """Run a file as a module. An import could take stale bytecode for a file just rewritten."""
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(inherited, __file__=str(path.absolute()))
    sys.path.append(str(path.absolute().parent))
    _set_seed(0)
    exec(compile(path.read_bytes(), path.absolute(), "exec"), vars(module))
    if missing := [each for each in wanted if not callable(getattr(module, each, None))]:
        raise UsageError(
            f"it defines no {' and no '.join(missing)}. The task comes first and defines "
            f"{', '.join(_TASK_NAMES)}. The solution defines ModelNew"
        )
    return module


def _build(kind: Any, submission: Submission, seed: int) -> nn.Module:
    _set_seed(seed)
    arguments = _place(_load_task(submission.task).get_init_inputs, submission)
    _set_seed(seed)
    with torch.no_grad():
        model = kind(*arguments)
    if not isinstance(model, nn.Module):
        raise UsageError(f"{type(model).__name__} must be a torch.nn.Module")
    model.to(submission.device)
    if dtype := submission.dtype and getattr(torch, submission.dtype):
        # `to` would convert float8 weights too.
        model._apply(lambda x: x.to(dtype) if is_differentiable(x) else x)
    for x in model.parameters():
        x.requires_grad_(x.requires_grad and not is_narrow(x.dtype))
    if not submission.training:
        model.eval()
    if not submission.gradients:
        model.requires_grad_(False)
    return model


def _draw_inputs(submission: Submission, seed: int) -> list[Any]:
    _set_seed(seed + 2**31)  # under the models' seed, inputs would repeat their weights' values
    inputs = _place(_load_task(submission.task).get_inputs, submission)
    for x in list_tensors(inputs):
        x.requires_grad_(submission.gradients and is_differentiable(x))
    return inputs


def _place(make_arguments: Callable[[], Any], submission: Submission) -> list[Any]:
    """Call one of the task's functions, and move the tensors that it makes to the device."""

    @cache  # a tensor that is given twice stays one
    def move(x: Tensor) -> Tensor:
        is_converted = submission.dtype and is_differentiable(x)
        dtype = getattr(torch, str(submission.dtype)) if is_converted else x.dtype
        return x.detach().to(submission.device, dtype)

    if not isinstance(arguments := make_arguments(), list | tuple):
        raise UsageError(
            "get_inputs() and get_init_inputs() must each return a list of arguments, and one "
            f"returned a {type(arguments).__name__}"
        )
    return tree_map_only(Tensor, move, list(arguments))


def _is_finite(x: Tensor) -> bool:
    return x.dtype is PAIRS or bool((x.bfloat16() if is_narrow(x.dtype) else x).isfinite().all())


def _set_seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**64)
