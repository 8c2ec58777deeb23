"""What no known issue excuses, whether `opcheck expect` or the user wrote it."""

import shutil
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import opcheck
from opcheck.tools.expect.case_globs import find_covering_globs

SAVED = Path(__file__).parents[1] / "saved"
KERNELS = """
def last_wrong(x, count=1):
    y = np.array(-x, order="C")
    y.reshape(-1)[-count:] += 3
    return y

def not_empty(x, error=ValueError, most=2**31):
    if not 0 < x.size < most:
        raise error(f"cannot take {x.size} elements")
    return np.abs(x)

def in_float16(x, dim):
    y = np.empty_like(x)
    total = np.zeros_like(np.moveaxis(x, dim, 0)[:1].sum(0))
    for row, out in zip(np.moveaxis(x, dim, 0)[:, None], np.moveaxis(y, dim, 0)[:, None]):
        out[...] = total = total + row[0]
    return y
"""
ACCEPTED = "{'neg': last_wrong, 'abs': not_empty}"
WORSE = {
    "zeros": "{'neg': np.zeros_like}",
    "negated": "{'neg': np.positive}",
    "always raises": "{'abs': lambda x: not_empty(x, most=0)}",
    "raises on large inputs": "{'abs': lambda x: not_empty(x, most=1000)}",
    "raises another type": "{'abs': lambda x: not_empty(x, MemoryError)}",
}


@pytest.fixture
def run(command, numpy_backend):
    """Run NumPy kernels: those of `ACCEPTED`, with some replaced."""

    def start(changed="{}", *options, ops=("neg", "abs"), dtype="float32"):
        backend = numpy_backend(f"{ACCEPTED} | {changed}", "forward_only = ['*']\n", KERNELS)
        selection = [*(f"--op={op}" for op in ops), f"--dtype={dtype}", "--check=parity"]
        return command("opcheck", "run", "-b", backend, *selection, "-n", 0, *options)

    return start


def entries_in(folder):
    document = tomllib.loads((folder / "opcheck-known.toml").read_text("utf-8"))
    return {entry["name"]: entry for entry in document["issue"]}


def failing_ops(finished):
    return {r["op"] for r in finished.results if r.get("findings") and not r.get("known")}


@pytest.mark.long
def test_expect_accepts_the_faults_that_it_saw_and_none_worse(run, command, tmp_path):
    assert run().status == 1
    assert command("opcheck", "expect").status == 0
    assert [run("{}", "--seed", seed).status for seed in (0, 1)] == [0, 0]
    entries = entries_in(tmp_path)
    assert entries["own-abs-exception"]["messages"] == ["ValueError: cannot take *"]
    assert entries["own-abs-exception"]["cases"] == ["*cols=0*", "*rows=0*"]
    assert entries["own-neg"]["wrong_elements"] == 2
    assert len((tmp_path / "opcheck-known.toml").read_text("utf-8").splitlines()) < 50

    longer_tail = "{'neg': lambda x: last_wrong(x, 8)}"
    for kernels in (*WORSE.values(), longer_tail):
        worse = run(kernels)
        assert (worse.status, failing_ops(worse)) == (1, {kernels[2:5]}), kernels
    assert "does not excuse output: more than 2 elements are wrong" in worse.output


@pytest.mark.long
def test_the_broad_entries_of_format_1_excuse_nothing_worse(run, command, tmp_path):
    shutil.copy(SAVED / "known1.toml", tmp_path / "opcheck-known.toml")
    assert not any("cases" in entry for entry in entries_in(tmp_path).values())
    for kernels in WORSE.values():
        worse = run(kernels)
        lengths = [r for r in worse.results if r["op"] == kernels[2:5] and "cols=4097" in r["id"]]
        assert worse.status == 1
        assert lengths
        assert not any(result.get("known") for result in lengths), kernels

    # Where the last element is the only one, nothing of the answer is left, so that must be said.
    same = run()
    left = [r["findings"][0] for r in same.results if r.get("findings") and not r.get("known")]
    assert {sum(finding["picture"]["histogram"]) for finding in left} == {1}
    assert command("opcheck", "expect", "--add").status == 0
    assert run().status == 0


@pytest.mark.long
def test_results_in_format_1_give_entries_that_hold(run, command, tmp_path):
    assert command("opcheck", "expect", SAVED / "failures1.jsonl.xz").status == 0
    # Garbage is accepted only in tensors of one element.
    assert entries_in(tmp_path).keys() >= {"own-neg", "own-neg-garbage"}
    assert run().status == 0
    assert failing_ops(run(f"{WORSE['zeros']} | {WORSE['raises on large inputs']}")) == {
        "neg",
        "abs",
    }


