"""Each op as JAX computes it, in the tested dtype. What JAX lacks is composed from what it has."""

from collections.abc import Mapping

from opcheck.backends import Kernel
from opcheck.backends.jax.kernels import (
    attention,
    binary,
    convolution,
    ctc,
    dropout,
    gradients,
    lookup,
    losses,
    norms,
    optimizers,
    pointwise,
    pooling,
    products,
    quantisation,
    recurrent,
    reductions,
    shapes,
)

KERNELS: dict[str, Kernel | Mapping[str, Kernel]] = {
    **pointwise.KERNELS,
    **binary.KERNELS,
    **reductions.KERNELS,
    **lookup.KERNELS,
    **shapes.KERNELS,
    **products.KERNELS,
    **convolution.KERNELS,
    **pooling.KERNELS,
    **norms.KERNELS,
    **recurrent.KERNELS,
    **losses.KERNELS,
    **optimizers.KERNELS,
    **quantisation.KERNELS,
    **gradients.KERNELS,
    "ctc_loss": ctc.ctc_loss,
    "scaled_dot_product_attention": attention.VARIANTS,
    "dropout": dropout.dropout,
}
