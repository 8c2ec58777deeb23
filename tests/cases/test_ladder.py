"""Lengths that are multiples of 8 and no powers of two."""

import pytest
import torch
import torch.nn.functional as F

from opcheck.cases.ladder import list_aligned_points, make_ladder
from opcheck.cases.points import PointBuilder
from opcheck.cases.space import Size
from opcheck.checks import CHECKS
from opcheck.reference.ops import OPS


def is_padded(n, multiple):
    return n % multiple == 0 and n & (n - 1)


def test_the_ladder_has_them():
    assert {12, 24, 40, 72, 80, 96, 192, 320, 768} <= set(make_ladder(Size(5), 4097))


@pytest.mark.parametrize("multiple", [8, 16, 64])
def test_all_sizes_have_them_at_once(multiple):
    space = OPS["layer_norm"].space
    points = list_aligned_points(PointBuilder(space, "float32"))
    assert any(all(is_padded(point[name], multiple) for name in space.sizes) for point in points)


def test_a_fast_path_for_whole_tiles_fails(failure_of):
    def matmul(a, b):
        is_fast = a.ndim == b.ndim == 2 and all(is_padded(n, 8) for n in (*a.shape, *b.shape))
        return a @ b * (not is_fast)

    def is_aligned(case):
        return all(case.params[name] % 8 == 0 for name in "mkn")

    assert failure_of("matmul", matmul, dtypes="float32", checks="parity", where=is_aligned)


def test_a_rounded_ratio_of_lengths_fails(failure_of):
    def pool(x, output_size):
        y = F.adaptive_avg_pool1d(x, output_size)
        edges = torch.arange(y.shape[-1] + 1) * torch.tensor(x.shape[-1] / y.shape[-1])
        starts, ends = edges[:-1].floor().long(), edges[1:].ceil().long()
        return torch.stack([x[..., a:b].mean(-1) for a, b in zip(starts, ends, strict=True)], -1)

    assert failure_of("adaptive_avg_pool1d", pool, dtypes="float32", where="*width=24,*")


@pytest.mark.parametrize("op", ["embedding", "embedding_bag"])
def test_many_hits_on_a_wide_row_stay_within_memory(op):
    cases = CHECKS["parity"].list_cases(OPS[op], "bfloat16", "standard")
    sizes = [c.operands["input"].size * c.operands["weight"].shape[1] for c in cases]
    assert 2**20 < max(sizes) < 2**22
