"""[tool.opcheck] in pyproject.toml."""

import pytest

from opcheck import UsageError
from opcheck.core.options import Options
from opcheck.runner.settings import resolve_options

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
        ("ops = [1]", "a list of them"),
        ("out = ['a']", "a quoted text"),
    ],
)
def test_a_bad_setting_is_refused_with_its_file(here, line, words):
    (here / "pyproject.toml").write_text(f"[tool.opcheck]\n{line}")
    with pytest.raises(UsageError, match=f"pyproject.toml: .*{words}"):
        resolve_options({})
