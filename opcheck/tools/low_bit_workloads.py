"""What `opcheck bench` times of scaled quantisation and scaled products."""

from opcheck.core.case import Case
from opcheck.core.scaling import SCHEMES
from opcheck.core.tiling import Tile, Tiling
from opcheck.reference.evaluation import Evaluation
from opcheck.tools.workloads import Workload, count_one_pass

_SCALES = {"row": "by row", "group": "by 128", "block": "by 128 x 128"}
_PRODUCT = {"m": 4, "k": 4096, "n": 1024}


def _count_two_passes(small: Evaluation, tiling: Tiling) -> int:
    """Count the input twice: no code can be written before all of it has been read."""
    return count_one_pass(small, tiling) + small.inputs["input"].base.nbytes


def _make_quantising(label: str, reads_twice: bool = False, **point: object) -> Workload:
    point |= {"rows": 128 if point.get("scales") == "block" else 4, "cols": 4096}
    traffic = _count_two_passes if reads_twice else count_one_pass
    return Workload("quantize_scaled", label + ", read twice" * reads_twice, point, traffic=traffic)


def _tile_rows(case: Case) -> Tiling:
    return Tiling({name: Tile() for name in ("a", "scale_a") if case.operands[name].shape})


LOW_BIT_WORKLOADS = [
    _make_quantising("float8_e4m3fn, static", static=True),
    _make_quantising("float8_e4m3fn", reads_twice=True),
    *(_make_quantising(f"float8_e4m3fn {by}", scales=name) for name, by in _SCALES.items()),
    *(
        _make_quantising(f"{name} {_SCALES[scales]}", format=name, scales=scales)
        for name, scales in (("float8_e5m2", "row"), ("int8", "row"), ("int4", "group"))
    ),
    *(
        _make_quantising(name, name == "nvfp4", format=name)
        for name, scheme in SCHEMES.items()
        if scheme.block
    ),
    _make_quantising("nvfp4, static", format="nvfp4", static=True),
    *(
        Workload("scaled_mm", f"float8 {by}".strip(), _PRODUCT | {"scales": name}, _tile_rows)
        for name, by in {"tensor": "", **_SCALES}.items()
    ),
    Workload(
        "scaled_mm", "int8 by row", _PRODUCT | {"operands": "int8", "scales": "row"}, _tile_rows
    ),
]
