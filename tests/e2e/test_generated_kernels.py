"""`opcheck compare TASK SOLUTION`."""

import json
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from textwrap import indent
from types import SimpleNamespace

import pytest
import torch

from opcheck.api import submissions
from opcheck.api.torch import tasks

EXAMPLES = Path(__file__).parents[2] / "examples" / "generated"
QUICK = ("--device=cpu", "--level=quick", "--seeds=1")
NORM = "self.norm = nn.LayerNorm(12)"
BATCH_NORM = "self.bn = nn.BatchNorm1d(12)"
GAMMA_BETA = "self.g, self.b = nn.Parameter(torch.ones({0})), nn.Parameter(torch.zeros({0}))"


def write_model(name, forward, init="", top=""):
    return (
        f"import os, sys, torch\nfrom torch import nn\nimport torch.nn.functional as F\n{top}\n"
        f"class {name}(nn.Module):\n"
        f"    def __init__(self):\n        super().__init__()\n{indent(init, ' ' * 8)}\n"
        f"    def forward(self, x):\n{indent(forward, ' ' * 8)}\n"
    )


def task(forward="return x.relu()", init="", top="", inputs="[torch.rand(5, 12)]"):
    functions = f"def get_inputs(): return {inputs}\ndef get_init_inputs(): return []\n"
    return write_model("Model", forward, init, top) + functions


def solution(forward="return x.clamp(min=0)", init="", top=""):
    return write_model("ModelNew", forward, init, top)


