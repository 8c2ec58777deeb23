"""Blocks as users write, check and run them, on PyTorch's CPU kernels."""

import re
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pytest
import torch

import opcheck
from opcheck.backends.torch.blocks import TorchBlocks
from opcheck.backends.torch.kernels import KERNELS
from opcheck.backends.torch.shipped import TorchCpu
from opcheck.blocks.shipped import SHIPPED
from opcheck.blocks.tracing import MAX_NODES
from opcheck.cases.blocks import list_block_settings
from opcheck.checks import CHECKS, parity, replay
from opcheck.checks.trial import Trial
from opcheck.core import toggles
from opcheck.core.options import Options
from opcheck.reference.definition import USERS_OPS
from opcheck.reference.frontends.blocks import load_shipped_blocks
from opcheck.runner.ids import parse_id
from opcheck.runner.plan import make_plan
from tests.support import faulty_blocks, single_nodes
from tests.support.blocks import stem

BY_NAME = {block.name: opcheck.Block(**vars(block)) for block in SHIPPED}
EXAMPLE = Path(__file__).parents[2] / "examples" / "test_my_block.py"
X = np.random.default_rng(0).normal(size=(3, 4, 6, 7)).astype(np.float32)


def test_every_check_that_applies_runs_on_a_block():
    results = opcheck.check(stem(), dtypes="float32")
    passed = {result.check for result in results if result.status == "pass"}
    assert passed == {"parity", "modes", "second", "determinism", "memory", "toggles"}
    assert all(result.counts["nodes"] >= 3 for result in results)


def test_a_chain_copies_its_activations_once_in_and_once_out():
    [result] = opcheck.check(
        BY_NAME["layout_chain"],
        dtypes="float32",
        where="*width=7,+*LAYOUT=1",
        checks="toggles",
        level="quick",
    )[:1]
    assert result.counts == {"nodes": 9, "moved": 4, "transposes": 2, "weight_transposes": 2}


def test_mixed_precision_is_declared_and_costs_accuracy():
    where = "*batch=3,width=7,+OPCHECK_AMP=bfloat16"
    [result] = opcheck.check(BY_NAME["mixed_classes"], dtypes="float32", where=where)
    assert (result.status, result.observed["precision"]) == (
        "pass",
        "Precision(autocast='bfloat16')",
    )
    assert result.observed["error_growth"] > 1000


def test_narrow_products_fail_unless_mixed_precision_is_on(monkeypatch, failure_of):
    def narrow(x, weight, bias):
        return KERNELS["matmul"](x.half(), weight.half().T).float() + bias

    monkeypatch.setitem(KERNELS, "linear", narrow)
    failure = failure_of(BY_NAME["mixed_classes"], None, dtypes="float32", level="quick")
    assert "the first node that goes wrong: linear_1" in str(failure)


@pytest.mark.parametrize("op", single_nodes.BLOCKS)
def test_each_op_is_right_as_a_node(op):
    [result] = opcheck.check(single_nodes.BLOCKS[op], checks="parity", level="quick")
    assert result.status == "pass"


@pytest.mark.parametrize("name", load_shipped_blocks())
def test_each_shipped_block_tells_a_wrong_answer_and_its_ids_lead_back(name):
    op = load_shipped_blocks()[name]
    dtype = "float32" if "float32" in op.spec.dtypes else op.spec.dtypes[0]
    trial = Trial(op, parity.list_cases(op, dtype, "quick")[0], 0)
    outcome = TorchCpu().execute(trial.evaluation.call)
    outcome.gradients = {
        key: 1.02 * g if isinstance(g, np.ndarray) else g for key, g in outcome.gradients.items()
    }
    assert "value" in {finding.symptom for finding in parity.judge_outcome(trial, outcome).findings}
    found = {
        check: CHECKS[check].list_cases(op, dtype, "standard")
        for check in ("parity", "determinism")
    }
    found["replay"] = replay.list_cases_on(toggles.FOR_BLOCKS, ["1"], op, dtype, "standard")
    for check, cases in found.items():
        assert [parse_id(f"b:{check}:{case.id}").case.graph for case in cases] == [
            c.graph for c in cases
        ]


