"""`opcheck.compare`: any function against the user's own PyTorch reference."""

import gc
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from inspect import unwrap
from os import PathLike
from typing import Any

import torch
from torch import nn

from opcheck.api.options import SAFE_CHECKS, CallOptions, parse_names
from opcheck.api.progress import report_progress, show_progress
from opcheck.api.reporting import reported
from opcheck.api.running import get_source_name, run_checks
from opcheck.api.schedule import Results, Schedule
from opcheck.api.shortfalls import describe_declined
from opcheck.api.torch.arguments import CallTemplate, read_parameters
from opcheck.api.torch.changes import GivenCall
from opcheck.api.torch.compared import ran_out_of_memory
from opcheck.api.torch.constants import find_shared_defaults, list_other_constants
from opcheck.api.torch.factories import FactoryInputs, InputFactory
from opcheck.api.torch.gradients import choose_gradients
from opcheck.api.torch.hard_inputs import HardInputs
from opcheck.api.torch.named_sizes import (
    limit_looped_sizes,
    model_reference,
    require_size_names,
    validate_sizes,
)
from opcheck.api.torch.parameters import SharedState
from opcheck.api.torch.probing import probe_kernel, probe_reference
from opcheck.api.torch.shared_functions import refuse_shared_functions
from opcheck.api.torch.sized_runs import LargeCall, LargeSchedule
from opcheck.api.torch.smaller_versions import is_costly
from opcheck.api.torch.tensors import find_device, make_given
from opcheck.api.torch.writes import follow_writes
from opcheck.backends.binding import forget_kernel
from opcheck.backends.torch.devices import require_not_lost
from opcheck.backends.torch.dynamo import compile_watch
from opcheck.backends.torch.function import FunctionBackend
from opcheck.cases.generate import forget_cases
from opcheck.cases.given_space import GivenCaseGenerator
from opcheck.core.arrays import LARGE_ELEMENTS
from opcheck.core.case import Case
from opcheck.core.contract import NO_CONTRACT, Contract
from opcheck.core.dtypes import TESTABLE_FLOATS
from opcheck.core.errors import CheckFailed, DoesNotFit, UsageError, require
from opcheck.core.precision import Precision
from opcheck.core.spec import COMPARED
from opcheck.core.toggles import Toggle
from opcheck.runner.integrity import forbid_stray_writes

# Few hand-written backward passes are meant to be differentiated, and fewer say so.
# Nor are most models meant for forward mode.
_DEFAULT_CHECKS = [name for name in SAFE_CHECKS if name not in ("second", "jvp")]
_OWN_ERRORS = (CheckFailed, UsageError)


