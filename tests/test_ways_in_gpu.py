"""`compare`, `check_model` and a failure's script, with tensors on a GPU."""

import os

import pytest
import torch
import torch.nn.functional as F

import opcheck
from benchmarks.kernels.fused import LAYERS
from tests.helpers import findings_of
from tests.test_models import Net
from tests.test_scripts import alone

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
VISIBLE = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_fused_layers_pass_when_sound_and_fail_when_subtly_wrong(name, dtype):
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
    assert {"conv2d", "lstm", "compare_mish"} <= {r.op for r in opcheck.check_model(model, image)}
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
    command, tmp_path, module, base, library, device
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
    done = command("opcheck", "repro", case, *options, **VISIBLE)
    assert done.status == 1, done.output
    assert "passes with 256 rows, fails with 257" in done.output
    shown = alone(tmp_path / "bug.py", tmp_path)
    assert (shown.returncode, shown.stdout[:16]) == (1, "output: 1 of 257"), shown.stderr
    (tmp_path / "mine.py").write_text(kernel.replace("1.01", "1"))
    assert alone(tmp_path / "bug.py", tmp_path).returncode == 0
