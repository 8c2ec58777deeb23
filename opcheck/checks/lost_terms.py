"""The parity cases on which one lost or doubled term of a long sum shows."""

from collections.abc import Iterator

from opcheck.cases.exact_sums import CANCELLING, LONG_AXIS
from opcheck.cases.generate import CaseGenerator, generate_cases
from opcheck.cases.space import Point
from opcheck.core.case import Case
from opcheck.reference.definition import Op

# In float64 no sum is long enough to hide a term.
_DTYPES = ("float16", "bfloat16", "float32")
# The ops that add up their data or their upstream gradient. After an exponential nothing cancels.
_FAMILIES = ("products", "convolution", "lookup", "normalisation", "devices")
_OTHERS = """
    sum mean var cumsum vector_norm add sub mul prelu broadcast_like index_select index_add
    avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    mse_loss l1_loss sparse_dot sparse_linear gather scatter_add scatter_reduce index_put int4_mm
    add_rms_norm grouped_mm causal_conv1d
""".split()  # noqa: SIM905
_LONG = 4097
# Each dtype has another cover, so between them a third of each meets most options on each axis.
_ONE_IN = 3


def list_cases(op: Op, dtype: str, level: str) -> list[Case]:
    if dtype not in _DTYPES or not (op.spec.family in _FAMILIES or op.spec.name in _OTHERS):
        return []
    return generate_cases(_list_points, op.space, op.spec.name, dtype, level)


def _list_points(generator: CaseGenerator) -> Iterator[list[Point]]:
    sizes = {name: s.most for name, s in generator.space.sizes.items() if s.most >= LONG_AXIS}
    own = {"values": CANCELLING}
    longest = [generator.resize(name, n) | own for name, n in sizes.items()]
    varied = [
        generator.lengthen(options | generator.small_sizes | own, name, min(n, _LONG))
        for name, n in sizes.items()
        for options in generator.cover(generator.options, f"{CANCELLING} {name}")
    ]
    yield from ([], longest + varied[::_ONE_IN], varied)
