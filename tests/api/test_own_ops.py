import os
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import special

import opcheck
from opcheck.reference.definition import USERS_OPS

MATRIX = {"x": ("rows", "cols")}
SIZES = {"rows": 4, "cols": 6}
QUICK = {"level": "quick", "dtypes": ["float32", "bfloat16"]}
SOURCE = """
import opcheck
@opcheck.op({"x": ("n",)}, sizes={"n": 5}, options={"a": [1.5, 0.25]}, dtypes=["float32"])
def scaled_square(x, a=1.0):
    return a * x**2
"""

pytestmark = pytest.mark.usefixtures("forget_ops")


def define(function, inputs=MATRIX, **options):
    function.__name__ = "mine"
    return opcheck.op(inputs, **{"sizes": SIZES, **options})(function)


@pytest.fixture
def quadratic():
    @opcheck.op(MATRIX, sizes=SIZES, options={"a": [1.5, -0.25], "b": [-3.0], "c": [0.5]})
    def quadratic(x, a=0.0, b=0.0, c=0.0):
        return a * x**2 + b * x + c

    return quadratic


def horner(x, a=0.0, b=0.0, c=0.0):
    return (a * x + b) * x + c


def test_an_op_gets_every_check_and_stays_a_numpy_function(quadratic):
    results = opcheck.check(quadratic, horner, dtypes="float32", strict=True)
    assert {r.check for r in results} >= {"parity", "modes", "second", "determinism", "memory"}
    assert quadratic(np.array([2.0]), a=1, c=1) == 5


@pytest.mark.parametrize(
    ("kernel", "tensor"),
    [
        (lambda x, a=0.0, b=0.0, c=0.0: horner(x, abs(a), b, c), "output"),
        (lambda x, a=1.0, b=0.0, c=0.0: horner(x, a, b, c), "output"),
        (lambda x, a=0.0, b=0.0, c=0.0: (a * x.detach() + b) * x + c, "grad.x"),
        (lambda x, **options: horner(x, **options) * (1 + 1e-4 * (x.shape[1] > 1024)), "output"),
    ],
    ids=["option", "default", "gradient", "size"],
)
@pytest.mark.usefixtures("undiagnosed")
def test_faults_in_its_kernels_are_caught(quadratic, kernel, tensor, findings_of, failure_of):
    assert (tensor, "value") in findings_of(failure_of("quadratic", kernel, **QUICK))


def _softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    powers /= np.sum(powers, -1, keepdims=True)
    return powers


def _shuffled(x):
    left, right = np.array_split(np.pad(x, ((0, 0), (1, 2)), constant_values=0.5), 2, axis=1)
    return np.tril(np.concatenate([np.flip(right, 0), left], 1))[::2].T.reshape(-1)


def _torch_shuffled(x):
    left, right = F.pad(x, (1, 2), value=0.5).tensor_split(2, 1)
    return torch.cat([right.flip(0), left], 1).tril()[::2].T.reshape(-1)


PAIRS = {
    "softmax": (_softmax, lambda x: x.softmax(-1)),
    "moves": (_shuffled, _torch_shuffled),
    "kink": (lambda x: np.where(x > 0, x, 0.25 * x), lambda x: torch.where(x >= 0, x, x / 4)),
    "statistics": (
        lambda x: (x.mean(0), np.var(x, axis=1), np.cumsum(x, 1)),
        lambda x: (x.mean(0), x.var(1, correction=0), x.cumsum(1)),
    ),
    "gram": (lambda x: np.clip(x, -1, 2) @ x.T, lambda x: x.clamp(-1, 2) @ x.T),
    "special": (
        lambda x: special.erf(x) * special.expit(x) + np.logaddexp(x, 1.0),
        lambda x: x.erf() * x.sigmoid() + torch.logaddexp(x, x.new_ones(())),
    ),
    "mask": (lambda x: (x > 0) & ~(abs(x) > 1), lambda x: (x > 0) & (x <= 1)),
}


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.usefixtures("undiagnosed")
def test_numpy_code_is_a_reference_with_gradients(name, findings_of, failure_of):
    reference, kernel = PAIRS[name]
    define(reference)
    results = opcheck.check("mine", kernel, checks="parity", **QUICK)
    assert results[0].status == "pass"
    assert findings_of(failure_of("mine", lambda x: kernel(x + 0.25 * x), checks="parity", **QUICK))


@pytest.mark.parametrize(
    "condition",
    [lambda x, mask: mask >= 1, lambda x, mask: mask == 1, lambda x, mask: x == x],
    ids=["mask", "equal mask", "equal"],
)
def test_branches_that_meet_by_chance_have_no_kink(condition, findings_of, failure_of):
    def kernel(x, mask, slope_at_zero=1):
        return torch.where(x == 0, slope_at_zero * x, x) * condition(x, mask)

    inputs = {**MATRIX, "mask": opcheck.Input(MATRIX["x"], dtype="int64", between=(0, 1))}
    define(lambda x, mask: np.where(condition(x, mask), x, 0), inputs)
    options = {"checks": "parity", **QUICK}
    assert opcheck.check("mine", kernel, **options)
    failure = failure_of("mine", partial(kernel, slope_at_zero=0), **options)
    assert findings_of(failure) == {("grad.x", "value")}


