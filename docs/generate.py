"""Writes the manual's tables from the code: python -m docs.generate"""

import ast
import inspect
import tomllib
from functools import partial
from itertools import groupby
from pathlib import Path

from packaging.specifiers import SpecifierSet

from docs.tables import GENERATED, fill_tables
from opcheck.backends.torch.kernels import ON_CPU, ON_CUDA
from opcheck.blocks.shipped import SUMMARIES
from opcheck.checks import CHECKS
from opcheck.core.dtypes import DEFAULT_DTYPES, DEFAULT_FLOATS, DEFAULT_NUMBERS
from opcheck.core.identities import IDENTITIES
from opcheck.core.known.entry import KnownIssue
from opcheck.core.known.file import load_issues
from opcheck.reference.definition import Op
from opcheck.reference.ops import OPS

DOCS = Path(__file__).parent
BACKENDS = Path("../opcheck/backends")
FURTHER_TYPES = {DEFAULT_FLOATS: "", DEFAULT_NUMBERS: "integers", DEFAULT_DTYPES: "integers, bool"}
OPENING = f"""# The catalogue

<!-- Written by docs/generate.py. Edit the ops, and run that. -->

These {len(OPS)} ops run in float64, float32, float16 and bfloat16, and in the further types shown.
They share some [calling conventions](checks.md#calling-conventions).
"""
FINDINGS_OPENING = """# Findings

<!-- Written by docs/generate.py. Edit the scripts, their entries or upstream.toml. -->

opcheck found these {count} faults in [its runs](figures.md#runs-of-the-backends) of other projects'
kernels. Each script shows one against an exact value without opcheck, and ends in an
`AssertionError` or a crash while the fault is there. A CPU is an AMD EPYC, and a GPU an H100 or
H200.

A search of the projects' issue trackers found {reported} of them already reported. The matches are
model-labelled, and "none found" does not prove that there is no report. "Intended" means that the
maintainers have declined to change it."""
# By known-issues file: the title, and the versions on a GPU.
SECTIONS = {
    "torch/known.toml": ("PyTorch", "torch 2.11, cuDNN 9.19"),
    "torch/known_compiled.toml": ("Under torch.compile", "torch 2.11, Triton 3.6"),
    "jax/known.toml": ("JAX", "JAX 0.11"),
}
# By library: its name, and the versions that ran on a CPU.
ON_A_CPU = {"torch": ("torch", ["2.11", "2.13"]), "jax": ("JAX", ["0.10.2"])}
ELSEWHERE = {
    "adaptive_max_pool_16_bit_indices": "CPU: torch 2.10",
    "onednn_padding_only_crash": "Intel Xeon: torch 2.11",
}
LIBRARY_PROOFS = Path("../benchmarks/libraries/proofs")
LIBRARIES_OPENING = """
## Kernel libraries

[The tests](../benchmarks/libraries/README.md) of `compare` on kernel libraries found {count} more
faults, on an H200. They are not in the counts above.

| script | fault | seen with |
|---|---|---|"""
# By the first word of a script's name.
LIBRARIES = {
    "fla": "fla-core 0.6.2",
    "liger": "liger-kernel 0.8.7",
    "torchao": "torchao 0.18",
    "torchvision": "torchvision 0.26",
}
UPSTREAM = tomllib.loads((DOCS / "upstream.toml").read_text("utf-8"))


def notes(op: Op) -> str:
    name = op.spec.name
    parts = [" ".join((inspect.getdoc(op.maths) or "").split())]
    if op.spec.outputs[1:]:
        parts.append(f"Outputs: {', '.join(f'`{output}`' for output in op.spec.outputs)}.")
    for device, table in (("CPU", ON_CPU), ("CUDA", ON_CUDA)):
        if isinstance(kernels := table.get(name), dict):
            parts.append(f"{device} kernels: {', '.join(kernels)}.")
    if op.not_covered:
        words = (f"`{text}`" if text.isidentifier() else text for text in op.not_covered)
        parts.append(f"Not covered: {', '.join(words)}.")
    return " ".join(filter(None, parts))


