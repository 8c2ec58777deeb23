"""A scenario is defined once, and reaches every backend."""

from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count, groupby
from types import SimpleNamespace

import numpy as np
import pytest

import opcheck
from opcheck.backends import NumpyBackend
from opcheck.backends.arrays.adapter import ArrayAdapter
from opcheck.checks import CHECKS, find_checks
from opcheck.checks.scenario import SCENARIOS, Scenario, get_scenario, register
from opcheck.checks.trial import Trial
from opcheck.core.call import ExecutionError, Outcome
from opcheck.core.steps import Backward, Forward, Read, Upload, list_run_names, repeat_runs
from opcheck.reference.ops import OPS
from opcheck.runner.ids import parse_id
from opcheck.runner.plan import load_catalogue
from opcheck.runner.process import BackendProcess
from tests.emulator.scripts import EMULATED

OPTIONS = {"checks": "memory", "dtypes": "float32", "level": "quick", "where": "*=nested"}


class Nested(Scenario):
    """Three forward passes, and their backward passes in reverse."""

    name, check = "nested", "memory"
    steps = (
        *map(Upload, "abc"),
        *map(Forward, "abc"),
        *map(Backward, "cba"),
        *map(Read, "abc"),
    )


@pytest.fixture
def nested(monkeypatch):
    monkeypatch.setitem(SCENARIOS, Nested.name, Nested())


def make_trial(ordeal, op="neg"):
    case = CHECKS["parity"].list_cases(OPS[op], "float32", "quick")[0]
    return Trial(OPS[op], replace(case, ordeal=ordeal), 0)


@pytest.mark.parametrize("arrays", ["torch", "numpy", "jax"])
def test_a_new_scenario_runs_on_each_library(nested, failure_of, arrays):
    calls = count(1)

    def wrong_the_third_time(x):
        return x + 0 if next(calls) == 3 else -x

    options = OPTIONS | {"arrays": arrays}
    if arrays != "torch":
        options["backward"] = lambda g, x: -g
    [result] = opcheck.check("neg", lambda x: -x, **options)
    assert (result.status, result.id.rpartition(",")[2]) == ("pass", "ordeal=nested")
    if arrays == "jax":  # under `jit`, Python runs only once
        assert failure_of("neg", lambda x: x + 0, **options).results[0].status == "fail"
    else:
        assert failure_of("neg", wrong_the_third_time, **options).results[0].status == "fail"


@pytest.mark.parametrize("source", ["torch-cpu", pytest.param(EMULATED, marks=pytest.mark.long)])
def test_a_backends_process_needs_to_know_nothing_of_it(nested, source):
    trial = make_trial("nested")
    with closing(BackendProcess(source)) as process:
        outcome = process.execute(Nested().make_call(trial))
    assert list(outcome.runs) == ["a", "b", "c"]
    assert all(run.gradients["input"] is not None for run in outcome.runs.values())
    assert Nested().judge(trial, outcome).status == "pass"


def test_its_id_names_it(nested):
    named = parse_id("any:memory:neg:float32:ordeal=nested")
    assert (get_scenario(named.case.ordeal).name, find_checks(named.case)) == ("nested", ["memory"])


@pytest.mark.parametrize("name", ["repeats", "held", "after_data", "side_stream", "seeded_fresh"])
def test_a_backend_that_ignores_the_steps_does_not_pass(name):
    def execute(call):
        return Outcome(outputs=[-call.arguments["input"].view()])

    verdict = SCENARIOS[name].run(make_trial(name), SimpleNamespace(execute=execute))
    assert verdict.status == "unsupported"
    assert "runs that this case needs" in verdict.note


def test_a_fresh_process_is_compared_with_the_usual_one():
    def execute(call):
        return Outcome(outputs=[np.full(3, call.fresh, np.float32)])

    backend = SimpleNamespace(execute=execute, may_vary=False)
    verdict = SCENARIOS["fresh"].run(make_trial("fresh"), backend)
    assert [finding.symptom for finding in verdict.findings] == ["varies"]


def test_an_error_in_any_run_shows_and_a_crash_stands_for_all():
    raised, crashed = ExecutionError("exception", "no"), ExecutionError("crash", "lost")
    runs = {"1": Outcome(), "2": Outcome(error=raised)}
    assert (Outcome.combine(runs).error, Outcome.combine(runs).runs) == (raised, runs)
    assert Outcome.combine(runs | {"3": Outcome(error=crashed)}) == Outcome(error=crashed)


