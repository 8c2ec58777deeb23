"""The command line and the pytest plugin, in real processes."""

import shlex
import signal
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest

from opcheck.backends.torch.kernels import ON_CPU
from opcheck.checks import CHECKS
from opcheck.core.files.header import StoredPlan
from opcheck.core.known.file import load_issues
from opcheck.core.validation import convert
from opcheck.reference.frontends.blocks import load_shipped_blocks
from opcheck.reference.ops import OPS
from opcheck.runner.catalogue import load_catalogue
from tests.support.known_issues import ENTRY

NEG = ("--op", "neg", "--dtype", "float32", "--check", "parity")
SUITES = ("--pyargs", "opcheck.suites", "-q")
PARITY = ("--opcheck-check", "parity")
EXAMPLES = Path(__file__).parents[2] / "examples"
# Prints each script that ends in neither an AssertionError nor a crash. They share one import.
UNPROVEN = """
import os, runpy, sys, torch
for script in sys.argv[1:]:
    if not os.fork():
        try:
            runpy.run_path(script, run_name="__main__")
        except AssertionError:
            os._exit(77)
        os._exit(0)
    if 0 <= os.waitstatus_to_exitcode(os.wait()[1]) != 77:
        print("unproven:", script, flush=True)
"""


def unproven(scripts):
    command = [sys.executable, "-c", UNPROVEN, *scripts]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [Path(line).stem for line in lines.splitlines() if line.startswith("unproven:")]


def test_only_an_assertion_or_a_crash_proves_a_fault(tmp_path):
    texts = {"wrong": "assert 0", "crash": "import os; os.abort()", "right": "", "broken": "1 / 0"}
    for name, text in texts.items():
        (tmp_path / f"{name}.py").write_text(text)
    assert unproven(tmp_path / f"{name}.py" for name in texts) == ["right", "broken"]


@pytest.mark.long
def test_a_quick_run_finds_the_layer_norm_bug(command):
    run = command("opcheck", "run", "--op=layer_norm", "--dtype=bfloat16", "-n", 0)
    assert run.status == 0, run.output
    findings = [finding for result in run.results for finding in result.get("findings", ())]
    assert any(f["tensor"] == "grad.bias" and f["error"] > 0.4 for f in findings)


@pytest.mark.long
def test_each_op_passes_its_usual_case(command):
    selection = ("--dtype=float32", "--check=parity", "--sample=1")
    run = command("opcheck", "run", "-n", 0, *selection)
    assert run.status == 0, run.output
    assert {result["op"] for result in run.results if result["status"] == "pass"} >= {*ON_CPU}


@pytest.mark.long
def test_the_default_run_is_clean(command):
    run = command("opcheck", "run", "-n", 2, "--allow-confirmed")
    assert run.status == 0, run.output
    header, *results = run.lines
    assert header["format"] == 2
    assert header["plan"]["backends"] == ["torch-cpu"]
    assert len({result["id"] for result in results}) == sum(
        convert(header["plan"], StoredPlan).count_results().values()
    )
    assert {result["op"] for result in results if result["status"] == "pass"} == {
        *ON_CPU,
        *load_shipped_blocks(),
    }
    assert all(
        result.keys() >= {"id", "op", "backend", "dtype", "check", "status"} for result in results
    )
    assert sum(result["status"] == "inconclusive" for result in results) < len(results) / 100
    assert {(r["op"], r.get("kernel")) for r in results if r["status"] == "pass"} == {
        (op, kernel) for op, _, kernel, _ in convert(header["plan"], StoredPlan).count_results()
    }
    assert any(r.get("known") == "fused-sgd-16-bit" for r in results)
    assert all(f">{op}</th>" in run.page for op in OPS)

    # Whatever was excused on this processor must be PyTorch's fault on this processor.
    matched = {name for result in results for name in result.get("known", "").split()}
    path = Path(str(files("opcheck.backends.torch") / "known.toml"))
    shipped = load_issues(path, load_catalogue(), CHECKS)
    scripts = {path.parent / issue.script for issue in shipped if issue.name in matched}
    assert unproven(scripts) == []


