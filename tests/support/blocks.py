"""A block for parametrized tests. Each call builds a new one, which has no parameters yet."""

import opcheck


def stem():
    @opcheck.block({"x": ("batch", 4, 6, 7)}, sizes={"batch": 3})
    def stem(b, x):
        y = b.conv2d(x, b.parameter("weight", (5, x.shape[1], 3, 3)))
        return b.relu(
            b.batch_norm(y, b.state("mean", (5,)), b.state("var", (5,)), training=b.training)
        )

    return stem
