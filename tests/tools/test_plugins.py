"""Backends in packages of their own: discovery, clashes, and `opcheck new-backend`."""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from opcheck import UsageError
from opcheck.backends import discovery
from opcheck.backends.cupy import CupyBackend
from opcheck.tools import doctor
from opcheck.tools.scaffold import ARRAYS, write_package

ROOT = Path(__file__).parents[2]
NEG = ("--op=neg", "--dtype=float32", "--check=parity", "-n", 0)
BACKEND = """
from opcheck.backends import NumpyBackend
class Mine(NumpyBackend):
    name, ops, backward = {name!r}, {{"neg": lambda x: {neg}}}, {{"neg": lambda grad, x: -grad}}
"""
BROKEN = {
    "lacking": ("import absent_library", "ModuleNotFoundError: No module named 'absent_library'"),
    "garbled": ("def (", "SyntaxError"),
    "leaving": ("import sys; sys.exit('no licence')", "SystemExit: no licence"),
    "crashing": ("import ctypes; ctypes.string_at(0)", "Segmentation fault"),
    "classless": ("Mine = 3", "is no backend"),
}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder for installed packages, which this process and its children see."""
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{ROOT}")
    monkeypatch.chdir(tmp_path)
    return folder


@pytest.fixture
def plug(site):
    def install(point, source=None, package=None):
        package = package or f"with_{point}"
        (site / f"{package}.py").write_text(source or BACKEND.format(name=point, neg="-x"))
        info = site / f"{package}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[{discovery.GROUP}]\n{point} = {package}:Mine\n")

    return install


@pytest.fixture
def few_shipped(monkeypatch):
    """The one that imports no PyTorch."""
    for name in discovery.SHIPPED.keys() - {"cupy"}:
        monkeypatch.delitem(discovery.SHIPPED, name)


def pip_install(folder, site):
    options = ["--no-build-isolation", "--no-index", "--no-compile", "--target", site]
    done = subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, folder], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_each_broken_plugin_is_named_with_its_error_and_breaks_no_other(
    plug, few_shipped, command, cli
):
    for name, (source, _) in BROKEN.items():
        plug(name, source)
    plug("sound")
    status, output = cli("doctor")
    assert status == 0
    rows = {line.split()[1]: line for line in output.splitlines() if line.startswith("backend ")}
    for name, (_, words) in BROKEN.items():
        assert (rows[name].split()[2], words in rows[name]) == ("broken", True), output
        assert f"opcheck doctor -b {name}" in output
    assert rows["sound"].split()[2] == "ready"
    run = command("opcheck", "run", "-b", "sound", *NEG)
    assert (run.status, run.statuses) == (0, {"pass"})
    run = command("opcheck", "run", "-b", "leaving", *NEG)
    assert run.status == 2
    assert "leaving failed to load: SystemExit: no licence" in run.output
    assert "with_leaving.py" in run.output


def test_no_clash_goes_unsaid(plug, few_shipped, capsys):
    plug("twin", package="first")
    plug("twin", package="second")
    plug("cupy")
    plug("honest")
    plug("posing", BACKEND.format(name="honest", neg="-x"))
    plug("a:b", package="odd")
    broken = {name: text for name, state, text in doctor.probe_backends() if state == "broken"}
    assert broken.keys() == {"twin", "cupy", "posing", "a:b"}
    assert "first (first:Mine) and second (second:Mine)" in broken["twin"]
    assert "hides that of with_cupy" in broken["cupy"]
    assert "as the backend of with_honest" in broken["posing"]
    assert "odd (odd:Mine) has an entry point named" in broken["a:b"]
    with pytest.raises(UsageError, match="Uninstall one"):
        discovery.validate("twin")
    discovery.validate("cupy")
    assert "hides that of with_cupy" in capsys.readouterr().err


@pytest.mark.long
def test_an_entry_point_under_another_name_can_be_rerun(plug, few_shipped, command):
    plug("alias", BACKEND.format(name="real", neg="-x - 1"))
    assert "named real in results" in doctor.probe_backends()[-1][2]
    failed = command("opcheck", "run", "-b", "alias", *NEG).results[0]
    assert (failed["backend"], failed["status"]) == ("real", "fail")
    again = command(*shlex.split(failed["rerun"]))
    assert (again.status, "FAIL real:parity:neg" in again.output) == (1, True)


@pytest.mark.long
def test_a_new_backend_installs_with_no_index_and_its_own_tests_pass(site, command, tmp_path):
    made = command("opcheck", "new-backend", "My-card_2", "--arrays", "numpy")
    assert (made.status, "pip install -e ./My-card_2" in made.output) == (0, True)
    pip_install("./My-card_2", site)
    run = command("pytest", "My-card_2", f"--basetemp={tmp_path / 'tests'}")
    assert (run.status, "2 passed" in run.output) == (0, True), run.output
    results = next((tmp_path / "tests").glob("*/results.jsonl")).read_text()
    assert results.count('"pass"') > 500


@pytest.mark.parametrize("arrays", ARRAYS)
def test_each_kind_of_new_backend_is_short_and_fetches_no_opcheck(site, arrays):
    write_package("mine", arrays)
    source = Path("mine/src/mine/__init__.py").read_text()
    compile(source, arrays, "exec")
    assert len(source.splitlines()) <= 30
    project = tomllib.loads(Path("mine/pyproject.toml").read_text())["project"]
    assert set(project["dependencies"]) <= {"jax"}
    assert project["entry-points"] == {discovery.GROUP: {"mine": "mine:MineBackend"}}


@pytest.mark.long
@pytest.mark.parametrize("arrays", ["torch", "jax"])
def test_a_new_backend_that_differentiates_passes(site, command, arrays):
    write_package("mine", arrays)
    source = "mine/src/mine/__init__.py:MineBackend"
    run = command(
        "opcheck", "run", "-b", source, "--op=silu", "--dtype=float16", "--strict", "-n", 0
    )
    assert run.status == 0, run.output
    assert {r["status"] for r in run.results if r["check"] == "parity"} == {"pass"}


@pytest.mark.long
def test_the_example_backend_installs_and_passes(site, command, tmp_path):
    pip_install(shutil.copytree(ROOT / "examples" / "acme", tmp_path / "copy"), site)
    run = command("opcheck", "run", "-b", "acme", "--op=softmax", "--dtype=float16", "-n", 0)
    assert run.status == 0, run.output
    assert {r["kernel"] for r in run.results if r["status"] == "pass"} == {"short", "general"}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        *((name, "cannot name") for name in ("", "../up", "a/b", "/tmp/a", ".", "a.b", "a b")),
        *((name, "cannot name") for name in ("3d", "a-", "a--b", 'a"', "a\n", "é", "a" * 65)),
        ("class", "keyword"),
        ("Import", "keyword"),
        ("Torch_CPU", "taken by a backend"),
        *((name, "shadow") for name in ("json", "NumPy", "opcheck", "ml-dtypes", "triton", "src")),
        ("pytest-xdist", "pip would replace"),
    ],
)
def test_a_bad_name_is_refused_and_nothing_is_written(site, tmp_path, name, words):
    with pytest.raises(UsageError, match=words):
        write_package(name, "torch")
    assert list(tmp_path.iterdir()) == [site]


def test_nothing_is_overwritten_or_left_half_written(site, tmp_path, monkeypatch):
    Path("mine").write_text("kept")
    Path("link").symlink_to("nowhere")
    for name in ("mine", "link"):
        with pytest.raises(UsageError, match="exists"):
            write_package(name, "torch")
    with pytest.raises(UsageError, match="Nearest: numpy"):
        write_package("other", "nunpy")

    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", full)
    with pytest.raises(UsageError, match="No space left"):
        write_package("other", "torch")
    assert {path.name for path in tmp_path.iterdir()} == {"site", "mine", "link"}
    assert Path("mine").read_text() == "kept"


@pytest.mark.parametrize("device", ["cpu", "cuda:x", 0])
def test_cupys_arrays_are_never_on_the_host(device):
    backend = CupyBackend()
    backend.device = device
    assert "Use 'cuda'" in backend.missing()


def test_importing_cupys_backend_loads_no_shipped_kernel():
    script = (
        "import sys, opcheck.backends.cupy\n"
        "assert not {'cupy', 'torch'} & set(sys.modules)\n"
        "from opcheck.backends.cupy import CupyBackend\n"
        "assert 'opcheck.backends.cupy.ops' not in sys.modules\n"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
