"""Which cases an op gets follows from its properties, and not from its family or name."""

import numpy as np
import pytest
import torch

import opcheck
from opcheck.checks import CHECKS
from opcheck.reference.definition import USERS_OPS
from opcheck.reference.frontends.blocks import load_shipped_blocks
from opcheck.reference.ops import OPS


def test_only_ops_whose_output_shows_the_mask_get_the_check_of_masks():
    model = load_shipped_blocks()["block_model_mlp"]
    assert model.random_space
    assert not CHECKS["random"].list_cases(model, "float32", "standard")
    assert CHECKS["random"].list_cases(OPS["dropout"], "float32", "quick")


def test_a_block_has_no_invalid_calls_though_it_has_two_inputs():
    assert not CHECKS["invalid"].list_cases(
        load_shipped_blocks()["block_graphs_add"], "float32", "full"
    )
    assert CHECKS["invalid"].list_cases(OPS["add"], "float32", "full")


def test_gradient_modes_reach_an_op_whose_first_output_is_no_float(request):
    @opcheck.op({"x": ("n", 8), "y": ("n", 8)}, sizes={"n": 3})
    def signs_and_product(x, y):
        return x > 0, np.multiply(x, y)

    def drops_a_lone_gradient(x, y):
        return x > 0, x * y if x.requires_grad else y * 0 + (x * y).detach()

    request.addfinalizer(lambda: USERS_OPS.pop("signs_and_product"))
    options = {"checks": "modes", "dtypes": "float32", "level": "standard"}
    results = opcheck.check("signs_and_product", lambda x, y: (x > 0, torch.mul(x, y)), **options)
    assert "pass" in {result.status for result in results}
    with pytest.raises(opcheck.CheckFailed, match=r"grad\.y"):
        opcheck.check("signs_and_product", drops_a_lone_gradient, **options)
