"""A whole power of a negative number has a gradient, which is judged."""

import pytest
import torch

import opcheck
from tests.api.test_compare import normal
from tests.api.test_model_gaps import Apply
from tests.api.test_models import failure_of
from tests.helpers import findings_of


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("power", [2, 3.0, -1])
def test_a_gradient_that_is_wrong_only_at_negative_bases_fails(power, dtype):
    def kernel(input, exponent):
        return input.where(input > 0, input.detach()) ** exponent

    arguments = Apply(lambda x: torch.pow(x, power)), (normal(4, 60) - 0.5).to(dtype)
    assert "grad.input" in opcheck.check_model(*arguments)[0].judged
    failure = failure_of(*arguments, kernels={"pow": kernel})
    assert findings_of(failure) == {("grad.input", "value")}
