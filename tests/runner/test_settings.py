"""[tool.opcheck] in pyproject.toml."""

import re
from dataclasses import asdict
from pathlib import Path

import execnet
import msgspec
import pytest

from opcheck import UsageError
from opcheck.core.options import DECLARATIONS, Options
from opcheck.core.toggles import Toggle
from opcheck.runner.settings import SETTINGS as KEYS
from opcheck.runner.settings import resolve_options

ROOT = Path(__file__).parents[2]
SETTINGS = """[tool.opcheck]
backends = ["own.py:Own"]
ops = ["neg", "abs"]
dtypes = "float32"
checks = ["parity"]
known = ["sub/known.toml"]
seed = 3
strict = true
workers = 2
out = "build"
"""


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_paths_lead_from_the_file_and_given_options_win(here, monkeypatch, encoding, end):
    (here / "pyproject.toml").write_bytes(SETTINGS.replace("\n", end).encode(encoding))
    (here / "sub").mkdir()
    monkeypatch.chdir("sub")
    flags = {"blocks": ["mine.py"], "checks": [], "seed": 0, "strict": False, "level": None}
    assert resolve_options(flags) == Options(
        backends=("../own.py:Own",),
        blocks=("mine.py",),
        dtypes=("float32",),
        checks=("parity",),
        known=("known.toml",),
        seed=0,
        strict=False,
        workers=2,
        out="../build",
    )


def test_the_command_and_pytest_both_follow_them(command, signs_backend, tmp_path):
    signs_backend("{'neg': np.negative, 'abs': np.abs}")
    (tmp_path / "pyproject.toml").write_text(
        SETTINGS.replace("build", "reports").replace("known =", "#")
    )
    plans = []
    for words in (("opcheck", "run"), ("pytest", "--pyargs", "opcheck.suites")):
        run = command(*words)
        assert (run.status, run.statuses) == (0, {"pass"}), run.output
        plans.append(run.lines[0]["plan"])
    assert plans[0] == plans[1]
    assert (list(plans[0]["cases"]), plans[0]["seed"], plans[0]["strict"]) == (
        ["abs:float32", "neg:float32"],
        3,
        True,
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("backend = 'jax'", "'backend'. Nearest: backends"),
        ("level = 'standart'", "Nearest: standard"),
        ("dtypes = ['flot16']", "Nearest: float16"),
        ("seed = '3'", "a whole number"),
        ("seed = true", "a whole number"),
        ("strict = 'yes'", "true or false"),
        ("ops = [1]", "an item of ops must be a text"),
        ("out = ['a']", "must be a text"),
        ('out = "a\\u0000"', "no NUL"),
        ("finds = 1", "must be a text"),
        ("sample = 1.5", "a whole number"),
        ("timeout = '5'", "a number, without quotes"),
        pytest.param(f"timeout = {2 * 10**308}", "timeout must be a number", id="huge-timeout"),
        ("workers = 1.5", "a whole number or a text"),
        ("shard = '1/2'", "unknown key"),
    ],
)
def test_a_bad_setting_is_refused_with_its_file(here, line, words):
    (here / "pyproject.toml").write_text(f"[tool.opcheck]\n{line}")
    with pytest.raises(UsageError, match=f"pyproject.toml: .*{words}"):
        resolve_options({})


def test_toggles_add_up_and_the_usual_files_are_found(here):
    (here / "pyproject.toml").write_text("[tool.opcheck.toggles]\nA = [1]\nB = [1]")
    for name in ("opcheck-known.toml", "opcheck-finds.toml"):
        (here / name).touch()
    assert resolve_options({"toggles": ["B=2", "C=3"]}) == Options(
        toggles=(Toggle("A", ["1"]), Toggle("B", ["2"]), Toggle("C", ["3"])),
        known=("opcheck-known.toml",),
        finds="opcheck-finds.toml",
    )
    assert resolve_options({}, settings=["seed"]) == Options()


def test_a_toggle_flag_is_refused_if_the_settings_leave_out_its_check(here):
    (here / "pyproject.toml").write_text("[tool.opcheck]\nchecks = 'parity'\ntoggles.A = [1]")
    assert resolve_options({}).toggles
    with pytest.raises(UsageError, match="Add the check toggles"):
        resolve_options({"toggles": ["B=1"]})


def test_every_option_reaches_a_worker_as_it_was():
    texts = {name: ["a b", "-c"] for name, option in DECLARATIONS.items() if option.is_repeatable}
    toggle = Toggle("A", ["x,y", "é"], may_change="nothing", fresh=False)
    options = Options(**texts | {"toggles": [toggle]}, timeout=1.5, finds="f", sanitize=True)
    sent = execnet.gateway_base.loads(execnet.gateway_base.dumps(asdict(options)))
    assert msgspec.convert(sent, Options) == options


def test_the_manual_names_every_flag_and_setting():
    page = (ROOT / "docs" / "commands.md").read_text("utf-8")
    for name, option in DECLARATIONS.items():
        row = re.search(rf"`--{option.flag.name}\b.*", page.partition("table:options")[2])[0]
        assert (f"`--opcheck-{option.flag.name}`" in row) == option.flag.in_pytest
        assert (f"| `{name}` |" in row) == (name in KEYS)
