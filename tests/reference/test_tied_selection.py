"""Sorts, top-k and repeated scatters: every valid answer passes, and no other."""

from functools import partial
from itertools import permutations, product

import numpy as np
import pytest
import torch

import opcheck
from benchmarks.detection import caught_at
from benchmarks.kernels.faults import faults_in
from benchmarks.kernels.faults.batch1.splicing import joined
from benchmarks.kernels.sound import selection as sound
from benchmarks.witnesses import errors_of, proof
from opcheck.backends.torch.function import FunctionBackend
from opcheck.cases.views import refill
from opcheck.checks import parity
from opcheck.checks.trial import Trial
from opcheck.reference.ops import OPS
from tests.support.sampling import mark_long_except

FAULTS = faults_in("batch3.selection")
NAN = float("nan")


def make_judge(op, point, **values):
    """Return a function that says whether a kernel passes on these inputs, or else fails."""
    case = OPS[op].space.make_case(op, "float32", {"axis": "only", "rows": 1} | point)
    drawn = Trial(OPS[op], case, 0).evaluation.inputs
    given = {n: refill(drawn[n], np.array(x, drawn[n].base.dtype)) for n, x in values.items()}
    trial = Trial(OPS[op], case, 0, given=given)

    def passes(kernel):
        status = parity.run(trial, FunctionBackend(op, kernel, "cpu", None)).status
        assert status in ("pass", "fail")
        return status == "pass"

    return passes


def picking(indices, values_at=None, gradient_at=None):
    def kernel(input, *_, **__):
        values = input[list(values_at or indices)]
        return joined(values, input[list(gradient_at or indices)]), torch.tensor(indices)

    return kernel


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("row", [[1, 2, 1, 2], [0.0, NAN, -0.0, -1], [1, 1 + 2**-23, 1, 1]])
def test_of_all_triples_of_indices_just_those_of_a_top_3_pass(row, is_sorted):
    passes = make_judge("topk", {"length": 4, "k": 3, "sorted": is_sorted}, input=row)
    keys = np.nan_to_num(row, nan=9).tolist()
    for indices in product(range(4), repeat=3):
        taken = [keys[n] for n in indices]
        is_best = (taken if is_sorted else sorted(taken)[::-1]) == sorted(keys)[:0:-1]
        assert passes(picking(indices)) == (is_best and len(set(indices)) == 3), indices


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("stable", [False, True])
@pytest.mark.parametrize("row", [[2, 1, 2, 1], [NAN, 0.0, -0.0, NAN]])
def test_of_all_permutations_just_those_of_a_sort_pass(row, stable, descending):
    passes = make_judge(
        "sort", {"length": 4, "stable": stable, "descending": descending}, input=row
    )
    keys = np.nan_to_num(row, nan=9) * (-1 if descending else 1)
    for indices in permutations(range(4)):
        listed = [(keys[n], n * stable) for n in indices]
        assert passes(picking(indices)) == (listed == sorted(listed)), indices


@pytest.mark.parametrize("row", [[1, 3, 3, 2], [5, NAN, 7, NAN]])
def test_only_the_first_maximum_is_the_argmax(row):
    passes = make_judge("argmax", {"length": 4}, input=row)
    assert [n for n in range(-3, 6) if passes(lambda *_, n=n, **__: torch.tensor(n))] == [1]


def test_values_and_gradients_must_go_with_the_returned_indices():
    passes = make_judge("topk", {"length": 4, "k": 2, "sorted": False}, input=[1, 2, 1, 1])
    valid = [(1, 0), (0, 1), (1, 2), (3, 1)]
    for indices, other in product(valid, valid):
        assert passes(picking(indices, gradient_at=other)) == (other == indices)
        assert passes(picking(indices, values_at=other)) == (other.index(1) == indices.index(1))


def writing(winners, gradient_to):
    def kernel(input, dim, index, src, *_, **__):
        at = (torch.tensor([0, 2]),)
        return joined(*(input.index_put(at, src[list(x)]) for x in (winners, gradient_to)))

    return kernel


INDEX, WRITERS = [0, 2, 0, 2, 0], list(product([0, 2, 4], [1, 3]))
REPEATED = {"length": 5, "picks": 5, "repeats": "with_gradient"}


def test_any_writer_of_a_place_may_win_and_no_other():
    passes = make_judge("scatter", REPEATED, index=INDEX)
    assert [x for x in product(range(5), repeat=2) if passes(writing(x, x))] == WRITERS


@pytest.mark.parametrize("src", [[1, 2, 3, 4, 5], [1, 2, 1, 2, 5], [NAN, 2, NAN, 4, 5]])
def test_the_gradient_goes_to_a_writer_of_the_value_that_won(src):
    passes = make_judge("scatter", REPEATED, index=INDEX, src=src)
    keys = np.nan_to_num(src)
    for winners, others in product(WRITERS, WRITERS):
        is_alike = (keys[list(winners)] == keys[list(others)]).all()
        assert passes(writing(winners, others)) == is_alike, (winners, others)
    assert not passes(torch.scatter)  # it gives the gradient to each writer


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_a_blend_of_writers_fails(reduce):
    passes = make_judge("scatter", REPEATED | {"repeats": "some"}, index=INDEX)
    assert passes(torch.scatter)
    assert not passes(partial(torch.scatter_reduce, reduce=reduce, include_self=False))


@pytest.mark.parametrize(
    ("shares", "is_valid"),
    [
        *(([1, 0, 0], True), ([0, 1, 0], True), ([0.5, 0.5, 0], True), ([0.25, 0.75, 0], True)),
        *(([1, 1, 0], False), ([0, 0, 0], False), ([0.5, 0, 0.5], False), ([2, -1, 0], False)),
    ],
)
def test_equal_extremes_of_a_scatter_share_its_gradient(shares, is_valid):
    point = {"length": 1, "picks": 3, "reduce": "amax", "include_self": False}
    passes = make_judge("scatter_reduce", point, src=[3, 3, 2])

    def kernel(input, dim, index, src, *_, **__):
        return joined(src[:1], 0 * input + src @ src.new_tensor(shares))

    assert passes(kernel) == is_valid


@pytest.mark.parametrize("way", ["last", "random"])
@pytest.mark.parametrize(
    ("op", "words"),
    mark_long_except(
        2,
        [
            ("topk", "length=131073,rows=1,k=4,values=constant"),
            ("topk", "length=131073,rows=1,k=4,share=half,sorted=false,values=ties"),
            ("sort", "length=131073,rows=1,values=ties"),
            ("scatter", "length=19,picks=131073,rows=1,repeats=all,values=ties"),
            ("scatter", "length=19,picks=4097,rows=1,repeats=with_gradient,values=ties"),
            ("index_put", "length=19,picks=1025,width=5,repeats=with_gradient,broadcast=row"),
            ("scatter_reduce", "length=19,picks=4097,rows=1,reduce=amax,repeats=all,values=ties"),
        ],
    ),
)
def test_long_rows_of_equal_values_are_judged(op, words, way):
    kernel = partial(getattr(sound, op), sound.PREFERENCES[way])
    results = opcheck.check(op, kernel, dtypes="bfloat16", where=f"{op}:bfloat16:{words}")
    assert {(result.status, result.unjudged or None) for result in results} == {("pass", None)}


@pytest.mark.parametrize("name", mark_long_except(3, FAULTS))
def test_a_planted_fault_is_proven_and_caught_and_its_twin_is_not(name):
    assert proof(*(errors_of("batch3.selection", name, faulty) for faulty in (False, True)))[0]
    assert caught_at("quick", FAULTS[name]) or caught_at("standard", FAULTS[name])
