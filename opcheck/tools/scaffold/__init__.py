"""`opcheck new-backend`: an installable package with one backend, from the templates here."""

import keyword
import os
import re
import shutil
import sys
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from packaging.utils import canonicalize_name

from opcheck.backends.discovery import GROUP, list_installed
from opcheck.core.errors import UsageError, require

ARRAYS = ("torch", "numpy", "jax", "cupy")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*")
_MAX_NAME_LENGTH = 64
# Modules that a backend or its build may need, whether or not they are installed yet.
_RESERVED = (
    *("cuda", "cupy", "cupyx", "jax", "jaxlib", "nvidia", "triton"),
    *("build", "conftest", "pip", "setuptools", "src", "test", "tests", "wheel"),
)


def write_package(name: str, arrays: str) -> str:
    """Write the package into a new folder of that name, and return the commands to run next."""
    import jinja2  # no other command should wait for it

    require("value of --arrays", arrays, ARRAYS)
    module = name.lower().replace("-", "_")
    _require_free_name(name, module)
    words = "".join(word.capitalize() for word in module.split("_"))
    facts = {"name": name, "module": module, "arrays": arrays, "group": GROUP}
    facts["class_name"] = f"{words.removesuffix('Backend')}Backend" if words != "Backend" else words
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    paths = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        f"src/{module}/__init__.py": f"{arrays}.py",
        f"tests/test_{module}.py": "test.py",
    }
    texts = {path: templates.get_template(f"{t}.jinja").render(facts) for path, t in paths.items()}
    _write_folder(Path(name), texts)
    commands = [f"pip install -e ./{name}", f"opcheck doctor -b {name}", f"opcheck run -b {name}"]
    lines = [f"Wrote {name}/. Its kernels go in {name}/src/{module}/__init__.py. Next:", ""]
    return "\n".join(lines + [f"  {command}" for command in [*commands, f"pytest {name}"]])


def _require_free_name(name: str, module: str) -> None:
    if not (len(name) <= _MAX_NAME_LENGTH and _NAME.fullmatch(name)):
        raise UsageError(
            f"{name[:100]!r} cannot name a backend. Give a name such as acme-gpu, and no path: a "
            f"letter, then letters and digits, with a single '-' or '_' between words, up to "
            f"{_MAX_NAME_LENGTH} characters"
        )
    if os.path.lexists(name):
        raise UsageError(f"./{name} exists, and is left as it is. Move it, or choose another name")
    if owner := _find_owner(name, module):
        raise UsageError(f"{name} is taken by {owner}. Choose another name, such as my-{name}")


def _find_owner(name: str, module: str) -> str | None:
    """Say what already has this name, if anything does."""
    canonical = canonicalize_name(name)
    if canonical in map(canonicalize_name, list_installed()):
        return "a backend"
    if keyword.iskeyword(module):
        return "a Python keyword"
    if module in (*_RESERVED, *sys.stdlib_module_names) or find_spec(module):
        return f"the module {module}, which it would shadow"
    if any(canonicalize_name(package.name or "") == canonical for package in distributions()):
        return "an installed package, which pip would replace with it"
    return None


def _write_folder(folder: Path, texts: dict[str, str]) -> None:
    """Write all the files or none."""
    try:
        folder.mkdir()
        try:
            for path, text in texts.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_text(text, encoding="utf-8")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    except OSError as error:
        raise UsageError(
            f"cannot write ./{folder}: {error.strerror}. Run this in a folder that can be written"
        ) from None
