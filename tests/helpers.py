from dataclasses import replace
from types import SimpleNamespace

import pytest

import opcheck
from opcheck.blocks.block import definition_of
from opcheck.cases.generate import generate_parity_cases
from opcheck.reference.ops import OPS


def cases(op, dtype="float64", level="quick"):
    return generate_parity_cases(OPS[op].space, op, dtype, level)


def on_kernel(backend, kernel):
    return SimpleNamespace(execute=lambda call: backend.execute(replace(call, kernel=kernel)))


def failure_of(op, kernel, **options):
    with pytest.raises(opcheck.CheckFailed) as raised:
        opcheck.check(op, kernel, **options)
    return raised.value


def findings_of(failure):
    return {(f.tensor, f.symptom) for r in failure.results if r.fails() for f in r.findings}


def copy_of(block):
    """Running or saving a block gives it parameters, which later checks would then use."""
    return opcheck.Block(replace(definition_of(block), values={}))