@pytest.fixture
def judge_in_child(cli, tmp_path, capfd):
    """Return the exit status and the JSON verdict for the texts of a task and a solution."""

    def run(task, solution, *flags):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        paths = [folder / "task.py", folder / "solution.py"]
        for path, text in zip(paths, (task, solution), strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        status, output = cli("compare", *paths, "--json", *QUICK, *flags)
        assert not capfd.readouterr().out
        return SimpleNamespace(status=status, **json.loads(output.splitlines()[-1]))

    return run


@pytest.fixture
def judge(judge_in_child, monkeypatch):
    """The same in this process, which saves seconds where no process dies."""
    process = SimpleNamespace(ask=lambda step, _: step(None), read_output=lambda _: "")
    monkeypatch.setattr(submissions, "_start_process", lambda: nullcontext(process))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(EXAMPLES)
    yield judge_in_child
    tasks._load_task.cache_clear()
    tasks._load_class.cache_clear()


def symptoms(verdict):
    return {(f["tensor"], f["symptom"]) for each in verdict.failures for f in each["findings"]}


def test_the_example_passes_and_names_its_device(judge, cli):
    status, output = cli("compare", "task.py", "solution.py", "--device=cpu")
    assert status == 0, output
    assert "device cpu" in output
    assert "seeds: 0, 1, 2" in output
    assert "PASS" in output


SOUND = {
    "relies on contiguous rows": (
        task(),
        solution("return x.as_strided(x.shape, (12, 1)).relu()"),
    ),
    "was saved on Windows": (
        task(),
        solution(top="# 核函数 µ").replace("\n", "\r\n").encode("utf-8-sig"),
    ),
    "takes no infinite input": (
        task("return x.softmax(1)"),
        solution("assert x.isfinite().all()\nreturn F.softmax(x, 1)"),
    ),
    "uses the task's names": (
        task("return x * factor", top="factor = 3"),
        solution("return factor * x"),
    ),
    "renames random weights": (
        task("return self.fc(x)", "self.fc = nn.Linear(12, 7)"),
        solution("return x @ self.w.T + self.b", "self.w, self.b = nn.Linear(12, 7).parameters()"),
    ),
    "keeps a transposed copy": (
        task("return self.fc(x)", "self.fc = nn.Linear(12, 7)"),
        solution(
            "return x @ self.wt + self.fc.bias",
            "self.fc = nn.Linear(12, 7)\nself.register_buffer('wt', self.fc.weight.T.clone())",
        ),
    ),
    "renames and reshapes a norm's weights": (
        task("return self.norm(x)", NORM),
        solution("return F.layer_norm(x, [12]) * self.g + self.b", GAMMA_BETA.format("1, 12")),
    ),
    "renames running statistics, and counts no batches": (
        task("return self.bn(x)", BATCH_NORM),
        solution(
            "return F.batch_norm(x, self.m, self.v, self.g, self.b, True)",
            GAMMA_BETA.format(12)
            + "\nself.m, self.v = nn.Buffer(torch.zeros(12)), nn.Buffer(torch.ones(12))",
        ),
    ),
    "keeps the batch norm": (
        task("return self.bn(x)", BATCH_NORM),
        solution("return self.bn(x)", BATCH_NORM),
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_solution_passes(judge, name):
    verdict = judge(*SOUND[name])
    assert (verdict.status, verdict.verdict, verdict.format) == (0, "pass", 1), verdict.message
    assert verdict.counts["pass"]
    assert "gradients" in verdict.not_run


WRONG = {
    "caches its result": (
        task(),
        solution("self.y = x.relu() if self.y is None else self.y\nreturn self.y", "self.y = None"),
    ),
    "caches by shape, in a global": (
        task(),
        solution("return seen.setdefault(x.shape, x.relu()).clone()", top="seen = {}"),
    ),
    "caches by address": (
        task(),
        solution("return seen.setdefault(x.data_ptr(), x.relu()).clone()", top="seen = {}"),
    ),
    "writes no output": (task(), solution("return torch.empty_like(x)")),
    "finds the answer in freed memory": (task(), solution("x.relu()\nreturn torch.empty_like(x)")),
    "takes all inputs to be positive": (task(), solution("return x.clone()")),
    "declines negative inputs": (
        task(),
        solution("if x.min() < 0: raise NotImplementedError\nreturn x.clone()"),
    ),
    "changes its input": (task("return x * 2"), solution("return x.mul_(2)")),
    "raises": (task(), solution("return x.view(7)")),
    "ignores its weights": (
        task("return self.norm(x)", NORM),
        solution("return F.layer_norm(x, [12])", NORM),
    ),
    "ignores renamed weights": (
        task("return self.norm(x)", NORM),
        solution("return F.layer_norm(x, [12]) + self.b", GAMMA_BETA.format(12)),
    ),
    "drops its weights": (
        task("return self.norm(x)", NORM),
        solution("return F.layer_norm(x, [12])"),
    ),
    "draws other weights": (
        task("return self.fc(x)", "self.fc = nn.Linear(12, 7)"),
        solution("return self.fc(x)", "torch.rand(1)\nself.fc = nn.Linear(12, 7)"),
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_solution_fails(judge, name):
    verdict = judge(*WRONG[name])
    assert (verdict.status, verdict.verdict) == (1, "fail"), verdict.message
    assert verdict.failures[0]["id"] in verdict.message
    assert "where=" not in verdict.message


def test_each_seed_draws_new_weights(judge):
    files = task("return x * self.w", "self.w = nn.Parameter(torch.rand(12))")
    fixed = "self.v = torch.rand(12, generator=torch.Generator().manual_seed(4))"
    verdict = judge(files, solution("return x * self.v", fixed), "--seed=4", "--seeds=3")
    assert (verdict.verdict, verdict.seeds) == ("fail", [4, 5])


def test_a_large_task_keeps_its_shapes(judge):
    large = task(inputs="[torch.rand(600, 512)]")
    for_it_alone = solution("return x.relu() if len(x) == 600 else x * 0")
    assert judge(large, for_it_alone).verdict == "pass"
    wrong_on_it_alone = solution("return x.clone() if len(x) == 600 else x.relu()")
    assert judge(large, wrong_on_it_alone).verdict == "fail"


def test_a_task_may_have_infinite_inputs(judge):
    masked = task("return x.softmax(1)", inputs="[torch.rand(5, 12).tril().log()]")
    assert judge(masked, solution("return F.softmax(x, 1)")).verdict == "pass"
    assert judge(masked, solution("return x.nan_to_num(0, 0, 0).softmax(1)")).verdict == "fail"


def test_a_contract_changes_what_is_asked(judge):
    assert judge(*WRONG["changes its input"], "--contract=overwrites=[x]").verdict == "pass"
    verdict = judge(*SOUND["relies on contiguous rows"], "--contract=contiguous=false, aligned=1")
    assert verdict.verdict == "fail"
    assert verdict.contract["contiguous"] is False


def test_gradients_are_judged_on_request(judge):
    files = task("return x * x"), solution("return x * x.detach()")
    assert judge(*files).verdict == "pass"
    assert ("grad.x", "value") in symptoms(judge(*files, "--gradients"))
    assert judge(*SOUND["renames random weights"], "--gradients").verdict == "pass"


def test_only_the_caller_lowers_the_precision(judge):
    product = task("return x @ x.T")
    lower = "torch.backends.mkldnn.matmul.fp32_precision = 'bf16'"
    narrow = "y = x.bfloat16().float()\nreturn (y[:, None] * y).sum(-1)"
    before = torch.backends.mkldnn.matmul.fp32_precision
    # The task's model is tried against itself in this same process, and must not see the flag.
    restore = f"torch.backends.mkldnn.matmul.fp32_precision = {before!r}"
    try:
        verdict = judge(task("return x @ x.T", top=restore), solution(narrow, lower))
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = before
    assert (verdict.verdict, verdict.precision["matmul_input"]) == ("fail", None)
    assert '--precision "' in verdict.message
    assert judge(product, solution(narrow), "--precision=matmul_input=bfloat16").verdict == "pass"
    assert judge(product, solution("return x.mm(x.T)"), "--dtype=bfloat16").verdict == "pass"


def test_running_statistics_are_judged_unless_left_out(judge):
    normed = task("return self.bn(x)", BATCH_NORM)
    forward = "return F.batch_norm(x, None, None, {}, True)"
    stale = solution(forward.format("self.bn.weight, self.bn.bias"), BATCH_NORM)
    without = solution(forward.format("self.g, self.b"), GAMMA_BETA.format(12))
    for text, ending in ((stale, "fail"), (without, "unjudged")):
        verdict = judge(normed, text)
        assert (verdict.status, verdict.verdict) == (1, ending)
        assert "--no-running-stats" in verdict.message
        verdict = judge(normed, text, "--no-running-stats")
        assert verdict.verdict == "pass"
        assert "running stats" in verdict.not_run


def test_dropout_needs_eval_mode(judge):
    files = task("return self.drop(x) * 2", "self.drop = nn.Dropout()"), solution("return x + x")
    verdict = judge(*files)
    assert (verdict.status, verdict.verdict) == (2, "task-error")
    assert "--eval" in verdict.message
    assert judge(*files, "--eval").verdict == "pass"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("def f(:", "line 1\n    def f(:"),
        ("```python\nx = 1\n```", "SyntaxError"),
        (b"x = '\xff'", "SyntaxError"),
        ("", "defines no ModelNew"),
        ("import sys; sys.exit(0)", "SystemExit"),
        ("ModelNew = dict", "must be a torch.nn.Module"),
        (solution(init="1 / 0"), "ZeroDivisionError"),
    ],
)
def test_a_solution_that_does_not_load(judge, text, words):
    verdict = judge(task() + solution(), text)
    assert (verdict.status, verdict.verdict) == (1, "load-error")
    assert "solution.py" in verdict.message
    assert words in verdict.message


def test_a_solution_that_exits_in_a_call(judge):
    verdict = judge(task(), solution("sys.exit(0)"))
    assert verdict.status == 1
    assert "SystemExit" in verdict.message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("def f(:", "SyntaxError"),
        (solution(), "defines no Model and no get_inputs"),
        (task("return x.view(7)"), "RuntimeError"),
        (task(inputs="torch.rand(5)"), "must each return a list"),
        (task("return x + torch.randn_like(x)"), "cannot model"),
        (task("return x * torch.nan"), "does not pass against itself"),
    ],
)
def test_a_fault_of_the_task_is_not_the_solutions(judge, text, words):
    verdict = judge(text, solution("return x * torch.nan"))
    assert (verdict.status, verdict.verdict) == (2, "task-error")
    assert words in verdict.message


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--device=cuda:99", "cannot use cuda:99"),
        ("--device=gpu", "not a PyTorch device"),
        ("--contract=contigous=True", "Nearest: contiguous"),
        ("--contract=contiguous", "FIELD=VALUE"),
        ("--contract=aligned=print(1)", "FIELD=VALUE"),
        ("--precision=matmul_input=tf33", "Nearest: tf32"),
        ("--dtype=half", "unknown dtype"),
        ("--level=slow", "unknown level"),
        ("--seeds=0", "at least 1"),
        ("--timeout=0", "over 0"),
    ],
)
def test_bad_usage(judge, flag, words):
    verdict = judge(task(), solution(), flag)
    assert (verdict.status, verdict.verdict) == (2, "usage-error")
    assert words in verdict.message


