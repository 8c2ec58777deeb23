"""Layouts, and what each pass does to a graph and leaves of its meaning."""

from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opcheck
from opcheck.backends.cupy.ops import KERNELS
from opcheck.blocks import layouts
from opcheck.blocks.passes import Optimisations, fusion, optimise
from opcheck.blocks.shipped import SHIPPED
from opcheck.blocks.shipped.random_graphs import random_graph
from opcheck.core.graph import Group
from opcheck.core.operand import UNBOUNDED
from opcheck.reference.engine import Var, as_var, backpropagate
from opcheck.reference.frontends.blocks import load_shipped_blocks, trace_block
from opcheck.reference.frontends.graph import ReferenceInterpreter
from opcheck.reference.ops import OPS

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)
FUSION, LAYOUT = Optimisations(fusion="1"), Optimisations(layout="1")
AMP = Optimisations(amp="float16")
EVERYTHING = Optimisations("1", "1", "bfloat16", "1")


def orders(count):
    ranks = st.integers(0, 6)
    return ranks.flatmap(lambda n: st.tuples(*[st.permutations(range(n)).map(tuple)] * count))


@SEEDED
@given(orders(2))
def test_composing_is_permuting_twice(pair):
    first, then = pair
    x = np.empty(range(2, 2 + len(first)))
    assert x.transpose(first).transpose(then).shape == x.transpose(layouts.permute(*pair)).shape


@SEEDED
@given(orders(3))
def test_orders_form_a_group(triple):
    (a, b, c), compose = triple, layouts.permute
    identity = layouts.channels_first(len(a))
    assert compose(compose(a, b), c) == compose(a, compose(b, c))
    assert compose(a, layouts.invert(a)) == compose(layouts.invert(a), a) == identity
    assert compose(a, identity) == compose(identity, a) == a


def test_the_name_of_channels_last_spells_its_order():
    for first in ("NCW", "NCHW", "NCDHW"):
        order = layouts.channels_last(len(first))
        assert layouts.CHANNELS_LAST[len(first)] == "".join(first[axis] for axis in order)


def graph_of(block, chosen=Optimisations(), dtype="float32"):  # noqa: B008
    block = next(b for b in SHIPPED if b.name == block) if isinstance(block, str) else block
    return optimise(trace_block(block, dtype, "training", block.usual_sizes), chosen)


class Typed(ReferenceInterpreter):
    """It holds each node to the shapes that the graph states."""

    def run_node(self, node, inputs):
        assert [x.shape for x in inputs] == [value.shape for value in node.inputs]
        outputs = super().run_node(node, inputs)
        assert [y.shape for y in outputs] == [value.shape for value in node.outputs]
        return outputs


def meaning(graph):
    """Outputs, gradients and state, in exact arithmetic."""
    rng = np.random.default_rng(0)
    inputs = [
        Var(
            rng.uniform(*((-1, 1) if v.domain == UNBOUNDED else v.domain), (1, *v.shape)),
            requires_grad=v.role != "state",
        )
        for v in graph.inputs
    ]
    outputs = Typed(graph).run(graph, inputs)
    seeds = [(y, as_var(np.asarray(rng.normal(size=y.shape)))) for y in outputs]
    return [x.exact for x in (*outputs, *inputs, *backpropagate(seeds, inputs))]


@pytest.mark.parametrize("chosen", [FUSION, LAYOUT, AMP, EVERYTHING], ids=str)
@SEEDED
@given(
    shape=st.lists(st.integers(1, 3), min_size=1, max_size=5).map(tuple),
    rng=st.randoms(use_true_random=True),
    moves=st.integers(1, 24),
)
def test_each_pass_keeps_the_meaning_of_a_random_graph(chosen, shape, rng, moves):
    seed = rng.random()
    inputs = {"x": shape, "y": shape, "row": shape[-1:]}
    block = opcheck.block(inputs)(lambda b, *xs: random_graph(b, xs[::-1], Random(seed), moves))
    before, after = graph_of(block), graph_of(block, chosen)
    assert [v.type_text for v in after.outputs] == [v.type_text for v in before.outputs]
    for got, wanted in zip(meaning(after), meaning(before), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-7, atol=1e-9)
    made = {value.name: value for node in after.nodes for value in node.outputs}
    assert all(made.get(x.name, x) == x for node in after.nodes for x in node.inputs)


