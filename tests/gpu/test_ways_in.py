"""`compare`, `check_model` and a failure's script, with tensors on a GPU."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opcheck
from benchmarks.kernels.fused import LAYERS
from tests.support.faulty_compiler import compiled
from tests.support.modules import HOLDERS, STOCK, UNCHECKED, Net, Norm, after_linear, stock
from tests.support.tensors import FEW, normal

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_fused_layers_pass_when_sound_and_fail_when_subtly_wrong(name, dtype, findings_of):
    layer = LAYERS[name]
    inputs = layer.inputs(dtype, "cuda")
    for kernel in layer.sound.values():
        results = opcheck.compare(kernel, layer.reference, *inputs)
        assert results[0].status == "pass"
        assert "streams" not in results.not_run
    for kernel in layer.faulty.values():
        with pytest.raises(opcheck.CheckFailed) as raised:
            opcheck.compare(kernel, layer.reference, *inputs, checks="parity")
        assert findings_of(raised.value)


def test_a_model_passes_and_its_first_wrong_layer_is_named():
    def wide_rows_off(x, shape, weight, bias, eps):
        return F.layer_norm(x, shape, weight, bias, eps) * (1.001 if shape[0] > 64 else 1)

    torch.manual_seed(0)
    model, image = Net().cuda(), torch.randn(2, 3, 6, 6, device="cuda")
    results = opcheck.check_model(model, image, skip=UNCHECKED)
    assert {"conv2d", "lstm", "compare_mish"} <= {result.op for result in results}
    with pytest.raises(opcheck.CheckFailed, match="the first layer that is wrong: wide"):
        opcheck.check_model(model, image, kernels={"layer_norm": wide_rows_off})


@pytest.mark.parametrize(
    ("module", "base", "library", "device"),
    [
        ("torch", "Torch", "torch", "cuda"),
        ("cupy", "Cupy", "cupy", "cuda"),
        ("jax", "Jax", "jax.numpy", "gpu"),
    ],
)
def test_a_fault_shrinks_and_its_script_fails_by_itself(
    command, tmp_path, module, base, library, device, run_standalone
):
    pytest.importorskip(library)
    kernel = (
        f"import {library} as xp\nneg = lambda x: xp.concatenate([-x[:256], x[256:] * -1.01])\n"
    )
    (tmp_path / "mine.py").write_text(kernel)
    (tmp_path / "acme.py").write_text(
        f"from mine import neg\nfrom opcheck.backends.{module} import {base}Backend\n"
        f"class Acme({base}Backend):\n    name, device, ops = 'acme', {device!r}, {{'neg': neg}}\n"
    )
    case = "acme:parity:neg:float32:rows=1025,cols=19,gradients=off"
    options = "-b", "acme.py:Acme", "--shrink", "--script", "bug.py"
    done = command("opcheck", "repro", case, *options)
    assert done.status == 1, done.output
    assert "passes with 256 rows, fails with 257" in done.output
    shown = run_standalone(tmp_path / "bug.py", tmp_path)
    assert (shown.returncode, shown.stdout[:16]) == (1, "output: 1 of 257"), shown.stderr
    (tmp_path / "mine.py").write_text(kernel.replace("1.01", "1"))
    assert run_standalone(tmp_path / "bug.py", tmp_path).returncode == 0


def on_gpu(*shape, dtype=torch.float32):
    return normal(*shape, dtype=dtype, requires_grad=False).cuda().requires_grad_()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_norm_is_judged_against_pytorchs_module(
    dtype, describe, judged, compare_failure, findings_of
):
    x, reference = on_gpu(8, 4096, dtype=dtype), stock(4096).to("cuda", dtype)
    kernel = Norm(4096).to("cuda", dtype)
    before = describe(kernel), describe(reference)
    assert "grad.weight" in judged(opcheck.compare(kernel, reference, x))
    assert (describe(kernel), describe(reference)) == before
    assert opcheck.compare(reference, stock(4096).to(dtype), x, **FEW)
    assert opcheck.compare(kernel, reference.requires_grad_(False), x, gradients=False, **FEW)
    failure = compare_failure(Norm(4096, factor=-100).to("cuda", dtype), reference, x, **FEW)
    assert findings_of(failure) == {("grad.weight", "value")}


def test_buffers_on_a_gpu_are_judged_and_left_as_they_were(
    describe, judged, compare_failure, findings_of
):
    kernel, reference, x = nn.BatchNorm2d(6).cuda(), nn.BatchNorm2d(6).cuda(), on_gpu(4, 6, 5, 5)
    before = describe(kernel), describe(reference)
    assert "running_var" in judged(opcheck.compare(kernel, reference, x, level="quick"))
    assert (describe(kernel), describe(reference)) == before
    failure = compare_failure(nn.BatchNorm2d(6, momentum=0.2).cuda(), reference, x, **FEW)
    assert findings_of(failure) == {("running_mean", "value"), ("running_var", "value")}


@pytest.mark.parametrize("name", STOCK)
def test_pytorchs_modules_pass_against_their_copies(name, describe):
    build, x = STOCK[name]
    torch.manual_seed(0)
    kernel, reference = build().cuda(), build().cuda()
    kernel.load_state_dict(reference.state_dict())
    before = describe(kernel)
    # The reference's LSTM is made of products, while cuDNN's has a flag of its own for TF32.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert opcheck.compare(kernel, reference, x.cuda(), **FEW)
    assert describe(kernel) == before


def test_a_checkpointed_module_is_judged_on_the_backward_thread(findings_of, compare_failure):
    hold, x = HOLDERS["checkpoint"], on_gpu(4, 6)
    assert opcheck.compare(hold(Norm().cuda()), stock().cuda(), x, level="quick")
    assert findings_of(compare_failure(hold(Norm(factor=2).cuda()), stock().cuda(), x, **FEW))


def test_a_module_under_inductor_passes_and_a_planted_fault_fails(
    judged, findings_of, compare_failure
):
    x, options = on_gpu(8, 64), {"level": "quick", "checks": ["parity", "modes"]}
    kernel = torch.compile(Norm(64).cuda())
    kernel(x).sum().backward()
    assert "grad.weight" in judged(opcheck.compare(kernel, stock(64).cuda(), x, **options))
    faulty = torch.compile(Norm(64, factor=2).cuda())
    assert findings_of(compare_failure(faulty, stock(64).cuda(), x, **FEW)) == {
        ("grad.weight", "value")
    }


@pytest.mark.parametrize("wrong_from", [9, 10**6])
def test_a_compiled_backward_pass_has_no_limit_on_its_own_thread(wrong_from):
    slope = compiled(wrong_from, lambda g, y: g * (1 - y * y))

    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.tanh())
            return y

        @staticmethod
        def backward(ctx, g):
            return slope(g, ctx.saved_tensors[0].detach())

    options = {"sizes": {"n": 5}, "checks": "parity", "where": lambda case: case.params["n"] < 34}
    with pytest.raises(opcheck.CheckFailed, match="grad") if wrong_from == 9 else nullcontext():
        assert opcheck.compare(Tanh.apply, torch.tanh, on_gpu(5), **options)


def test_a_triton_launch_needs_a_skip_or_a_function_with_a_reference(judged):
    triton = pytest.importorskip("triton")
    global tl
    tl = triton.language

    @triton.jit
    def scale(x, out, factor, n: tl.constexpr):
        at = tl.arange(0, 32)
        tl.store(out + at, tl.load(x + at, at < n) * factor, at < n)

    def launch(x, factor=2.0):
        x = x.contiguous()
        out = torch.empty_like(x)
        scale[1,](x, out, factor, x.numel())
        return out

    def check(function, **options):
        model, x = after_linear(function)
        return opcheck.check_model(model.cuda(), x.cuda(), **options)

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: launch(x))
        backward = staticmethod(lambda ctx, g: launch(g))

    with pytest.raises(opcheck.CheckFailed, match="external kernel in 1"):
        check(launch)
    assert check(launch, skip="external kernel")
    assert "grad.x" in judged(check(Double.apply, references={Double: lambda x: 2 * x}))
    with pytest.raises(opcheck.CheckFailed, match="the first layer that is wrong: 1"):
        check(Double.apply, references={Double: lambda x: 3 * x})


def test_llamas_layers_pass_and_its_model_needs_no_skip(judged):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config, x = llama.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes), on_gpu(2, 5, 32)
    torch.manual_seed(0)
    assert opcheck.compare(stock(32).cuda(), llama.LlamaRMSNorm(32).cuda(), x, level="quick")
    mlp = llama.LlamaMLP(config).cuda()
    assert "grad.up_proj_weight" in judged(opcheck.compare(mlp, mlp, x, level="quick"))
    ids = torch.randint(50, (2, 7), device="cuda")
    assert opcheck.check_model(llama.LlamaForCausalLM(config).cuda(), ids, labels=ids)


def test_a_torchvision_model_needs_only_its_dropout_skipped():
    torch.manual_seed(0)
    model = pytest.importorskip("torchvision").models.squeezenet1_1(num_classes=5).cuda()
    images = torch.randn(2, 3, 35, 35, device="cuda")
    with pytest.raises(opcheck.CheckFailed, match=r"skip=\['dropout'\]"):
        opcheck.check_model(model, images)
