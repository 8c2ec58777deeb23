"""The PyTorch flags under which a reference runs, whatever the caller has set."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from opcheck.core.torch.tf32 import hold_tf32

# The public flags cannot be set once PyTorch's own test utilities are imported.
_internals: Any = torch._C


@contextmanager
def use_plain_kernels() -> Iterator[None]:
    """Make attention and recurrent layers run as simpler operations, not as fused kernels."""
    with _turn_off("mkldnn_enabled"), sdpa_kernel(SDPBackend.MATH):
        yield


@contextmanager
def compute_reproducibly() -> Iterator[None]:
    """Keep a large pass in full precision, and its sums off atomics."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    with ExitStack() as stack:
        stack.enter_context(hold_tf32(False))
        # These libraries may narrow float32 operands, or convolve by Winograd's transform.
        stack.enter_context(_turn_off("cudnn_enabled"))
        stack.enter_context(_turn_off("mkldnn_enabled"))
        stack.enter_context(_turn_off("deterministic_fill_uninitialized_memory"))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*determinis")
        # The public function imports Inductor, which takes seconds.
        stack.callback(_internals._set_deterministic_algorithms, was_on, warn_only=only_warned)
        _internals._set_deterministic_algorithms(True, warn_only=True)
        yield


@contextmanager
def _turn_off(flag: str) -> Iterator[None]:
    before, change = getattr(_internals, f"_get_{flag}")(), getattr(_internals, f"_set_{flag}")
    change(False)
    try:
        yield
    finally:
        change(before)
