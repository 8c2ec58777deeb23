"""A whole power of a negative number has a gradient, which is judged."""

import pytest
import torch

import opcheck
from tests.support.modules import Apply
from tests.support.tensors import normal


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("power", [2, 3.0, -1])
def test_a_gradient_that_is_wrong_only_at_negative_bases_fails(
    power, dtype, model_failure, findings_of
):
    def kernel(input, exponent):
        return input.where(input > 0, input.detach()) ** exponent

    arguments = Apply(lambda x: torch.pow(x, power)), (normal(4, 60) - 0.5).to(dtype)
    assert "grad.input" in opcheck.check_model(*arguments)[0].judged
    failure = model_failure(*arguments, kernels={"pow": kernel})
    assert findings_of(failure) == {("grad.input", "value")}
