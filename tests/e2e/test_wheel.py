"""A plain `pip install` gets the whole package. The other tests see only an editable install."""

import shutil
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
INSTALLED_AS = {"opcheck": "opcheck", "suites": "opcheck/suites"}


def test_the_wheel_holds_every_file(command, tmp_path):
    source, wanted = tmp_path / "source", set()
    for folder, installed in INSTALLED_AS.items():
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
        files = (path for path in (source / folder).rglob("*") if path.is_file())
        wanted |= {f"{installed}/{path.relative_to(source / folder).as_posix()}" for path in files}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)

    run = command("pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation", source)
    assert run.status == 0, run.output
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("opcheck/")} == wanted
