"""The cases are what they claim to be."""

import re
import shlex
from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opcheck.cases.cover import build_cover
from opcheck.cases.data import make_inputs
from opcheck.cases.generate import generate_parity_cases
from opcheck.cases.ladder import make_ladder
from opcheck.cases.space import Option, Size
from opcheck.cases.views import SWAPPED, VIEWS, lay_out, layout_applies
from opcheck.checks import CHECKS
from opcheck.checks.trial import Trial
from opcheck.core.case import FILLED, REPEATING, substitute
from opcheck.core.dtypes import round_to, to_float64
from opcheck.core.errors import UsageError
from opcheck.core.precision import Precision
from opcheck.reference.evaluation import Evaluation
from opcheck.reference.ops import OPS
from opcheck.runner.ids import parse_id
from tests.support.sampling import mark_long_except

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
ONE_OP_PER_SPACE = list({op.space: name for name, op in OPS.items()}.values())


@seeded
@given(st.lists(st.integers(0, 4), max_size=5).map(tuple), st.sampled_from([*VIEWS, FILLED]))
def test_a_view_holds_its_values_among_poison(shape, layout):
    values = np.random.default_rng(0).standard_normal(shape)
    buffer = lay_out(np.asarray(values), layout)
    view = buffer.view()
    assert view.shape == shape
    assert np.isfinite(buffer.base).sum() == np.unique(view).size
    if layout not in REPEATING:
        np.testing.assert_array_equal(view, values)
    assert layout_applies(layout, shape) == (
        view.size > 0 and (buffer.offset > 0 or not view.flags.c_contiguous)
    )


def test_a_cover_holds_every_pair_that_can_take_effect():
    factors = {"a": range(3), "b": range(4), "c": range(2), "d": range(3)}

    def effective(row):
        if (row["a"], row["b"]) == (2, 3):
            return None
        return {name: value for name, value in row.items() if name != "d" or row["c"]}

    def pairs(rows):
        return {pair for row in filter(None, rows) for pair in combinations(sorted(row.items()), 2)}

    everything = [
        effective(dict(zip(factors, row, strict=True))) for row in product(*factors.values())
    ]
    rows = build_cover(factors, effective, "key", lambda a, b: True)
    assert pairs(rows) == pairs(everything)
    assert len(rows) < 25


def test_a_ladder_has_its_rungs():
    assert {0, 1, 13, 255, 256, 257, 3001, 4097} <= set(make_ladder(Size(5), 4097))
    assert min(make_ladder(Size(5, least=2), 64)) == 2


@pytest.mark.parametrize("op", mark_long_except(12, ONE_OP_PER_SPACE))
def test_ids_are_shell_safe_and_lead_back_to_their_case(op):
    every = [
        (n, case)
        for n, check in CHECKS.items()
        for case in check.list_cases(OPS[op], "float16", "full")
    ]
    setting = (("A", ":4096:8,+B=$x %41"), ("B", ""))
    every = [(n, replace(case, setting=setting) if n == "toggles" else case) for n, case in every]
    for check, case in every:
        result_id = f"torch-cpu/native:{check}:{case.id}"
        assert shlex.quote(result_id) == result_id
        parsed = parse_id(result_id).case
        assert parsed.variation == case.variation
        assert (parsed.id, parsed.params, parsed.layouts) == (case.id, case.params, case.layouts)


@pytest.mark.parametrize("op", ONE_OP_PER_SPACE)
def test_each_level_holds_the_one_below_and_every_declared_value(op, op_cases):
    quick, standard, full = (
        op_cases(op, "float16", level) for level in ("quick", "standard", "full")
    )
    assert {c.id for c in quick} < {c.id for c in standard} < {c.id for c in full}
    every_dtype = [case for dtype in OPS[op].spec.dtypes for case in op_cases(op, dtype)] + standard
    space = OPS[op].space
    for name, option in space.options.items():
        assert {case.params[name] for case in every_dtype} == {*option.crossed, *option.apart}
    for name, size in space.sizes.items():
        assert {size.least, size.most} <= {case.params[name] for case in standard}
    assert {case.values for case in every_dtype + full} == {"normal", *space.values}
    assert (
        max(operand.size for case in standard for operand in case.operands.values()) >= space.bulk
    )


