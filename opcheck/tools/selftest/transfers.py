"""Rules on how an `ArrayBackend` moves and views arrays."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import wraps
from typing import Any

import ml_dtypes
import numpy as np

from opcheck.backends import ArrayBackend
from opcheck.cases.views import CONTIGUOUS, VIEWS, lay_out
from opcheck.core.arrays import Array, Shape
from opcheck.core.case import FILLED
from opcheck.core.dtypes import DEFAULT_DTYPES, FLOAT_DTYPES, numpy_dtype
from opcheck.reference.ops import OPS
from opcheck.tools.selftest.candidate import Candidate, NotTried, Rule, name_type

_DTYPES = (*DEFAULT_DTYPES, "int8", "uint8")
_SHAPES: list[Shape] = [(), (1,), (0,), (2, 0, 3), (2, 3, 4)]
_NON_TENSORS = (None, 1, 0.5, "mean", (1, 2), [1, 2])
_OR_DECLINE = "or raise NotImplementedError for a dtype that the library lacks"


def for_arrays(rule: Callable[[Candidate, ArrayBackend], Iterator[str]]) -> Rule:
    """Make a rule apply to an `ArrayBackend` only, and only once it is complete and set up."""

    @wraps(rule)
    def apply(candidate: Candidate) -> Iterator[str]:
        if isinstance(candidate.backend, ArrayBackend):
            candidate.require_ready()
            if type(candidate.backend).__abstractmethods__:
                raise NotTried("it lacks methods")
            yield from rule(candidate, candidate.backend)

    return apply


@contextmanager
def enter_scope(backend: ArrayBackend, *dtypes: str) -> Iterator[None]:
    """Enter the backend's `scope`. One that is no context manager is another rule's problem."""
    context: object = backend.scope(OPS["add"].spec, set(dtypes))
    with context if isinstance(context, AbstractContextManager) else nullcontext():
        yield


def count_up(shape: Shape, dtype: str = "float32", start: int = 1) -> Array:
    return np.arange(start, start + int(np.prod(shape))).astype(numpy_dtype(dtype)).reshape(shape)


def require_transfers(backend: ArrayBackend) -> None:
    """Skip a rule if transfers are broken, so that later rules do not all report that mistake."""
    if _find_transfer_fault(backend, backend.upload, count_up((2, 3))):
        raise NotTried("arrays do not come back as they went")


@for_arrays
def check_round_trips(candidate: Candidate, backend: ArrayBackend) -> Iterator[str]:
    uploads = {"upload": backend.upload}
    if candidate.overrides("upload_state", ArrayBackend):
        uploads["upload_state"] = backend.upload_state
    for name, upload in uploads.items():
        by_fault: dict[str, list[str]] = {}
        for dtype in _DTYPES:
            with suppress(NotImplementedError):
                if fault := _find_transfer_fault(backend, upload, _list_awkward_values(dtype)):
                    by_fault.setdefault(fault, []).append(dtype)
        for fault, dtypes in by_fault.items():
            yield (
                f"after `{name}` and `download` in {', '.join(dtypes)}, {fault}. "
                f"Copy the bits as they are, {_OR_DECLINE}"
            )
        if _find_transfer_fault(backend, upload, count_up((5,))):
            return
        for shape in _SHAPES:
            if fault := _find_transfer_fault(backend, upload, count_up(shape)):
                yield (
                    f"after `{name}` and `download` of the shape {shape}, {fault}. "
                    "Keep the shape, with no axes or no elements too"
                )


@for_arrays
def check_copies(candidate: Candidate, backend: ArrayBackend) -> Iterator[str]:
    require_transfers(backend)
    with enter_scope(backend, "float32"):
        # Some libraries share the host's memory only where it is aligned.
        spare = np.zeros(256, np.float32)
        host = spare[-spare.ctypes.data % 256 // 4 :][:64]
        tensor = backend.upload(host)
        host += 1
        if backend.download(tensor).any():
            yield "`upload` shares the host array's memory, which hides stray writes. Copy it"
        tensor = backend.upload(np.zeros(64, np.float32))
        first, second = backend.download(tensor), backend.download(tensor)
        is_mutable = first.flags.writeable or candidate.overrides("view", ArrayBackend)
        if is_mutable and np.shares_memory(first, second):
            yield "`download` shares the tensor's memory, which hides later writes. Copy it"


@for_arrays
def check_is_tensor(candidate: Candidate, backend: ArrayBackend) -> Iterator[str]:
    with enter_scope(backend, "float32"):
        tensor = backend.upload(count_up((2, 3)))
        if not backend.is_tensor(tensor):
            yield f"`is_tensor` is false for the {name_type(tensor)} that `upload` gives. Accept it"
        if others := [name_type(x) for x in _NON_TENSORS if backend.is_tensor(x)]:
            yield f"`is_tensor` is true for {', '.join(others)}. Accept only the library's arrays"
        if not hasattr(tensor, "shape"):
            yield f"the {name_type(tensor)} that `upload` gives has no `shape`. Give it a tuple"


@for_arrays
def check_views(candidate: Candidate, backend: ArrayBackend) -> Iterator[str]:
    require_transfers(backend)
    trials = [(layout, (2, 3, 4)) for layout in (CONTIGUOUS, *VIEWS, FILLED)]
    by_fault: dict[str, list[str]] = {}
    for layout, shape in [*trials, ("offset", ()), (CONTIGUOUS, (2, 0, 3))]:
        for dtype in ("float32", "float64", "float16"):
            with suppress(NotImplementedError):
                if fault := _find_view_fault(backend, layout, shape, dtype):
                    by_fault.setdefault(fault, []).append(f"{layout} {dtype} {list(shape)}")
                    break
    for fault, where in by_fault.items():
        yield f"`view`, for {', '.join(where)}, {fault}"


def _find_view_fault(backend: ArrayBackend, layout: str, shape: Shape, dtype: str) -> str | None:
    buffer = lay_out(count_up(shape, dtype), layout)
    if _find_transfer_fault(backend, backend.upload, buffer.view().copy()):
        return None
    with enter_scope(backend, dtype):
        try:
            memory = backend.upload(buffer.base.copy())
            view = backend.view(memory, buffer.shape, buffer.strides, buffer.offset)
            if view is None:
                return None
            if not backend.is_tensor(view) and backend.is_tensor(memory):
                return f"returned {name_type(view)}. Return one of the library's arrays, or None"
            if _describe_difference(buffer.view(), backend.download(view)):
                return "has the wrong elements. Its strides and offset count elements, not bytes"
        except NotImplementedError:
            raise
        except Exception as error:
            return f"raised {type(error).__name__}: {error}. Strides and offset count elements"
        try:
            memory[...] = backend.upload(-buffer.base)
        except Exception as error:
            return f"needs arrays that take `x[...] = y` ({error}). Without that, return None"
        if _describe_difference(-buffer.view(), backend.download(view)):
            return "gives a copy, so no kernel meets a stride. Share the memory, or return None"
    return None


def _list_awkward_values(dtype: str) -> Array:
    """Return the values that a conversion is most likely to change."""
    kind = numpy_dtype(dtype)
    if dtype == "bool":
        return np.array([True, False, True])
    if dtype not in FLOAT_DTYPES:
        limits = np.iinfo(kind)
        return np.array([limits.min, limits.max, limits.max - 2, 0, 1], kind)
    info = ml_dtypes.finfo(kind)
    numbers = [info.max, info.smallest_subnormal, 1 + float(info.eps), -0.0, -np.inf, np.nan]
    poison = np.frombuffer(b"\xff" * kind.itemsize, kind)
    return np.concatenate([np.array(numbers, kind), poison])


def _find_transfer_fault(
    backend: ArrayBackend, upload: Callable[[Array], Any], array: Array
) -> str | None:
    try:
        with enter_scope(backend, array.dtype.name):
            return _describe_difference(array, backend.download(upload(array.copy())))
    except NotImplementedError:
        raise
    except Exception as error:
        return f"it raised {type(error).__name__}: {error}".splitlines()[0]


def _describe_difference(sent: Array, back: object) -> str | None:
    if not isinstance(back, np.ndarray | np.generic):
        return f"{name_type(back)} came back, and no NumPy array"
    if back.dtype != sent.dtype:
        return f"{back.dtype} came back"
    if back.shape != sent.shape:
        return f"the shape {back.shape} came back"
    return None if back.tobytes() == sent.tobytes() else "other bits came back"
