"""What `opcheck bench` times: small cases, each repeated along an axis to a size that counts."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from opcheck.core.case import OFF, Case
from opcheck.core.dtypes import HALF_DTYPES, numpy_dtype
from opcheck.core.files.timings import COPY
from opcheck.core.tiling import Tile, Tiling
from opcheck.reference.evaluation import Evaluation
from opcheck.reference.ops import OPS

_CHANNELS_LAST = dict.fromkeys(("@input", "@weight", "@upstream"), "channels_last")
_BY_SAMPLE = {"log_probs": Tile((1,))} | dict.fromkeys(
    ("targets", "input_lengths", "target_lengths"), Tile()
)
_BY_COLUMN = Tiling({"other": Tile((1,))}, output=Tile((1,)))


@dataclass(frozen=True)
class Workload:
    """One point of an op's space, to be repeated and timed.

    label: tells it from the op's other workloads.
    tiling: how to repeat it, if not along the op's batch axis.
    dense: the workload that does the same without sparse storage.
    traffic: if it is memory-bound, counts the bytes that one repeat must read and write.
    """

    op: str
    label: str
    point: Mapping[str, Any]
    tiling: Tiling | Callable[[Case], Tiling] | None = None
    dense: "Workload | None" = None
    traffic: Callable[[Evaluation, Tiling], int] | None = None

    def make_case(self, dtype: str) -> Case:
        space = OPS[self.op].space
        # As in mixed-precision training, and as cuDNN demands.
        wide = {"float32_parameters": dtype in HALF_DTYPES} if self.op == "batch_norm" else {}
        case = space.make_case(self.op, dtype, {**self.point, **wide})
        assert case is not None
        return case

    def make_tiling(self, case: Case, wanted: int) -> Tiling:
        """Repeat until the largest repeated operand has `wanted` bytes."""
        batching = OPS[self.op].space.batching
        tiling = self.tiling(case) if callable(self.tiling) else self.tiling
        tiling = tiling or (batching and batching[0])
        assert tiling
        largest = max(
            operand.size * numpy_dtype(operand.dtype or case.dtype).itemsize
            for name, operand in case.operands.items()
            if tiling.find_tile(name)
        )
        return replace(tiling, elements=(), counts=(math.ceil(wanted / largest),), is_large=True)

    def is_compared_with(self, other: "Workload") -> bool:
        return other is self.dense or (self.traffic is not None and other.op == COPY)


def _count_bytes(small: Evaluation, *tensors: str) -> int:
    return sum(math.prod(small.shape(t)) * numpy_dtype(small.dtype(t)).itemsize for t in tensors)


def count_one_pass(small: Evaluation, tiling: Tiling) -> int:
    """Count each repeated input and each output once."""
    return _count_bytes(small, *filter(tiling.find_tile, small.inputs), *small.outputs)


def _count_cache_write(small: Evaluation, tiling: Tiling) -> int:
    """Count the tokens, and the slots that they fill."""
    written = 2 * math.prod(small.shape("key")) * small.inputs["key_cache"].base.itemsize
    return _count_bytes(small, "key", "value", "slot_mapping") + written


def _count_decoding(small: Evaluation, tiling: Tiling) -> int:
    """Count the slots that hold keys and values, and leave out the spare ones."""
    slots = int(small.inputs["seq_lens"].view().sum())
    read = 2 * slots * small.inputs["key_cache"].view()[0, 0].nbytes
    return _count_bytes(small, "query", "block_tables", *small.outputs) + read


def _tile_caches(case: Case) -> Tiling:
    """Give each repeat its own pages, or all but the first would be read from the card's cache."""
    pages, page_size, *_ = case.operands["key_cache"].shape
    tensors = [name for name, operand in case.operands.items() if operand.shape]
    steps = {"block_tables": pages, "slot_mapping": pages * page_size}
    return Tiling({name: Tile(step=steps.get(name, 0)) for name in tensors})


def _make_both_caches(
    op: str, point: Mapping[str, Any], traffic: Callable[[Evaluation, Tiling], int]
) -> list[Workload]:
    return [
        Workload(op, label, {**point, **_HEADS, "cache": cache}, _tile_caches, traffic=traffic)
        for label, cache in (("plain cache", "same"), ("float8 cache", "e4m3"))
    ]


def _make_one_pass(op: str, label: str, **point: Any) -> Workload:
    return Workload(op, label, point, traffic=count_one_pass)


def _make_both_layouts(op: str, point: Mapping[str, Any]) -> list[Workload]:
    return [
        Workload(op, "channels first", point),
        Workload(op, "channels last", {**point, **_CHANNELS_LAST}),
    ]


def _make_ctc(classes: int, steps: int, labels: int) -> Workload:
    point = {"steps": steps, "batch": 2, "classes": classes, "labels": labels, "reduction": "none"}
    return Workload("ctc_loss", f"{classes} classes", point, Tiling(_BY_SAMPLE))


_ROWS = {"rows": 4, "cols": 4096}
_IMAGES = {"batch": 1, "inputs": 128, "outputs": 128, "height": 32, "width": 32, "padding": 1}
# Those of Llama 3 8B, whose queries have 4 heads for each.
_HEADS = {"kv_heads": 8, "dim": 128}
_SEQUENCE = {"batch": 1, "length": 1024, "lengths": "equal", "group": 4}
_WIDE = {"m": 2048, "k": 2048, "n": 4, "gradients": OFF}
_DENSE = Workload("matmul", "dense twin", _WIDE, _BY_COLUMN)

FLOAT_WORKLOADS = [
    *(Workload(op, "", _ROWS) for op in ("relu", "gelu", "tanh", "add", "mul")),
    *(Workload("softmax", f"rows of {n}", {"length": n, "rows": 4}) for n in (1024, 8192)),
    *(Workload("layer_norm", f"rows of {n}", {"rows": 4, "cols": n}) for n in (1024, 8192)),
    *_make_both_layouts(
        "batch_norm", {"batch": 2, "channels": 128, "width": 512, "mode": "untracked"}
    ),
    _make_ctc(classes=32, steps=256, labels=64),
    _make_ctc(classes=1024, steps=128, labels=32),
    Workload("matmul", "", {"m": 4, "k": 2048, "n": 2048}),
    *_make_both_layouts("conv2d", _IMAGES),
    Workload("lstm", "", {"steps": 8, "batch": 1, "features": 512, "hidden": 512}),
    _make_one_pass(COPY, "", **_ROWS),
    _make_one_pass("rotary_embedding", "", tokens=4, group=4, last_position=4099, **_HEADS),
    _make_one_pass("add_rms_norm", "", **_ROWS),
    _make_one_pass("silu_and_mul", "", **_ROWS),
    *_make_both_caches("kv_cache_write", {"tokens": 128}, _count_cache_write),
    *_make_both_caches("paged_attention", _SEQUENCE, _count_decoding),
    _make_one_pass("moe_topk", "2 of 64", tokens=64, experts=64, topk=2),
    _make_one_pass("moe_topk", "8 of 256", tokens=64, experts=256, topk=8, renormalize=True),
    _DENSE,
    *(
        Workload("sparse_dot", f"density {share}", _WIDE | {"density": share}, _BY_COLUMN, _DENSE)
        for share in (0.5, 0.1, 0.01, 0.001)
    ),
]
