"""TORCHDYNAMO_DISABLE, which acts when `torch.compile` is called and so needs a fresh process."""

import os
import subprocess
import sys

SCRIPT = """
import torch, torch._dynamo, opcheck

def report(check):
    try:
        check()
        print("passed")
    except (opcheck.UsageError, AssertionError) as error:
        print(type(error) is opcheck.UsageError, "TORCHDYNAMO_DISABLE=1" in str(error))

def check(kernel):
    return opcheck.check("neg", kernel, dtypes="float32", level="quick", checks="parity")

report(lambda: check(torch.neg))
report(lambda: check(lambda x: torch.compile(torch.neg, backend="eager")(x)))
compiled = torch.compile(torch.neg, backend="eager")
report(lambda: check(compiled))
report(lambda: opcheck.compare(compiled, torch.neg, torch.randn(5), level="quick"))
"""


def test_a_kernel_that_was_not_compiled_after_all_does_not_pass():
    environment = os.environ | {"TORCHDYNAMO_DISABLE": "1"}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True
    )
    plain, compiled_on_first_call, *compiled_before = done.stdout.splitlines() or [done.stderr]
    assert plain == "passed"
    assert compiled_on_first_call == "False True"
    assert compiled_before == ["True True"] * 2
