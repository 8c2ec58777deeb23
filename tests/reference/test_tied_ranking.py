"""The primitives that rank computed scores accept each valid choice, and no other."""

import numpy as np
import pytest
import torch

import opcheck
from opcheck.cases.space import Size, space
from opcheck.core.operand import Operand
from opcheck.reference.definition import OPS, op
from opcheck.reference.primitives.choices import where
from opcheck.reference.primitives.ranking import count_negative, rank, take_ranked
from opcheck.reference.primitives.softmax import softmax
from opcheck.reference.ties.order import order_rows, search_rows
from tests.support.ties import order

K = 3


@space(rows=Size(5, least=1, most=9), cols=Size(8, least=6, most=17), values=("ties", "near"))
def cases(p):
    return {"x": Operand((p.rows, p.cols))}


@pytest.fixture
def check():
    def run(maths, kernel, **details):
        op("selection", cases, name="ranked", **details)(maths)
        options = {"checks": "parity", "level": "quick", "dtypes": ["float32", "bfloat16"]}
        return opcheck.check("ranked", kernel, **options)

    yield run
    del OPS["ranked"]


def route(x):
    scores = softmax(x, -1)
    ids = rank(scores, K, any_order=True)
    return take_ranked(scores, ids), ids


ROUTING = {"outputs": ("weights", "ids"), "result_dtype": lambda case: (case.dtype, "int64")}


@pytest.mark.parametrize("way", ["first", "last", "any"])
def test_a_top_k_of_rounded_scores_may_break_near_ties_either_way(check, way):
    def kernel(x):
        scores = x.softmax(-1)
        ids = order(scores, way)[:, :K].flip(1)
        return scores.gather(1, ids), ids

    assert check(route, kernel, **ROUTING)


@pytest.mark.parametrize("places", [[0, 1, 1], [1, 2, 3]], ids=["repeat", "winner_left_out"])
def test_an_invalid_top_k_of_rounded_scores_fails(check, places):
    def kernel(x):
        ids = order(x, "first")[:, places]
        return x.softmax(-1).gather(1, ids), ids

    with pytest.raises(opcheck.CheckFailed, match="ids"):
        check(route, kernel, **ROUTING)


@pytest.mark.long
def test_indices_that_are_not_returned_are_searched_for(check):
    def maths(x):
        return take_ranked(softmax(x, -1), rank(softmax(x, -1), K, any_order=True)).sum(-1)

    def kernel(places):
        return lambda x: x.softmax(-1).gather(1, order(x.softmax(-1), "any")[:, places]).sum(-1)

    assert check(maths, kernel([0, 1, 2]))
    with pytest.raises(opcheck.CheckFailed, match=r"grad\.x"):
        check(maths, kernel([0, 1, 3]))


def test_a_cut_of_a_running_sum_is_read_from_the_answer(check):
    def maths(x):
        shares = OPS["cumsum"].maths(softmax(x, -1), -1)
        kept = count_negative(shares - 0.5, lambda answer: (answer["output"] != 99).sum(-1))
        return where(np.arange(x.shape[1]) < kept.exact[:, None], x, 99.0)

    def kernel(limit):
        return lambda x: torch.where(x.softmax(-1).cumsum(-1) < limit, x, 99)

    assert check(maths, kernel(0.5))
    with pytest.raises(opcheck.CheckFailed, match="output"):
        check(maths, kernel(0.55))


@pytest.mark.parametrize("side", ["left", "right"])
def test_rows_are_searched_as_numpy_searches_one(side):
    ascending, wanted = (np.sort(np.random.default_rng(n).integers(9, size=(7, n))) for n in (6, 9))
    expected = [np.searchsorted(*pair, side) for pair in zip(ascending, wanted, strict=True)]
    np.testing.assert_array_equal(search_rows(ascending, wanted, side), expected)


@pytest.mark.parametrize("descending", [False, True])
def test_the_order_is_that_of_a_stable_sort(descending):
    specials = [np.nan, np.inf, -np.inf, 0.0, -0.0, 5e-324, 1.7e308]
    x = np.random.default_rng(0).choice(specials, (4, 30))
    wanted = torch.from_numpy(x).argsort(dim=-1, descending=descending, stable=True)
    np.testing.assert_array_equal(order_rows(x, descending), wanted)
