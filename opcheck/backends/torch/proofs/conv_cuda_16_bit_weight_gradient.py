"""Some cuDNN convolutions round partial sums of the weight gradient to the 16-bit type."""

import torch
import torch.nn.functional as F


def wrong_elements(conv, input_shape, weight_shape, offset=0, **options):
    """Whole numbers this small add up exactly in float32, so one final rounding is all there is."""
    gradients = []
    for device, dtype in (("cuda", torch.bfloat16), ("cpu", torch.float64)):
        torch.manual_seed(0)
        x = torch.randint(-64, 64, input_shape).to(device, dtype)
        x = x.new_empty(offset + x.numel())[offset:].view_as(x).copy_(x)
        weight = x.new_ones(weight_shape).requires_grad_()
        y = conv(x, weight, **options)
        y.backward(torch.randint(-64, 64, y.shape).to(y))
        gradients.append(weight.grad.cpu().bfloat16())
    return (gradients[0] != gradients[1]).sum().item()


spread = {"stride": (1, 3), "padding": (0, 2), "dilation": (3, 2)}
got = [
    wrong_elements(F.conv1d, (8, 1, 3), (8, 1, 3), offset=1),
    wrong_elements(F.conv2d, (8, 16, 8, 8), (16, 8, 1, 1), groups=2, **spread),
    wrong_elements(F.conv3d, (2, 6, 3, 5, 7), (8, 3, 3, 3, 3), groups=2),
]
assert got == [0, 0, 0], f"in 1, 2 and 3 dimensions, {got} elements differ from the exact gradient"