@pytest.mark.parametrize("op", ["add", "conv2d", "batch_norm", "lstm", "ctc_loss"])
def test_a_layout_in_an_id_is_really_there(op, op_cases):
    seen = set()
    for case in op_cases(op, "bfloat16", "standard"):
        buffers = make_inputs(case, 0) if case.layouts else {}
        for name, layout in case.layouts.items():
            own = [b for key, b in buffers.items() if key.partition(".")[0] == name]
            assert name == "upstream" or any(
                b.offset or not b.view().flags.c_contiguous for b in own
            )
            seen.add(layout)
    assert seen == {*VIEWS, SWAPPED, FILLED}


# These change no exact value: they show in dtypes, budgets, storage, masks, ties or invalid calls.
BESIDE_VALUES = {"sparse", "axes", "dropout_p", "error_if_nonfinite", "sorted", "stable"}
BESIDE_VALUES |= {"out_dtype", "use_fast_accum"}


@pytest.mark.parametrize("op", OPS)
def test_each_optional_argument_changes_the_reference_somewhere(op, op_cases):
    parameters = OPS[op].spec.signature.parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    idle = defaults.keys() - BESIDE_VALUES
    for case in op_cases(op, "float16", "standard") if idle else ():
        for name in idle & case.arguments.keys():
            without = replace(case, arguments=case.arguments | {name: defaults[name]})
            if case.arguments[name] != defaults[name] and answers(op, case) != answers(op, without):
                idle.remove(name)
    assert not idle


@pytest.mark.parametrize("op", ONE_OP_PER_SPACE)
def test_each_option_value_makes_another_call(op, op_cases):
    for name, option in OPS[op].space.options.items():
        for value in option.crossed[1:] + option.apart:
            pairs = (
                (case, OPS[op].space.make_case(op, dtype, {**case.params, name: option.usual}))
                for dtype in ("float16", *OPS[op].spec.dtypes)
                for case in op_cases(op, dtype, "standard")
                if case.params[name] == value
            )
            assert any(usual is None or made(case) != made(usual) for case, usual in pairs), (
                name,
                value,
            )


def made(case):
    """The arguments and their data, with the same random numbers for every case."""
    buffers = make_inputs(replace(case, changed=(), layouts={}, values="normal"), 0)
    data = {n: (b.shape, b.base.tobytes(), b.on_host, b.shard) for n, b in buffers.items()}
    return repr(substitute(case.arguments, data))


def answers(op, case):
    evaluation = Evaluation(OPS[op], case, 0)
    try:
        names = [*evaluation.outputs, *(n for n, b in evaluation.inputs.items() if b.is_state)]
        # Only these leave the outputs alone, and they bring no operand that would shift the data.
        names += ["grad.weight"] if OPS[op].spec.family == "lookup" else []
        return [(evaluation.shape(name), evaluation.exact(name).tobytes()) for name in names]
    except (ValueError, IndexError, AssertionError, TypeError):
        return "the tensors no longer fit"


@pytest.mark.parametrize("op", mark_long_except(16, OPS))
def test_no_case_passes_zeros_or_an_untouched_tensor_unless_that_is_the_answer(op, op_cases):
    refused = 0
    for case in op_cases(op, "bfloat16") + CHECKS["modes"].list_cases(OPS[op], "bfloat16", "quick"):
        trial = Trial(OPS[op], case, 0)
        reference = trial.evaluation
        names = [*reference.outputs, *(n for n, b in reference.inputs.items() if b.is_state)]
        names += [f"grad.{name}" for name in case.grad_operands if reference.call.upstream]
        for name in names[:3] + names[-1:]:
            exact, dtype = reference.exact(name), reference.dtype(name)
            # A float64 residue of terms that cancel is as good as zero.
            sure = np.isfinite(exact) & (np.abs(exact) < 1e15)
            if name == "grad.input" and case.params.get("bounds") == "from_zero":
                sure &= reference.inputs["input"].view() != 0  # at clamp's kink, zero is right too
            for idle in (np.zeros(exact.shape), reference.initial_value(name)):
                if (
                    idle is None
                    or np.abs(to_float64(round_to(exact[sure], dtype)) - idle[sure]).max(initial=0)
                    < 1e-9
                ):
                    continue
                # At a tie a gradient may be zero, but only if another one takes its share.
                others = [n for n in names if name.startswith("grad.") and n.startswith("grad.")]
                # Routing's shares cancel if they are spread evenly, which its ids rule out.
                others = others[:3] + (["ids"] if others and op == "moe_topk" else [])
                answer = {other: reference.exact(other) for other in others} | {name: idle}
                verdict = trial.judge.verdict(answer, Precision())
                assert verdict.status in ("fail", "inconclusive"), (case.id, name)
                refused += verdict.status == "fail"
    assert refused >= 10 or op == "zeros_like"