def test_a_missing_file_or_compiler_is_no_wrong_solution(judge, cli):
    status, output = cli("compare", "task.py", "absent.py")
    assert status == 2
    assert "absent.py is no file" in output
    no_nvcc = "raise OSError('CUDA_HOME environment variable is not set.')"
    assert judge(task(), solution(top=no_nvcc)).verdict == "usage-error"


def test_what_a_solution_prints_stays_out_of_the_json(judge_in_child):
    noise = """print('{"verdict": "fail"}'); os.write(1, b'\\xff'); os.system('echo compiling')"""
    verdict = judge_in_child(task(), solution(top=noise))
    assert verdict.verdict == "pass"
    assert "compiling" in verdict.output
    assert verdict.environment["device"].startswith("cpu")


@pytest.mark.long
@pytest.mark.parametrize(
    ("text", "words"),
    [
        (solution(top="os._exit(0)"), "exited with status 0"),
        (solution("import ctypes; ctypes.string_at(0)"), "Segmentation fault"),
    ],
    ids=["exit", "segfault"],
)
def test_a_solution_that_ends_its_process(judge_in_child, text, words):
    verdict = judge_in_child(task(), text)
    assert (verdict.status, verdict.verdict) == (1, "crash")
    assert words in verdict.message


def hang(pids):
    """Return a solution that starts a program in a session of its own, and then hangs."""
    return (
        "import os, subprocess, time\n"
        "child = subprocess.Popen(['sleep', '600'], start_new_session=True)\n"
        f"print(os.getpid(), child.pid, file=open({str(pids)!r}, 'w'), flush=True)\n"
        "time.sleep(600)\n"
    )


