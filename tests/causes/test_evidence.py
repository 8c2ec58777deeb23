"""A mechanism is named only where the stored evidence shows it. Each has a near miss."""

from dataclasses import replace

import pytest

from opcheck.causes import Kind, group_by_cause
from opcheck.core.clues import Form, Inputs, Pattern, Reruns, Role
from opcheck.core.result import Result
from tests.support.results import result

USUAL = {"cols": "19", "eps": "0.5"}
EPS, LONG, HARD = {"eps=2": Role.OPTION}, {"cols=4097": Role.SIZE}, {"values=odd": Role.VALUES}
PADDED = {"form=padded": Role.SHAPE}


def failure(needs=(), dtype="float64", passes=(), check="parity", used=1e30, clues=(), **errors):
    """A failure whose plainest case has these needs and errors, and passes in these dtypes."""
    least, pattern = ",".join(needs), Pattern(**{"share": 1, "error": 0.5, "size": 1} | errors)
    failed = {f"{other}:{least}": False for other in passes}
    reruns = Reruns(USUAL, ("cols",), least, dict(needs), failed, pattern=pattern)
    reruns = replace(reruns, **{"tensors": ("output",)} | dict(clues))
    made = Result.from_json(result("fail", case=least, dtype=dtype, check=check, budget_used=used))
    return replace(made, reruns=reruns, findings=(replace(made.findings[0], pattern=pattern),))


def lead(*failing):
    return group_by_cause(failing, failing)[0]


def kind_of(*failing):
    return (cause := lead(*failing).cause) and cause.kind


def inputs(*kinds):
    return {"inputs": kinds}


COPIED = {"copied": "upstream", "tensors": ("grad.input",)}
LONG_ROWS = {"needs": LONG, "dtype": "bfloat16", "form": Form.ROW_FACTORS, "above": 1}
ACTS_AS = {"needs": EPS | LONG, "dtype": "float32", "clues": {"acts_as": "eps=0.5"}}
EVIDENCE = {
    "an option": ({"needs": EPS}, Kind.OPTION),
    "an option that only changes shapes": ({"needs": PADDED}, None),
    "an option that brings large values": ({"needs": EPS, "clues": inputs(Inputs.LARGE)}, None),
    "an option and few wrong elements": ({"needs": EPS, "share": 0.001}, None),
    "an option and small 16-bit errors": ({"needs": EPS, "dtype": "float16", "error": 0.01}, None),
    "an option and a wrong end": ({"needs": EPS, "tail": (32, 50)}, Kind.SIZE),
    "another option's answer": (ACTS_AS, Kind.OPTION),
    "that answer in one dtype alone": (ACTS_AS | {"passes": ["float64"]}, Kind.STALE),
    "copies of either size": ({"needs": EPS, "clues": COPIED, "above": 0.5}, Kind.ACCUMULATION),
    "copies that are all too large": ({"needs": EPS, "clues": COPIED, "above": 1}, Kind.OPTION),
    "most elements wrong": ({}, Kind.FORMULA),
    "most elements right": ({"share": 0.3}, None),
    "an end that no tile has": ({"tail": (7, 19)}, None),
    "an end that a tile has": ({"tail": (16, 19)}, Kind.SIZE),
    "infinity on the usual call": ({"form": Form.INFINITY}, Kind.FORMULA),
    "infinity on hard values": ({"needs": HARD, "form": Form.INFINITY}, Kind.OVERFLOW),
    "errors in float32's last bit": ({"error": 1e-9, "above": 1}, Kind.PRECISION),
    "subnormals for zeros": ({"size": 0, "error": 1e-310}, Kind.STALE),
    "numbers for zeros in float64 alone": ({"size": 0, "passes": ["float32"]}, Kind.STALE),
    "numbers for zeros": ({"size": 0}, None),
    "long rows that more bits mend": (LONG_ROWS | {"passes": ["float16"]}, Kind.PRECISION),
    "long rows in one dtype": (LONG_ROWS, None),
    "NaN from NaN": (
        {"needs": HARD, "form": Form.NAN, "clues": inputs(Inputs.NONFINITE)},
        Kind.NONFINITE,
    ),
    "NaN from padding": (
        {"needs": PADDED, "form": Form.NAN, "clues": inputs(Inputs.NONFINITE)},
        None,
    ),
    "numbers from NaN": ({"needs": HARD, "clues": inputs(Inputs.NONFINITE)}, None),
    "values that move on hard inputs": ({"needs": HARD, "form": Form.MOVED}, Kind.TIES),
    "zeros at zeros": (
        {"needs": HARD, "form": Form.ZEROS, "clues": inputs(Inputs.ZEROS)},
        Kind.TIES,
    ),
    "large integers": (
        {"needs": HARD, "dtype": "int64", "form": Form.FACTOR, "clues": inputs(Inputs.LARGE)},
        None,
    ),
}


@pytest.mark.parametrize(("evidence", "kind"), EVIDENCE.values(), ids=EVIDENCE)
def test_one_failure_gets_only_the_cause_that_it_shows(evidence, kind):
    assert kind_of(failure(**evidence)) is kind


def test_a_gradient_that_is_zero_throughout_is_no_loss_of_precision():
    small = failure(dtype="bfloat16", passes=["float32"], error=0.01)
    assert kind_of(small) is Kind.PRECISION
    zeros = replace(small.findings[0], tensor="grad.grid", only_zeros=True)
    group = lead(replace(small, findings=(*small.findings, zeros)))
    assert (group.cause, group.headline) == (None, "only zeros in grad.grid")


@pytest.mark.parametrize(
    ("factors", "kind"), [((1.002, 0.997), Kind.PRECISION), ((1.002, 1.003), Kind.FACTOR)]
)
def test_a_rounded_scale_errs_to_both_sides(factors, kind):
    assert kind_of(*(failure(form=Form.FACTOR, value=x, error=0.002) for x in factors)) is kind


def test_a_wrong_first_derivative_refutes_that_only_the_second_is_wrong():
    second = failure({"gradients=second": Role.MODE}, check="second")
    assert kind_of(second) is Kind.DERIVATIVE
    assert kind_of(second, second, failure(LONG)) is Kind.SIZE


def test_a_mechanism_outweighs_an_option_and_more_doubts_outweigh_both():
    assert kind_of(failure(EPS), failure(EPS), failure(LONG)) is Kind.SIZE
    assert kind_of(failure(PADDED), failure(PADDED), failure(LONG)) is None


@pytest.mark.parametrize(
    ("check", "kind"), [("second", Kind.DERIVATIVE), ("parity", Kind.INTERFACE)]
)
def test_a_missing_gradient_is_told_by_its_order(check, kind):
    assert kind_of(Result.from_json(result("fail", check=check, symptom="missing"))) is kind
