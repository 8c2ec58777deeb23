"""The backend `jax`: JAX's own kernels, on its default device."""

import os

from opcheck.backends import find_gpu
from opcheck.backends.jax import JaxBackend
from opcheck.backends.jax.library import IMPORT_ERROR

if not IMPORT_ERROR:
    from opcheck.backends.jax.kernels import KERNELS

# Timing kernels on a card that other workers use is slow, and picks others in each process.
_NO_TUNING = "--xla_gpu_autotune_level=0"
# XLA scatters with atomics, and so do some of cuDNN's convolutions.
_WITH_ATOMICS = """
    index_add index_select embedding embedding_bag ctc_loss cross_entropy max_pool* adaptive_* conv*
""".split()  # noqa: SIM905


class Jax(JaxBackend):
    name = "jax"
    ops = {} if IMPORT_ERROR else KERNELS
    extensions = True
    known_issues = "known.toml"

    def missing(self) -> str | None:
        # Looking for the device starts XLA, which reads its flags then. The user's own flags win.
        os.environ["XLA_FLAGS"] = f"{_NO_TUNING} {os.environ.get('XLA_FLAGS', '')}"
        if reason := super().missing():
            return reason
        if self._device.platform == "cpu" and not os.environ.get("JAX_PLATFORMS") and find_gpu():
            return (
                "this machine has a GPU, and JAX sees only the CPU. Install JAX's plug-in for it "
                "(see `opcheck doctor`). To check the CPU instead, set JAX_PLATFORMS=cpu"
            )
        return None

    def setup(self) -> None:
        super().setup()
        if self._device.platform == "gpu":
            self.nondeterministic = _WITH_ATOMICS
        if self._device.platform == "cpu":  # the known issue attention-float16-cpu
            self.missing_dtypes = {"scaled_dot_product_attention": ("float16",)}
