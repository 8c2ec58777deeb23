"""A backend's child process."""

import os
import signal
import sys
from contextlib import closing
from functools import partial

import pytest

from opcheck import UsageError
from opcheck.core.precision import Precision
from opcheck.runner.process import HUNG, BackendProcess, NoAnswer, run_supervised
from opcheck.tools.selftest.rules import run_self_test


def test_a_hang_inside_c_is_ended_and_the_process_replaced(backend_file, call_of):
    source = backend_file('{"neg": lambda x: ctypes.PyDLL(None).sleep(600), "abs": torch.abs}')
    with closing(BackendProcess(source)) as process:
        error = process.execute(call_of("neg"), timeout=1).error
        assert error.kind == "crash"
        assert "hung" in error.message
        assert "acme.py" in error.message
        assert process.execute(call_of("abs")).error is None


def test_it_is_another_process_with_fixed_threads_and_its_own_flags(
    backend_file, monkeypatch, call_of
):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    body = (
        "torch.backends.mkldnn.matmul.fp32_precision = 'bf16'\n"
        "def environment(self): return {'pid': os.getpid(), 'threads': torch.get_num_threads()}"
    )
    with closing(BackendProcess(backend_file('{"matmul": torch.matmul}', body))) as process:
        assert process.description.environment["pid"] != str(os.getpid())
        assert process.description.environment["threads"] == "2"
        assert process.execute(call_of("matmul")).precision == Precision()


def test_calls_begun_early_keep_their_own_outcomes_up_to_a_crash(backend_file, call_of):
    source = backend_file('{"neg": lambda x: os.abort(), "abs": torch.abs}')
    batches = [("abs", "neg", "abs"), ("neg",), ("abs", "abs")]
    with closing(BackendProcess(source)) as process:
        answers = [process.submit(list(map(call_of, batch))) for batch in batches]
        crashes = [[outcome.is_crash for outcome in answer()] for answer in answers]
    assert crashes == [[False, True], [True], [False, False]]


def test_it_recovers_when_the_forking_process_dies_too(backend_file, call_of):
    kernel = "lambda x: [os.kill(pid, 9) for pid in (os.getppid(), os.getpid())]"
    with closing(BackendProcess(backend_file(f'{{"neg": {kernel}, "abs": torch.abs}}'))) as process:
        assert process.execute(call_of("neg")).error.kind == "crash"
        assert process.execute(call_of("abs")).error is None


@pytest.mark.parametrize("start", [BackendProcess, lambda source: run_self_test(source, (), 60)])
def test_a_system_without_fork_is_refused(monkeypatch, start):
    monkeypatch.delattr(os, "fork")
    with pytest.raises(UsageError, match="WSL"):
        start("torch-cpu")


def run_in_child(source):
    """Gives a picklable question that evaluates the source, in a process with no backend."""
    return partial(eval, source)


def test_a_process_with_no_backend_answers_questions_and_outlives_bad_ones():
    with closing(BackendProcess(None)) as process:
        first = process.ask(run_in_child("__import__('os').getpid()"))
        with pytest.raises(NoAnswer, match="ZeroDivisionError"):
            process.ask(run_in_child("1 / 0"))
        assert process.ask(run_in_child("__import__('os').getpid()")) == first != os.getpid()
        with pytest.raises(NoAnswer, match=HUNG):
            process.ask(run_in_child("__import__('time').sleep(600)"), timeout=0.1)
        with pytest.raises(NoAnswer, match="exited with status 7"):
            process.ask(run_in_child("__import__('os')._exit(7)"))
        assert process.ask(run_in_child("__import__('os').getpid()")) != first


@pytest.mark.parametrize(
    ("body", "message", "reason", "is_missing"),
    [
        ("def missing(self): return 'no card'", "cannot run here: no card", "no card", True),
        ("def setup(self): 1 / 0", "failed to load: Zero", "failed to load: Zero", False),
    ],
)
def test_a_refusal_gives_its_reason_with_and_without_the_backends_name(
    numpy_backend, call_of, body, message, reason, is_missing
):
    source = numpy_backend("{'neg': np.negative}", body)
    with closing(BackendProcess(source)) as process:
        assert process.refusal.reason.startswith(reason)
        assert process.refusal.is_missing == is_missing
        assert f"the backend {source} {message}" in process.execute(call_of("neg")).error.message
        with pytest.raises(UsageError, match=message):
            _ = process.description


def test_a_supervised_program_gives_its_output_and_leaves_nothing_behind():
    program = (
        "import os, subprocess, sys\n"
        "child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'])\n"
        "print(child.pid, flush=True); os.write(2, os.environb[b'SAID'] + b'\\xff'); os.abort()"
    )
    status, printed, errors = run_supervised(
        [sys.executable, "-c", program], os.environ | {"SAID": "no"}, 600
    )
    assert (status, errors) == (-signal.SIGABRT, "no\ufffd")
    with pytest.raises(ProcessLookupError):
        os.kill(int(printed), 0)
    with pytest.raises(NoAnswer, match=HUNG):
        run_supervised(
            [sys.executable, "-c", "import time; time.sleep(600)"], dict(os.environ), 0.1
        )
