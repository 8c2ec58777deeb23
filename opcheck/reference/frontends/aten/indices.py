"""Checks indices before a large call. A GPU's own check would lose the device for good."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def _require_within(index: Tensor, length: int, may_wrap: bool = False) -> None:
    if not index.numel():
        return
    least, most = map(int, torch.aminmax(index))
    if least < -length * may_wrap or most >= length:
        wrong = most if most >= length else least
        raise IndexError(f"index {wrong} is out of bounds for a length of {length}")


def _check_along(x: Tensor, dim: int, index: Tensor, *_: object, **__: object) -> None:
    _require_within(index, x.shape[dim] if x.ndim else 1)


def _check_fill(x: Tensor, dim: int, index: Tensor, *_: object, **__: object) -> None:
    _require_within(index, x.shape[dim] if x.ndim else 1, may_wrap=True)


def _check_flat(x: Tensor, index: Tensor, *_: object, **__: object) -> None:
    _require_within(index, x.numel(), may_wrap=True)


def _check_rows(weight: Tensor, index: Tensor, *_: object, **__: object) -> None:
    _require_within(index, len(weight))


def _check_each_axis(x: Tensor, indices: Sequence[Tensor | None], *_: object, **__: object) -> None:
    axis = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            _require_within(index, x.shape[axis], may_wrap=True)
        axis += index.ndim if index is not None and is_mask else 1


def _check_labels(x: Tensor, target: Tensor, _: object, __: object, ignore_index: int) -> None:
    _require_within(target.masked_fill(target == ignore_index, 0), x.shape[min(x.ndim - 1, 1)])


_ALONG = "gather scatter scatter_add scatter_reduce index_select index_add index_copy index_reduce"
_BY_AXIS = "index index_put _index_put_impl _unsafe_index _unsafe_index_put"
# By an operation's name, a function of its arguments that raises IndexError as the CPU would.
INDEX_CHECKS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(_ALONG.split(), _check_along),
    **dict.fromkeys(_BY_AXIS.split(), _check_each_axis),
    **dict.fromkeys(("take", "put"), _check_flat),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _check_labels),
    "index_fill": _check_fill,
    "embedding": _check_rows,
}
