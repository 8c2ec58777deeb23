"""The catalogue. Importing a family's module registers its ops."""

from importlib import import_module

from opcheck.reference.definition import OPS

__all__ = ["OPS"]

# In the order of lists and reports.
for _module in """
    pointwise activations binary reductions scans vector_norm lookup shape indexing images products
    addmm convolution pooling interpolate grid_sample normalisation recurrent ctc losses divergence
    attention dropout sparse optimizers quantisation devices selection scatters low_bit
    low_bit_products rotary fused_layers varlen kv_cache experts sampling state_spaces
""".split():  # noqa: SIM905
    import_module(f"{__name__}.{_module}")