def test_a_block_that_ran_unoptimised_is_no_pass(monkeypatch, failure_of, findings_of):
    monkeypatch.setattr(TorchBlocks, "optimise", lambda self, graph: graph)
    failure = failure_of(stem(), None, dtypes="float32", level="quick")
    assert findings_of(failure) == {
        ("OPCHECK_LAYOUT", "unoptimised"),
        ("OPCHECK_AMP", "unoptimised"),
    }
    monkeypatch.setenv("OPCHECK_LAYOUT", "1")
    failure = failure_of(stem(), None, dtypes="float32", checks="parity")
    assert findings_of(failure) == {("OPCHECK_LAYOUT", "unoptimised")}


def test_a_wrong_batch_norm_axis_is_caught_and_named(monkeypatch, failure_of, findings_of):
    monkeypatch.setattr(TorchBlocks, "optimise", TorchBlocks.optimise)
    faulty_blocks.wrong_axis(TorchBlocks)
    failure = failure_of(
        BY_NAME["layout_chain"], None, dtypes="float32", where="*width=8,+*LAYOUT=1"
    )
    assert ("output", "value") in findings_of(failure)
    assert "the first node that goes wrong: batch_norm_1" in str(failure)


def test_a_wrong_backward_pass_names_its_node(monkeypatch, failure_of, findings_of):
    def gelu(x):
        return (y := torch.nn.functional.gelu(x)) + 0.01 * (y - y.detach())

    monkeypatch.setitem(KERNELS, "gelu", gelu)
    failure = failure_of(BY_NAME["model_mlp"], None, dtypes="float32", checks="parity")
    assert "the first node that goes wrong: gelu_1" in str(failure)
    assert all(tensor.startswith("grad.") for tensor, _ in findings_of(failure))


def test_a_cast_or_an_overflow_within_a_block_raises_no_false_alarm():
    @opcheck.block({"x": (64, 256)}, dtypes=["float32", "float16"])
    def round_trip(b, x):
        return b.cast(b.cast(b.sin(x), "bfloat16"), "float32"), b.exp(x * 8) / 4096

    assert not opcheck.check(round_trip, checks="parity", level="quick")[0].findings


def test_nor_does_a_rounded_value_that_lands_on_a_threshold():
    @opcheck.block({"x": (128, 64), "y": (128, 64)}, dtypes="bfloat16")
    def steps(b, x, y):
        t = x * 1.5
        chosen = b.logical_and(b.floor(t) == 0, t != y)
        return b.ceil(t) - b.floor(t), t == y, b.where(chosen, x, y)

    assert [result.status for result in opcheck.check(steps, checks="parity", level="quick")] == [
        "pass"
    ]


def test_nor_does_the_order_in_which_gradients_add_up():
    block = opcheck.block({"x": (9, 9)})(lambda b, x: (x - x, x[:, 1:] * x[:, :-1]))
    assert {r.status for r in opcheck.check(block, checks="parity")} == {"pass"}


@pytest.mark.parametrize(("residue", "status"), [(1, "pass"), (1e4, "fail")])
def test_a_product_less_itself_may_leave_its_rounding_error_and_no_more(residue, status):
    block = opcheck.block({"x": (9, 9)})(lambda b, x: (square := x * x) - square)
    plan = make_plan(Options(blocks=[block]))
    op = plan.ops[plan.items[0].op]
    trial = Trial(op, parity.list_cases(op, "float32", "quick")[0], seed=0)
    x = trial.evaluation.inputs["x"].view()
    answer = {"output": residue * (x.astype(float) ** 2 - x * x)}
    assert trial.judge.verdict(answer, opcheck.Precision()).status == status


def test_the_settings_cover_every_pair_of_toggles_on_and_off():
    offered = toggles.SHIPPED_TOGGLES
    rows = [dict(setting) for setting in list_block_settings(offered, "standard")]
    for a, b in combinations(offered, 2):
        if {a, b} & set(toggles.FOR_BLOCKS):
            wanted = set(product(*([None, *offered[name].values] for name in (a, b))))
            assert wanted - {(row.get(a), row.get(b)) for row in rows} <= {(None, None)}


