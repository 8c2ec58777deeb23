"""Every op of the catalogue, on `Tensor`s and with its gradient."""

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.ops.attention import scaled_dot_product_attention
from opcheck.backends.cupy.ops.channel_norms import CHANNEL_NORMS
from opcheck.backends.cupy.ops.convolution import CONVOLUTIONS
from opcheck.backends.cupy.ops.ctc import ctc_loss
from opcheck.backends.cupy.ops.dropout import dropout
from opcheck.backends.cupy.ops.gathering import GATHERING
from opcheck.backends.cupy.ops.layer_norm import LAYER_NORMS
from opcheck.backends.cupy.ops.lookup import LOOKUP
from opcheck.backends.cupy.ops.losses import LOSSES
from opcheck.backends.cupy.ops.optimizers import OPTIMIZERS
from opcheck.backends.cupy.ops.pointwise import POINTWISE
from opcheck.backends.cupy.ops.pooling import POOLING
from opcheck.backends.cupy.ops.products import PRODUCTS
from opcheck.backends.cupy.ops.quantisation import QUANTISATION
from opcheck.backends.cupy.ops.recurrent import RECURRENT
from opcheck.backends.cupy.ops.reductions import REDUCTIONS
from opcheck.backends.cupy.ops.selection import SELECTION
from opcheck.backends.cupy.ops.shape import SHAPE
from opcheck.backends.cupy.ops.sparse import SPARSE

KERNELS: dict[str, Kernel] = {
    **POINTWISE,
    **REDUCTIONS,
    **SHAPE,
    **SELECTION,
    **PRODUCTS,
    **CONVOLUTIONS,
    **POOLING,
    **LAYER_NORMS,
    **CHANNEL_NORMS,
    **RECURRENT,
    **LOSSES,
    **LOOKUP,
    **SPARSE,
    **OPTIMIZERS,
    **QUANTISATION,
    **GATHERING,
    "ctc_loss": ctc_loss,
    "dropout": dropout,
    "scaled_dot_product_attention": scaled_dot_product_attention,
}
