"""A block: run with pytest, or with `opcheck run --block examples/test_my_block.py`."""

import opcheck


@opcheck.block({"x": ("batch", 3, 8, 8)}, sizes={"batch": 2})
def stem(b, x):
    y = b.conv2d(x, b.parameter("weight", (4, x.shape[1], 3, 3)), padding=1)
    mean, variance = b.state("mean", (4,)), b.state("variance", (4,))
    return b.relu(b.batch_norm(y, mean, variance, training=b.training))


def test_stem():
    opcheck.check(stem, dtypes="float32")