def test_parameters_take_their_shapes_from_the_first_input():
    block = stem()
    assert block.run(X[:, :2])["output"].shape == (3, 5, 4, 5)
    assert block.parameters["weight"].shape == (5, 2, 3, 3)
    with pytest.raises(opcheck.UsageError, match=re.escape("need float32[5, 4, 3, 3]")):
        block.run(X)


def test_an_inner_node_can_be_read_and_training_updates_the_state():
    block = stem()
    got = block.run(X, read="conv2d_1")
    weight, mean = torch.tensor(block.parameters["weight"]), block.parameters["mean"].copy()
    convolved = torch.nn.functional.conv2d(torch.tensor(X), weight).numpy()
    np.testing.assert_allclose(got["conv2d_1"], convolved, atol=1e-5)
    block.run(X, training=True)
    wanted = 0.9 * mean + 0.1 * convolved.mean((0, 2, 3))
    np.testing.assert_allclose(block.parameters["mean"], wanted, atol=1e-5)


def test_a_block_takes_a_sparse_input(copy_of):
    block, x = copy_of(BY_NAME["usage_sparse"]), np.float32([[0, 2, 0], [0, 0, 0]])
    got = block.run(x, np.array([1, 1]), read="sparse_linear_1")["sparse_linear_1"]
    np.testing.assert_allclose(got, x @ block.parameters["weight"].T)


def test_an_edited_block_is_traced_again_and_may_stand_in_another():
    factor = 2.0
    inner = opcheck.block({"x": (2,)})(lambda b, x: x * factor)
    outer = opcheck.block({"x": (2,)})(lambda b, x: inner(b, inner(b, x)))
    assert outer.run(np.ones(2))["output"].tolist() == [4, 4]
    factor = 3.0
    assert outer.run(np.ones(2))["output"].tolist() == [9, 9]


def test_a_summary_lists_nodes_and_shapes():
    lines = stem().summary().splitlines()
    assert (lines[0], lines[-1]) == ("input x: float32[3, 4, 6, 7]", "return relu_1")
    assert "conv2d_1 = conv2d(input=x, weight=weight) -> float32[3, 5, 4, 5]" in lines
    assert "[3, 4, 5, 5] NHWC" in stem().summary(setting={"OPCHECK_LAYOUT": "1"})


def test_sizes_that_a_block_rejects_are_left_out():
    @opcheck.block({"x": ("n",)}, sizes={"n": 4}, dtypes="float32")
    def halves(b, x):
        assert x.shape[0] % 2 == 0
        return x[::2] * x[1::2]

    ids = {result.id for result in opcheck.check(halves, checks="parity")}
    assert {re.search(r"n=(\d+)", each)[1] for each in ids} == {"4", "8"}


@opcheck.block({"x": (2, 3)})
def only_float32(b, x):
    return b.linear(x, b.parameter("weight", (2, 3), dtype="float32"))


