"""The commands and the TOML of release 0.1.0's manual work on today's code.

Each line runs in a shell as it is written, but for its placeholders. The project's settings keep
the runs small.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.released_manual import FILES, PYTHON, SHELL, TOML

ROOT = Path(__file__).parents[2]
ACME = PYTHON["backends.0"]
FAULTY = f"{ACME}Acme.ops['softmax'] = lambda x, dim: torch.softmax(x, dim) * 1.01\n"
FEW = {"dtypes": "float32", "checks": "parity", "sample": 2, "workers": 0}
ON_ACME = FEW | {"backends": "acme.py:Acme"}
FAILING_ID = "acme:parity:softmax:float32:length=7,rows=9"
INSTALL = "python -m pip install -q --no-build-isolation --no-index --no-deps --target site"
# These only list options, which test_released_names.py looks for.
SYNOPSES = {"backends.2", "failures.1", "usage.0"}
# It opens a fixed port. tests/runner runs the same on a free one.
REMOTE_WORKER = {"ci.2"}


@pytest.fixture
def shell(tmp_path, request):
    """Run each line of a text in a project with the given settings, and check its exit status."""
    programs = tmp_path / "bin"
    programs.mkdir()
    for name, options in {"opcheck": "-m opcheck", "pytest": "-m pytest", "python": ""}.items():
        (programs / name).write_text(
            f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {options} "$@"'
        )
        (programs / name).chmod(0o755)
    (tmp_path / "acme.py").write_text(ACME)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    environment["PATH"] = f"{programs}:{environment['PATH']}"
    environment["PYTHONPATH"] = f"{tmp_path / 'site'}:{ROOT}"
    if not request.node.get_closest_marker("gpu"):
        environment["CUDA_VISIBLE_DEVICES"] = ""

    def run(text, settings=None, statuses=None):
        if settings is not None:
            lines = [f"{key} = {value!r}" for key, value in settings.items()]
            (tmp_path / "pyproject.toml").write_text("\n".join(["[tool.opcheck]", *lines, ""]))
        lines, outputs = text.splitlines(), []
        for line, status in zip(lines, statuses or [0] * len(lines), strict=True):
            done = subprocess.run(
                line, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True
            )
            outputs.append(done.stdout + done.stderr)
            assert done.returncode == status, f"{line}\n{outputs[-1]}"
        return outputs

    return run


def drop_install(text):
    """Leave out a first line that installs an extra of opcheck, which must still exist."""
    first, _, rest = text.partition("\n")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert re.search(r"opcheck\[(\w+)\]", first)[1] in extras
    return rest


def test_no_block_is_left_out():
    source = Path(__file__).read_text()
    assert {*re.findall(r'SHELL\["(.*?)"\]', source), *SYNOPSES, *REMOTE_WORKER} == SHELL.keys()
    assert set(re.findall(r'TOML\["(.*?)"\]', source)) == TOML.keys()


def test_the_makefile_has_its_targets():
    for target in re.findall(r"(?m)^make (\w+)", SHELL["README.0"]):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


@pytest.mark.long
def test_a_first_backend(shell):
    shell(SHELL["backends.0"], FEW)


@pytest.mark.long
def test_a_new_backends_package(shell, tmp_path):
    shell(SHELL["backends.1"].replace("pip install -e", INSTALL), FEW)
    written = tomllib.loads((tmp_path / "my-card" / "pyproject.toml").read_text())["project"]
    assert written["entry-points"] == tomllib.loads(TOML["backends.0"])["project"]["entry-points"]


@pytest.mark.long
def test_blocks(shell, tmp_path):
    (tmp_path / "my_blocks.py").write_text(f"import opcheck\n{PYTHON['blocks.0']}")
    assert "block_layout_" in shell(SHELL["blocks.0"], FEW)[-1]


@pytest.mark.long
def test_an_op_of_ones_own(shell, tmp_path):
    definitions = PYTHON["new-ops.0"].partition("opcheck.check(")[0]
    (tmp_path / "my_ops.py").write_text(definitions)
    kernel = "lambda x, a=0.0, b=0.0, c=0.0: (a * x + b) * x + c"
    (tmp_path / "acme.py").write_text(f"{ACME}Acme.ops['quadratic'] = {kernel}\n")
    shell(SHELL["new-ops.0"], FEW)


@pytest.mark.long
def test_shards_and_baselines(shell):
    shard, report = SHELL["ci.0"].splitlines()
    shell("opcheck run --out main", ON_ACME | {"ops": ["neg", "softmax"]})
    for number in "1234":
        shell(shard.replace("2", number))
    shell(report)
    shell(
        SHELL["ci.1"].replace("OLD", "main").replace("NEW", "reports").replace("[--all]", "--all")
    )
    # The gate of the released example workflow.
    gates = re.findall(r"opcheck report .*", FILES["examples/github-workflow.yml"])
    shell("\n".join(gates).replace("--baseline baseline", "--baseline main"), statuses=[0, 0])


def test_settings(shell, tmp_path):
    (tmp_path / "pyproject.toml").write_text(TOML["ci.0"])
    shell(
        "mkdir kernels && mv acme.py kernels\nopcheck run --op neg --check parity --sample 2 -n 0"
    )
    results = (tmp_path / "reports" / "results.jsonl").read_text()
    assert set(re.findall(r'"acme:parity:neg:(\w+):', results)) == {"float16", "bfloat16"}
    assert re.search(r'"level": ?"standard"', results)


@pytest.mark.long
@pytest.mark.parametrize("is_in_a_file", [False, True])
def test_toggles(shell, tmp_path, is_in_a_file):
    shell("true", ON_ACME | {"ops": "neg", "checks": ["parity", "toggles"], "sample": 99})
    if is_in_a_file:
        with (tmp_path / "pyproject.toml").open("a") as file:
            file.write(TOML["toggles.0"])
    [output] = shell("opcheck run" if is_in_a_file else SHELL["toggles.0"])
    assert "MY_TRACING=1: changed nothing" in output
    assert "MY_FAST_PATH=1" in output


@pytest.mark.long
def test_from_a_failure_to_a_script(shell, tmp_path):
    (tmp_path / "acme.py").write_text(FAULTY)
    text = SHELL["failures.0"].replace(" ID ", f" {FAILING_ID} ").replace("--time 60", "--time 1")
    outputs = shell(text, {"ops": "softmax", "dtypes": "float32"}, statuses=[1, 1, 1])
    assert "[[find]]" in (tmp_path / "opcheck-finds.toml").read_text()
    assert ("output" in outputs[2], "Traceback" in outputs[2]) == (True, False)


def test_a_saved_find_is_run(shell, tmp_path):
    (tmp_path / "opcheck-finds.toml").write_text(TOML["failures.0"])
    shell("opcheck run", ON_ACME | {"ops": "softmax"})
    [find] = tomllib.loads(TOML["failures.0"])["find"]
    assert f"acme:{find['case']}" in (tmp_path / "reports" / "results.jsonl").read_text()


@pytest.mark.long
def test_a_known_issue_excuses_its_fault(shell, tmp_path):
    kernel = "lambda x, dim: (x + (x - x.detach()) * 0.01).softmax(dim)"
    (tmp_path / "acme.py").write_text(f"{ACME}Acme.ops['softmax'] = {kernel}\n")
    repro = "opcheck repro acme:parity:softmax:float16:length=1025,rows=3 -b acme.py:Acme"
    shell(repro, statuses=[1])
    entry = TOML["known-issues.0"].replace(">=2.11", ">=2")  # whichever torch is installed
    (tmp_path / "opcheck-known.toml").write_text(entry)
    assert "softmax-long-rows" in shell(repro)[0]


@pytest.mark.long
def test_known_issues_are_written_from_a_run(shell, tmp_path):
    (tmp_path / "acme.py").unlink()
    for name in ("pyproject.toml", "src/acme/__init__.py"):
        (tmp_path / "package" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "package" / name).write_text(FILES[f"examples/acme/{name}"])
    (tmp_path / "package" / "src/acme/__init__.py").write_text(FAULTY)
    shell(f"{INSTALL} ./package")
    shell(SHELL["known-issues.0"], FEW | {"ops": "softmax"}, statuses=[1, 0, 0])


def test_a_report_of_the_stored_results(shell, tmp_path):
    (tmp_path / "reports").mkdir()
    for name in ("jax", "torch-compile"):
        shutil.copy(ROOT / "reports" / f"{name}.jsonl.xz", tmp_path / "reports")
    shell(SHELL["report.0"])
    assert (tmp_path / "reports" / "index.html").exists()


def test_jax(shell):
    shell(drop_install(SHELL["jax.0"]), FEW | {"ops": "tanh"})


@pytest.mark.long
def test_torch_compile(shell):
    shell(SHELL["torch-compile.0"].replace("fusion_*", "fusion_order"), FEW)


@pytest.mark.long
@pytest.mark.parametrize(
    "backend", ["torch-cpu", pytest.param("torch-cuda", marks=pytest.mark.gpu)]
)
def test_the_pytest_suite(shell, backend):
    text = SHELL["usage.1"].replace("torch-cuda", backend).replace("-n auto", "-n 1")
    assert " passed" in shell(text, FEW | {"ops": "neg"})[0]


@pytest.mark.gpu("cupy")
def test_cupy(shell):
    text = drop_install(SHELL["cupy.0"]).replace("bench", "bench --op add --size 1")
    shell(text, FEW | {"ops": "add"})


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_the_sanitizer(shell, tmp_path):
    (tmp_path / "acme.py").write_text(f"{ACME}Acme.device = 'cuda'\n")
    shell(SHELL["consistency.0"], FEW)
