"""Kernels that start processes, and what is left when opcheck's own processes are killed."""

import os
import signal
import sys
from contextlib import closing

import numpy as np
import pytest

from opcheck.runner.process import BackendProcess
from tests.support.deadline import DEADLINE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

TOOLS = """
import ctypes, multiprocessing, subprocess, sys
from pathlib import Path

HERE = Path(__file__).parent
c_fork = ctypes.PyDLL(None).fork

def note(name):
    with (HERE / name).open("a") as file:
        print(os.getpid(), file=file)

def leave_sleepers():
    for fork, own_session in ((os.fork, False), (c_fork, True)):
        if not (pid := fork()):
            own_session and os.setsid()
            time.sleep(900)
            os._exit(0)
        yield pid
    yield subprocess.Popen(["sleep", "900"], start_new_session=True).pid

def with_sleepers(then):
    def kernel(x):
        with (HERE / "sleepers").open("a") as file:
            print(*leave_sleepers(), file=file)
        return then(x)
    return kernel

def hang(x):
    note("hanging")
    ctypes.PyDLL(None).sleep(900)  # with the GIL

def in_a_pool(x):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(np.negative, [x])

def in_a_copy_that_exits(x):
    if not (pid := os.fork()):
        sys.exit(7)
    return -x * (os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7)

def forks_again_and_again(x):
    note("calls")
    if pid := os.fork():
        os.waitpid(pid, 0)
    return -x
"""
BACKWARD = "backward = {'neg': lambda g, x: -g, 'abs': lambda g, x: g * np.sign(x)}\n"


@pytest.fixture
def backend(numpy_backend):
    return lambda neg: numpy_backend(f"{{'neg': {neg}, 'abs': np.abs}}", BACKWARD, TOOLS)


def pids_in(path):
    return list(map(int, path.read_text().split())) if path.exists() else []


@pytest.mark.parametrize(
    "kernel",
    [
        "lambda x: -x if os.fork() else x",
        "lambda x: -x if c_fork() else x",
        "in_a_pool",
        "in_a_copy_that_exits",
        "lambda x: -x + subprocess.run(['true']).returncode",
        "with_sleepers(np.negative)",
    ],
)
def test_each_call_gets_the_answer_of_the_process_that_was_asked(backend, kernel, call_of):
    calls = [call_of(op) for op in ("neg", "abs", "neg", "abs", "abs")]
    with closing(BackendProcess(backend(kernel))) as process:
        outcomes = process.submit(calls)() + [process.execute(call) for call in calls]
    for call, outcome in zip(calls * 2, outcomes, strict=True):
        x = call.buffers["input"].view()
        assert outcome.error is None
        assert np.array_equal(outcome.outputs[0], -x if call.op.name == "neg" else abs(x))


def test_a_copy_ends_where_it_returns_and_so_does_not_multiply(command, backend, tmp_path):
    case = "own:determinism:neg:float32:ordeal=repeats"
    run = command("opcheck", "repro", case, "-b", backend("forks_again_and_again"))
    callers = pids_in(tmp_path / "calls")
    assert (run.status, len(callers) > 1, len(set(callers))) == (0, True, 1), run.output


def test_a_wrong_kernel_is_not_saved_by_a_copy_that_is_right(command, backend):
    source = backend("lambda x: (os.wait(), x)[1] if os.fork() else -x")
    run = command("opcheck", "repro", "own:parity:neg:float32:", "-b", source)
    assert (run.status, "FAIL own:parity" in run.output) == (1, True), run.output


@pytest.mark.parametrize(
    ("ending", "timeout", "words"),
    [("hang", 2, "hung"), ("lambda x: os.abort()", 10 * DEADLINE, "Aborted")],
)
def test_a_death_is_seen_while_copies_hold_the_pipes(
    backend, tmp_path, ending, timeout, words, call_of, assert_all_end
):
    with closing(BackendProcess(backend(f"with_sleepers({ending})"))) as process:
        assert words in process.execute(call_of("neg"), timeout).error.message
        assert_all_end(pids_in(tmp_path / "sleepers"))
        assert process.execute(call_of("abs")).error is None


def test_what_a_sound_kernel_started_lives_as_long_as_its_backend(
    backend, tmp_path, call_of, parent_of, assert_all_end
):
    with closing(BackendProcess(backend("with_sleepers(np.negative)"))) as process:
        assert [process.execute(call_of(op)).error for op in ("neg", "abs")] == [None, None]
        sleepers = pids_in(tmp_path / "sleepers")
        assert all(map(parent_of, sleepers))
    assert_all_end(sleepers)


