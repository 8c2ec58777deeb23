"""An op of your own. Run it with: pytest examples/test_quadratic.py"""

import opcheck


@opcheck.op(
    {"input": ("rows", "cols")},
    sizes={"rows": 5, "cols": 19},
    options={"a": [1.5, -0.25], "b": [-3.0, 0.5], "c": [0.5]},
)
def quadratic(input, a=0.0, b=0.0, c=0.0):
    return a * input**2 + b * input + c


def horner(x, a=0.0, b=0.0, c=0.0):
    return (a * x + b) * x + c


def test_quadratic():
    opcheck.check("quadratic", horner, dtypes=["float16", "float32"])
