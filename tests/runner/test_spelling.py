"""A toggle whose name is mistyped changes nothing, and must not pass for that."""

import os

import pytest

import opcheck
from opcheck import UsageError
from opcheck.core.toggles import KNOWN_VARIABLES
from opcheck.runner.settings import resolve_options
from opcheck.runner.spelling import require_spelling

DECLARED = ["ACME_FAST_PATH", "ACME_TILE_M", "ACME_SM80", "PATH"]


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("ACME_FAST_PTH", "ACME_FAST_PATH"),
        ("ACME_FASTPATH", "ACME_FAST_PATH"),
        ("ACME_FAST_PATHS", "ACME_FAST_PATH"),
        ("ACME_FSAT_PATH", "ACME_FAST_PATH"),
        ("ACME_FAST_PARH", "ACME_FAST_PATH"),
        ("acme_fast_path", "ACME_FAST_PATH"),
        ("OPCHECK_TF23", "OPCHECK_TF32"),
        ("OMP_NUM_THREAD", "OMP_NUM_THREADS"),
    ],
)
def test_a_near_miss_is_refused_unless_both_are_given_together(name, nearest):
    with pytest.raises(UsageError, match=f"unknown toggle '{name}'. Nearest: {nearest}"):
        require_spelling([name], DECLARED)
    require_spelling([name, nearest], DECLARED)
    require_spelling([name], DECLARED, find_read=lambda: {name})


@pytest.mark.parametrize(
    "name",
    ["ACME_TILE_N", "ACME_SM90", "ACME_FAST_PATH2", "MATH", "MKL_NUM_THREADS", *KNOWN_VARIABLES],
)
def test_a_sibling_is_no_typo(name):
    require_spelling([name], DECLARED)


def test_a_flag_is_held_against_the_settings(here):
    (here / "pyproject.toml").write_text("[tool.opcheck.toggles]\nACME_FAST_PATH = [1]")
    with pytest.raises(UsageError, match="Nearest: ACME_FAST_PATH"):
        resolve_options({"toggles": ["ACME_FAST_PTH=0"]})


def test_check_knows_the_variables_that_the_kernel_reads():
    def wrong_when_on(x):
        return x.clone() if os.environ.get("ACME_SHORT_CUT") else -x

    def check(name):
        toggles = [opcheck.Toggle(name, fresh=False)]
        opcheck.check("neg", wrong_when_on, toggles=toggles, level="quick", dtypes="float32")

    with pytest.raises(UsageError, match="Nearest: ACME_SHORT_CUT"):
        check("ACME_SHORTCUT")
    with pytest.raises(opcheck.CheckFailed):
        check("ACME_SHORT_CUT")


@pytest.mark.parametrize(
    ("body", "flags"),
    [
        ("", ["--toggle", "OWN_FAST_PTH=1"]),
        ("toggles = [opcheck.Toggle('OWN_FAST_PTH')]", []),
        ("toggles = [opcheck.Toggle('OWN_TRACING')]", ["--toggle", "OWN_TRACNG=1"]),
    ],
)
def test_a_run_knows_what_the_backend_reads_and_declares(command, signs_backend, body, flags):
    source = signs_backend("{'neg': lambda x: x if 'OWN_FAST_PATH' in os.environ else -x}", body)
    done = command("opcheck", "run", "-n", "0", "-b", source, "--op", "neg", *flags)
    assert (done.status, "unknown toggle 'OWN_" in done.output) == (2, True)
