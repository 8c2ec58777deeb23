"""The check `toggles`, and the ways to declare one."""

import os
import re
import shlex
from itertools import combinations, product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opcheck
from opcheck import Toggle
from opcheck.backends.torch import flags
from opcheck.cases.settings import list_settings, select_startup_setting
from opcheck.core.toggles import FOR_GPUS, SHIPPED_TOGGLES, index_toggles, parse_toggle
from opcheck.core.torch.tf32 import hold_tf32
from opcheck.report.observations import list_observations
from opcheck.runner.settings import read_settings

OPTIONS = {"checks": "toggles", "dtypes": "float32"}
RUN = ("opcheck", "run", "--op", "exp", "--dtype", "float32", "--check", "toggles")
ONLY_OWN = "def common_toggles(self): return []\n"


def live(name, may_change="rounding"):
    return Toggle(name, may_change=may_change, fresh=False)


def exp_that_is(other, *names):
    return lambda x: other(x) if all(map(os.environ.get, names)) else x.double().exp().float()


def rounded_twice(x):
    return (x / 2).exp() ** 2


def in_float16(x):
    return x.half().exp().float()


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 3), st.booleans()), min_size=1, max_size=6))
def test_every_value_runs_alone_and_meets_every_other(shapes):
    toggles = index_toggles(
        Toggle(f"T{i}", [*range(n)], fresh=f) for i, (n, f) in enumerate(shapes)
    )
    rows = [dict(setting) for setting in list_settings(toggles, "standard")]
    assert all({t.name: value} in rows for t in toggles.values() for value in t.values)
    for a, b in combinations(toggles.values(), 2):
        seen = {(row.get(a.name), row.get(b.name)) for row in [{}, *rows]}
        assert seen == set(product([None, *a.values], [None, *b.values]))
    assert len(rows) <= sum(n for n, _ in shapes) + 20


def test_every_level_tries_every_value_in_few_processes():
    toggles = index_toggles(FOR_GPUS)
    for level, most in (("quick", 2), ("standard", 5), ("full", 5)):
        rows = list_settings(toggles, level)
        assert {name for row in rows for name, _ in row} == set(toggles)
        assert len({select_startup_setting(row, toggles) for row in rows} - {()}) == most


def test_a_toggle_may_change_what_it_declares_and_no_more(failure_of, findings_of):
    kernel = exp_that_is(rounded_twice, "FAST")
    ordinary = {"where": lambda case: case.values == "normal", **OPTIONS}
    results = opcheck.check("exp", kernel, toggles=[live("FAST")], **ordinary)
    assert {"bits": "changed"} in [result.observed for result in results]
    failure = failure_of("exp", kernel, toggles=[live("FAST", "nothing")], **ordinary)
    assert {symptom for _, symptom in findings_of(failure)} == {"toggle"}
    failure = failure_of("exp", exp_that_is(in_float16, "FAST"), toggles=[live("FAST")], **ordinary)
    assert "it is wrong under FAST=1 (" in str(failure)
    assert "There it behaves like float16" in str(failure)
    assert "toggles=(opcheck.Toggle(name='FAST'" in str(failure)


@pytest.mark.parametrize("cause", ["B", "AD", "ACD", "ABCDE"])
def test_a_failure_names_the_smallest_setting(cause, failure_of):
    kernel = exp_that_is(lambda x: x.exp() + 1, *cause)
    failure = failure_of("exp", kernel, toggles=map(live, "ABCDE"), where="*+A=1,+B*", **OPTIONS)
    named = {re.search("causes it: (.*)", r.note)[1] for r in failure.results if r.fails()}
    assert named == {" ".join(f"{name}=1" for name in cause)}


def test_a_kernel_that_is_always_wrong_is_not_blamed_on_a_toggle(failure_of):
    def kernel(x):
        return x.exp() + 1 + int(os.environ.get("A", 0))

    failure = failure_of("exp", kernel, toggles=[live("A")], gradients=False, **OPTIONS)
    assert "wrong without any toggle too" in str(failure)


def test_an_idle_toggle_is_not_credited_with_a_kernels_own_garbage(failure_of):
    def kernel(x):
        garbage = torch.nan if "A" in os.environ else 1
        return x.exp() + (garbage if x.shape == (5, 33) else 0)

    failure = failure_of("exp", kernel, toggles=[live("A")], where="*,+A=1", **OPTIONS)
    assert list_observations(failure.results) == ["A=1: changed nothing"]


