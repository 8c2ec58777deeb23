"""The reference against the node cases that the onnx package generates."""

import inspect
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from opcheck.core.dtypes import DEFAULT_DTYPES, DEFAULT_INTEGERS, round_to, to_float64
from tests.support.onnx_nodes import NODES, Beyond, beyond, ours

FIGURES = Path(__file__).parents[2] / "docs" / "figures.md"
SMALL_INTEGERS = ("int8", "int16", "uint8", "uint16", "uint32", "uint64")


def array(value):
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    beyond(not isinstance(value, np.ndarray | np.generic), "no tensor")
    beyond(value.dtype.name not in DEFAULT_DTYPES + SMALL_INTEGERS, "a type that is not checked")
    return np.asarray(value)


def compare(case, translation):
    [node], [(inputs, outputs)] = case.model.graph.node, case.data_sets
    given, wanted = iter(map(array, inputs)), iter(map(array, outputs))
    values = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    attributes = {k: v.decode() if isinstance(v, bytes) else v for k, v in values.items()}
    if "outputs" in inspect.signature(translation).parameters:
        attributes["outputs"] = len(node.output)
    got = translation(*(next(given) if name else None for name in node.input), **attributes)
    pairs = zip(node.output, got if isinstance(got, list) else [got], strict=False)
    compared = [(y, next(wanted)) for name, y in pairs if name]
    assert compared
    for y, expected in compared:
        assert y.shape == expected.shape
        y = y.astype(np.int64) if expected.dtype.name in SMALL_INTEGERS else y  # these wrap round
        y = round_to(y, expected.dtype.name) if expected.dtype.name not in DEFAULT_INTEGERS else y
        # ONNX's runner uses the case's tolerances too, and two ulp for bfloat16.
        rtol = 2**-6 if expected.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(to_float64(y), to_float64(expected), rtol=rtol, atol=case.atol)


@pytest.mark.long
def test_every_node_case_of_an_op_in_common_passes():
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases(None) if len(case.model.graph.node) == 1]
    passed, left_out, failures = Counter(), Counter(), {}
    for case in cases:
        kind = case.model.graph.node[0].op_type
        if kind not in NODES or "_expanded" in case.name:
            continue
        try:
            compare(case, NODES[kind])
            passed[kind] += 1
        except Beyond as reason:
            left_out[str(reason)] += 1
        except Exception as error:
            failures[case.name] = " ".join(f"{error!r}".split())[:300]
    assert not failures, "\n".join(map(str, failures.items()))
    assert passed.keys() == NODES.keys()
    counts = (
        f"{passed.total()} node cases of {len(passed)} ONNX operators pass, on {len(ours.used)} ops"
    )
    text = " ".join(FIGURES.read_text().split())
    assert counts in text, left_out
    assert f"Another {left_out.total()} " in text

    # A reference that is wrong would be noticed.
    softmax = next(case for case in cases if case.name == "test_softmax_axis_0")
    with pytest.raises(AssertionError):
        compare(softmax, lambda x, axis: ours.softmax(x, axis + 1))