def test_a_new_option_renames_no_case_and_changes_no_data(op_cases):
    space = OPS["layer_norm"].space
    grown = replace(space, options={"new": Option(False, True), **space.options})
    before = {case.id: case for case in op_cases("layer_norm", "float32", "standard")}
    after = {
        case.id: case for case in generate_parity_cases(grown, "layer_norm", "float32", "standard")
    }
    assert len(before.keys() & after.keys()) > 100
    for case_id, case in before.items():
        again = grown.parse("layer_norm", "float32", case_id.rpartition(":")[2])
        assert again.id == case_id
        assert (
            make_inputs(again, 0)["input"].base.tobytes()
            == make_inputs(case, 0)["input"].base.tobytes()
        )


def test_the_seed_changes_the_data(op_cases):
    first, second = (make_inputs(op_cases("relu")[0], seed)["input"].base for seed in (0, 1))
    assert not np.array_equal(first, second)


def test_edges_hold_every_pair_of_special_values(op_cases):
    case = next(case for case in op_cases("hypot", "float32") if case.values == "edges")
    a, b = (buffer.base.view("u4").tolist() for buffer in make_inputs(case, 0).values())
    assert len(set(zip(a, b, strict=True))) == len(set(a)) ** 2 > 1600


@pytest.mark.parametrize(("dtype", "count"), [("float16", 63488), ("bfloat16", 65280)])
def test_full_holds_every_finite_16_bit_value(dtype, count, op_cases):
    [case] = [case for case in op_cases("exp", dtype, "full") if case.values == "every"]
    base = make_inputs(case, 0)["input"].base
    assert np.isfinite(to_float64(base)).all()
    assert np.unique(base.view("u2")).size == count


@pytest.mark.parametrize(
    ("result_id", "words"),
    [
        ("relu", "backend:check:op:dtype:settings"),
        ("b:parity:rellu:float32:", "Nearest: relu"),
        ("b:parity:exp:int32:", "unknown dtype of exp"),
        ("b:parity:relu:float32:colls=3", "Nearest: cols"),
        ("b:parity:relu:float32:cols=-1", "a whole number from 0"),
        ("b:parity:relu:float32:rows=9000,cols=9000", "at most 4,194,304 elements"),
        ("b:parity:add:float32:rows=9000,cols=90000,broadcast=both", "at most 4,194,304 elements"),
        ("b:parity:relu:float32:input@steped", "Nearest: stepped"),
        ("b:parity:relu:float32:other@stepped", "cannot take that layout"),
        ("b:parity:conv1d:float32:stride=2,padding=same", "makes no valid call"),
        ("b:invalid:add:float32:", "invalid=NAME"),
        ("b:parity:add:float32:gradients=second", "do not go with the check parity"),
        ("b:modes:add:float32:gradients=without_othr", "Nearest: without_other"),
        ("b:modes:batch_norm:float32:gradients=repeat", "does not apply here"),
        ("b:random:add:float32:", "add is not random"),
        ("b:identities:gru:float32:identity=alone", "needs lengths=ragged"),
        ("b:identities:add:float32:identity=alone", "unknown identity"),
        ("b:large:add:float16:large=33_bits", "unknown large case"),
    ],
)
def test_bad_ids_are_refused(result_id, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        parse_id(result_id)
