"""oneDNN's bfloat16 convolution gives garbage for some strided or padded calls on narrow images.

The first three calls were seen to fail on an Intel processor with AMX, and the last on an AMD one.
"""

import torch
import torch.nn.functional as F


def wrong_elements(conv, input_shape, weight_shape, channels_last=False, **options):
    """In the output and the weight gradient. Whole numbers this small are not rounded."""
    results = []
    for dtype in (torch.bfloat16, torch.float64):
        torch.manual_seed(0)
        x = torch.randint(-2, 3, input_shape).to(dtype)
        weight = torch.randint(-2, 3, weight_shape).to(dtype)
        weight = weight.mT.contiguous().mT if channels_last else weight
        y = conv(x, weight.requires_grad_(), **options)
        y.backward(torch.ones_like(y))
        results.append((y.double(), weight.grad.double()))
    return [(a != b).sum().item() for a, b in zip(*results, strict=True)]


torch.set_num_threads(2)
got = [
    wrong_elements(F.conv2d, (2, 3, 5, 7), (4, 3, 1, 5), stride=(1, 3)),
    wrong_elements(F.conv1d, (2, 8, 1), (8, 8, 3), stride=2, padding=1),
    wrong_elements(F.conv3d, (1, 1, 1, 1, 8), (1, 1, 3, 3, 3), padding=1),
    # This one leaves memory unwritten, which the wider calls between fill with other numbers.
    max(
        wrong_elements(F.conv1d, (2, 8, n), (8, 8, 3), channels_last=True, stride=2, padding=1)
        for n in (9, 1) * 10
    ),
]
assert got == [[0, 0]] * 4, f"{got} elements differ from the exact outputs and weight gradients"