@reported
def compare(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    /,
    *inputs: Any,
    kwargs: Mapping[str, Any] = {},
    dtypes: Iterable[Any] | str | None = None,
    sizes: Mapping[str, int] = {},
    level: str = "standard",
    seed: int = 0,
    precision: Precision | None = None,
    contract: Contract | None = None,
    deterministic: bool = True,
    toggles: Iterable[Toggle] = (),
    known: str | PathLike[str] | None = None,
    where: Callable[[Case], object] | str | None = None,
    gradients: bool = True,
    checks: Iterable[str] | str | None = None,
    strict: bool = False,
    **keywords: Any,
) -> Results:
    """Check a function against a PyTorch function that says what it should compute.

    Both are called with the inputs and any further keyword arguments. An `InputFactory` may stand
    in place of the inputs. The parameters and buffers that the functions hold are matched by name
    and judged too. All of these are left as they were.
    Raises CheckFailed if a case fails or something went unjudged, and UsageError on bad arguments
    or if the reference cannot be modelled. The options not named here are those of `check`.

    kwargs: keyword arguments for both functions that are named as one of these options is.
    dtypes: what the inputs of the coarsest floating-point type are converted to. By default theirs.
    sizes: by name, a length in the inputs' shapes. Cases vary every axis of that length.
    """
    __tracebackhide__ = True
    if not (callable(kernel) and callable(reference)):
        raise UsageError("give two functions and then their inputs: compare(kernel, reference, x)")
    options = CallOptions.parse(
        level=level,
        seed=seed,
        precision=precision,
        contract=contract,
        deterministic=deterministic,
        toggles=toggles,
        known=known,
        where=where,
        gradients=gradients,
        checks=checks,
        strict=strict,
    )
    _require_unambiguous_keywords(reference, options, kwargs, keywords)
    keywords = {**kwargs, **keywords}
    factory = _open_factory(inputs, sizes, reference, keywords, seed)
    template = factory.template if factory else CallTemplate(reference, inputs, keywords)
    if not template.tensors:
        raise UsageError("no input is a PyTorch tensor. Call it as: compare(kernel, reference, x)")
    sizes = inputs[0].sizes if factory else validate_sizes(sizes, template.tensors)
    device, outer = find_device(template.tensors.values()), sys.exception()
    require_not_lost(device)
    is_large = any(x.numel() > LARGE_ELEMENTS for x in template.tensors.values())
    must_release = is_large or device.type != "cpu"
    try:
        with show_progress("opcheck.compare"):
            return _run_comparison(kernel, reference, template, options, dtypes, sizes, factory)
    except Exception as error:
        if ran_out_of_memory(error) or (must_release and isinstance(error, _OWN_ERRORS)):
            _drop_tracebacks(error, outer)
        if ran_out_of_memory(error) and not isinstance(error, DoesNotFit):
            raise DoesNotFit(device) from error
        raise
    finally:
        template.tensors.clear()
        if factory:
            factory.release()
        forget_cases()
        forget_kernel()
        if must_release:
            _release_memory(device)


def _run_comparison(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    template: CallTemplate,
    options: CallOptions,
    dtypes: object,
    sizes: Mapping[str, int],
    factory: FactoryInputs | None,
) -> Results:
    __tracebackhide__ = True
    tensors, gradients = template.tensors, options.gradients
    device = find_device(tensors.values())
    given = {name: make_given(name, x, device) for name, x in tensors.items()}
    report_progress("trying out both functions")
    reference_probe = probe_reference(reference, template, given)
    with forbid_stray_writes():
        kernel_probe = probe_kernel(kernel, template)
    are_modules = isinstance(kernel, nn.Module) and isinstance(reference, nn.Module)
    state = SharedState(kernel_probe, reference_probe, tensors, gradients, are_modules)
    given |= state.make_given(device)
    names = [get_source_name(kernel, "kernel"), get_source_name(reference, "reference")]
    name = COMPARED + re.sub(r"\W", "_", names[0].rpartition(".")[2], flags=re.ASCII)
    words = [*names, "...", *([f"sizes={dict(sizes)!r}"] if sizes and not factory else [])]

    with (
        kernel_probe.captures.preserve(copied=kernel_probe.captures.active),
        reference_probe.captures.preserve(),
        compile_watch.scope(),
    ):
        run = state.bind_kernel(template.wrap_kernel(kernel))
        expected = state.bind_reference(template.wrap_reference(reference))
        compared = model_reference(expected, given, device, sizes, factory)
        run, traced = follow_writes(run, compared, tensors, options)
        compared = model_reference(traced, given, device, sizes, factory) if traced else compared
        not_run = choose_gradients(run, compared, tensors, state) if gradients else {}
        chosen = _choose_dtypes(dtypes, compared.dtype)
        with refuse_shared_functions(run, compared, tensors | state.tensors):
            for dtype in chosen:
                compared.try_out(dtype, gradients)
        large = None
        compared.compiles_per_width = kernel_probe.launches_triton
        if is_costly(compared.first_run):
            multiples = options.contract.multiple_of if options.contract else {}
            large = LargeCall(compared, run, template.non_tensors, gradients, multiples)
        else:
            compared.limits = limit_looped_sizes(compared)
        lengths = {n for x in given.values() for n in x.shape}
        constants = list_other_constants(template, kernel, reference, lengths)
        compared.hard_inputs = hard = HardInputs(
            GivenCall(compared, template.form, gradients),
            constants,
            [name for name, x in find_shared_defaults(kernel, reference).items() if x is None],
            options.contract or NO_CONTRACT,
        )
        op = compared.make_op(name, chosen)
        space = replace(state.add_given_values(op.space), generator=GivenCaseGenerator)
        op = replace(op, space=large.adapt_space(space) if large else space)
        plan = options.make_plan(_DEFAULT_CHECKS, own_ops={name: op}, dtypes=chosen)
        backend = FunctionBackend(name, run, str(device), options.precision, options.deterministic)
        call = f"opcheck.compare({', '.join(words)}"
        schedule = partial(LargeSchedule, large) if large else Schedule
        try:
            results = run_checks(plan, backend, options, call, not_run, schedule)
        except CheckFailed as failure:
            failed = [result.id for result in failure.results if result.fails(options.strict)]
            # If ordinary inputs fail too, only the cases that are shown need explaining.
            if not all(hard.explain([each]) for each in failed):
                failed = [each for each in failed if f"{each}\n" in str(failure)]
            hints = [*hard.explain(failed), *state.hints, *_describe_modes(kernel, reference)]
            failure.args = ("\n\n".join([str(failure), *hints]),)
            raise
    results.not_run |= compared.left_out | describe_declined(results, op.space)
    return results


