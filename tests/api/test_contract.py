"""A contract removes the cases that a kernel is not meant for, and hides no other fault."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opcheck
from opcheck import CheckFailed, Contract, UsageError
from opcheck.api.options import CallOptions
from tests.support.manual import find_program
from tests.support.modules import FreesItsGraph

QUICK = {"level": "quick"}


def draw(*shape, grad=True):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).requires_grad_(grad)


def find_kinds(*args, **options):
    with pytest.raises(CheckFailed) as raised:
        opcheck.compare(*args, **QUICK | options)
    return {(f.tensor, f.symptom) for result in raised.value.results for f in result.findings}


def product(a, b):
    return a * b


class Reusing(torch.autograd.Function):
    """Writes its gradients over its saved inputs, unseen by autograd, as Triton kernels do."""

    @staticmethod
    def forward(ctx, a, b, factor):
        ctx.save_for_backward(a, b)
        ctx.factor = factor
        return a * b

    @staticmethod
    def backward(ctx, g):
        a, b = (x.data for x in ctx.saved_tensors)
        for_a, for_b = g * b, g * a * ctx.factor
        return a.copy_(for_a), b.copy_(for_b), None


def reusing(a, b):
    return Reusing.apply(a, b, 1)


class ScalesUpstream(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, g):
        return g.contiguous().data.mul_(3).clone()


def test_overwritten_inputs_pass_only_if_the_contract_names_each():
    inputs = draw(5, 7), draw(5, 7) + 1
    results = opcheck.compare(
        reusing, product, *inputs, contract=Contract(overwrites=["a", "b"]), **QUICK
    )
    assert {"accumulate", "write", "repeat"} <= {r.id.rpartition("=")[2] for r in results}
    kinds = find_kinds(
        reusing, product, *inputs, contract=Contract(overwrites="a"), checks="memory"
    )
    assert ("b", "side-effect") in kinds
    assert ("a", "side-effect") not in kinds


def test_overwrites_widens_no_budget():
    def wrong(a, b):
        return Reusing.apply(a, b, 1.001)

    kinds = find_kinds(
        wrong, product, draw(5, 7), draw(5, 7) + 1, contract=Contract(overwrites=True)
    )
    assert kinds == {("grad.b", "value")}


def test_an_overwritten_upstream_gradient_is_fresh_in_each_backward_pass():
    call = ScalesUpstream.apply, lambda x: x * 3, draw(5, 7)
    opcheck.compare(*call, contract=Contract(overwrites=["upstream"]), **QUICK)
    assert ("upstream.0", "side-effect") in find_kinds(*call, checks="memory")


def test_guard_bands_apply_to_what_may_be_overwritten():
    def spill(x):
        y = x * 2
        if x.untyped_storage().nbytes() > 2048:
            x.as_strided((1,), (1,), x.storage_offset() - 1).zero_()
        return y

    call = spill, lambda x: x * 2, draw(5, 7, grad=False)
    options = {"contract": Contract(overwrites=True), "checks": "memory", "gradients": False}
    assert find_kinds(*call, **options) == {("x", "out-of-bounds")}


def test_overwrites_does_not_excuse_what_the_reference_writes():
    call = lambda x: x.mul_(3).sum(), lambda x: x.mul_(2).sum() * 1.5, draw(5, 7, grad=False)
    assert ("x", "value") in find_kinds(*call, contract=Contract(overwrites=True), checks="parity")
    with pytest.raises(UsageError, match="the reference writes x, so it is a result"):
        opcheck.compare(*call, contract=Contract(overwrites=["x"]))


def test_backward_once_keeps_the_gradient_modes_with_a_forward_pass_for_each():
    call = FreesItsGraph.apply, torch.sin, draw(5, 7)
    results = opcheck.compare(*call, contract=Contract(backward_once=True), **QUICK)
    assert any(r.id.endswith("gradients=accumulate") and r.status == "pass" for r in results)
    assert find_kinds(*call, checks="modes") == {("backward", "exception")}


@pytest.mark.parametrize(
    ("contract", "strided", "misaligned"),
    [
        (Contract(contiguous=True), set(), {"a", "b"}),
        (Contract(aligned=16), {"a", "b"}, set()),
        (Contract(contiguous=["a"], aligned={"b": 16}), {"b"}, {"a"}),
    ],
)
def test_layouts_are_removed_by_tensor(contract, strided, misaligned):
    seen = {"strided": set(), "misaligned": set()}

    def kernel(a, b):
        for name, x in {"a": a, "b": b}.items():
            seen["strided"] |= set() if x.is_contiguous() else {name}
            seen["misaligned"] |= {name} if x.data_ptr() % 16 else set()
        return a * b

    opcheck.compare(kernel, product, draw(5, 7), draw(5, 7) + 1, contract=contract, checks="parity")
    assert seen == {"strided": strided, "misaligned": misaligned}


def test_the_upstream_gradient_of_a_loss_stays_aligned():
    addresses = []

    def kernel(x):
        y = x.sum()
        if y.requires_grad:
            y.register_hook(lambda g: addresses.append(g.data_ptr() % 16))
        return y

    opcheck.compare(kernel, torch.sum, draw(5, 7), contract=Contract(aligned=16), checks="parity")
    assert set(addresses) == {0}


def test_a_ladder_steps_by_the_multiple_and_between_powers_of_two():
    widths = set()

    def kernel(x):
        widths.add(x.shape[-1])
        return x * 2

    opcheck.compare(
        kernel,
        lambda x: x * 2,
        draw(3, 64, grad=False),
        sizes={"width": 64},
        contract=Contract(multiple_of={"width": 2}),
        checks="parity",
        gradients=False,
    )
    assert {2, 6, 80, 96, 4096} <= widths
    assert not any(n % 2 for n in widths)


def test_check_keeps_to_empty_finite_and_multiples():
    def kernel(input, dim=-1):
        assert input.numel()
        assert input.isfinite().all()
        assert input.ndim == 0 or input.shape[dim] % 8 == 0
        return F.softmax(input, dim)

    contract = Contract(empty=False, finite=True, multiple_of={"length": 8})
    results = opcheck.check("softmax", kernel, dtypes="float32", contract=contract, **QUICK)
    assert any("values=" in r.id and r.status == "pass" for r in results)


def test_finite_covers_exact_outputs_that_overflow():
    options = {"dtypes": "float16", "checks": "parity", "gradients": False, **QUICK}
    opcheck.check(
        "exp", lambda input: input.exp().nan_to_num(), contract=Contract(finite=True), **options
    )
    with pytest.raises(CheckFailed):
        opcheck.check("exp", lambda input: input.exp().nan_to_num(), **options)


@pytest.mark.parametrize("sizes", [{}, {"rows": 5}])
def test_a_contract_that_removes_the_given_call_is_not_green(sizes):
    x = draw(5, 7, grad=False)
    x[4, 0] = -torch.inf
    options = {"contract": Contract(finite=True), "gradients": False, "sizes": sizes, **QUICK}
    with pytest.raises(CheckFailed, match="finite, as x has NaN or infinity"):
        opcheck.compare(lambda x: x.exp(), lambda x: x.exp(), x, **options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"overwrites": ["output"]}, "'output', which is no tensor .* Choose from: a, b, upstream"),
        ({"aligned": {"c": 16}}, r"aligned=\) names 'c'"),
        ({"multiple_of": {"row": 2}}, "Valid: rows"),
        ({"multiple_of": {"rows": 2}}, "rows is 5, which is no multiple of 2"),
        ({"contiguous": ["b"]}, r"b has the strides \[1, 5\]"),
        ({"aligned": {"a": 16}}, "a starts 4 bytes past a multiple of 16"),
        ({"aligned": 24}, "power of two"),
        ({"aligned": True}, "power of two"),
        ({"multiple_of": 16}, "by the name of a size"),
        ({"contiguous": [torch.ones(1)]}, "takes the tensors' names"),
        ({"finite": "yes"}, "True or False"),
    ],
)
def test_a_bad_contract_is_refused(fields, message):
    a, b = draw(36)[1:].view(5, 7), draw(7, 5).T
    with pytest.raises(UsageError, match=message):
        opcheck.compare(product, product, a, b, sizes={"rows": 5}, contract=Contract(**fields))


def test_contiguous_for_all_leaves_the_given_strides():
    def kernel(a, b):
        assert a.is_contiguous()
        assert b.T.is_contiguous()
        return a * b

    inputs, contract = (draw(5, 7), draw(7, 5).T), Contract(contiguous=True, aligned=16)
    opcheck.compare(kernel, product, *inputs, contract=contract, checks="parity", **QUICK)


def test_contracts_merge_and_print_as_source():
    first = Contract(overwrites="b", aligned={"a": 16}, multiple_of={"n": 4})
    merged = first | Contract(overwrites={"a"}, contiguous=True, multiple_of={"n": 6}, empty=False)
    assert repr(merged) == (
        "Contract(overwrites=['a', 'b'], contiguous=True, aligned={'a': 16}, "
        "multiple_of={'n': 12}, empty=False)"
    )
    assert (first | Contract(aligned=8)).aligned == 16


def test_the_callers_autocast_keeps_no_stale_weights():
    with torch.autocast("cpu"):
        opcheck.compare(F.linear, F.linear, draw(5, 8), draw(3, 8), **QUICK)


def test_a_wider_result_is_judged_in_the_references_type_and_a_narrower_one_fails():
    x = (draw(5, 7, grad=False) * 100).half().requires_grad_()
    options = {"checks": "parity", **QUICK}
    opcheck.compare(lambda x: x.float().square() * 4, lambda x: x.square() * 4, x, **options)
    opcheck.compare(lambda x: x.argmax(1), lambda x: x.argmax(1).int(), x, **options)
    for kernel, reference, kind in [
        (lambda x: x.float() * 1.01, lambda x: x * 1, "value"),
        (lambda x: x * 2, lambda x: x.float() * 2, "dtype"),
        (lambda x: (x * 2).bfloat16(), lambda x: x * 2, "dtype"),
        (lambda x: x.argmax(1).float(), lambda x: x.argmax(1), "dtype"),
    ]:
        assert ("output", kind) in find_kinds(kernel, reference, x, gradients=False, **options)


class Gated(torch.nn.Module):
    def forward(self, a, b):
        return reusing(a * 1, b * 1)


def test_check_model_takes_a_contract_for_all_kernels_or_for_each():
    call = Gated(), draw(5, 7), draw(5, 7) + 1
    references = {Reusing: lambda a, b, factor: a * b}
    for contract in Contract(overwrites=True), {Reusing: Contract(overwrites=["a", "b"])}:
        opcheck.check_model(*call, references=references, contract=contract)
    with pytest.raises(CheckFailed, match=r"Contract\(overwrites=\['b'\]\) would explain this"):
        opcheck.check_model(*call, references=references, contract=Contract(overwrites="a"))
    for contract, message in [
        (Contract(overwrites="c"), "Choose from: a, b, upstream"),
        ({"Reusin": Contract(overwrites=True)}, "Valid: Reusing"),
    ]:
        with pytest.raises(UsageError, match=message):
            opcheck.check_model(*call, references=references, contract=contract)


def test_a_model_that_breaks_its_kernels_contract_fails():
    options = {"kernels": {"relu": F.relu}, "contract": Contract(contiguous=True)}
    with pytest.raises(CheckFailed, match=r"breaks its contract: input has the strides \[1, 5\]"):
        opcheck.check_model(torch.nn.ReLU(), draw(7, 5).T, **options)


PICKY = """
def negate(input):
    assert input.flags.c_contiguous
    assert not input.ndim or input.size % 4 == 0, "the size must be a multiple of 4"
    return -input
