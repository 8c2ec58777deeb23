"""An op's dtypes divide the cases of `quick`, and nothing that was asked for goes unjudged."""

from dataclasses import replace

import numpy as np
import pytest

import opcheck
from opcheck.checks import CHECKS
from opcheck.checks.shares import SHARES, group_by_kind, take_shares
from opcheck.core.options import Options
from opcheck.runner.catalogue import load_catalogue
from opcheck.runner.plan import Item, make_plan

OPS = ["add", "layer_norm", "max_pool2d", "dropout"]
# In float64, only a dtype that has all of its cases meets 33 columns.
ENTRY = """
format = 2
[[issue]]
name = "tail"
ops = "neg"
dtypes = "float64"
symptoms = "value"
ceiling = 0.1
reason = "It is off at 33 columns."
"""


def negate(x):
    return x * -0.99 if x.dtype == np.float64 and x.shape == (5, 33) else -x


def list_ids(plan, item):
    return {(check, case.id) for check, case in plan.list_cases(item, plan.checks)}


@pytest.mark.parametrize("op", OPS)
def test_every_dtype_keeps_each_option_value_and_two_keep_each_check(op):
    plan = make_plan(Options(ops=[op]))
    kept = every = 0
    for item in plan.items:
        own, whole = (
            p.list_cases(item, plan.checks) for p in (plan, replace(plan, has_shares=False))
        )
        kept, every = kept + len(own), every + len(whole)
        for name in plan.ops[op].space.options:
            values = [{repr(c.params[name]) for k, c in x if k == "parity"} for x in (own, whole)]
            assert values[0] == values[1]
        if item.dtype in ("float32", "bfloat16"):
            assert dict(own).keys() == dict(whole).keys()
    assert kept < 0.65 * every


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_standard_and_a_run_of_one_dtype_have_the_cases_that_the_shares_leave_out(dtype):
    item, shared = Item("softmax", dtype), make_plan(Options(ops=["softmax"]))
    every = list_ids(replace(shared, has_shares=False), item)
    assert list_ids(shared, item) < every
    alone = list_ids(make_plan(Options(ops=["softmax"], dtypes=[dtype])), item)
    assert alone == {pair for pair in every if "after_dtype" not in pair[1]}
    assert list_ids(make_plan(Options(ops=["softmax"], level="standard")), item) > every


def test_a_kernel_that_declines_float32_gets_every_case_in_its_own_dtype(failure_of):
    def half_only(x):
        if x.dtype != np.float16:
            raise NotImplementedError("it takes only float16")
        return x * -0.9 if x.shape == (5, 33) else -x

    plan = make_plan(Options(ops=["neg"]))
    assert not any("cols=33" in case for _, case in list_ids(plan, Item("neg", "float16")))
    failure = failure_of("neg", half_only, arrays="numpy", gradients=False, level="quick")
    assert "cols=33" in str(failure)


def test_so_does_a_backends(command, signs_backend):
    wrong = "x * -0.9 if x.shape == (5, 33) else -x"
    declared = "missing_dtypes = {'neg': ['float32']}"
    decline = "(_ for _ in ()).throw(NotImplementedError)"
    source = signs_backend(
        f"{{'neg': lambda x: ({wrong}) if x.dtype == 'f2' else {decline}}}", declared
    )
    run = command("opcheck", "run", "-b", source, "--op=neg", "--check=parity", "-n0")
    assert (run.status, "cols=33" in run.output, "incomplete" in run.output) == (1, True, False)


def test_each_row_for_parity_names_a_technique():
    plan = make_plan(Options(ops=["matmul", "softmax", "max_pool2d"], dtypes=["float32"]))
    kinds = {
        kind
        for item in plan.items
        for kind in group_by_kind(plan.ops[item.op], item.dtype, plan.list_cases(item, ["parity"]))
    }
    assert {kind for kind in SHARES if kind[0] == "parity"} <= kinds


def test_a_known_issue_in_cases_that_are_left_out_is_stale_only_once_it_is_mended(here):
    (here / "known.toml").write_text(ENTRY)
    options = {"arrays": "numpy", "checks": "parity", "level": "quick", "known": "known.toml"}
    options |= {"backward": lambda dy, x: -dy}
    assert any(r.known for r in opcheck.check("neg", negate, dtypes="float64", **options))
    assert not any(r.findings for r in opcheck.check("neg", negate, **options))
    with pytest.raises(opcheck.CheckFailed, match="tail no longer occurs"):
        opcheck.check("neg", np.negative, **options)


def test_a_run_looks_for_such_a_known_issue_too(command, signs_backend, tmp_path):
    (tmp_path / "known.toml").write_text(ENTRY)
    selection = ("--op=neg", "--check=parity", "--known=known.toml", "-n0")
    off = "lambda x: x * -0.99 if x.dtype == np.float64 and x.shape == (5, 33) else -x"
    run = command("opcheck", "run", "-b", signs_backend(f"{{'neg': {off}}}"), *selection)
    assert (run.status, run.statuses) == (0, {"pass"}), run.output
    run = command("opcheck", "run", "-b", signs_backend("{'neg': np.negative}"), *selection)
    assert (run.status, "tail no longer occurs" in run.output) == (1, True)


@pytest.mark.parametrize(
    ("op", "dtype", "tensor"),
    [
        ("adam", "float64", "max_exp_avg_sqs"),
        ("scaled_dot_product_attention", "float16", "attn_mask"),
    ],
)
def test_each_share_has_an_optional_tensor_with_no_view_that_a_kernel_may_refuse(op, dtype, tensor):
    op = load_catalogue()[op]
    cases = [("parity", case) for case in CHECKS["parity"].list_cases(op, dtype, "quick")]
    plain = [case for _, case in take_shares(op, dtype, cases) if "@" not in case.id]
    judged = (n for c in plain for n, o in c.operands.items() if o.is_state or n in c.grad_operands)
    assert tensor in {name.partition(".")[0] for name in judged}
