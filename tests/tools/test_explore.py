import os
import signal
import subprocess
import sys

import pytest

from opcheck.core.files import finds
from opcheck.core.files.finds import Find

# No rung of a ladder lies in this range.
OFF_THE_LADDER = "{'neg': lambda x: x if x.ndim == 2 and 145 < len(x) < 190 else -x}"
NEG = ("--op", "neg", "--dtype", "float32")
BACKWARD = "backward = {'neg': lambda g, x: -g}"


def started(tmp_path, *arguments):
    """A search that is long enough on any machine, and is to be interrupted."""
    return subprocess.Popen(
        [sys.executable, "-m", "opcheck", "explore", "--time", "60", *arguments],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def interrupted_after(search, words):
    """All of its output."""
    with search:
        output = ""
        for line in search.stdout:
            output += line
            if words in line:
                search.send_signal(signal.SIGINT)
                return output + search.stdout.read()
        return output


@pytest.mark.long
def test_a_fault_that_no_fixed_case_finds_is_found_saved_and_run(numpy_backend, command, tmp_path):
    source = numpy_backend(OFF_THE_LADDER, BACKWARD)
    run = ("opcheck", "run", "-b", source, *NEG, "--level", "standard")
    before = command(*run)
    assert before.status == 0, before.output
    fixed = before.lines[0]["plan"]["cases"]["neg:float32"]

    search = started(tmp_path, "-b", source, *NEG, "--seed", "3", "-n", "1")
    output = interrupted_after(search, "fails with")
    assert search.returncode == 3, output
    assert "1 distinct failure" in output
    assert "1 saved in opcheck-finds.toml" in output
    [find] = finds.load(tmp_path / "opcheck-finds.toml")
    assert find.seed == 3
    assert find.case == "parity:neg:float32:rows=146,cols=1,gradients=off"
    assert not (tmp_path / ".hypothesis").exists()

    after = command(*run)
    assert after.status == 1
    assert "1 saved in opcheck-finds.toml: 1 fail" in after.output
    [failure] = [result for result in after.results if result["status"] == "fail"]
    assert (failure["id"], failure["find_seed"]) == (f"own:{find.case}", 3)
    assert "--seed 3" in failure["rerun"]
    assert after.lines[0]["plan"]["cases"]["neg:float32"] == fixed + 1

    saved = (tmp_path / "opcheck-finds.toml").read_bytes()
    again = command("opcheck", "explore", "-b", source, *NEG, "--time", "1")
    assert again.status == 1
    assert "this case is a saved find" in again.output
    assert (tmp_path / "opcheck-finds.toml").read_bytes() == saved


@pytest.mark.long
def test_workers_search_a_sound_backend_and_say_what_they_covered(signs_backend, command, tmp_path):
    source = signs_backend("{'neg': np.negative, 'abs': np.abs}")
    ops = ("--op", "[ae][bx][sp]")
    done = command("opcheck", "explore", "-b", source, *NEG, *ops, "--time", "1", "-n", "2")
    assert done.status == 0, done.output
    assert "of 2 of 3 ops\n" in done.output
    assert "on no backend: exp" in done.output
    assert not (tmp_path / "opcheck-finds.toml").exists()


def test_a_known_issue_is_no_find(numpy_backend, command, tmp_path):
    (tmp_path / "known.toml").write_text(
        'format = 1\n[[issue]]\nname = "wide"\nops = "neg"\nsymptoms = "dtype"\nreason = "So."'
    )
    source = numpy_backend("{'neg': lambda x: -x.astype(float)}", BACKWARD)
    done = command("opcheck", "explore", "-b", source, *NEG, "--time", "1", "--known", "known.toml")
    assert done.status == 0, done.output
    assert "known: wide" in done.output


def test_a_search_that_checked_nothing_fails(numpy_backend, command):
    done = command("opcheck", "explore", "-b", numpy_backend("{'abs': np.abs}"), *NEG)
    assert done.status == 1
    assert "nothing was checked on own" in done.output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["--time", "nan"], "--time must be"), (["--finds", os.devnull], "cannot save finds")],
)
def test_bad_usage_is_refused_at_once(arguments, words, command):
    done = command("opcheck", "explore", *arguments)
    assert done.status == 2
    assert words in done.output


def test_pytest_runs_finds_beside_or_in_place_of_fixed_cases(numpy_backend, command, tmp_path):
    cases = ["parity:neg:float32:rows=5,cols=19", "toggles:neg:float32:+OPCHECK_CUDNN=0"]
    for find in (*map(Find, cases), Find(cases[0], 1), Find("parity:mine:float32:")):
        finds.save(tmp_path / "f.toml", find)
    options = {"backend": numpy_backend("{'neg': np.negative}", BACKWARD), "finds": "f.toml"}
    options |= {"op": "neg", "dtype": "float32"}
    arguments = [f"--opcheck-{name}={value}" for name, value in options.items()]
    done = command("pytest", "--pyargs", "opcheck.suites", *arguments)
    assert done.status == 0, done.output
    assert "3 saved in f.toml: 2 pass, 1 unsupported" in done.output
    assert "not run: the finds of mine in f.toml" in done.output
    assert [r["find_seed"] for r in done.results if r["id"] == f"own:{cases[0]}"] == [0, 1]


LOST_INTERRUPT = """\
import gc, os, signal, time
from opcheck.cli.run import stop_cleanly_on_signals

def interrupt(*_):
    gc.callbacks.clear()
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(1)

stop_cleanly_on_signals()
try:
    gc.callbacks.append(interrupt)
    gc.collect()
    time.sleep(60)
except KeyboardInterrupt:
    print("stopped")
"""


def test_ctrl_c_stops_a_search_though_it_lands_in_a_collectors_callback():
    done = subprocess.run([sys.executable, "-c", LOST_INTERRUPT], capture_output=True, text=True)
    assert done.stdout == "stopped\n", done.stderr
