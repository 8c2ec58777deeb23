"""Writes the manual's tables from the code: python docs/generate.py"""

import ast
import inspect
from functools import partial
from itertools import groupby
from pathlib import Path

from opcheck.backends.torch.kernels import ON_CPU, ON_CUDA
from opcheck.blocks.shipped import SUMMARIES
from opcheck.checks import CHECKS
from opcheck.dtypes import DTYPES, FLOATS, NUMBERS
from opcheck.identities import IDENTITIES
from opcheck.reference.definition import Op
from opcheck.reference.ops import OPS
from opcheck.report import known

DOCS = Path(__file__).parent
BACKENDS = Path("../opcheck/backends")
FURTHER_TYPES = {FLOATS: "", NUMBERS: "integers", DTYPES: "integers, bool"}
OPENING = f"""# The catalogue

<!-- Written by docs/generate.py. Edit the ops, and run that. -->

These {len(OPS)} ops run in float64, float32, float16 and bfloat16, and in the further types shown.
[Ops and cases](ops.md) has the rules that they share. No case has `out` or `inplace`.
"""
FAULTS_OPENING = """# Faults in {library}

<!-- Written by docs/generate.py. Edit the scripts or their entries, and run that. -->

Each of these {count} scripts shows an error against an exact value without opcheck, and ends in an
`AssertionError` or a crash while the fault is there."""
EAGER = """## Eager

CPU faults were seen with torch 2.13 on an AMD EPYC, but for `onednn_padding_only_crash`, which was
seen with torch 2.11 on an Intel Xeon. CUDA faults were seen with torch 2.11 and cuDNN 9.19 on an
H100."""
COMPILED = """## Under torch.compile

These were seen with torch 2.13 on an AMD EPYC, or with torch 2.11 and Triton 3.6 on an H100."""
JAX = "They were seen with JAX 0.10 on an AMD EPYC, or with JAX 0.11 on an H100."


def notes(op: Op) -> str:
    name = op.spec.name
    parts = [" ".join((inspect.getdoc(op.maths) or "").split())]
    if op.spec.outputs[1:]:
        parts.append(f"Outputs: {', '.join(f'`{output}`' for output in op.spec.outputs)}.")
    for device, table in (("CPU", ON_CPU), ("CUDA", ON_CUDA)):
        if isinstance(kernels := table[name], dict):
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


def scripts_in(file: str) -> dict[Path, set[str]]:
    """With the devices on which each excuses something."""
    scripts: dict[Path, set[str]] = {}
    for issue in known.load(DOCS / BACKENDS / file, [*OPS, *SUMMARIES], CHECKS):
        on_cpu = issue.backends == ("torch-cpu",) or issue.device.startswith("cpu")
        on_gpu = issue.backends == ("torch-cuda",) or issue.device.startswith(("[!c]", "NVIDIA"))
        devices = {"CPU"} if on_cpu else {"CUDA"} if on_gpu else {"CPU", "CUDA"}
        scripts.setdefault((BACKENDS / file).parent / str(issue.script), set()).update(devices)
    return scripts


def table(file: str, scripts: dict[Path, set[str]]) -> str:
    """One row for each script, with the first line of its docstring."""
    lines = [f"[The entries]({(BACKENDS / file).as_posix()}) say which cases each excuses.\n"]
    lines += ["| script | device | fault |", "|---|---|---|"]
    for path, own in sorted(scripts.items()):
        summary = str(ast.get_docstring(ast.parse((DOCS / path).read_text()))).splitlines()[0]
        text = summary.replace("**", "^").replace("_", r"\_")
        lines.append(f"| [{path.stem}]({path.as_posix()}) | {', '.join(sorted(own))} | {text} |")
    return "\n".join(lines)


def faults(library: str, sections: dict[str, str]) -> str:
    """sections: an opening for each known-issues file. A script stands in the first alone."""
    parts, listed = [], set[Path]()
    for file, opening in sections.items():
        scripts = {path: own for path, own in scripts_in(file).items() if path not in listed}
        listed |= scripts.keys()
        parts += [opening, table(file, scripts)]
    return "\n\n".join([FAULTS_OPENING.format(library=library, count=len(listed)), *parts]) + "\n"


PAGES = {
    DOCS / "catalogue.md": catalogue,
    DOCS / "pytorch-faults.md": partial(
        faults, "PyTorch", {"torch/known.toml": EAGER, "torch/known_compiled.toml": COMPILED}
    ),
    DOCS / "jax-faults.md": partial(faults, "JAX", {"jax/known.toml": JAX}),
}

if __name__ == "__main__":
    for page, text in PAGES.items():
        page.write_text(text(), encoding="utf-8")