def rows(ops: list[Op]) -> list[str]:
    """Ops that differ only in their names share a row."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for op in ops:
        key = (str(op.spec.signature), FURTHER_TYPES[op.spec.dtypes], notes(op))
        alike.setdefault(key, []).append(f"`{op.spec.name}`")
    return [
        f"| {' '.join(names)} | `{signature}` | {types} | {text} |"
        for (signature, types, text), names in alike.items()
    ]


def catalogue() -> str:
    lines = [OPENING]
    for family, ops in groupby(OPS.values(), lambda op: op.spec.family):
        head = ["| ops | signature | further types | conventions |", "|---|---|---|---|"]
        lines += [f"## {family.capitalize()}\n", *head, *rows(list(ops)), ""]
    lines += ["## Identities\n", "| name | ops | each equals |", "|---|---|---|"]
    for name, identity in IDENTITIES.items():
        ops_text = " ".join(f"`{op}`" for op in identity.ops)
        lines.append(f"| `{name}` | {ops_text} | {identity.summary} |")
    lines += ["\n## Blocks\n", "[Blocks](blocks.md) describes how they are checked.\n"]
    lines += ["| blocks | what each is |", "|---|---|"]
    for summary, names in groupby(SUMMARIES, SUMMARIES.get):
        lines.append(f"| {' '.join(f'`{name}`' for name in names)} | {summary} |")
    return "\n".join(lines) + "\n"


def newest_on_a_cpu(issue: KnownIssue) -> str:
    [(library, wanted)] = issue.versions.items()
    name, versions = ON_A_CPU[library]
    return f"{name} {list(SpecifierSet(wanted).filter(versions))[-1]}"


def scripts_in(file: str, on_a_gpu: str) -> dict[Path, set[str]]:
    """With the devices and versions on which each excuses something."""
    scripts: dict[Path, set[str]] = {}
    for issue in load_issues(DOCS / BACKENDS / file, [*OPS, *SUMMARIES], CHECKS):
        on_cpu = issue.backends == ("torch-cpu",) or issue.device.startswith("cpu")
        on_gpu = issue.backends == ("torch-cuda",) or issue.device.startswith(("[!c]", "NVIDIA"))
        seen = scripts.setdefault((BACKENDS / file).parent / str(issue.script), set())
        if not on_gpu:
            seen.add(f"CPU: {newest_on_a_cpu(issue)}")
        if not on_cpu:
            seen.add(f"GPU: {on_a_gpu}")
    return scripts


def report_of(script: Path) -> str:
    url = UPSTREAM[script.parents[1].name].get(script.stem)
    if url is None:
        return "not searched"
    intended = ", intended" * (script.stem in UPSTREAM["intended"])
    return f"[#{url.rpartition('/')[2]}]({url}){intended}" if url else "none found"


def introduce(script: Path) -> str:
    """The first line of the script's docstring says what is wrong."""
    summary = str(ast.get_docstring(ast.parse((DOCS / script).read_text()))).splitlines()[0]
    text = summary.replace("**", "^").replace("_", r"\_")
    return f"| [{script.stem}]({script.as_posix()}) | {text} |"


def finding(script: Path, seen_with: set[str]) -> str:
    seen = ELSEWHERE.get(script.stem) or "; ".join(sorted(seen_with))
    return f"{introduce(script)} {seen} | {report_of(script)} |"


def library_findings() -> list[str]:
    scripts = sorted(LIBRARY_PROOFS / path.name for path in (DOCS / LIBRARY_PROOFS).glob("*.py"))
    rows = [f"{introduce(path)} {LIBRARIES[path.stem.partition('_')[0]]} |" for path in scripts]
    return [LIBRARIES_OPENING.format(count=len(scripts)), *rows]


def findings() -> str:
    """A script stands in its first section alone."""
    lines, listed = [], set[Path]()
    for file, (title, on_a_gpu) in SECTIONS.items():
        found = scripts_in(file, on_a_gpu)
        scripts = {path: own for path, own in found.items() if path not in listed}
        listed |= scripts.keys()
        entries = f"[The entries]({(BACKENDS / file).as_posix()}) say which cases each excuses."
        lines += [f"\n## {title}\n", f"{len(scripts)} faults. {entries}\n"]
        lines += ["| script | fault | seen with | report |", "|---|---|---|---|"]
        lines += [finding(path, own) for path, own in sorted(scripts.items())]
    lines += library_findings()
    reported = sum(report_of(script).startswith("[") for script in listed)
    return "\n".join([FINDINGS_OPENING.format(count=len(listed), reported=reported), *lines]) + "\n"


def refill(page: Path) -> str:
    return fill_tables(page.read_text("utf-8"))


WHOLE_PAGES = {DOCS / "catalogue.md": catalogue, DOCS / "findings.md": findings}
PAGES = WHOLE_PAGES | {
    page: partial(refill, page)
    for page in sorted(DOCS.glob("*.md"))
    if GENERATED.search(page.read_text("utf-8"))
}

if __name__ == "__main__":
    for page, text in PAGES.items():
        page.write_text(text(), encoding="utf-8")