def test_the_environment_and_the_flags_are_restored(monkeypatch, failure_of):
    monkeypatch.setenv("A", "mine")
    before, seen = dict(os.environ), set()

    def kernel(x):
        seen.add((os.environ["A"], torch.backends.cuda.matmul.fp32_precision))
        return x.exp() if "B" not in os.environ else 1 / 0

    flag = torch.backends.cuda.matmul.fp32_precision
    toggles = [live("A"), live("B"), SHIPPED_TOGGLES["OPCHECK_TF32"]]
    failure_of("exp", kernel, toggles=toggles, where="*=1,+*", **OPTIONS)
    assert seen >= {("mine", flag), ("1", "tf32")}
    assert (dict(os.environ), torch.backends.cuda.matmul.fp32_precision) == (before, flag)


@pytest.mark.parametrize("flag", ["none", "tf32"])
def test_a_kernel_may_read_tf32_through_the_older_getters(matmul_flag, flag):
    matmul_flag("fp32_precision", flag)
    before = flags.describe_tf32()
    for on in (True, False):
        with hold_tf32(on):
            assert torch.backends.cuda.matmul.allow_tf32 is torch.backends.cudnn.allow_tf32 is on
        assert (flags.describe_tf32(), torch.backends.cudnn.allow_tf32) == (before, True)
    matmul_flag("fp32_precision", "none")
    assert not torch.backends.cuda.matmul.allow_tf32


def test_a_toggle_without_effect_is_never_a_pass(failure_of):
    failure = failure_of("exp", torch.exp, toggles=[live("IDLE")], where="*,+IDLE=1", **OPTIONS)
    assert {result.status for result in failure.results} == {"inconclusive"}
    assert "nothing was checked" in str(failure)


def test_check_refuses_a_toggle_that_it_would_not_try():
    with pytest.raises(opcheck.UsageError, match="fresh=False"):
        opcheck.check("exp", torch.exp, toggles=[Toggle("A")])
    with pytest.raises(opcheck.UsageError, match="would not be tried"):
        opcheck.check("exp", torch.exp, toggles=[live("A")], checks="parity")


@pytest.mark.long
def test_fresh_toggles_get_one_process_each_and_a_failure_can_be_rerun(
    command, bare_backend, tmp_path
):
    body = (
        "toggles = [Toggle('A'), Toggle('B', ['x:y,z'])]\n"
        "both = 'A' in os.environ and os.environ.get('B') == 'x:y,z'\n"
        "def setup(self): print(*map(os.environ.get, 'ABC'), file=open('starts', 'a'))"
    )
    source = bare_backend("{'logical_not': lambda x: x == 0}", body)
    selection = ("opcheck", "run", "--op", "logical_not", "--check", "toggles", "-b", source)
    selection += ("--level", "standard", "--toggle", "C:nothing=7", "-n", 1)
    run = command(*selection, NVIDIA_TF32_OVERRIDE="0", MY_API_KEY="secret")
    starts = (tmp_path / "starts").read_text().splitlines()
    assert len(starts) == len(set(starts)) == 5
    assert (run.status, run.statuses) == (1, {"inconclusive"})
    assert "C=7: changed nothing" in run.output
    assert run.lines[0]["environment"]["inherited"]["NVIDIA_TF32_OVERRIDE"] == "0"
    assert "secret" not in str(run.lines[0])

    bare_backend("{'logical_not': lambda x: (x == 0) ^ Bare.both}", body)
    run = command(*selection, "--dtype", "int32")
    failed = [result for result in run.results if result["status"] == "fail"]
    assert {r["note"].splitlines()[0].partition("it: ")[2] for r in failed} == {"A=1 B=x:y,z"}
    again = command(*shlex.split(failed[0]["rerun"]))
    assert (again.status, "A=1 B=x:y,z" in again.output) == (1, True)


def test_only_a_precision_toggle_may_lower_the_declared_precision(command, backend_file):
    body = ONLY_OWN + (
        "from opcheck import Toggle\n"
        "toggles = [Toggle('P', may_change='precision', fresh=False), Toggle('R', fresh=False)]\n"
        "def precision(self, op, dtype):\n"
        "    from opcheck import Precision\n"
        "    return Precision(storage='float16' if {'P', 'R'} & {*os.environ} else None)"
    )
    kernel = "lambda x: x.half().exp().float() if {'P', 'R'} & {*os.environ} else x.exp()"
    run = command(*RUN, "-b", backend_file(f"{{'exp': {kernel}}}", body))
    ordinary = [result for result in run.results if "values=" not in result["id"]]
    failed = {result["id"][-3:] for result in ordinary if result["status"] == "fail"}
    growths = [r.get("observed", {}).get("error_growth", 0) for r in run.results]
    assert (failed, max(growths) > 1000) == ({"R=1"}, True)
    assert "times the error" in run.output