def test_repeated_runs_are_numbered():
    assert list_run_names(repeat_runs([7, None, 7])) == ["1", "2", "3"]


def test_only_steps_on_streams_need_a_gpu():
    assert {name for name, each in SCENARIOS.items() if each.needs_streams} == {
        "busy",
        "side_stream",
    }


@pytest.mark.parametrize(("check", "first"), [("determinism", "repeats"), ("memory", "guards")])
def test_the_usual_case_is_first_and_a_calls_scenarios_follow_each_other(check, first):
    cases = CHECKS[check].list_cases(OPS["softmax"], "float32", "quick")
    calls = [bare_id for bare_id, _ in groupby(case.bare_id for case in cases)]
    assert cases[0].ordeal == first
    assert calls.count(calls[0]) == 1 < sum(case.bare_id == calls[0] for case in cases)


def test_a_blocks_sequences_come_before_its_inference_steps():
    cases = CHECKS["replay"].list_cases(
        load_catalogue()["block_graphs_tanh"], "float32", "standard"
    )
    usual = ["steps", "held_steps", "micro_batches", "twice", "changes"]
    assert [case.ordeal for case in cases] == [*usual, "steps"]


def test_every_scenario_has_cases_that_its_check_claims():
    ops = load_catalogue()
    seen = {
        (get_scenario(case.ordeal).name, *find_checks(case))
        for check in ("determinism", "memory", "replay", "out", "inplace")
        for op in ("softmax", "dropout", "batch_norm", "block_graphs_tanh")
        for case in CHECKS[check].list_cases(ops[op], "float32", "standard")
    }
    assert seen == {(name, scenario.check) for name, scenario in SCENARIOS.items()}


def test_calls_still_share_their_buffers_without_gradients():
    call = make_trial(None).evaluation.call
    frozen = replace(call, others={"a": call, "b": replace(call)}).without_gradients()
    a, b = (other.buffers["input"] for other in frozen.others.values())
    assert a is b
    assert (a.requires_grad, frozen.others["a"].upstream) == (False, ())


def test_a_name_is_registered_once():
    class Forgetful(type(SCENARIOS["held"])):
        pass

    with pytest.raises(ValueError, match="'held' is taken"):
        register(Forgetful)


class LoggedStreams:
    """Stands in for CUDA streams, and logs their use between the kernel's passes."""

    def __init__(self):
        self.log = []

    @contextmanager
    def side_stream(self):
        self.log.append("side")
        yield
        self.log.append("joined")

    def keep_busy(self):
        self.log.append("busy")

    def hold_up(self, seconds, default_stream=False):
        self.log.append("stall" if default_stream else "delay")

    def blank(self, memory):
        return lambda: None


@pytest.fixture
def run_on_streams(monkeypatch):
    """Run a scenario on a kernel that is wrong right after one use of the streams."""
    streams = LoggedStreams()
    monkeypatch.setattr(ArrayAdapter, "streams", streams)

    def run(name, wrong_after=None):
        def forward(input):
            is_wrong = streams.log[-1:] == [wrong_after]
            streams.log.append("forward")
            return input + 0 if is_wrong else -input

        class Own(NumpyBackend):
            name = "own"
            ops = {"neg": forward}
            backward = {"neg": lambda g, x: streams.log.append("backward") or -g}

        backend = SimpleNamespace(execute=Own().execute, may_vary=False)
        return SCENARIOS[name].run(make_trial(name), backend), " ".join(streams.log)

    return run


@pytest.mark.parametrize(
    ("name", "log"),
    [
        ("busy", "forward backward" + " busy forward busy backward" * 2),
        (
            "side_stream",
            "forward backward side forward backward delay forward delay backward "
            "stall forward backward joined",
        ),
    ],
)
def test_streams_are_used_right_before_the_passes(run_on_streams, name, log):
    verdict, logged = run_on_streams(name)
    assert (verdict.status, logged) == ("pass", log)


@pytest.mark.parametrize(
    ("name", "wrong_after", "cause"),
    [
        ("busy", "busy", "keeps the device busy"),
        ("side_stream", "side", "wrong on a side stream"),
        ("side_stream", "delay", "behind a slow producer"),
        ("side_stream", "stall", "default stream is held up"),
    ],
)
def test_a_stream_fault_gets_the_cause_of_its_run(run_on_streams, name, wrong_after, cause):
    verdict, _ = run_on_streams(name, wrong_after)
    assert verdict.status == "fail"
    assert cause in verdict.note
