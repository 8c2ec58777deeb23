"""One kind of failure hides no other, and a contract is suggested for what it would explain."""

import re

import pytest
import torch
import torch.nn.functional as F

import opcheck
from opcheck import Contract
from opcheck.backends.base import LibraryCorrupted
from tests.support.modules import FreesItsGraph
from tests.support.tensors import normal

PARITY = {"level": "quick", "checks": "parity"}


class CrossEntropy(torch.autograd.Function):
    """Writes its gradient over the logits, which a copy of strided ones keeps from working."""

    @staticmethod
    def forward(ctx, input, target):
        logits = input.data.contiguous()
        loss = F.cross_entropy(logits, target)
        logits.copy_((logits.softmax(1) - F.one_hot(target, logits.shape[1])) / len(target))
        ctx.gradient = input.data
        return loss

    @staticmethod
    def backward(ctx, g):
        return ctx.gradient * g, None


def cross_entropy(input, target):
    return F.cross_entropy(input, target)


def is_of_given_values(case):
    is_plain = not case.changed and case.gradients in ("on", "repeat")
    return is_plain and case.ordeal in (None, "guards")


def find_suggestion(failure):
    found = re.search(r"^contract=(opcheck.Contract\(.*?\)) would explain", str(failure), re.M)
    return found and eval(found[1])


@pytest.mark.parametrize("is_large", [False, True])
def test_overwritten_logits_and_a_wrong_gradient_both_show(compare_failure, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr("opcheck.api.torch.dry_runs.LARGE_ELEMENTS", 0)
    call = CrossEntropy.apply, cross_entropy, normal(5, 7), torch.tensor([0, 3, 6, 2, 2])
    failure = compare_failure(*call, level="quick", where=is_of_given_values)
    first, *rest = str(failure).split("\n\n")
    assert re.search(r"input@\w+.*\n  grad.input: got", first)
    assert "contiguous=['input']) would explain this, and give up strided views of input" in first
    assert any("input: the kernel changed it" in part for part in rest)
    assert find_suggestion(failure) == Contract(overwrites=["input"])
    assert "contiguous=['input'] would only hide that" in str(failure)
    if is_large:
        assert sum(result.fails() for result in failure.results) <= 8


def test_many_empty_means_do_not_hide_a_wrong_gradient(failure_of):
    def mse_loss(input, target, reduction="mean"):
        loss = F.mse_loss(input, target, reduction=reduction)
        if input.numel() > 4000 and input.requires_grad:
            loss = loss + (input - input.detach()).sum()
        return loss if input.numel() else torch.zeros_like(loss)[..., None]

    failure = failure_of("mse_loss", mse_loss, dtypes="float32", **PARITY)
    assert "grad.input: got" in str(failure).split("\n\n")[0]
    assert find_suggestion(failure) == Contract(empty=False)


def test_a_kernel_that_fails_everywhere_runs_few_cases_and_each_check(compare_failure):
    def wrong(x):
        y = x * 3
        x.data.add_(x.is_contiguous())
        return y

    call = wrong, lambda x: x * 2, normal(5, 7)
    failure = compare_failure(*call, sizes={"rows": 5, "cols": 7})
    failures = [result for result in failure.results if result.fails()]
    assert len(failures) <= 45
    assert sum(result.fits is not None for result in failures) <= 6
    assert "x: the kernel changed it" in str(failure)
    assert "float32 cases like those that failed" in failure.results.not_run
    assert not any(result.explained_by for result in failures if result.check == "parity")


def test_the_suggested_contract_adds_to_the_given_one_and_passes(compare_failure):
    def picky(x, w):
        assert x.is_contiguous()
        assert w.data_ptr() % 16 == 0, "misaligned"
        assert x.shape[1] % 8 == 0
        return x * w

    call = picky, lambda x, w: x * w, normal(5, 16), normal(16)
    options = {"sizes": {"cols": 16}, **PARITY}
    contract = find_suggestion(compare_failure(*call, contract=Contract(empty=False), **options))
    wanted = Contract(contiguous=["x"], aligned={"w": 16}, multiple_of={"cols": 8}, empty=False)
    assert contract == wanted
    assert all(r.contract == wanted for r in opcheck.compare(*call, contract=contract, **options))


def test_a_wrong_tail_is_not_put_into_the_suggested_contract(compare_failure):
    def tailless(x):
        return x * 2 * (torch.arange(len(x)) < len(x) // 4 * 4)[:, None]

    failure = compare_failure(tailless, lambda x: x * 2, normal(8, 3), sizes={"rows": 8}, **PARITY)
    assert find_suggestion(failure) is None
    assert "multiple_of={'rows': 4} would only hide that" in str(failure)


def test_a_graph_that_is_freed_suggests_backward_once(compare_failure):
    failure = compare_failure(
        FreesItsGraph.apply, torch.sin, normal(5, 7), checks="modes", level="quick"
    )
    assert find_suggestion(failure) == Contract(backward_once=True)
    assert "gives up checking a second backward pass" in str(failure)


def test_nan_for_a_masked_input_is_not_put_into_the_suggested_contract(compare_failure):
    def kernel(x):
        return x.softmax(-1) + 0 * x

    failure = compare_failure(kernel, lambda x: x.softmax(-1), normal(5, 8), **PARITY)
    assert find_suggestion(failure) is None
    assert "finite=True would only hide that" in str(failure)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_crash_on_a_misaligned_address_suggests_aligned(compare_failure, monkeypatch, is_large):
    def kernel(x):
        if x.data_ptr() % 16:
            raise LibraryCorrupted("CUDA error: misaligned address")
        return x * 2

    monkeypatch.setenv("OPCHECK_ISOLATE", "0")
    if is_large:
        monkeypatch.setattr("opcheck.api.torch.dry_runs.LARGE_ELEMENTS", 0)
    where = "compare_kernel:float32:x@offset"
    failure = compare_failure(kernel, lambda x: x * 2, normal(8), where=where, **PARITY)
    assert find_suggestion(failure) == Contract(aligned={"x": 16})


def test_finite_is_suggested_with_what_it_gives_up(failure_of):
    failure = failure_of(
        "relu", lambda input: input.relu().nan_to_num(), dtypes="float32", **PARITY
    )
    assert find_suggestion(failure) == Contract(finite=True)
    assert "as from masks and overflow" in str(failure)