def test_a_backend_that_cannot_start_under_a_toggle_crashes_there_alone(command, backend_file):
    source = backend_file("{'exp': torch.exp}", ONLY_OWN + "assert 'A' not in os.environ")
    run = command(*RUN, "--check", "parity", "-b", source, "--toggle", "A=1")
    assert {(r["check"], r["status"]) for r in run.results} == {
        ("parity", "pass"),
        ("toggles", "crash"),
    }
    assert "smallest setting that causes it: A=1" in run.output


@pytest.mark.long
def test_the_state_of_the_shipped_toggles_is_read_back(command):
    run = command(*RUN, OPCHECK_DETERMINISTIC="1")
    assert run.status == 0
    assert "OMP_NUM_THREADS=3: 2 -> 3" in run.output
    assert "OPCHECK_DETERMINISTIC=1: changed nothing" in run.output
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        assert re.search(r"ATEN_CPU_CAPABILITY=default: AVX\d+ -> DEFAULT", run.output)
        # Newer releases of oneDNN have no kernels for AVX, and take their plain ones.
        assert re.search(r"ONEDNN_MAX_CPU_ISA=(\w+): .* -> Intel (\1|64)\n", run.output)
    run = command(*RUN, OPCHECK_DETERMINISTIC="yes")
    assert (run.status, "Valid: 0, 1" in run.output) == (2, True)


CONFIG = """[tool.opcheck.toggles]
A = [0, "é"]
B = { values = "x", may_change = "nothing", fresh = false }
OPCHECK_TF32 = ["0"]
"""


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\n")])
def test_toggles_are_read_from_the_nearest_pyproject(tmp_path, encoding, end):
    (tmp_path / "pyproject.toml").write_bytes(CONFIG.replace("\n", end).encode(encoding))
    assert read_settings(tmp_path / "src")["toggles"] == [
        Toggle("A", ["0", "é"]),
        Toggle("B", ["x"], may_change="nothing", fresh=False),
        Toggle("OPCHECK_TF32", ["0"], may_change="precision", fresh=False),
    ]


@pytest.mark.long
def test_the_list_has_the_shipped_toggles_and_the_users(command, tmp_path):
    (tmp_path / "pyproject.toml").write_text(CONFIG, encoding="utf-8")
    names = [line.split()[0] for line in command("opcheck", "list", "toggles").output.splitlines()]
    assert names == [*SHIPPED_TOGGLES, "A", "B"]
    assert "CUBLAS" not in command("opcheck", "list", "toggles", "-b", "torch-cpu").output


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[tool.opcheck.toggle]\nA = [1]", "Nearest: toggles"),
        ("[tool.opcheck]\ntoggles = ['A']", "must be a table"),
        ("[tool.opcheck.toggles]\nA = { value = [1] }", "Nearest: values"),
        ("[tool.opcheck.toggles]\nA = { may_change = 'round' }", "Nearest: rounding"),
        ("[tool.opcheck.toggles]\nA = { fresh = 'no' }", "true or false"),
        ("[tool.opcheck.toggles]\nA = [true]", "a quoted text"),
        ("[tool.opcheck.toggles]\nA = []", "from 1 to 16 values"),
        ("[tool.opcheck.toggles]\n'A=1' = [1]", "no variable's name"),
        ("[tool.opcheck.toggles\n", "line 1"),
    ],
)
def test_bad_settings_are_refused(tmp_path, text, words):
    (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(opcheck.UsageError, match=f"pyproject.toml: .*{words}"):
        read_settings(tmp_path)


def test_a_broken_pyproject_that_is_not_ours_is_left_alone(tmp_path):
    (tmp_path / "pyproject.toml").write_bytes(b"[project \xff")
    assert read_settings(tmp_path) == {}


@pytest.mark.parametrize(
    ("text", "words"),
    [("A", "A=0,1"), ("=1", "no variable's"), ("A:all=1", "Valid: nothing"), ("A=\n", "printable")],
)
def test_bad_toggles_on_the_command_line_are_refused(text, words):
    with pytest.raises(opcheck.UsageError, match=words):
        parse_toggle(text)