def endless(b, x):
    for _ in range(MAX_NODES + 1):
        x = b.neg(x)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda b, x: b.rleu(x), "Nearest: relu"),
        (lambda b, x: b.relu(x, 1), "It is called as relu(input)"),
        (lambda b, x: x @ x, "matmul_1: it does not take input [2, 3], other [2, 3]"),
        (lambda b, x: x + b.parameter("w", (4,)), "does not take input [2, 3], other [4]"),
        (lambda b, x: x if x > 0 else -x, "Use the op `where`"),
        (lambda b, x: x + np.ones(3), "Make data an input or parameter"),
        (lambda b, x: x[0], "with slices alone"),
        (lambda b, x: None, "must return one of its tensors"),
        (lambda b, x: b.parameter("x", (2,)), "names two different tensors"),
        (lambda b, x: b.parameter("a.b", (2,)), "cannot be a name"),
        (lambda b, x: b.parameter("w", (-1,)), "sizes from 0 up"),
        (lambda b, x: b.parameter("w", (2,), between=(1, 0)), "the lower one first"),
        (lambda b, x: x + b.state("s", (3,)), "state goes to running statistics"),
        (lambda b, x: b.linear(x, b.parameter("w", (2, 3), dtype="float16")), "cannot mix"),
        (lambda b, x: b.sqrt(x > 0), "it takes no bool"),
        (lambda b, x: b.cast(x, "half"), "unknown dtype"),
        (lambda b, x: b.add_n([x, x[:1]]), "must have one shape"),
        (lambda b, x: b.sgd([x], [x]), "updates its input"),
        (lambda b, x: b.ctc_loss(x, x, (1,), (1,)), "is from log_softmax"),
        (endless, "2,000 nodes"),
    ],
)
def test_a_bad_block_is_refused_with_its_cause(function, words):
    with pytest.raises(opcheck.UsageError, match=re.escape(words)):
        opcheck.block({"x": (2, 3)})(function).summary()


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda: opcheck.block(lambda b, x: x), "name its inputs"),
        (lambda: opcheck.block({"x": 3}), "must be a tuple"),
        (lambda: opcheck.block({"x": ("n",)})(lambda b, x: x).summary(), "unknown size 'n'"),
        (lambda: opcheck.block({"x": ("n",)}, sizes={"n": 0}), "from 1 to"),
        (lambda: opcheck.block({"x": ("mode",)}, sizes={"mode": 2}), "cannot name a size"),
        (lambda: opcheck.block({"x": (2,)}, dtypes="int32"), "unknown dtype"),
        (lambda: opcheck.block({"x": (2,)})(lambda x: x).summary(), "a tracer and then x"),
        (lambda: opcheck.check(opcheck.block({"x": (2**12, 2**12)})(lambda b, x: -x)), "smaller"),
        (lambda: opcheck.check(stem(), torch.relu), "or a block"),
        (lambda: opcheck.check(only_float32), "That was in float64"),
        (lambda: stem().run(), "takes x"),
        (lambda: stem().run(X, read="conv"), "Nearest: conv2d_1"),
        (lambda: stem().run(X, backend="cupy"), "cannot run here"),
        (lambda: stem().summary(setting={"OPCHECK_AMP": "1"}), "Valid: 0, float16, bfloat16"),
    ],
)
def test_bad_use_is_refused_with_its_cause(use, words):
    if "cannot run" in words and torch.cuda.is_available():
        pytest.skip("needs a machine with no GPU")
    with pytest.raises(opcheck.UsageError, match=re.escape(words)):
        use()


@pytest.mark.long
def test_the_command_checks_a_users_block_and_its_rerun_fails_again(command, backend_file):
    ops = (
        "{'conv2d': torch.conv2d, 'batch_norm': torch.nn.functional.batch_norm, 'relu': torch.abs}"
    )
    selection = ("--block", EXAMPLE, "--op", "block_graphs_tanh", "--dtype", "float32")
    run = command("opcheck", "run", "-b", backend_file(ops), *selection, "-n", 2)
    by_op = {result["op"]: result for result in reversed(run.results)}
    assert (run.status, by_op["block_graphs_tanh"]["note"]) == (1, "the backend does not list tanh")
    again = command(*by_op["block_stem"]["rerun"].split())
    assert (again.status, "the first node that goes wrong: relu_1" in again.output) == (1, True)


def test_a_backend_without_captures_checks_nothing_by_replay(command):
    run = command("opcheck", "run", "--op", "block_graphs_add", "--check", "replay", "-n", 0)
    assert (run.status, "nothing was checked" in run.output) == (1, True)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("none.py", "is no block"),
        (f"{EXAMPLE}:stm", "Nearest: stem"),
        (faulty_blocks.__file__, "has no block"),
    ],
)
def test_a_bad_source_is_refused(source, words):
    with pytest.raises(opcheck.UsageError, match=words):
        make_plan(Options(blocks=[source]))


def test_rounded_operands_may_carry_a_remainder_over_a_multiple(command):
    case = "modes:block_fusion_binary:bfloat16:batch=3,width=7,gradients=accumulate_without_row"
    run = command("opcheck", "repro", f"torch-cpu:{case}", "--seed", 1)
    assert (run.status, "PASS" in run.output) == (0, True), run.output


def test_a_block_takes_the_shapes_of_an_op_that_was_defined_again(request):
    request.addfinalizer(lambda: USERS_OPS.pop("summed"))
    block = opcheck.block({"x": (2, 3)})(lambda b, x: b.summed(x))
    for axis, shape in ((0, "[3]"), (1, "[2]")):

        @opcheck.op({"x": (2, 3)})
        def summed(x):
            return np.sum(x, axis)  # noqa: B023

        assert f"-> float32{shape}" in block.summary()
