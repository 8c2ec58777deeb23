"""One description serves catalogue ops, graphs and the user's own tensors."""

import pickle

import numpy as np

import opcheck
from opcheck.cases.data import make_inputs
from opcheck.cases.given import Given
from opcheck.core.case import Case
from opcheck.reference.frontends.blocks import make_block_op
from opcheck.reference.ops import OPS


def draw(operand):
    return make_inputs(Case("op", "float32", {}, (), {"x": operand}), 0)["x"].view()


def test_the_inputs_of_a_graph_are_the_operands_of_its_case():
    @opcheck.block({"i": opcheck.Input(("n",), dtype="int64", between=(0, 40))}, sizes={"n": 3})
    def lookup(b, i):
        return b.embedding(i, b.parameter("table", (41, 2)))

    case = make_block_op(lookup).space.make_case("", "float32", {})
    assert tuple(case.operands.values()) == case.graph.inputs
    assert pickle.loads(pickle.dumps(case.graph)).inputs == case.graph.inputs
    assert case.grad_operands == ["table"]


def test_indices_cover_their_whole_range():
    indices = opcheck.Input((500,), dtype="int32", between=(0, "n"))
    assert set(draw(indices.bind("x", "float32", {"n": 30}))) == set(range(30))


def test_a_given_tensor_keeps_its_values_and_can_be_varied():
    x = np.arange(6, dtype=np.float16).reshape(2, 3)
    given = Given.from_array(x, geometry=((1, 2), 0))
    assert (draw(given).dtype, draw(given).strides, draw(given).tolist()) == (
        x.dtype,
        (2, 4),
        x.tolist(),
    )
    varied = draw(given.vary({3: 2}, "float32", scale=2))
    assert (varied.dtype, varied.tolist()) == (np.float32, [[0, 2], [6, 8]])
    assert draw(given.vary({2: 1}, given.dtype)).tolist() == [[0, 1, 2]]


def test_quantised_levels_keep_the_data_that_stored_ids_stand_for():
    case = OPS["dequantize"].space.parse("dequantize", "float16", "rows=5,cols=19")
    assert make_inputs(case, 0)["input"].base[:3].tolist() == [71, -64, 24]


def test_only_integers_that_fitted_a_shrunken_axis_are_wrapped_into_it():
    def shrink(numbers, lengths):
        return draw(Given.from_array(np.array(numbers)).vary(lengths, "int64")).tolist()

    assert shrink([99, 17, -1], {100: 10, 20: 5}) == [9, 7, -1]
    # The last one is cut off, and shows that these are no indices into the axis of 100.
    assert shrink([50, 60, 500], {3: 2, 100: 10}) == [50, 60]
