import ast
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import opcheck
from opcheck.backends.jax import JaxBackend, next_key
from opcheck.backends.jax.kernels import KERNELS
from opcheck.blocks.shipped import SUMMARIES
from opcheck.checks import CHECKS
from opcheck.core.known.file import load_issues
from opcheck.reference.ops import OPS

ROOT = Path(__file__).parents[3]
PACKAGE = ROOT / "opcheck" / "backends" / "jax"
ON_JAX = {"arrays": "jax", "device": "cpu", "dtypes": "float32", "level": "quick"}


def usual(op, **options):
    """The arguments of `check` for the calls at the usual sizes, which compile only once."""
    first = CHECKS["parity"].list_cases(OPS[op], "float32", "quick")[0]
    return ON_JAX | {"where": lambda case: case.params == first.params} | options


def passed(results):
    return {result.check for result in results if result.status == "pass"}


def in_python(source):
    done = subprocess.run([sys.executable, "-c", source], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_sound_kernel_passes_in_64_bits_and_leaves_jax_as_it_was():
    before = dict(jax.config.values)
    results = opcheck.check("tanh", jnp.tanh, **usual("tanh", dtypes="float64", level="standard"))
    assert passed(results) >= {"parity", "modes", "second", "memory"}
    assert jax.config.values == before


def test_a_kernel_is_jitted_and_has_64_bits_only_where_the_case_does():
    seen = set()

    def neg(x):
        seen.add((isinstance(x, jax.core.Tracer), x.dtype.name, jnp.zeros(1).dtype.name))
        return -x

    opcheck.check("neg", neg, **usual("neg", dtypes=["float16", "float64"], checks="parity"))
    assert seen == {(True, "float16", "float32"), (True, "float64", "float64")}


def with_slope(slope):
    tanh = jax.custom_jvp(lambda x: jnp.tanh(x))
    tanh.defjvps(lambda tangent, y, x: tangent * slope(y))
    return tanh


@pytest.mark.parametrize(
    ("kernel", "finding"),
    [
        (lambda x: jnp.tanh(x) * 1.001, ("output", "value")),
        (lambda x: jnp.tanh(x).astype("float16"), ("output", "dtype")),
        (with_slope(lambda y: 1 - y), ("grad.input", "value")),
        (with_slope(lambda y: jax.lax.stop_gradient(1 - y * y)), ("grad.grad.input", "value")),
        (lambda x: jnp.tanh(x) if x.sum() else x, ("forward", "exception")),
    ],
)
def test_planted_faults_fail(kernel, finding, failure_of, findings_of):
    failure = failure_of("tanh", kernel, **usual("tanh", checks=["parity", "second"]))
    assert finding in findings_of(failure)


def test_state_is_a_ref_that_is_updated_once_for_each_call():
    def batch_norm(x, mean, variance, weight, bias, training):
        assert isinstance(mean, jax.Ref)
        return KERNELS["batch_norm"](x, mean, variance, weight, bias, training)

    options = usual("batch_norm", checks=["modes", "second"])
    assert passed(opcheck.check("batch_norm", batch_norm, **options)) == {"modes", "second"}


def test_state_that_is_left_alone_fails(failure_of, findings_of):
    def forgetful(x, mean, variance, weight, bias, training):
        return KERNELS["batch_norm"](x, mean, jax.new_ref(variance[...]), weight, bias, training)

    failure = failure_of("batch_norm", forgetful, **usual("batch_norm", checks="parity"))
    assert {tensor for tensor, _ in findings_of(failure)} == {"running_var"}


def dropout_with(key):
    def dropout(x, p=0.5, training=True):
        return jnp.where(jax.random.bernoulli(key(), 1 - p, x.shape), x / (1 - p), 0)

    return dropout


def test_next_key_is_fresh_and_repeats_after_a_seed_where_a_fixed_key_fails(
    failure_of, findings_of
):
    options = ON_JAX | {"checks": "random", "where": lambda case: case.params["rate"] == 0.5}
    assert passed(opcheck.check("dropout", dropout_with(next_key), **options)) == {"random"}
    failure = failure_of("dropout", dropout_with(lambda: jax.random.key(0)), **options)
    assert {symptom for _, symptom in findings_of(failure)} == {"randomness"}


def test_two_keys_of_one_call_differ_and_there_are_none_outside_a_call():
    first, second = JaxBackend().compile(lambda: [next_key(), next_key()])()
    assert first != second
    with pytest.raises(RuntimeError, match="only inside a kernel"):
        next_key()


def test_subnormal_inputs_may_count_as_zero_on_a_cpu():
    for op in ("sqrt", "logical_not"):
        options = ON_JAX | {"checks": "parity", "where": "*values=edges"}
        assert passed(opcheck.check(op, getattr(jnp, op), **options)) == {"parity"}


@pytest.mark.parametrize(
    ("platform", "setting", "cut"),
    [
        ("cpu", None, None),
        ("gpu", None, "tf32"),
        ("gpu", "tensorfloat32", "tf32"),
        ("gpu", "highest", None),
        ("gpu", "BF16_BF16_F32", "bfloat16"),
    ],
)
def test_the_declared_precision_is_the_one_in_force(platform, setting, cut):
    backend = JaxBackend()
    backend._device = SimpleNamespace(platform=platform)
    with jax.default_matmul_precision(setting):
        declared = backend.precision(OPS["matmul"].spec, "float32")
    assert declared == opcheck.Precision(matmul_input=cut, flush_to_zero=platform == "cpu")


@pytest.mark.parametrize(
    ("device", "words"),
    [("tpu", "JAX has no device tpu"), ("cpu:7", "no device cpu:7, only"), ("cpu:x", "Use None")],
)
def test_a_missing_device_is_reported_and_not_replaced(device, words):
    with pytest.raises(opcheck.UsageError, match=words):
        opcheck.check("neg", jnp.negative, **ON_JAX | {"device": device})


def test_without_jax_the_backend_names_the_fix():
    source = """
import sys
sys.modules["jax"] = None
from opcheck.backends.discovery import load
print(load("jax").missing())
"""
    assert 'pip install "/path/to/opcheck[jax]"' in in_python(source)


def test_opcheck_does_not_import_jax_and_the_backend_does_not_start_it():
    source = """
import sys, opcheck.backends.discovery
print("jax" in sys.modules)
import opcheck.backends.jax.shipped, jax._src.xla_bridge
print(jax._src.xla_bridge.backends_are_initialized())
"""
    assert in_python(source).split() == ["False", "False"]


def test_the_package_imports_only_public_names():
    imported = set()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level
                imported |= {(node.module, alias.name) for alias in node.names}
            elif isinstance(node, ast.Import):
                imported |= {(alias.name, None) for alias in node.names}
    public = {
        (m, name) for m in ("opcheck", "opcheck.backends") for name in import_module(m).__all__
    }
    ours = {pair for pair in imported if pair[0].partition(".")[0] == "opcheck"}
    outside = {pair for pair in ours if not pair[0].startswith("opcheck.backends.jax")}
    assert ("opcheck.backends", "ArrayBackend") in outside <= public


def test_it_has_only_dense_ops_of_the_catalogue():
    dense = {name for name, op in OPS.items() if op.spec.family != "sparse"}
    assert {"add", "matmul", "ctc_loss"} <= KERNELS.keys() <= dense


@pytest.mark.long
def test_a_sample_of_the_shipped_backend_passes(command):
    ops = [
        "gelu",
        "conv_transpose2d",
        "max_pool2d",
        "embedding",
        "adam",
        "ctc_loss",
        "block_usage_twice",
    ]
    selection = [word for op in ops for word in ("--op", op)]
    selection += ["--check", "parity", "--check", "invalid", "--dtype", "float32", "--sample", 2]
    run = command("opcheck", "run", "-b", "jax", "-n", 0, *selection)
    assert run.status == 0, run.output
    assert {result["op"] for result in run.results if result["status"] == "pass"} == set(ops)


def test_every_known_issue_has_a_script_that_needs_no_opcheck():
    issues = load_issues(PACKAGE / "known.toml", [*OPS, *SUMMARIES], CHECKS)
    scripts = {PACKAGE / issue.script for issue in issues}
    assert scripts == set((PACKAGE / "proofs").glob("*.py"))
    assert all(issue.versions for issue in issues)
    for script in scripts:
        assert "opcheck" not in script.read_text()
        assert isinstance(ast.parse(script.read_text()).body[-1], ast.Assert)