@pytest.fixture(scope="module")
def wait_for_a_hang(wait_until):
    def run(controller, folder):
        wait_until(lambda: pids_in(folder / "hanging") or controller.poll() is not None)
        assert controller.poll() is None, (folder / "log").read_text()

    return run


SUITE = "--pyargs opcheck.suites --import-mode=importlib --opcheck-op=neg --opcheck-timeout=900"
SUITE += " --opcheck-backend"
RUN = "opcheck run --op=neg --timeout=900"


@pytest.mark.long
@pytest.mark.parametrize(
    ("line", "kill"),
    [
        (f"{RUN} -n0 -b", os.kill),
        (f"{RUN} -n0 -b", os.killpg),
        (f"{RUN} -n2 -b", os.kill),
        (f"pytest {SUITE}", os.kill),
        (f"pytest -n1 {SUITE}", os.kill),
        ("opcheck explore --op=neg --timeout=900 -n1 -b", os.kill),
        ("opcheck explore --op=neg --timeout=900 -n2 -b", os.kill),
    ],
)
def test_nothing_outlives_a_killed_controller(
    backend, tmp_path, line, kill, background, descendants_of, assert_all_end, wait_for_a_hang
):
    with background(tmp_path, *line.split(), backend("with_sleepers(hang)")) as controller:
        wait_for_a_hang(controller, tmp_path)
        below = descendants_of(controller.pid)
        kill(controller.pid, signal.SIGKILL)
        assert_all_end(below + pids_in(tmp_path / "sleepers"))


@pytest.mark.long
@pytest.mark.parametrize("line", ["opcheck doctor --timeout=900 -b", f"{RUN} -n0 -b"])
def test_nor_a_backend_that_hangs_while_it_loads(
    numpy_backend, tmp_path, line, background, descendants_of, assert_all_end, wait_for_a_hang
):
    source = numpy_backend("{'neg': np.negative}", "setup = with_sleepers(hang)", TOOLS)
    with background(tmp_path, *line.split(), source) as controller:
        wait_for_a_hang(controller, tmp_path)
        below = descendants_of(controller.pid)
        controller.kill()
        assert_all_end(below)


@pytest.mark.long
def test_nor_a_killed_worker(
    backend, tmp_path, background, parent_of, descendants_of, assert_all_end, wait_for_a_hang
):
    line = f"pytest -n1 --max-worker-restart=0 {SUITE}"
    with background(tmp_path, *line.split(), backend("with_sleepers(hang)")) as controller:
        wait_for_a_hang(controller, tmp_path)
        worker = parent_of(parent_of(pids_in(tmp_path / "hanging")[0]))
        below = descendants_of(worker)
        os.kill(worker, signal.SIGKILL)
        assert_all_end(below)
        assert controller.wait(DEADLINE) != 0
    assert "incomplete" in (tmp_path / "log").read_text()


@pytest.mark.long
def test_nor_the_script_that_repro_is_trying(
    backend, tmp_path, background, descendants_of, assert_all_end, wait_for_a_hang
):
    source = backend("lambda x: with_sleepers(hang)(x) if '.opcheck-' in sys.argv[0] else x")
    line = "opcheck repro own:parity:neg:float32: --script bug.py --timeout=900 -b"
    with background(tmp_path, *line.split(), source) as controller:
        wait_for_a_hang(controller, tmp_path)
        below = descendants_of(controller.pid)
        controller.kill()
        assert_all_end(below)


@pytest.mark.long
@pytest.mark.parametrize(("number", "workers"), [(signal.SIGINT, 2), (signal.SIGTERM, 0)])
def test_a_signal_to_the_whole_group_gives_a_report_and_blames_no_kernel(
    backend, tmp_path, number, workers, background, descendants_of, assert_all_end, wait_for_a_hang
):
    source = backend("with_sleepers(hang)")
    with background(tmp_path, *RUN.split(), "-n", workers, "-b", source) as controller:
        wait_for_a_hang(controller, tmp_path)
        below = descendants_of(controller.pid)
        os.killpg(controller.pid, number)
        assert controller.wait(DEADLINE) == 3
        assert_all_end(below)
    assert '"crash"' not in (tmp_path / "reports" / "results.jsonl").read_text()
    assert (tmp_path / "reports" / "index.html").exists()
