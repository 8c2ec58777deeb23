"""Every planted fault, by batch. None is ever removed.

A fault's name is that of its variable, and its batch that of its package.
"""

from importlib import import_module
from pkgutil import iter_modules

from benchmarks.kernels.fault import Fault
from benchmarks.kernels.mutation import Mutation

Planted = Fault | Mutation


def faults_in(module: str) -> dict[str, Planted]:
    """module: as in "batch1.pooling", or a whole batch."""
    found = import_module(f"{__name__}.{module}")
    faults = {name: x for name, x in vars(found).items() if isinstance(x, Planted)}
    for part in iter_modules(getattr(found, "__path__", [])):
        own = faults_in(f"{module}.{part.name}")
        if twice := own.keys() & faults.keys():
            raise ValueError(f"{module} has two faults named {twice.pop()}. Rename one")
        faults |= own
    return faults


def batches() -> list[str]:
    return [batch.name for batch in iter_modules(__path__)]


# What `standard` misses, and why. tests/judge/test_grades.py shows each grade that drops.
MISSED = {
    "sum_row_start_wraps_at_32_bits": "only `full` has tensors so large, and catches it",
    "index_select_source_offset_wraps_at_32_bits": "in float16; `full` has this op in float32",
    "asinh_gradient_overflows_in_the_square": "PyTorch does the same; its grade drops",
    "rms_norm_gradient_cubes_the_scale": "it needs inputs past 2**42, and `large` has 2**40",
    "add_with_alpha_takes_int64_through_float64": "the reference's integers end at 2**53",
    "mse_loss_backward_factor_underflows": "a float16 chain does the same; its grade drops",
    "layer_norm_saves_mean_in_storage_type": "a 16-bit chain does the same; its grade drops",
    "scaled_dot_product_attention_narrows_float32_mask": "so does a 16-bit chain; its grade drops",
    "log_softmax_adds_peak_to_logarithm": "x - logsumexp(x) does the same; its grade drops",
    "softplus_adds_one_before_its_logarithm": "that is the textbook formula; its grade drops",
    "softplus_with_beta_adds_its_tail_to_one": "that is the textbook formula; its grade drops",
    "lgamma_gradient_starts_series_early": "its error in float64 is `imprecise`; its grade drops",
    "div_by_a_scalar_rounds_a_product_with_the_reciprocal": "a rounded quotient may flip a floor",
    "matmul_masks_depth_tail_on_left_only": "NaN passes for a sum that is infinite",
    "mul_takes_two_views_at_one_address_for_a_square": "no two operands share memory",
    "batch_norm_evaluates_with_statistics_from_before_training": "state is reset between calls",
    "rnn_relu_layers_share_one_dropout_mask": "masks are read with two layers",
    "adaptive_avg_pool1d_finds_its_windows_by_a_float32_ratio": "it needs one of few size pairs",
    "var_merges_blocks_by_their_squared_means": "it shows on few long rows",
}