def test_a_failure_exits_1_and_its_rerun_command_shows_it_again(command, backend_file):
    source = backend_file('{"neg": lambda x: print("hello") or -x - 1}')
    run = command("opcheck", "run", "-b", source, "-b", "torch-cpu", "--seed", 7, *NEG)
    assert run.status == 1
    assert "FAILED" in run.output
    assert "hello" not in run.output
    assert {r["status"] for r in run.results if r["backend"] == "torch-cpu"} == {"pass"}
    failed = run.results[0]
    again = command(*shlex.split(failed["rerun"]))
    assert again.status == 1
    assert failed["findings"][0]["text"].splitlines()[0] in again.output
    assert "hello" in again.output
    assert "<float32 [5, 19] strides [19, 1]>" in again.output
    assert command("opcheck", "repro", failed["id"], "-b", "torch-cpu").status == 0


@pytest.mark.long
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run --op sofmax", "Nearest: softmax"),
        ("run --op relu --op 'zzz*'", "unknown op 'zzz*'"),
        ("run -b torch-gpu", "Nearest: torch-cpu"),
        ("run --dtype flot32", "Nearest: float32"),
        ("run --check parrity", "Nearest: parity"),
        ("run --level ful", "Nearest: full"),
        ("run --op exp --dtype int32", "exp has no cases in int32"),
        ("run --op exp --check invalid", "exp has no cases for invalid"),
        ("run -b torch-cuda", "torch-cuda cannot run here"),
        ("run -b absent.py:Acme", "not a Python file"),
        ("run -n lots", "-n takes auto"),
        ("run --op neg --out reports/results.jsonl", "cannot write results"),
        ("run --timeout 0", "over 0"),
        ("run --timeout nan", "over 0"),
        ("run --sanitizer racechek", "Nearest: racecheck"),
        ("run --toggle FAST=1 --check parity", "would not be tried"),
        ("run --toggle FAST", "FAST=0,1"),
        ("repro torch-cpu:memory:neg:float32:ordeal=gards", "Nearest: guards"),
        ("repro torch-cpu:memory:neg:float32:ordeal=repeats", "do not go with"),
        ("repro torch-cpu:toggles:neg:float32:+A-B=1", "no variable's name"),
        ("list op", "Nearest: ops"),
        ("repro nonsense", "is no id"),
        ("repro acme:parity:neg:float32:", "-b file.py:Class"),
    ],
)
def test_bad_usage_exits_2_and_keeps_earlier_results(command, tmp_path, arguments, words):
    earlier = tmp_path / "reports" / "results.jsonl"
    earlier.parent.mkdir()
    earlier.write_text("earlier")
    run = command("opcheck", *shlex.split(arguments))
    assert (run.status, earlier.read_text()) == (2, "earlier")
    assert words in run.output
    assert "Traceback" not in run.output


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ops": '{"sofmax": abs}'}, "Nearest: softmax"),
        ({"ops": "{}", "body": "name = 'a b'"}, "needs a `name`"),
        ({"ops": "{}", "body": "name = 'torch-cpu'"}, "its own name"),
        ({"ops": "{}", "body": "nondeterministic = ['index_ad']"}, "Nearest: index_add"),
        ({"ops": "{}", "body": "nondeterministic = 'sum'"}, "must be a list"),
        ({"ops": "{}", "body": "toggles = ['FAST']"}, "list of opcheck.Toggle"),
        ({"ops": "1 / 0"}, "ZeroDivisionError"),
        ({"ops": "os._exit(9)"}, "exited with status 9"),
    ],
)
def test_a_broken_backend_exits_2(command, numpy_backend, options, words):
    run = command("opcheck", "run", "-b", numpy_backend(**options), *NEG)
    assert run.status == 2
    assert words in run.output


@pytest.mark.long
def test_a_run_that_checked_nothing_is_not_green(command):
    source = f"{EXAMPLES / 'acme/src/acme/__init__.py'}:Acme"
    run = command("opcheck", "run", "-b", source, "-b", "torch-cpu", *NEG)
    assert run.status == 1
    assert "nothing was checked on acme" in run.output
    assert command("pytest", *SUITES, "--opcheck-backend", source, *PARITY, "-k", "neg").status == 1
    run = command("opcheck", "run", "-b", source, "--op=neg", "--op=silu", "--dtype=float16")
    assert (run.status, "FAILED: not checked on acme: neg" in run.output) == (1, True)


