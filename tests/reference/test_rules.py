"""The registries that say how ATen's and NumPy's functions are modelled."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from opcheck.core.errors import Unmodelled
from opcheck.reference.engine import as_var
from opcheck.reference.frontends import numpy
from opcheck.reference.frontends.aten import noise, rules
from tests.support.ties import normal


def test_every_aten_rule_is_for_an_operation_that_exists():
    unknown = {name for name in rules.RULES if not hasattr(torch.ops.aten, name)}
    assert unknown == {"scatter_sum", "scatter_amax", "scatter_amin"}


def test_a_new_aten_rule_makes_an_operation_usable(compare_refusal, passes, fails):
    x = normal(5, 7).requires_grad_()
    with patch.dict(rules.RULES):
        del rules.RULES["softshrink_backward"]
        assert "softshrink_backward" in compare_refusal(F.softshrink, F.softshrink, x)
        rules.register("softshrink_backward", noise.move)
        passes(F.softshrink, F.softshrink, x, gradients=True)
        fails(lambda x: F.softshrink(x) + x - x.detach(), F.softshrink, x, gradients=True)


def test_a_new_numpy_rule_makes_a_function_usable():
    x = numpy.Traced(as_var(np.array([-2.0, 3.0])))
    with pytest.raises(Unmodelled, match="fabs"):
        np.fabs(x)
    with patch.dict(numpy.RULES, {np.fabs: numpy.RULES[np.absolute]}):
        assert np.fabs(x).var.exact.tolist() == [2, 3]
