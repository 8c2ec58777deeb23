"""Turns CUDA's TF32 on or off for a while.

It is read through `fp32_precision` alone, since the older `allow_tf32` getters raise while the
two disagree. It is set through both, for the sake of kernels that use those getters.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_internals: Any = torch._C
_get, _set = _internals._get_fp32_precision_getter, _internals._set_fp32_precision_setter
# A switch whose value is "none" inherits from its backend's "all", and that from the generic one.
_PARENTS = (("generic", "all"), ("cuda", "all"), ("mkldnn", "all"))
_CUDA_SWITCHES = (("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn"))
_CPU_MATMUL = ("mkldnn", "matmul")


def describe_cuda_tf32() -> str:
    """Return the precision of CUDA's products, convolutions and recurrent layers."""
    return "/".join(_get(*switch) for switch in _CUDA_SWITCHES)


@contextmanager
def hold_tf32(on: bool) -> Iterator[None]:
    """Turn CUDA's TF32 on or off, and afterwards put back every flag as it was stored."""
    stored, wanted = _read_stored(), "tf32" if on else "ieee"
    with ExitStack() as restore:
        restore.callback(_write_stored, stored)  # last, since the older setters overwrite these
        # The getter raises unless the newer switches agree with it, which these always do.
        _write_stored({("cuda", "matmul"): "ieee", _CPU_MATMUL: "ieee"})
        products = torch.get_float32_matmul_precision()
        _write_stored(stored)
        if (products != "highest") != on:
            restore.callback(torch.set_float32_matmul_precision, products)
            _internals._set_cublas_allow_tf32(on)
        own = dict.fromkeys([("cuda", "all"), *stored.keys() & _CUDA_SWITCHES], wanted)
        _write_stored(own)
        if not _older_cudnn_flag_agrees():
            if stored.keys() >= set(_CUDA_SWITCHES):
                restore.callback(_internals._set_cudnn_allow_tf32, not on)
                _internals._set_cudnn_allow_tf32(on)
                _write_stored(own)
            else:  # its setter would write switches that cannot be restored
                older = vars(type(torch.backends.cudnn))["allow_tf32"]
                restore.callback(setattr, older, "getter", older.getter)
                older.getter = lambda: on
        yield


def _read_stored() -> dict[tuple[str, str], str]:
    """Return what each switch holds itself, where PyTorch's getters give what it inherits.

    Left out are those in the state in which some releases start cuDNN's: TF32, unless a parent
    says otherwise. No setter brings that state back, so they must never be written.
    """
    stored = {}
    for parent in _PARENTS:
        stored[parent] = _get(*parent)
        _set(*parent, "none")
    alone = {switch: _get(*switch) for switch in (*_CUDA_SWITCHES, _CPU_MATMUL)}
    _set("cuda", "all", "ieee")
    stored |= {s: value for s, value in alone.items() if value == "none" or _get(*s) == value}
    _write_stored(stored)
    return stored


def _write_stored(values: dict[tuple[str, str], str]) -> None:
    for switch, value in values.items():
        _set(*switch, value)


def _older_cudnn_flag_agrees() -> bool:
    try:
        _internals._get_cudnn_allow_tf32()
    except RuntimeError:
        return False
    return True
