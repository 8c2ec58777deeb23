"""Follows quantised values through a reference, whatever dtype holds them.

Their noise is a flipped code, which a later branch must not amplify again. A product needs to know
that its operands were float8, and the judge that an integer holds several codes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opcheck.core.low_bit import E2M1
from opcheck.core.quantising import NIBBLES
from opcheck.reference.frontends.aten.operation import Context, Operation, list_tensors
from opcheck.reference.frontends.aten.shadow_storage import ShadowStorage
from opcheck.reference.quantising import Coding

_LOOKUPS = ("index", "index_select", "gather", "take", "embedding")
_MAX_TABLE = 256
_ARITHMETIC = ("mul", "div", "add", "sub")
_SHIFTS_UP = ("__lshift__", "bitwise_left_shift")
_SHIFTS_DOWN = ("__rshift__", "bitwise_right_shift")
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def is_narrow(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def find_coding(shadows: ShadowStorage, x: Tensor) -> Coding | None:
    """Return how a tensor holds quantised values, if it does."""
    if is_narrow(x.dtype):
        return Coding(is_float8=x.dtype in _FLOAT8)
    shadow = shadows.find(x)
    return shadow.coding if shadow else None


def holds_codes(shadows: ShadowStorage, x: Tensor) -> bool:
    coding = find_coding(shadows, x)
    return coding is not None and not coding.is_scaled


def read_to_round(context: Context, x: Tensor) -> Tensor:
    """Return the samples that a quantising step sees. Exact values and codes stay as they are."""
    rows = context.shadows.read(x)
    is_plain = len(rows) == 1 or holds_codes(context.shadows, x)
    return rows if is_plain else context.shadows.read_perturbed(x, context.rounding)


def find_packing(shadows: ShadowStorage, x: Tensor) -> str | None:
    """Return the format in which the judge is to read the nibbles of a packed result."""
    coding = find_coding(shadows, x)
    if not (coding and coding.is_packed and x.itemsize <= 4) or x.is_floating_point():
        return None
    return E2M1 if coding.is_float4 else NIBBLES


def follow_codes(call: Operation, returned: Any, only_moves: bool) -> None:
    """Note the coding of a call's results. only_moves: it moves, picks or casts values."""
    codings = [find_coding(call.shadows, x) for x in call.tensors]
    for y in list_tensors(returned):
        shadow = call.shadows.find(y)
        if shadow is None or any(shadow is own for own in call.operand_shadows):
            continue
        shadow.made_by = call.name
        if shadow.coding or y.dtype is torch.bool:
            continue
        if not y.is_floating_point():
            shadow.coding = _derive_for_integers(call, y, codings)
        elif only_moves:
            shadow.coding = _derive_for_move(call, codings)
        elif call.name in _ARITHMETIC:
            shadow.coding = _derive_for_arithmetic(call, y, codings, shadow.grid is not None)


def pass_on_coding(shadows: ShadowStorage, source: Tensor, target: Tensor) -> None:
    """Give a tensor the coding of what was written over it. Integers may be packed in parts."""
    shadow, coding = shadows[target.untyped_storage()], find_coding(shadows, source)
    if target.nbytes == target.untyped_storage().nbytes():
        shadow.coding, shadow.made_by = coding, getattr(shadows.find(source), "made_by", "")
    elif coding and not target.is_floating_point():
        shadow.coding = coding


def _derive_for_integers(
    call: Operation, y: Tensor, codings: Sequence[Coding | None]
) -> Coding | None:
    found = [c for c in codings if c and not c.is_scaled]
    if _packs(call, y, bool(found)):
        return Coding(is_packed=True)
    if not found:
        return None
    return Coding(is_packed=any(c.is_packed for c in found) and not _unpacks(call))


def _packs(call: Operation, y: Tensor, has_codes: bool) -> bool:
    """True for a step that moves codes up by whole nibbles."""
    if call.name not in (*_SHIFTS_UP, "mul"):
        return False
    by = call.args[1]
    if call.name == "mul":
        is_sixteen = any(not isinstance(x, Tensor) and x == 16 for x in call.args)
        return is_sixteen and (has_codes or y.itemsize == 1)
    bits = call.shadows.read(by)[0] if isinstance(by, Tensor) else torch.tensor(by, device="cpu")
    return bool((bits % 4 == 0).all() and bits.any())


def _unpacks(call: Operation) -> bool:
    is_mask = call.name == "bitwise_and" and isinstance(call.args[1], int) and call.args[1] == 15
    return is_mask or call.name in _SHIFTS_DOWN


def _derive_for_move(call: Operation, codings: Sequence[Coding | None]) -> Coding | None:
    first = call.tensors[0] if call.tensors else None
    if call.name == "_to_copy" and first is not None and not first.is_floating_point():
        return None if first.dtype is torch.bool else codings[0] or Coding()
    if call.name in _LOOKUPS and first is not None and _is_table(call, first):
        return Coding()
    pairs = list(zip(call.tensors, codings, strict=True))
    data = [c for x, c in pairs if x.is_floating_point() and not _is_number(call, x, c)]
    return _merge([c for c in data if c]) if data and all(data) else None


def _derive_for_arithmetic(
    call: Operation, y: Tensor, codings: Sequence[Coding | None], is_rounded: bool
) -> Coding | None:
    """Follow codes through a scale or a zero point."""
    each = [
        (x, c or (None if x.is_floating_point() or x.dtype is torch.bool else Coding()))
        for x, c in zip(call.tensors, codings, strict=True)
    ]
    whole = [c for x, c in each if x.numel() == y.numel()]
    if not any(whole) or (call.name in ("add", "sub") and not all(whole)):
        return None
    merged = _merge([c for c in whole if c])
    is_scaled = merged.is_scaled or is_rounded
    return Coding(merged.is_float8, is_scaled, merged.is_packed or _packs(call, y, not is_scaled))


def _merge(codings: Sequence[Coding]) -> Coding:
    return Coding(*map(any, zip(*codings, strict=True)))


def _is_exact(call: Operation, x: Tensor) -> bool:
    shadow = call.shadows.find(x)
    return shadow is None or len(shadow.memory) == 1


def _is_table(call: Operation, x: Tensor) -> bool:
    return x.ndim == 1 and len(x) <= _MAX_TABLE and _is_exact(call, x)


def _is_number(call: Operation, x: Tensor, coding: Coding | None) -> bool:
    return coding is None and x.numel() == 1 and _is_exact(call, x)