@pytest.mark.parametrize(("signal_name", "workers"), [("SIGINT", 1), ("SIGKILL", 2)])
def test_an_interrupted_run_keeps_its_results_and_exits_3(
    command, signs_backend, signal_name, workers
):
    # The kernel signals the process that started its backend: the only one, or an xdist worker.
    owner = "int(open(f'/proc/{os.getppid()}/stat').read().split()[3])"
    kernel = f"lambda x: os.kill({owner}, {signal.Signals[signal_name].value}) or time.sleep(1)"
    source = signs_backend(f'{{"abs": abs, "neg": {kernel}}}')
    run = command("opcheck", "run", "-b", source, "--op", "abs", *NEG, "-n", workers)
    assert run.status == 3
    assert {result["op"] for result in run.results} == {"abs"}
    assert "incomplete" in run.output
    assert '<td class="not-run' in run.page


@pytest.mark.long
def test_strict_and_known_issues_decide_the_exit_status(command, backend_file, tmp_path):
    (tmp_path / "known.toml").write_text(ENTRY, encoding="utf-8")
    source = backend_file('{"neg": lambda x: x * -0.99}', 'known_issues = "known.toml"')
    run = command("opcheck", "run", "-b", source, *NEG)
    assert run.status == 0
    assert {(r["status"], r.get("known")) for r in run.results} == {
        ("fail", "scaled"),
        ("pass", None),
    }
    run = command("opcheck", "run", "--known", "known.toml", *NEG)
    assert run.status == 1
    assert "scaled no longer occurs" in run.output

    source = backend_file('{"tanh": lambda x: x.tanh() * (1 + 2**-19)}')
    selection = ("run", "-b", source, "--op", "tanh", "--dtype", "float32", "--check", "parity")
    assert [command("opcheck", *selection, *extra).status for extra in ([], ["--strict"])] == [0, 1]


@pytest.mark.long
def test_a_subclass_does_not_inherit_shipped_entries(command, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from opcheck.backends.torch.shipped import TorchCpu\n"
        "class Mine(TorchCpu):\n    name = 'mine'\n"
    )
    run = command(
        "opcheck",
        "run",
        "-b",
        "mine.py:Mine",
        "--op",
        "pow",
        "--dtype",
        "float32",
        "--check",
        "parity",
    )
    assert (run.status, run.lines[0]["known"]) == (1, {})


def test_a_backends_text_stays_text(command, numpy_backend):
    body = 'def environment(self): return {"<b>": "[/bold]<i>\\udcff"}'
    source = numpy_backend('{"neg": lambda x: int("<script>alert(1)</script>[/red]")}', body)
    run = command("opcheck", "run", "-b", source, *NEG, PYTHONIOENCODING="ascii")
    assert run.status == 1
    assert "<script>alert(1)</script>[/red]" in run.output
    assert "&lt;script&gt;" in run.page
    assert not any(text in run.page for text in ("<script>alert", "<dt><b>", "[/bold]<i>"))


def test_the_folders_pytest_settings_are_ignored(command, tmp_path):
    (tmp_path / "conftest.py").write_text("raise SystemExit('conftest was read')")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -k nothing --no-such-flag")
    run = command("opcheck", "run", "--op", "abs", *NEG, "-n", 2, PYTEST_ADDOPTS="--no-such-flag")
    assert (run.status, run.statuses) == (0, {"pass"})


@pytest.mark.long
def test_pytest_gives_the_same_results_with_and_without_xdist(command):
    def outcomes(run):
        assert run.status == 0, run.output
        return sorted((r["id"], r["status"], r.get("budget_used", 0)) for r in run.results)

    front = outcomes(command("opcheck", "run", "--op", "*softmax", "--dtype", "float32"))
    # -k leaves the other dtypes in the plan, so float32 runs its share of a whole run's cases.
    whole = outcomes(command("opcheck", "run", "--op", "*softmax"))
    by_keyword = outcomes(command("pytest", *SUITES, "-k", "softmax and float32", "-n", 2))
    assert by_keyword == [outcome for outcome in whole if ":float32:" in outcome[0]]
    options = ("--opcheck-op", "*softmax", "--opcheck-dtype", "float32")
    assert outcomes(command("pytest", *SUITES, *options)) == front