def test_expect_says_that_a_kernel_which_always_raises_cannot_be_accepted(run, command):
    run(WORSE["always raises"])
    expected = command("opcheck", "expect")
    assert (expected.status, "not checked: output" in expected.output) == (1, True)
    assert run(WORSE["always raises"]).status == 1


@pytest.mark.long
def test_expect_states_the_precision_of_a_16_bit_sum_which_holds_on_other_data(
    run, command, tmp_path
):
    def cumsum(kernel, seed):
        return run(f"{{'cumsum': {kernel}}}", "--seed", seed, ops=["cumsum"], dtype="float16")

    narrow = "lambda x, dim: in_float16(x, dim) if x.ndim else x"
    assert cumsum(narrow, 0).status == 1
    assert command("opcheck", "expect").status == 0
    assert entries_in(tmp_path)["own-cumsum-16-bit-sums"]["precision"] == {"accumulator": "tested"}
    assert [cumsum(narrow, seed).status for seed in (0, 1, 2)] == [0, 0, 0]
    assert cumsum("lambda x, dim: np.zeros_like(x)", 0).status == 1


@pytest.fixture
def entry(tmp_path):
    """Write a file with one entry, and return its path."""

    def write(fields, ops="neg", version=2):
        path = tmp_path / "known.toml"
        opening = f'format = {version}\n[[issue]]\nname = "it"\nops = "{ops}"\nreason = "x"\n'
        path.write_text(opening + fields.replace("; ", "\n"))
        return path

    return write


BROAD = 'symptoms = ["value", "nonfinite"]; ceiling = 1e30'
USUAL = {"dtypes": "float32", "where": "*:rows=5,cols=19", "checks": "parity"}


def spoilt(y, value, count=1):
    return y + torch.where(torch.arange(y.numel()).view(y.shape) < count, value, 0)


@pytest.mark.parametrize("factor", [0, -1, 1e-9, 1e9, torch.nan, torch.inf])
def test_no_ceiling_excuses_an_answer_that_is_no_nearer_than_zeros(entry, factor, failure_of):
    options = USUAL | {"known": entry(BROAD, version=1)}
    assert opcheck.check("neg", lambda x: spoilt(-x, 1e9), **options)[0].known == "it"
    failure = failure_of("neg", lambda x: -x * factor, **options)
    assert "the known issue it does not excuse output: the answer is no nearer" in str(failure)

    named = entry(f'{BROAD}; garbage = true; cases = "rows=5,cols=19*"')
    assert opcheck.check("neg", lambda x: -x * factor, **USUAL, known=named)[0].known == "it"


def test_garbage_may_be_held_to_answers_that_are_not_all_zeros(entry, failure_of):
    known = entry(f'{BROAD}; garbage = true; except_zeros = true; cases = "rows=5,cols=19*"')
    assert opcheck.check("neg", lambda x: x * 1, **USUAL, known=known)[0].known == "it"
    failure = failure_of("neg", lambda x: x * 0, **USUAL, known=known)
    assert "does not excuse output: the answer is zero throughout" in str(failure)


def test_compare_and_check_model_hold_their_entries_too(entry):
    x = torch.linspace(-2, 2, 64).view(4, 16)
    options = {"known": entry(BROAD, "compare*", version=1), "where": "*", "level": "quick"}
    assert any(r.known for r in opcheck.compare(lambda x: x.exp() * 1.5, torch.exp, x, **options))
    with pytest.raises(opcheck.CheckFailed, match="no nearer to the exact one than zeros"):
        opcheck.compare(lambda x: x * 0, torch.exp, x, **options)

    model, known = torch.nn.Tanh(), entry(BROAD, "tanh", version=1)
    opcheck.check_model(model, x, kernels={"tanh": lambda x: x.tanh() * 1.5}, known=known)
    with pytest.raises(opcheck.CheckFailed, match="no nearer to the exact one than zeros"):
        opcheck.check_model(model, x, kernels={"tanh": lambda x: x * 0}, known=known)


def test_a_known_nan_does_not_excuse_the_other_elements(entry, failure_of):
    options = USUAL | {"known": entry('symptoms = "nonfinite"', version=1), "gradients": False}
    options["where"] = "*:rows=5,cols=19,gradients=off"
    assert opcheck.check("neg", lambda x: spoilt(-x, torch.nan), **options)[0].known == "it"
    failure = failure_of("neg", lambda x: spoilt(x * -0.9, torch.nan), **options)
    assert "among the others: got" in str(failure)
    assert failure_of("neg", lambda x: x * torch.nan, **options)