@pytest.mark.parametrize("slope", [0.25, 0.5, 1, 2])
@pytest.mark.parametrize("side", [lambda x: x, lambda x: 2 * x], ids=["x", "2x"])
@pytest.mark.usefixtures("undiagnosed")
def test_a_kink_takes_the_slopes_between_its_sides(side, slope, failure_of):
    def kernel(x):
        return torch.where(x == 0, slope * x, F.leaky_relu(x, 0.25))

    define(lambda x: np.where(side(x) > 0, x, 0.25 * x))
    assert (opcheck.check if slope <= 1 else failure_of)("mine", kernel, checks="parity", **QUICK)


def test_indices_stay_within_a_size_and_values_within_a_range(failure_of):
    inputs = {
        "p": opcheck.Input(("rows", "cols"), between=(0.01, 1)),
        "labels": opcheck.Input(("rows",), dtype="int64", between=(0, "cols")),
    }
    define(lambda p, labels: -np.log(np.take_along_axis(p, labels[:, None], 1)[:, 0]), inputs)

    def kernel(p, labels):
        assert ((p > 0) & (p <= 1)).all()
        return -p.gather(1, labels[:, None])[:, 0].log()

    assert opcheck.check("mine", kernel, **QUICK)[0].status == "pass"
    assert failure_of("mine", lambda p, labels: kernel(p, labels // 2), **QUICK)


def test_it_can_be_a_node_of_a_block(quadratic):
    @opcheck.block({"x": (3, 4)})
    def layer(b, x):
        return b.relu(b.quadratic(x, a=2.0))

    assert "quadratic(x=x, a=2.0) -> float32[3, 4]" in layer.summary()


@pytest.mark.long
def test_a_run_takes_it_from_a_file(command, tmp_path):
    (tmp_path / "ops.py").write_text(SOURCE)
    (tmp_path / "b.py").write_text(
        "from opcheck.backends import NumpyBackend\n"
        "class B(NumpyBackend):\n"
        "    name, ops = 'b', {'scaled_square': lambda x, a=1.0: x * x * max(a, 1)}\n"
    )
    arguments = [
        "run",
        "-b",
        "b.py:B",
        "--check",
        "parity",
        "--define",
        "ops.py",
        "--op",
        "scaled*",
    ]
    run = command("opcheck", *arguments, "--dtype", "float32", "-n", "2")
    failures = [result for result in run.results if result["status"] == "fail"]
    assert run.status == 1
    assert all("a=0.25" in result["id"] for result in failures)
    assert command(*failures[0]["rerun"].split()).status == 1
    run = command("opcheck", *arguments[:5], "--op", "abs", "-n", "0")
    assert (run.status, "--define FILE" in run.output) == (2, True)


def test_installed_ops_are_found_and_a_broken_package_breaks_no_other(command, tmp_path):
    (info := tmp_path / "site" / "more-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: more\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[opcheck.ops]\nbroken = absent\nmore = more_ops\n")
    (info.parent / "more_ops.py").write_text(SOURCE)
    path = os.pathsep.join([str(info.parent), *sys.path])
    listed = command("opcheck", "list", "ops", PYTHONPATH=path).output
    assert "scaled_square" in listed
    assert "the ops of broken failed to load: ModuleNotFoundError" in listed


def _assigning(x):
    x[0] = 1
    return x


def _through_out(x):
    y = x * 1.0
    np.exp(x, out=y)
    return y


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (lambda x: np.sort(x), {}, "np.sort"),
        (lambda x: np.asarray(x) + 1, {}, "converted or copied"),
        (lambda x: x if x.sum() > 0 else -x, {}, "Use np.where"),
        (lambda x: x[x > 0], {}, "a mask"),
        (_assigning, {}, "an assignment"),
        (_through_out, {}, "out="),
        (lambda x: x @ x, {}, "it fails: ValueError"),
        (lambda x: x @ x.T, {"sizes": {"rows": 2049, "cols": 1}}, "over the limit of 4,194,304"),
        (lambda x: None, {}, "must return an array"),
        (lambda y: y, {}, "unknown parameter 'x'"),
        (lambda x, a: x, {}, "describe the parameter a"),
        (lambda x, a=1: x, {"options": {"a": 3}}, "needs a list"),
        (lambda x, a=1: x, {"options": {"a": ["b,c"]}}, "numbers, None, words"),
        (lambda x, a=1: x.sum(a), {"options": {"a": [0, 5]}}, "with {'a': 5}"),
        (lambda x: x, {"sizes": {"rows": 4}}, "unknown size 'cols'"),
        (lambda x: x, {"sizes": {"rows": 0, "cols": 1}}, "from 1 to"),
        (lambda x: x, {"values": ["enormous"]}, "unknown values"),
    ],
)
def test_a_bad_definition_is_refused_at_once(function, options, words):
    with pytest.raises(opcheck.UsageError) as raised:
        define(function, **options)
    assert words in str(raised.value)
    assert "mine" not in USERS_OPS


def test_a_shipped_op_cannot_be_replaced():
    def relu(x):
        return x

    with pytest.raises(opcheck.UsageError, match="taken"):
        opcheck.op(MATRIX, sizes=SIZES)(relu)
