"""The catalogue, its pages in the manual, and the shipped backends agree with each other."""

import inspect
import re

import pytest
import torch
from torch.profiler import profile

from docs import generate
from opcheck.backends.torch.kernels import ON_CPU, ON_CUDA, get_native
from opcheck.backends.torch.shipped import TorchCpu, TorchCuda
from opcheck.reference.evaluation import Evaluation
from opcheck.reference.ops import OPS

OWN_SIGNATURE = ("dot", "slice", "dequantize", "lstm", "gru", "rnn_tanh", "rnn_relu", "scaled_mm")
COUNTERPARTS = {
    **{
        name: get_native(name)
        for name in OPS
        if hasattr(torch, name) or hasattr(torch.nn.functional, name)
    },
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "clip_grad_norm": torch.nn.utils.clip_grad_norm_,
}
# Kernels, and arguments that an op has in another form.
OTHERWISE = {
    "out",
    "inplace",
    "foreach",
    "fused",
    "amsgrad",
    "decoupled_weight_decay",
    "parameters",
}


@pytest.mark.parametrize("page", generate.PAGES, ids=lambda page: page.name)
def test_generated_pages_are_up_to_date(page):
    assert page.read_text(encoding="utf-8") == generate.PAGES[page](), "run python -m docs.generate"


def test_a_finding_names_no_version_in_which_it_is_mended():
    [row] = [line for line in generate.findings().splitlines() if "compiled_flip_0d" in line]
    assert "CPU: torch 2.11" in row
    assert "2.13" not in row


def test_pytorch_has_the_same_ops_on_both_devices():
    assert ON_CPU.keys() == ON_CUDA.keys() <= OPS.keys()


def documented_arguments(function):
    try:
        names = set(inspect.signature(function).parameters)
    except ValueError:
        names = {"args"}
    if "args" in names:
        text = function.__doc__ or getattr(torch.Tensor, function.__name__).__doc__
        opening = re.search(r"\w\((.*?)\)( ->|\s*\n)", text, re.DOTALL)[1]
        names = set(re.findall(r"(?:^|,)\s*(\w+)(?=[=:,]|$)", re.sub(r"\[.*\]", "", opening)))
    return {name for name in names if not name.startswith("_")}


@pytest.mark.parametrize("op", sorted(COUNTERPARTS.keys() - {*OWN_SIGNATURE}))
def test_each_of_pytorchs_arguments_is_covered_or_named(op):
    theirs = documented_arguments(COUNTERPARTS[op])
    assert theirs
    assert theirs - OTHERWISE <= {*OPS[op].spec.signature.parameters, *OPS[op].not_covered}


# What shows in a profile when a kernel has run.
MARKS = {
    "onednn": "mkldnn",
    "cudnn": "cudnn",
    "flash": "flash",
    "efficient": "efficient",
    "foreach": "_foreach_",
    "fused": "_fused_(sgd|adam)",
}
BACKEND = TorchCuda() if torch.cuda.is_available() else TorchCpu()


@pytest.mark.parametrize("op", [op for op in BACKEND.ops if None not in BACKEND.kernels(op)])
def test_a_kernel_is_what_its_name_says(op, op_cases, on_kernel):
    marks = {kernel: MARKS[kernel] for kernel in BACKEND.kernels(op) if kernel in MARKS}
    ran = set()
    for dtype in ("float32", "float16"):
        for case in op_cases(op, dtype)[:14:2]:
            call = Evaluation(OPS[op], case, 0).call
            for kernel in BACKEND.kernels(op):
                with profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiled:
                    error = on_kernel(BACKEND, kernel).execute(call).error
                names = " ".join(
                    e.name for e in profiled.events() if not re.search("_use_|_is_", e.name)
                )
                seen = {
                    name for name, mark in marks.items() if re.search(f"aten::\\w*{mark}", names)
                }
                # oneDNN's transposed convolution leaves no mark, but the native one does.
                if "transpose" in op and "onednn" in marks and "slow_conv" not in names:
                    seen.add("onednn")
                if not error and all(operand.size for operand in case.operands.values()):
                    # Fused optimizers count their steps with a foreach kernel.
                    assert seen - ({"foreach"} if kernel == "fused" else set()) == {kernel} & {
                        *marks
                    }, case.id
                    ran.add(kernel)
    assert ran == {*BACKEND.kernels(op)}
