"""PyTorch's own functions, which are right in float64 but for their proven faults."""

from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel
from opcheck.backends.torch.kernels import NATIVE_OPS, ON_CPU, get_native
from opcheck.backends.torch.kernels.elementwise import SCALAR_ON_RIGHT, TENSORS_ONLY
from opcheck.checks import CHECKS
from opcheck.core.known.file import load_issues
from opcheck.runner.catalogue import load_catalogue

# The ops that PyTorch has as functions.
TORCH_FUNCTIONS = {
    name: get_native(name) for name in (*NATIVE_OPS, *TENSORS_ONLY, *SCALAR_ON_RIGHT)
}


def _rms_norm(input: Tensor, shape: Any, weight: Any = None, eps: float | None = None) -> Tensor:
    """The default eps follows the dtype, which `rounded_once` hides."""
    if eps is None:
        raise NotImplementedError
    return F.rms_norm(input, shape, weight, eps)


def _dense(function: Kernel, *args: Any, sparse: bool = False, **kwargs: Any) -> Tensor:
    """A cast makes a sparse gradient dense."""
    if sparse:
        raise NotImplementedError
    return function(*args, **kwargs)


def _group_norm(input: Tensor, num_groups: int, *args: Any, **kwargs: Any) -> Tensor:
    """PyTorch's crashes on a frozen channels-last input."""
    return F.group_norm(input.contiguous(), num_groups, *args, **kwargs)


TORCH_FUNCTIONS |= {
    "group_norm": _group_norm,
    "rms_norm": _rms_norm,
    "embedding": partial(_dense, F.embedding),
    "embedding_bag": partial(_dense, F.embedding_bag),
    "scaled_dot_product_attention": ON_CPU["scaled_dot_product_attention"]["math"],
}

# The proven faults that PyTorch has in float64 too, and so passes on to a rounded result.
FLOAT64_FAULTS = [
    issue
    for issue in load_issues(
        Path(str(files("opcheck.backends.torch") / "known.toml")), load_catalogue(), CHECKS
    )
    if "float64" in issue.dtypes
    and issue.name != "pow-mixed-gradient"
    and issue.backends != ("torch-cuda",)
]
