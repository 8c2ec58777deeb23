"""Proves each fault by its witness: python -m benchmarks.witnesses [BATCH[.MODULE] [GLOB]]"""

import math
import sys
from fnmatch import fnmatchcase

import numpy as np
import torch

from benchmarks.kernels.faults import batches, faults_in
from benchmarks.kernels.witness import PROOF_FACTOR, Probe
from benchmarks.processes import each_apart


def errors_of(module: str, name: str, faulty: bool) -> list[float] | str:
    """Or the words of an exception."""
    fault = faults_in(module)[name]
    torch.manual_seed(0)
    try:
        return np.ravel(fault.witness(Probe(fault.op, fault.kernel(faulty)))).astype(float).tolist()
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:300]


def proof(sound: list[float] | str, faulty: list[float] | str) -> tuple[bool, str]:
    if isinstance(sound, str) or not all(map(math.isfinite, sound)):
        return False, f"the twin: {sound}"
    if isinstance(faulty, str):  # an exception may be a slip in the fault's own code
        return False, faulty
    pairs = zip(faulty, sound, strict=True)
    ours, twins = max(pairs, key=lambda pair: pair[0] / (pair[1] or 1e-300))
    return ours > PROOF_FACTOR * twins, f"error {ours:.2g}, the twin's {twins:.2g}"


def main(module: str | None = None, glob: str = "*") -> int:
    chosen = [
        (part, name)
        for part in ([module] if module else batches())
        for name, fault in faults_in(part).items()
        if fnmatchcase(name, glob) and not fault.missing()
    ]
    errors = each_apart(errors_of, [(*job, faulty) for job in chosen for faulty in (False, True)])
    unproven = 0
    for _, name in chosen:
        is_proven, words = proof(next(errors), next(errors))
        unproven += not is_proven
        print(f"{'proven' if is_proven else 'NOT PROVEN'} {name}: {words}", flush=True)
    print(f"{len(chosen) - unproven} of {len(chosen)} faults that can run here are proven")
    return 1 if unproven or not chosen else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
