"""Causes from stored results alone: those of this version, older ones, and ones made by hand."""

import lzma
from pathlib import Path

import pytest

from opcheck.causes import Kind, format_failures, group_by_cause
from opcheck.core.files.results import decode_results
from opcheck.core.result import Result
from tests.support.results import result

SAVED = Path(__file__).parents[1] / "saved"
OLD_HINT = (
    "behaves like a float16 accumulator; if that is meant, declare "
    "precision=opcheck.Precision(accumulator='float16')"
)
ALL_WRONG = {"shape": [4], "map": ["3333"], "histogram": [*[0] * 9, 4, *[0] * 5]}
ONE_WRONG = {"shape": [64], "map": ["0003"], "histogram": [63, *[0] * 8, 1, *[0] * 5]}


def group(*lines):
    results = [Result.from_json(line) for line in lines]
    return group_by_cause([each for each in results if each.findings], results)


def cases(failing, passing, **fields):
    wrong = [result("fail", case=case, **fields) for case in failing]
    return [*wrong, *(result(case=case, judged=["output"]) for case in passing)]


def lengths(*each, words=""):
    return [f"rows=5,cols={n}{words}" for n in each]


def test_a_saved_run_gives_each_op_its_cause():
    text = lzma.decompress((SAVED / "causes2.jsonl.xz").read_bytes()).decode()
    results = decode_results(text.partition("\n")[2])
    groups = group_by_cause([each for each in results if each.fails()], results)
    leading = {each.op: each.cause.kind for each in reversed(groups)}
    assert leading == {"softmax": Kind.OVERFLOW, "sum": Kind.SIZE, "matmul": Kind.PRECISION}


@pytest.mark.parametrize(
    ("failing", "passing", "kind", "shared"),
    [
        (
            lengths(19, 33, 96, 100, 257, 1000, 4097),
            lengths(64, 128, 192, 256, 512, 1024, 4096),
            Kind.SIZE,
            "every failing case has cols % 64 != 0, and every such case fails",
        ),
        (
            lengths(1025, 2048, 3001, 4096, 4097),
            lengths(1, 19, 33, 64, 255, 1000, 1024),
            Kind.SIZE,
            "every failing case has cols >= 1025, and every such case fails",
        ),
        (
            lengths(19, 20, 64, 100, words=",eps=0.25"),
            [*lengths(*range(17, 80, 4)), *lengths(1, words=",eps=0.25")],
            Kind.OPTION,
            "every failing case has eps=0.25, and 4 of the 5 such cases fail",
        ),
        (
            lengths(19, 20, 64, 100, words=",input@stepped"),
            lengths(*range(17, 80, 4)),
            Kind.STRIDES,
            "every failing case has input@stepped, and every such case fails",
        ),
        (
            [*lengths(19, 64, words=",values=large"), *lengths(20, 100, words=",values=offset")],
            lengths(*range(17, 80, 4)),
            Kind.OVERFLOW,
            "every failing case has values=large or offset, and every such case fails",
        ),
    ],
)
def test_results_without_evidence_get_the_cause_that_their_ids_show(failing, passing, kind, shared):
    [found] = group(*cases(failing, passing))
    assert (found.cause.kind, found.shared) == (kind, shared)


def test_what_one_case_has_by_chance_is_not_named():
    [found] = group(*cases(lengths(33, words=",eps=0.25"), lengths(*range(2, 12))))
    assert (found.cause, found.shared, found.headline) == (None, "", "wrong output")


@pytest.mark.parametrize(
    ("picture", "unfit", "is_offered"),
    [(ALL_WRONG, 0, True), (ONE_WRONG, 0, False), (ALL_WRONG, 3, False)],
)
def test_an_old_hint_stands_only_if_all_cases_bear_it_out(picture, unfit, is_offered):
    hinted = cases(lengths(19, 64, 100, 256), [], note=OLD_HINT, picture=picture)
    others = cases(lengths(*range(2, 2 + unfit)), [], note="no lower precision explains this")
    [found] = group(*hinted, *others)
    assert bool(found.cause and "accumulator='float16'" in found.cause.advice) == is_offered


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"note": "it is wrong on a side stream"}, Kind.STREAM),
        ({"note": "it reads or returns memory that it allocated and never wrote"}, Kind.STALE),
        ({"note": "it reads outside its inputs, where the guard bands hold poison"}, Kind.BOUNDS),
        (
            {"note": "it is wrong after a call with other data: a cache or plan is stale"},
            Kind.STALE,
        ),
        ({"symptom": "out-of-bounds"}, Kind.BOUNDS),
        ({"symptom": "overwritten"}, Kind.OVERWRITE),
        ({"symptom": "varies"}, Kind.RACE),
        ({"symptom": "randomness"}, Kind.RANDOMNESS),
        ({"symptom": "exception"}, Kind.INTERFACE),
    ],
)
def test_a_check_that_has_shown_a_cause_is_believed(fields, kind):
    [found] = group(result("fail", check="memory", **fields))
    assert found.cause.kind is kind


def test_the_text_has_one_case_for_each_error_and_takes_the_ops_in_turn():
    texts = ["ValueError: 3 rows", "ValueError: 70 rows", "KeyError: 'eps'"]
    lines = [
        result("fail", op, f"rows={n}", symptom="exception", text=text)
        for op in ("neg", "abs")
        for n, text in enumerate(texts)
    ]
    results = [Result.from_json(line) for line in lines]
    heads = [part.splitlines()[0] for part in format_failures(results, results, 3).split("\n\n")]
    assert heads == [
        "neg: it raises ValueError: 3 rows (2 cases)",
        "abs: it raises ValueError: 3 rows (2 cases)",
        "neg: it raises KeyError: 'eps' (1 case)",
        "... and 1 more",
    ]