@pytest.mark.long
def test_a_hang_ends_with_all_that_it_started(judge_in_child, tmp_path, assert_all_end):
    verdict = judge_in_child(task(), hang(tmp_path / "pids"), "--timeout=4")
    assert (verdict.status, verdict.verdict) == (1, "timeout")
    assert_all_end([*map(int, (tmp_path / "pids").read_text().split())])


@pytest.mark.long
def test_sigterm_leaves_no_process(background, tmp_path, wait_until, assert_all_end):
    pids = tmp_path / "pids"
    (tmp_path / "hang.py").write_text(hang(pids))
    with background(tmp_path, "opcheck", "compare", EXAMPLES / "task.py", "hang.py") as process:
        wait_until(lambda: pids.exists() and pids.read_text())
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 3
    assert "INTERRUPTED" in (tmp_path / "log").read_text()
    assert_all_end([*map(int, pids.read_text().split())])


@pytest.mark.gpu("triton")
@pytest.mark.parametrize("is_right", [True, False])
def test_a_triton_solution(tmp_path, is_right):
    text = (EXAMPLES / "triton_solution.py").read_text()
    # The tail's lanes then count towards the variance.
    wrong = text.replace("row - tl.sum(row) / width, 0.0)", "row - tl.sum(row) / width, 0.1)")
    (tmp_path / "solution.py").write_text(text if is_right else wrong)
    files = [EXAMPLES / "task.py", tmp_path / "solution.py"]
    command = [sys.executable, "-m", "opcheck", "compare", *files, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    verdict = json.loads(done.stdout)
    wanted = (0, "pass") if is_right else (1, "fail")
    assert (done.returncode, verdict["verdict"]) == wanted, verdict["message"]
    assert verdict["environment"]["device"] == torch.cuda.get_device_name()


def test_float8_inputs_and_weights_keep_their_type_under_another_dtype(judge):
    init = "self.w = nn.Parameter(torch.randn(12, 8).to(torch.float8_e4m3fn), False)"
    init += "\nself.scale = nn.Parameter(torch.rand(8) + 1)"
    forward = "return (x.float() @ self.w.float() * self.scale{}).to(self.scale.dtype)"
    given = task(forward.format(""), init, inputs="[torch.randn(5, 12).to(torch.float8_e4m3fn)]")
    checked = "assert x.itemsize == self.w.itemsize == 1 < self.scale.itemsize < 4\n"
    for change, status in [("", 0), (".roll(1)", 1)]:
        verdict = judge(given, solution(checked + forward.format(change), init), "--dtype=bfloat16")
        assert verdict.status == status
    assert symptoms(verdict) == {("output", "value")}
