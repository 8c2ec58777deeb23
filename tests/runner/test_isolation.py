"""A kernel that takes its process with it costs one case."""

import os
import signal
import subprocess
import sys
import time

import pytest

from opcheck.core.files.header import StoredPlan
from opcheck.core.validation import convert

PARITY = ("--dtype", "float32", "--check", "parity")
ODD_ONE = "x.shape == (5, 33)"
ENDS = {
    "Segmentation fault": "ctypes.string_at(0)",
    "hung": "ctypes.PyDLL(None).sleep(600)",
    "ran out of memory: RuntimeError": "torch.empty(2**60, dtype=torch.uint8)",
    "ran out of memory: MemoryError": "bytes(2**60)",
    "was killed": "os.kill(os.getpid(), 9)",
    "exited with status 0": "exit(0)",
}
# Prints what the kernel asks it to, in the form in which the real one reports.
SANITIZER = """#!/bin/sh
while [ "$1" != "{python}" ]; do shift; done
echo "========= COMPUTE-SANITIZER"
[ -z "$REFUSE" ] || echo "========= Error: Device not supported."
WATCHED=1 exec "$@"
"""


@pytest.mark.long
def test_a_segfault_a_hang_and_a_sound_op_give_crash_crash_and_pass(command, bare_backend):
    segfault, hang = (f"lambda *_: {end}" for end in list(ENDS.values())[:2])
    source = bare_backend(f"{{'eq': {segfault}, 'ne': {hang}, 'logical_not': lambda x: x == 0}}")
    ops = ("--op", "eq", "--op", "ne", "--op", "logical_not")
    run = command("opcheck", "run", "-b", source, *ops, "--dtype", "int32", "--timeout", 0.5)
    ran = {(r["op"], r["status"]) for r in run.results if r["status"] != "unsupported"}
    assert ran == {("eq", "crash"), ("ne", "crash"), ("logical_not", "pass")}
    assert (run.status, len(run.results)) == (
        1,
        sum(convert(run.lines[0]["plan"], StoredPlan).count_results().values()),
    )
    # It knows no ordeals, which must not pass for having come through them.
    declined = [r for r in run.results if r["op"] == "logical_not" and "=guards" in r["id"]]
    assert {result["status"] for result in declined} == {"unsupported"}


def test_each_kind_of_death_is_named_and_costs_its_own_case(command, backend_file):
    kernels = ", ".join(
        f"'k{index}': lambda x: {end} if {ODD_ONE} else -x"
        for index, end in enumerate(ENDS.values())
    )
    source = backend_file(f"{{'neg': {{{kernels}}}}}")
    run = command("opcheck", "run", "-b", source, "--op", "neg", *PARITY, "--timeout", 3)
    crashed = [result for result in run.results if result["status"] != "pass"]
    assert (run.status, {result["status"] for result in crashed}) == (1, {"crash"})
    for result, words in zip(crashed, ENDS, strict=True):
        assert result["id"].endswith("rows=5,cols=33")
        assert words in result["findings"][0]["text"]
        assert result["rerun"].endswith("--timeout 3")
    assert len(run.results) == sum(
        convert(run.lines[0]["plan"], StoredPlan).count_results().values()
    )


@pytest.mark.long
def test_the_timeout_bounds_all_the_calls_of_a_case_together(command, signs_backend):
    source = signs_backend("{'neg': lambda x: time.sleep(1.2) or -x}")
    case = "neg:float32:rows=5,cols=19"
    for result_id, status in ((f"parity:{case}", 0), (f"memory:{case},ordeal=guards", 1)):
        run = command("opcheck", "repro", f"own:{result_id}", "-b", source, "--timeout", 2.3)
        assert (run.status, "longer --timeout" in run.output) == (status, bool(status))


@pytest.mark.long
@pytest.mark.parametrize("workers", ["1", "2"])
def test_results_are_written_from_the_middle_of_an_op_and_outlast_a_cancellation(
    signs_backend, tmp_path, workers
):
    source = signs_backend("{'neg': lambda x: time.sleep(0.7) or -x}")
    selection = ["--op", "neg", "--dtype", "float64", *PARITY, "-n", workers]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    process = subprocess.Popen(
        [sys.executable, "-m", "opcheck", "run", "-b", source, *selection],
        cwd=tmp_path,
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
    )
    results = tmp_path / "reports" / "results.jsonl"
    while process.poll() is None and not (results.exists() and '"pass"' in results.read_text()):
        time.sleep(0.05)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGINT):
        process.send_signal(number)
        time.sleep(0.01)
    assert "incomplete" in process.communicate(timeout=120)[0]
    assert process.returncode == 3
    assert '"pass"' in results.read_text()
    assert (tmp_path / "reports" / "index.html").exists()


def test_the_sanitizers_findings_go_to_their_case(command, signs_backend, tmp_path):
    (tmp_path / "compute-sanitizer").write_text(SANITIZER.format(python=sys.executable))
    (tmp_path / "compute-sanitizer").chmod(0o755)
    report = r"'========= Invalid read\n=========     Host Frame: main\n========= \n' * 3"
    kernel = f"lambda x: {ODD_ONE} and print({report} * int(os.environ['WATCHED'])) or -x"
    on_host = signs_backend(f"{{'neg': {kernel}}}")
    selection = ("opcheck", "run", "--op", "neg", *PARITY, "--sanitize", "-b")
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    run = command(*selection, on_host, PATH=path)
    assert (run.status, "uses none" in run.output) == (2, True)

    source = signs_backend(f"{{'neg': {kernel}}}", "def card(self): return 'gpu'")
    run = command(*selection, source, PATH=path)
    [failed] = [result for result in run.results if result["status"] != "pass"]
    assert (failed["status"], failed["id"]) == ("fail", "own:parity:neg:float32:rows=5,cols=33")
    assert failed["findings"][0]["text"] == "Invalid read\nand 2 more reports"
    assert failed["rerun"].endswith("--sanitize")
    run = command(*selection, source, PATH=path, REFUSE="1")
    assert (run.status, "Device not supported" in run.output) == (2, True)


@pytest.mark.skipif(os.path.exists("/usr/local/cuda"), reason="the toolkit is there")
def test_a_missing_sanitizer_is_an_error(command):
    run = command("opcheck", "run", "--sanitize", PATH="", CUDA_HOME="")
    assert (run.status, "needs compute-sanitizer" in run.output) == (2, True)