def _drop_tracebacks(error: BaseException | None, outer: BaseException | None) -> None:
    """Keep an error from holding tensors through its frames. `outer` is the caller's own error."""
    while error and error is not outer:
        error = error.with_traceback(None).__context__


def _release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        with suppress(RuntimeError):  # a crash may have lost the device
            torch.cuda.empty_cache()


def _describe_modes(kernel: object, reference: object) -> list[str]:
    modes = {each.training for each in (kernel, reference) if isinstance(each, nn.Module)}
    return ["One module is in training mode, and the other in eval mode."] * (len(modes) > 1)


def _require_unambiguous_keywords(
    reference: object, options: CallOptions, kwargs: object, keywords: Mapping[str, Any]
) -> None:
    """Refuse a keyword that could be meant either for `compare` or for the two functions."""
    if not (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)):
        raise UsageError("kwargs= takes a dict of keyword arguments, such as {'seed': 3}")
    parameters = {parameter.name for parameter in read_parameters(reference)}
    for name in (word.partition("=")[0] for word in options.format_arguments()):
        if name in parameters and name not in kwargs:
            raise UsageError(
                f"{name}= is an option of compare, and a parameter of the reference too. "
                f"Pass the reference's as kwargs={{{name!r}: ...}}"
            )
    for name in keywords.keys() - parameters:
        if name == "device":
            raise UsageError("compare has no device=. It uses the device that the inputs are on")
        if nearest := get_close_matches(name, unwrap(compare).__kwdefaults__, 1, cutoff=0.8):
            raise UsageError(
                f"unknown option {name!r}. Nearest: {nearest[0]}. If it is meant for the "
                f"functions, pass kwargs={{{name!r}: ...}}"
            )


def _open_factory(
    inputs: tuple[Any, ...],
    sizes: object,
    reference: object,
    keywords: Mapping[str, Any],
    seed: int,
) -> FactoryInputs | None:
    """Return the inputs of the call's factory, if it has one."""
    if not any(isinstance(x, InputFactory) for x in (*inputs, *keywords.values())):
        return None
    if len(inputs) != 1 or not isinstance(factory := inputs[0], InputFactory):
        raise UsageError(
            "a factory stands in place of all positional inputs. Have it return the others too, "
            "or pass them by keyword"
        )
    if sizes:
        raise UsageError("sizes= does not go with a factory. Name the sizes in the InputFactory")
    require_size_names(factory.sizes)
    return FactoryInputs(factory, reference, keywords, seed)


def _choose_dtypes(dtypes: object, given: str) -> tuple[str, ...]:
    names = [given] if dtypes is None else parse_names("dtypes", dtypes)
    valid = TESTABLE_FLOATS if given in TESTABLE_FLOATS else [given]
    return tuple(require("dtype for these inputs", name, valid) for name in dict.fromkeys(names))
