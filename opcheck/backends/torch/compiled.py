"""PyTorch's ops and whole blocks through `torch.compile`, on the public interface alone."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

import torch

from opcheck.backends.base import Kernel
from opcheck.backends.torch import TorchBackend
from opcheck.backends.torch.inductor import Compiled
from opcheck.backends.torch.kernels import TRACEABLE
from opcheck.backends.torch.shipped import MISSING_ON_CPU, MISSING_ON_CUDA
from opcheck.core import gpus
from opcheck.core.installation import explain_torch
from opcheck.core.precision import Precision
from opcheck.core.spec import OpSpec
from opcheck.core.toggles import Toggle

# The other toggles concern only vendors' libraries, and the eager backends try those.
_TOGGLES = (
    "OPCHECK_DETERMINISTIC",
    "OPCHECK_TF32",
    "OPCHECK_TRUE_FP16",
    "ATEN_CPU_CAPABILITY",
    "OMP_NUM_THREADS",
)
# Inductor scatters with atomics on either device. On a GPU, so do some kernels that it calls.
_SCATTERS = """
    index_add index_select embedding embedding_bag max_pool?d adaptive_max_pool?d interpolate
"""
_VARY_ON_GPU = """
    conv* pad cumsum cumprod logcumsumexp grid_sample avg_pool3d adaptive_avg_pool?d ctc_loss
    scaled_dot_product_*
"""
_C_COMPILERS = ("gcc", "clang")


class TorchCompile(TorchBackend):
    name = "torch-compile"
    ops = TRACEABLE
    extensions = True
    known_issues = "known_compiled.toml"

    def __init__(self) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.missing_dtypes = MISSING_ON_CUDA if self.device == "cuda" else MISSING_ON_CPU
        on_gpu = _VARY_ON_GPU.split() if self.device == "cuda" else []
        self.nondeterministic = _SCATTERS.split() + on_gpu

    def missing(self) -> str | None:
        if self.device == "cpu" and gpus.find_gpu():
            reason = explain_torch() or "PyTorch sees no GPU"
            return f"{reason}. To check the CPU instead, set {gpus.VISIBLE}="
        return super().missing() or self._explain_missing_tool() or self._explain_eager()

    def setup(self) -> None:
        from torch._functorch import config

        super().setup()
        # A backward pass that reuses its saved tensors' memory refuses `retain_graph`.
        config.donated_buffer = False
        # The cache on disk does not tell instruction sets or numbers of threads apart.
        torch.compiler.config.cache_key_tag += self.environment()["device"]

    def environment(self) -> dict[str, str]:
        facts = super().environment()
        if self.device == "cuda":
            facts["triton"] = import_module("triton").__version__
        return facts

    def precision(self, op: OpSpec, dtype: str) -> Precision:
        """Declare flush-to-zero on a GPU, where Triton builds CUDA's maths library that way."""
        declared = super().precision(op, dtype)
        return replace(declared, flush_to_zero=True) if self.device == "cuda" else declared

    def common_toggles(self) -> Sequence[Toggle]:
        return [toggle for toggle in super().common_toggles() if toggle.name in _TOGGLES]

    def compile(self, program: Kernel) -> Kernel:
        return Compiled(program, self.device)

    def _explain_missing_tool(self) -> str | None:
        if self.device == "cpu":
            compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
            lack = f"Inductor needs the C++ compiler {compiler}. Install it, or name another in CXX"
            return None if shutil.which(compiler) else lack
        if find_spec("triton") is None:
            return (
                "on a GPU, Inductor needs Triton. Install the version that torch asks for, "
                "or select the CPU with CUDA_VISIBLE_DEVICES="
            )
        if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else _C_COMPILERS)):
            return "Triton needs a C compiler. Install gcc, or name another in CC"
        return None

    def _explain_eager(self) -> str | None:
        """Name a variable that turns the compiler off. Other ways to run eagerly fail each case."""
        for name in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
            if os.environ.get(name) == "1":
                return f"{name}=1 turns the compiler off. Unset it"
        return None
