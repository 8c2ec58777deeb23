"""Writes catalogue.md from the code: python docs/catalogue.py"""

import inspect
from itertools import groupby
from pathlib import Path

from opcheck.backends.torch.kernels import ON_CPU, ON_CUDA
from opcheck.dtypes import DTYPES, FLOATS, NUMBERS
from opcheck.identities import IDENTITIES
from opcheck.reference.definition import Op
from opcheck.reference.ops import OPS

PAGE = Path(__file__).with_suffix(".md")
FURTHER_TYPES = {FLOATS: "", NUMBERS: "integers", DTYPES: "integers, bool"}
OPENING = f"""# The catalogue

<!-- Written by docs/catalogue.py. Edit the ops, and run that. -->

These {len(OPS)} ops run in float64, float32, float16 and bfloat16, and in the further types shown.
[Ops and cases](ops.md) has the rules that they share. No case has `out` or `inplace`.
"""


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


def page() -> str:
    lines = [OPENING]
    for family, ops in groupby(OPS.values(), lambda op: op.spec.family):
        head = ["| ops | signature | further types | conventions |", "|---|---|---|---|"]
        lines += [f"## {family.capitalize()}\n", *head, *rows(list(ops)), ""]
    lines += ["## Identities\n", "| name | ops | each equals |", "|---|---|---|"]
    for name, identity in IDENTITIES.items():
        ops_text = " ".join(f"`{op}`" for op in identity.ops)
        lines.append(f"| `{name}` | {ops_text} | {identity.summary} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
