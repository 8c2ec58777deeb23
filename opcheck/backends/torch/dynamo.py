"""Keeps a `torch.compile`d kernel from running eagerly unseen.

Dynamo has no public way to report that it gave up on a frame, so this hooks two of its internals
while a kernel runs. It imports Dynamo only if something else has.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partialmethod
from typing import Any

import torch

from opcheck.backends.torch.variants import override_attribute
from opcheck.core.call import ExecutionError, Outcome

# Past these limits, or after an error, Dynamo would run a function eagerly.
NEVER_EAGER = {
    "recompile_limit": sys.maxsize,
    "accumulated_recompile_limit": sys.maxsize,
    "suppress_errors": False,
}
# A kernel may also set a limit of its own, and its caller may have turned Dynamo off.
_SETTINGS = NEVER_EAGER | {"fail_on_recompile_limit_hit": True, "disable": False}
_UNTRACEABLE = (
    "Dynamo gave up on {}. Compile it with fullgraph=True to see why, or check the plain function"
)
_UNDER_A_MODE = "Dynamo skips {} while a TorchDispatchMode is active. Check it outside the mode"
# The hooks and the stance belong to the whole process.
_lock = threading.RLock()


class CompileWatch:
    """Makes calls run what Dynamo compiles, and fails those that still do not."""

    def __init__(self) -> None:
        self._has_compiled = False
        self._ran_compiled = False
        self._eager_cause: str | None = None

    def run(self, launch: Callable[[], Outcome]) -> Outcome:
        """Return the outcome of `launch`, or a failure if its compiled functions ran eagerly."""
        if not _is_dynamo_loaded():
            outcome = launch()
            if not _is_dynamo_loaded():  # else the kernel compiles itself on its first call
                return outcome
        with self.watching():
            self._ran_compiled, self._eager_cause = False, None
            outcome = launch()
            cause = None if self._ran_compiled else self._eager_cause or explain_disabled()
        if cause and not outcome.error:
            message = f"the compiled kernel ran eagerly: {cause}"
            return Outcome(error=ExecutionError("exception", message))
        return outcome

    @contextmanager
    def scope(self) -> Iterator[None]:
        """At the end, drop what was compiled: it would use up the caller's limit on recompiles."""
        self._has_compiled = False
        try:
            yield
        finally:
            with _lock:
                if self._has_compiled:
                    _drop_compiled_code()
                self._has_compiled = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Lift Dynamo's limits for a while, and keep it from giving up on a frame for good."""
        if not _is_dynamo_loaded():
            yield
            return
        from torch._C._dynamo.eval_frame import set_guard_complete_hook
        from torch._dynamo.convert_frame import CatchErrorsWrapper

        def convert(wrapper: Any, original: Any, frame: Any, *args: Any) -> Any:
            return self._convert_frame(frame.f_code, lambda: original(wrapper, frame, *args))

        with _lock, ExitStack() as stack:
            stack.enter_context(_strict_settings())
            stack.enter_context(torch.compiler.set_stance("default"))
            stack.enter_context(on_compiled_call(self._start_afresh))
            hook = partialmethod(convert, CatchErrorsWrapper.__call__)
            stack.enter_context(override_attribute(CatchErrorsWrapper, "__call__", hook))
            stack.callback(set_guard_complete_hook, set_guard_complete_hook(self._note_lookup))
            yield

    def _start_afresh(self) -> None:
        """Forget the frames that Dynamo gave up on, or compiled under the caller's settings."""
        if not self._has_compiled:
            self._has_compiled = True
            _drop_compiled_code()

    def _note_lookup(self, cache_hit: bool) -> bool:
        self._ran_compiled |= cache_hit
        return cache_hit

    def _convert_frame(self, code: Any, convert: Callable[[], Any]) -> Any:
        from torch._dynamo import trace_rules
        from torch._dynamo.utils import counters

        def count_failures() -> int:
            # Older versions count a frame that they skip at a graph break as a success.
            breaks = counters["unimplemented"].total() + counters["graph_break"].total()
            return breaks + counters["frames"]["total"] - counters["frames"]["ok"]

        before = count_failures()
        # Settings belong to a thread, and a GPU's backward pass has one of its own.
        with _strict_settings():
            result = convert()
        if result.guarded_code is not None:
            self._ran_compiled = True
        elif not trace_rules.check(code):
            # Else one case that raises or returns early would make all later ones eager.
            result.apply_to_code = False
            place = f"{code.co_name} at {code.co_filename}:{code.co_firstlineno}"
            if torch._C._len_torch_dispatch_stack():
                self._eager_cause = self._eager_cause or _UNDER_A_MODE.format(place)
            elif count_failures() > before:
                self._eager_cause = self._eager_cause or _UNTRACEABLE.format(place)
        return result


compile_watch = CompileWatch()


def explain_disabled() -> str | None:
    """Say so if TORCHDYNAMO_DISABLE has made a call of `torch.compile` return the plain function.

    Nothing marks such a function. The only trace is a module that `torch.compile` imports.
    """
    was_called = "torch._inductor.compiler_bisector" in sys.modules
    if was_called and os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return (
            "TORCHDYNAMO_DISABLE=1 makes torch.compile return the plain function, so what it "
            "compiles would go unchecked. Unset it"
        )
    return None


@contextmanager
def force_eager() -> Iterator[None]:
    """Run compiled functions as plain ones, and leave no mark on Dynamo's caches."""
    with _lock, torch.compiler.set_stance("force_eager") if _is_dynamo_loaded() else nullcontext():
        yield


def on_compiled_call(notify: Callable[[], None]) -> AbstractContextManager[object]:
    """Call `notify` whenever a function that `torch.compile` returned is entered."""
    if not _is_dynamo_loaded():
        return nullcontext()
    from torch._dynamo import eval_frame

    original = eval_frame._callback_from_stance

    def choose_callback(callback: Any) -> Any:
        if callback:  # `torch.compiler.disable` passes None
            notify()
        return original(callback)

    return override_attribute(eval_frame, "_callback_from_stance", choose_callback)


def _is_dynamo_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def _drop_compiled_code() -> None:
    torch._dynamo.reset_code_caches()


@contextmanager
def _strict_settings() -> Iterator[None]:
    """Change the settings as `config.patch` would, which is slow since it makes a class."""
    wanted = [(torch._dynamo.config, name, value) for name, value in _SETTINGS.items()]
    # A backward pass that reuses its saved tensors' memory refuses `retain_graph`.
    wanted.append((torch._functorch.config, "donated_buffer", False))
    before = [(config, name, getattr(config, name)) for config, name, _ in wanted]
    try:
        for setting in wanted:
            setattr(*setting)
        yield
    finally:
        for setting in before:
            setattr(*setting)
