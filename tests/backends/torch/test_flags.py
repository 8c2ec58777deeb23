"""PyTorch's global flags come back as they were, from every starting state."""

import itertools
import os
import subprocess
import sys

import pytest
import torch

import opcheck
from opcheck.backends.torch import flags, switches
from opcheck.core.toggles import TF32
from opcheck.core.torch.tf32 import hold_tf32

get, put = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
PARENTS = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
SWITCHES = list(itertools.product(("cuda", "mkldnn"), ("matmul", "conv", "rnn")))
OLDER = [
    "torch.backends.cuda.matmul.allow_tf32",
    "torch.backends.cudnn.allow_tf32",
    "torch.get_float32_matmul_precision()",
]
STEPS = [
    "pass",
    *(f"put('generic', 'all', {value!r})" for value in ("ieee", "tf32", "bf16")),
    *(f"put('cuda', 'all', {value!r})" for value in ("ieee", "tf32")),
    *(f"put('cuda', {op!r}, {v!r})" for op in ("matmul", "conv") for v in ("ieee", "tf32", "none")),
    *(f"{name} = {on}" for name in OLDER[:2] for on in (False, True)),
    *(f"torch.set_float32_matmul_precision({level!r})" for level in ("high", "medium")),
]


def read():
    found = [get(*switch) for switch in PARENTS + SWITCHES]
    for getter in OLDER:
        try:
            found.append(eval(getter))
        except RuntimeError:
            found.append("raises")
    return found


def observe():
    """What the flags read now, and as each parent changes, which shows what they inherit."""
    seen = [read()]
    for parent in PARENTS:
        own = get(*parent)
        for value in ("ieee", "tf32", "none"):
            put(*parent, value)
            seen.append(read())
        seen.append(own)
    return seen


def in_a_fork(*steps):
    """No setter brings back the state that cuDNN's switches start in, so each try gets a fork."""
    ours, theirs = os.pipe()
    if not (child := os.fork()):
        try:
            for step in steps:
                exec(step)
            os.write(theirs, repr(observe()).encode())
        finally:
            os._exit(0)
    os.close(theirs)
    with open(ours) as answer:
        text = answer.read()
    os.waitpid(child, 0)
    return text


def switch_tf32(on):
    with hold_tf32(on):
        assert flags.describe_tf32() == "/".join(["tf32" if on else "ieee"] * 3)
        assert torch.backends.cuda.matmul.allow_tf32 is torch.backends.cudnn.allow_tf32 is on


def list_changed_states():
    starts = [*itertools.combinations(STEPS, 2), ("pass",)]
    return [
        (start, on)
        for start in starts
        for wanted in [in_a_fork(*start)]
        for on in (True, False)
        if not wanted or in_a_fork(*start, f"switch_tf32({on})") != wanted
    ]


def run_fresh(program):
    command = [sys.executable, "-c", f"from {__name__} import *\n{program}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_tf32_leaves_every_starting_state_as_it_was():
    program = """
print(list_changed_states())
assert in_a_fork("put('cuda', 'conv', 'tf32')") != in_a_fork("put('cuda', 'all', 'tf32')")
"""
    assert run_fresh(program) == "[]"


def check_with_tf32(device):
    torch.backends.fp32_precision = "ieee"
    before, seen = flags.describe_tf32(), set()

    def kernel(input, other):
        seen.add(flags.describe_tf32())
        return input @ other

    options = {"checks": "toggles", "dtypes": "float32", "level": "quick"}
    opcheck.check("matmul", kernel, device=device, toggles=[TF32], **options)
    assert seen == {before, "tf32/tf32/tf32"}
    assert flags.describe_tf32() == before
    torch.backends.fp32_precision = "tf32"
    assert flags.describe_tf32() == "tf32/tf32/tf32"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_check_leaves_the_callers_precision(device):
    run_fresh(f"check_with_tf32({device!r})")


@pytest.mark.parametrize(("mode", "warns"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("value", ["0", "1"])
def test_deterministic_mode_leaves_its_flags_and_the_compilers(monkeypatch, mode, warns, value):
    class Config:
        deterministic = not mode

    monkeypatch.setitem(sys.modules, "torch._inductor.config", Config)
    torch._C._set_deterministic_algorithms(mode, warn_only=warns)
    try:
        with switches.hold_toggle("OPCHECK_DETERMINISTIC", value, "cpu"):
            assert torch.get_deterministic_debug_mode() == 2 * int(value)
            assert Config.deterministic == int(value)
        assert torch.are_deterministic_algorithms_enabled() == mode
        assert torch.is_deterministic_algorithms_warn_only_enabled() == warns
        assert Config.deterministic != mode
    finally:
        torch._C._set_deterministic_algorithms(False)
