"""A small optimiser that offers each call of a running program to one rewrite rule."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarks.kernels.parts import Kernel, rounded_once
from benchmarks.kernels.witness import tensors_in

_REQUIRED: Any = None
_BINARY = {"input": _REQUIRED, "other": _REQUIRED}
_WEIGHTED = {"input": _REQUIRED, "weight": _REQUIRED, "bias": None}
# The calls that rules know, with their parameters in order and their defaults.
_PARAMETERS: dict[str, dict[str, Any]] = {
    "add": _BINARY | {"alpha": 1},
    "mul": _BINARY,
    "div": _BINARY | {"rounding_mode": None},
    "matmul": _BINARY,
    "sigmoid": {"input": _REQUIRED},
    "log": {"input": _REQUIRED},
    "softmax": {"input": _REQUIRED, "dim": None, "dtype": None},
    "linear": _WEIGHTED,
    "conv2d": _WEIGHTED | {"stride": 1, "padding": 0, "dilation": 1, "groups": 1},
    "batch_norm": dict.fromkeys(("input", "running_mean", "running_var", "weight", "bias"))
    | {"training": False, "momentum": 0.1, "eps": 1e-5},
    "pad": {"input": _REQUIRED, "pad": _REQUIRED, "mode": "constant", "value": None},
    "permute": {"input": _REQUIRED, "dims": _REQUIRED},
    "cat": {"tensors": _REQUIRED, "dim": 0},
    "split": {"input": _REQUIRED},
    "narrow": {"input": _REQUIRED},
    "__getitem__": {"input": _REQUIRED},
}

# The arguments by name, and the function's name as `op`.
Call = SimpleNamespace
# The call that made a value, if it is to one of the functions named.
Made = Callable[..., Call | None]
# Gives the call's result, or None to leave the call alone.
Rule = Callable[[Call, Made], Tensor | None]


class _Peephole(TorchFunctionMode):
    def __init__(self, op: str, rule: Rule) -> None:
        super().__init__()
        self._op, self._rule = op, rule
        # Each tensor is held, so that its id stays its own.
        self._makers: dict[int, tuple[Tensor, Call]] = {}

    def _made(self, value: Any, *ops: str) -> Call | None:
        _, call = self._makers.get(id(value), (None, None))
        return call if call and call.op in ops else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if (defaults := _PARAMETERS.get(op)) is None:
            return func(*args, **kwargs)
        call = Call(op=op, **defaults | dict(zip(defaults, args, strict=False)) | kwargs)
        rewritten = self._rule(call, self._made) if op == self._op else None
        result = func(*args, **kwargs) if rewritten is None else rewritten
        for y in tensors_in(result):
            self._makers.setdefault(id(y), (y, call))
        return result


def compiler(op: str, rule: Rule) -> Kernel:
    """op: the last call of the rule's pattern."""

    def compiled(program: Kernel) -> Kernel:
        def run(*tensors: Tensor) -> Any:
            with _Peephole(op, rule):
                return program(*tensors)

        return run

    return compiled


def fused(function: Kernel, *operands: Tensor | None) -> Tensor | None:
    """The function as one kernel that rounds once. There is none for mixed or integer types."""
    dtype, *others = {x.dtype for x in tensors_in(operands)}
    return rounded_once(function)(*operands) if dtype.is_floating_point and not others else None