def transposes(graph):
    return [node.arguments["dims"] for node in graph.nodes if node.purpose == "transposes"]


def test_a_chain_has_one_transpose_in_and_one_out():
    graph = graph_of("layout_chain", LAYOUT)
    assert transposes(graph) == [(0, 2, 3, 1), (0, 3, 1, 2)]
    moved = [node.op.name for node in graph.nodes if node.layout == "NHWC"]
    assert moved == ["conv2d", "batch_norm", "max_pool2d", "conv2d"]


@pytest.mark.parametrize(
    ("name", "chosen", "count"),
    [
        ("layout_residual", LAYOUT, 2),
        ("layout_transposes", LAYOUT, 1),
        ("layout_middle", LAYOUT, 4),
        ("layout_chain", EVERYTHING, 2),
        ("model_resnet18", EVERYTHING, 2),
        ("model_mlp", LAYOUT, 0),
    ],
)
def test_transposes_are_shared_composed_and_dropped(name, chosen, count):
    assert len(transposes(graph_of(name, chosen))) == count


def test_mixed_precision_follows_each_ops_class():
    graph = graph_of("mixed_classes", AMP)
    types = {node.name: node.outputs[0].dtype for node in graph.nodes if not node.purpose}
    assert [name for name, dtype in types.items() if dtype == "float16"] == ["linear_1", "linear_2"]
    assert {value.dtype for value in (*graph.inputs, *graph.outputs)} == {"float32"}
    for node in graph.nodes:
        assert node.purpose or {x.dtype for x in node.inputs} == {node.outputs[0].dtype}


def test_mixed_precision_leaves_state_and_float64_alone():
    [norm] = (n for n in graph_of("layout_chain", AMP).nodes if n.op.name == "batch_norm")
    assert norm.operands["running_mean"].role == "state"
    assert graph_of("layout_chain", AMP, "float64") == graph_of("layout_chain", dtype="float64")


def test_mixed_operands_give_float32():
    outputs = graph_of("mixed_promotion", dtype="float16").outputs
    assert [value.dtype for value in outputs] == ["float32"] * 4


def groups(graph):
    return [[n.name for n in step.nodes] for step in graph.steps if isinstance(step, Group)]


def test_fusion_makes_no_cycle():
    @opcheck.block({"x": (3, 4)})
    def detour(b, x):
        t = b.sin(x) * 2
        return (t + b.softmax(t, 1)) * 3

    assert groups(graph_of(detour, FUSION)) == [["sin_1", "mul_1"], ["add_1", "mul_2"]]


def test_fusion_keeps_masks_in_their_order():
    @opcheck.block({"x": (3, 4)})
    def masks(b, x):
        early = b.sin(x)
        first, second = b.dropout(early), b.dropout(x)
        return first, early + second * 2

    names = [node.name for node in graph_of(masks, FUSION).nodes]
    assert names.index("dropout_1") < names.index("dropout_2")


def test_a_long_chain_is_cut_into_groups_and_integers_stay_out():
    @opcheck.block({"x": (3,), "n": opcheck.Input((3,), dtype="int64")})
    def long(b, x, n):
        for _ in range(2 * fusion.MAX_NODES):
            x = b.sin(x)
        return x, -(n + 1)

    assert list(map(len, groups(graph_of(long, FUSION)))) == [fusion.MAX_NODES] * 2


def test_every_fusable_op_of_cupy_is_fused_in_some_shipped_block():
    names = [block.name for block in SHIPPED if block.name.startswith("fusion")]
    steps = [step for name in names for step in graph_of(name, FUSION).steps]
    found = {node.op.name for step in steps if isinstance(step, Group) for node in step.nodes}
    assert found == {name for name in KERNELS if OPS[name].spec.rules.fuses}
    assert len(load_shipped_blocks()) == len(SHIPPED)


def test_what_needs_the_host_stays_out_of_a_capture():
    steps = graph_of("model_speech", Optimisations(capture="1")).steps
    assert [s.kind if isinstance(s, Group) else s.op.name for s in steps] == [
        "captured",
        "ctc_loss",
    ]