"""


def test_a_run_suggests_a_backends_contract_and_then_keeps_to_it(numpy_backend, command):
    def run(body):
        body = f"forward_only = ['*']\n{body}"
        source = numpy_backend("{'neg': negate}", body, PICKY)
        selection = "--op", "neg", "--dtype", "float32", "--check", "parity", "--level", "quick"
        return command("opcheck", "run", "-b", source, *selection, "-n", "0")

    failed = run("")
    assert "Contract(multiple_of={'rows': 4}) would explain this" in failed.output
    fields = "contiguous=['input'], multiple_of={'cols': 4}, empty=False"
    passed = run(f"contracts = {{'ne*': opcheck.Contract({fields})}}")
    assert (passed.status, passed.statuses) == (0, {"pass", "unsupported"}), passed.output
    judged = [result for result in passed.results if result["status"] == "pass"]
    assert any("values=" in result["id"] for result in judged)
    assert all(result["contract"]["multiple_of"] == {"cols": 4} for result in judged)
    mistyped = run("contracts = {'neg': opcheck.Contract(contiguous=['x'])}")
    assert mistyped.status == 2
    assert "own's contract for neg: Contract(contiguous=) names 'x'" in mistyped.output


def test_the_manuals_program_passes_and_needs_each_field():
    code = find_program("functions", "class Square")
    code = code.replace("contract=contract", "contract=contract, level='quick'")
    exec(code, {"__name__": "example"})
    with pytest.raises(
        CheckFailed, match=r"\(overwrites=\['x'\], contiguous=\['x'\]\) would explain"
    ):
        exec(code.replace("contract=contract, ", ""), {"__name__": "example"})


def test_a_handwritten_numpy_backward_pass_may_overwrite():
    def backward(grad, input):
        slope = np.cos(input)
        if input.flags.writeable and input.flags.c_contiguous:
            input[...] = 0
        return grad * slope

    options = {"arrays": "numpy", "backward": backward, "dtypes": "float32", **QUICK}
    options["checks"] = ["modes", "memory"]
    opcheck.check("sin", np.sin, contract=Contract(overwrites=["input"]), **options)
    with pytest.raises(CheckFailed, match=r"contract=opcheck.Contract\(overwrites=\['input'\]\)"):
        opcheck.check("sin", np.sin, **options)


def test_default_stream_removes_only_the_side_stream():
    def list_scenarios(contract):
        plan = CallOptions(contract=contract).make_plan(ops=["neg"], dtypes=["float32"])
        return {case.ordeal for _, case in plan.list_cases(plan.items[0], plan.checks)}

    assert list_scenarios(None) - list_scenarios(Contract(default_stream=True)) == {"side_stream"}


@pytest.mark.gpu
def test_a_kernel_on_the_default_stream_suggests_that_and_then_passes():
    def kernel(x):
        with torch.cuda.stream(torch.cuda.default_stream()):
            return x * 2

    call = kernel, lambda x: x * 2, draw(33, 64, grad=False).cuda()
    options = {"checks": "memory", "gradients": False, **QUICK}
    with pytest.raises(CheckFailed, match=r"Contract\(default_stream=True\) would explain"):
        opcheck.compare(*call, **options)
    opcheck.compare(*call, contract=Contract(default_stream=True), **options)