@pytest.mark.long
def test_pytest_shows_failures_and_refuses_bad_usage(command, signs_backend):
    source = signs_backend('{"neg": abs}')
    run = command("pytest", *SUITES, f"--opcheck-backend={source}", *PARITY, "-k", "neg", "-n", 2)
    assert run.status == 1
    assert "rerun: opcheck repro own:parity:neg:" in run.output
    for arguments, words in (
        ((*SUITES, "--opcheck-op", "nag", "-n", 2), "Nearest: neg"),
        ((*SUITES, "--opcheck-backend", "torch-cuda", "-n", 2), "cannot run here"),
        (("--opcheck-op", "neg"), "no opcheck suite was collected"),
    ):
        run = command("pytest", *arguments)
        assert run.status == pytest.ExitCode.USAGE_ERROR
        assert words in run.output


def test_an_unrelated_pytest_run_imports_nothing_heavy(command, tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys, opcheck\n"
        "def test_it(pytestconfig):\n"
        "    assert pytestconfig.pluginmanager.has_plugin('opcheck.plugin')\n"
        "    assert not {'torch', 'cupy', 'scipy', 'opcheck.runner'} & set(sys.modules)\n"
    )
    assert command("pytest", "-q").status == 0
    assert not (tmp_path / "reports").exists()


def test_lists_put_the_name_first(command):
    def names(what):
        return [line.split()[:2] for line in command("opcheck", "list", what).output.splitlines()]

    assert [name for name, _ in names("ops")] == list(OPS)
    assert [name for name, _ in names("blocks")] == list(load_shipped_blocks())
    assert [name for name, _ in names("checks")] == list(CHECKS)
    assert names("backends") == [
        ["torch-cpu", "ready"],
        ["torch-cuda", "missing"],
        ["torch-compile", "ready"],
        ["cupy", "missing"],
        ["jax", "ready"],
    ]


@pytest.mark.long
def test_each_kernel_is_checked_named_and_can_be_rerun_alone(command, backend_file):
    source = backend_file('{"neg": {"sound": torch.neg, "off": lambda x: x * -1.01}}')
    run = command("opcheck", "run", "-b", source, *NEG)
    assert run.status == 1
    assert {r["kernel"] for r in run.results if r["status"] == "fail"} == {"off"}
    assert len(run.results) == 2 * run.lines[0]["plan"]["cases"]["neg:float32"]
    assert ">neg/off</th>" in run.page
    failed = next(r["id"] for r in run.results if r["status"] == "fail")
    assert failed.startswith("acme/off:parity:")
    for kernel, status, words in (
        ("off", 1, "FAIL"),
        ("sound", 0, "PASS"),
        ("of", 2, "Nearest: off"),
    ):
        again = command("opcheck", "repro", failed.replace("/off", f"/{kernel}"), "-b", source)
        assert (again.status, again.output.count(words)) == (status, 1)


def test_kernels_with_bad_names_are_refused(command, numpy_backend):
    run = command("opcheck", "run", "-b", numpy_backend('{"neg": {"a:b": abs}}'))
    assert run.status == 2
    assert "a dict of functions by name" in run.output


@pytest.mark.long
def test_workers_that_share_an_op_lose_no_case(command):
    selection = ("--op", "conv1d", "--dtype", "float64", "--level", "standard", "--check", "modes")
    options = [
        f"--opcheck-{name[2:]}={v}" for name, v in zip(selection[::2], selection[1::2], strict=True)
    ]
    shared = command("pytest", "--pyargs", "opcheck.suites", "-n", 4, "-v", *options)
    assert (shared.status, "conv1d-float64-2of2" in shared.output) == (0, True)
    ids = sorted(result["id"] for result in shared.results)
    assert ids == sorted(result["id"] for result in command("opcheck", "run", *selection).results)
