"""The backend `jax`: JAX's own kernels, on its default device."""

from opcheck.backends.jax import JaxBackend
from opcheck.backends.jax.library import IMPORT_ERROR

if not IMPORT_ERROR:
    from opcheck.backends.jax.kernels import KERNELS

# XLA scatters with atomics, and so do some of cuDNN's convolutions.
_WITH_ATOMICS = """
    index_add index_select embedding embedding_bag ctc_loss cross_entropy max_pool* adaptive_* conv*
""".split()  # noqa: SIM905


class Jax(JaxBackend):
    name = "jax"
    ops = {} if IMPORT_ERROR else KERNELS
    extensions = True
    known_issues = "known.toml"

    def setup(self) -> None:
        super().setup()
        if self._device.platform == "gpu":
            self.nondeterministic = _WITH_ATOMICS
