"""Translates a recorded call of a PyTorch function into the call of a catalogue op."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from opcheck.api.torch.recording import RecordedCall
from opcheck.api.torch.tensors import list_tensors
from opcheck.core.case import Arguments
from opcheck.core.spec import OpSpec
from opcheck.reference.frontends.aten.codes import is_narrow
from opcheck.reference.frontends.aten.operation import dtype_name
from opcheck.reference.ops import OPS

Translation = tuple[str, Arguments]

# In these, torch.NAME and Tensor.NAME take what the op does.
_PLAIN_FAMILIES = ("pointwise", "activations", "binary", "reductions", "products", "shape")
_SYNONYMS = {"truediv": "div", "mm": "matmul", "bmm": "matmul", "concat": "cat", "clip": "clamp"}
_REFLECTED = ("radd", "rsub", "rmul", "rtruediv", "rpow", "rmatmul")
_IN_PLACE = ("iadd", "isub", "imul", "itruediv", "ipow")
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# These keyword arguments change nothing in the answer.
_IGNORED_KEYWORDS = ("inplace", "_stacklevel")


def translate_call(call: RecordedCall) -> tuple[OpSpec, Arguments] | None:
    owners, name = (F, torch, Tensor, torch._VF), call.name
    is_method = getattr(call.function, "__qualname__", "").startswith(("Tensor.", "TensorBase."))
    if not (is_method or any(getattr(owner, name, None) is call.function for owner in owners)):
        return None
    # PyTorch's low-bit functions have other arguments than the catalogue's.
    if any(is_narrow(x.dtype) for x in list_tensors((call.args, call.kwargs, call.outputs))):
        return None
    try:
        if translator := _find_translator(name.strip("_"), call):
            name, arguments = translator(*call.args, **call.kwargs)
        else:
            name, arguments = _bind_to_signature(call)
    except (TypeError, LookupError):
        return None
    spec = OPS[name].spec
    if call.autocast and spec.rules.amp in ("narrow", "float32") and call.outputs:
        cast = partial(_autocast, call.outputs[0].dtype, spec)
        arguments = {key: tree_map_only(Tensor, cast, x) for key, x in arguments.items()}
    return spec, {key: _normalise_sequence(value) for key, value in arguments.items()}


def _bind_to_signature(call: RecordedCall) -> Translation:
    name, args = call.name.strip("_"), call.args
    args = args[::-1] if name in _REFLECTED else args
    name = name[1:] if name in (*_REFLECTED, *_IN_PLACE) else name
    spec = OPS[_SYNONYMS.get(name, name)].spec
    if spec.family not in _PLAIN_FAMILIES and call.function is not getattr(F, name, None):
        raise LookupError(name)
    taken = spec.signature.parameters
    kwargs = {
        key: value
        for key, value in call.kwargs.items()
        if key in taken or not (key in _IGNORED_KEYWORDS or value is None)
    }
    arguments = dict(spec.signature.bind(*args, **kwargs).arguments)
    if any(arguments.get(key) is not None for key in spec.rules.barred):
        raise LookupError(name)
    return spec.name, arguments


def _find_translator(name: str, call: RecordedCall) -> Callable[..., Translation] | None:
    outputs = call.outputs
    if name in _CASTS:
        return lambda x, *_, **__: ("cast", {"input": x, "dtype": dtype_name(outputs[0].dtype)})
    if name in ("reshape", "reshape_as"):
        return lambda x, *_, **__: ("reshape", {"input": x, "shape": outputs[0].shape})
    if name in _RECURRENT:
        return lambda *args: (name, _translate_recurrent(*args))
    if name == "flip" and all(isinstance(dim, int) for dim in call.args[1:] or [None]):
        return lambda x, *dims: ("flip", {"input": x, "dims": dims})
    if name == "contiguous":
        return lambda x, **_: ("clone", {"input": x})
    return _translate_addmm if name == "addmm" else None


def _translate_addmm(bias: Tensor, a: Tensor, b: Tensor) -> Translation:
    if bias.shape != b.shape[1:]:
        raise LookupError("addmm")
    weight = b.detach().T.requires_grad_(b.requires_grad)
    return "linear", {"input": a, "weight": weight, "bias": bias}


def _translate_recurrent(
    input: Tensor,
    state: Any,
    parameters: list[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Arguments:
    if not isinstance(has_biases, bool):  # a packed sequence shifts the arguments
        raise LookupError("packed")
    states = [state] if isinstance(state, Tensor) else list(state)
    widths = [x.shape[-1] for x in states]
    return {
        "input": input,
        "weights": [x for x in parameters if x.ndim == 2],
        "biases": [x for x in parameters if x.ndim == 1] or None,
        **dict(zip(("h0", "c0"), states, strict=False)),
        "num_layers": num_layers,
        "bidirectional": bidirectional,
        "batch_first": batch_first,
        **({"proj_size": widths[0]} if widths[0] != widths[-1] else {}),
    }


def _autocast(dtype: torch.dtype, spec: OpSpec, x: Tensor) -> Tensor:
    """Cast as autocast does. A norm keeps its float32 parameters beside a narrower input."""
    if not x.is_floating_point() or (spec.family == "normalisation" and x.dtype is torch.float32):
        return x
    return x.detach().to(dtype).requires_grad_(x.requires_grad)


def _normalise_sequence(value: Any) -> Any:
    """Return tensors as a list and numbers as a tuple, as cases hold them."""
    if not isinstance(value, list | tuple):
        return value
    return list(value) if any(isinstance(item, Tensor) for item in value) else tuple(value)