def test_no_ceiling_excuses_state_that_is_left_as_it_was(entry, failure_of):
    def batch_norm(rate):
        def kernel(x, mean, var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5):
            return F.batch_norm(x, mean, var, weight, bias, training, momentum * rate, eps)

        return kernel

    known = entry(f'{BROAD}; tensors = "running_*"', "batch_norm")
    options = {"dtypes": "float32", "checks": "parity", "level": "quick", "known": known}
    options["where"] = lambda case: case.id.count("=") == 3 and case.params["batch"] == 2
    assert any(result.known for result in opcheck.check("batch_norm", batch_norm(0.9), **options))
    assert "or than no update at all" in str(failure_of("batch_norm", batch_norm(0), **options))


@pytest.mark.parametrize(
    ("bound", "words"),
    [("wrong_elements = 8", "more than 8 elements"), ("wrong_share = 0.1", "more than 0.1 of")],
)
def test_an_entry_bounds_how_much_of_a_tensor_is_wrong(entry, bound, words, failure_of):
    options = USUAL | {"known": entry(f"{BROAD}; {bound}")}
    assert opcheck.check("neg", lambda x: spoilt(-x, 1.0, 8), **options)[0].known == "it"
    assert words in str(failure_of("neg", lambda x: spoilt(-x, 1.0, 10), **options))


def summed_in_its_dtype(x, dim):
    rows = x.detach().movedim(dim, 0).clone()
    for index in range(1, len(rows)):
        rows[index] += rows[index - 1]
    return rows.movedim(0, dim)


@pytest.mark.parametrize(
    ("case", "factor", "words"),
    [
        ("length=65,rows=3", 1.1, "too large for accumulator=bfloat16"),
        # The sum stalls at 256, and the budget is so wide that zeros are within it.
        ("length=4097,rows=3,values=constant", 0, "no nearer to the exact one than zeros"),
        ("length=4097,rows=3,values=constant", -1, "no nearer to the exact one than zeros"),
    ],
)
def test_an_entry_with_a_precision_is_judged_by_it(entry, case, factor, words, failure_of):
    known = entry('symptoms = "value"; precision = { accumulator = "tested" }', "cumsum")
    options = {"checks": "parity", "dtypes": "bfloat16", "known": known, "gradients": False}
    options["where"] = f"cumsum:bfloat16:{case},gradients=off"
    [result] = opcheck.check("cumsum", summed_in_its_dtype, **options)
    assert result.known == "it"
    assert list(result.findings[0].budget_under) == ["accumulator=bfloat16"]
    failure = failure_of("cumsum", lambda x, dim: summed_in_its_dtype(x, dim) * factor, **options)
    assert words in str(failure)


def test_a_known_error_in_one_run_of_a_case_hides_no_fault_in_another(entry, failure_of):
    def tanh(shares_its_output):
        kept = []

        class Tanh(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                kept[:] = [y := x.tanh()]
                ctx.own = y
                return y * 1.01

            @staticmethod
            def backward(ctx, gradient):
                return gradient * (1 - (kept[0] if shares_its_output else ctx.own) ** 2)

        return Tanh.apply

    known = entry('symptoms = "value"; tensors = "output"; ceiling = 0.02', "tanh")
    options = {"dtypes": "float32", "checks": "memory", "known": known}
    options["where"] = "*:rows=5,cols=19,ordeal=held"
    opcheck.check("tanh", tanh(False), **options)
    assert "grad.input: got" in str(failure_of("tanh", tanh(True), **options))


WORDS = st.sampled_from(["rows=0", "rows=1", "rows=17", "p=0.5", "p=0", "x@[a]*", "a=b", "aa=b"])
CASES = st.sets(st.lists(WORDS, max_size=4, unique=True).map(",".join), max_size=12)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(CASES, CASES)
def test_the_globs_that_expect_writes_match_the_failures_and_no_other_case(wanted, others):
    globs = find_covering_globs(wanted, others)
    assert {case for case in wanted | others if any(fnmatchcase(case, g) for g in globs)} == wanted
    assert len(globs) <= len(wanted)


def test_a_gradient_that_is_known_to_be_missing_in_every_case_is_not_checked(entry, failure_of):
    known = entry('symptoms = "missing"; tensors = "grad.other"', "mul")
    options = {"dtypes": "float32", "checks": "parity", "level": "quick", "known": known}

    def mul(drops):
        return lambda x, y: x * (y.detach() if torch.is_tensor(y) and drops(y) else y)

    opcheck.check("mul", mul(lambda y: y.numel() > 1000), **options)
    assert "not checked: grad.other" in str(failure_of("mul", mul(lambda y: True), **options))
