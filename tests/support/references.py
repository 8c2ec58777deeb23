"""Judges a call as it is given, as a small case or as a large one, on the CPU or on CUDA."""

from contextlib import ExitStack
from unittest.mock import patch

import pytest

import opcheck

PLACES = ["small", "large", pytest.param("large on cuda", marks=pytest.mark.gpu)]


def is_as_given(case):
    return case.id.endswith((":", ":gradients=off"))


def verdict_of(kernel, reference, *inputs, place="small"):
    """Return the names of the outputs and gradients that fail, or else the status."""
    device = "cuda" if "cuda" in place else "cpu"
    moved = [x.detach().to(device).requires_grad_(x.requires_grad) for x in inputs]
    options = {"checks": "parity", "level": "quick", "where": is_as_given}
    options["gradients"] = any(x.requires_grad for x in inputs)
    with ExitStack() as stack:
        # Finding the precision that explains a failure takes most of its time.
        stack.enter_context(
            patch("opcheck.judge.diagnosis._list_lower_precisions", return_value=())
        )
        if place != "small":
            stack.enter_context(patch("opcheck.api.torch.dry_runs.LARGE_ELEMENTS", 0))
        try:
            results = opcheck.compare(kernel, reference, *moved, **options)
        except opcheck.CheckFailed as failure:
            results = failure.results
    wrong = {f.tensor for r in results if r.fails() for f in r.findings}
    return wrong or " ".join(sorted({r.status for r in results}))
