"""The planted faults that `check` misses at `standard`, and why.

Do not read this before you write a new batch.
tests/judge/test_grades.py shows each grade that drops.
"""

MISSED = {
    "sum_row_start_wraps_at_32_bits": "only `full` has tensors so large, and catches it",
    "index_select_source_offset_wraps_at_32_bits": "only `full` has tensors so large",
    "asinh_gradient_overflows_in_the_square": "PyTorch does the same; its grade drops",
    "mse_loss_backward_factor_underflows": "a float16 chain does the same; its grade drops",
    "layer_norm_saves_mean_in_storage_type": "a 16-bit chain does the same; its grade drops",
    "scaled_dot_product_attention_narrows_float32_mask": "so does a 16-bit chain; its grade drops",
    "log_softmax_adds_peak_to_logarithm": "x - logsumexp(x) does the same; its grade drops",
    "softplus_adds_one_before_its_logarithm": "that is the textbook formula; its grade drops",
    "softplus_with_beta_adds_its_tail_to_one": "that is the textbook formula; its grade drops",
    "lgamma_gradient_starts_series_early": "its error in float64 is `imprecise`; its grade drops",
    "matmul_masks_depth_tail_on_left_only": "NaN passes for a sum that is infinite",
    "scaled_dot_product_attention_loses_a_lone_last_key_of_expanded_heads": (
        "a view, a mask and a length at once"
    ),
    "varlen_attention_of_long_sequences_masks_before_the_start_of_a_block": (
        "it needs over 4,096 causal queries"
    ),
    "elu_subtracts_one_from_its_exponential": "that is the textbook formula; its grade drops",
    "log_softmax_adds_the_maximum_to_the_logarithm_first": "as x - logsumexp(x); its grade drops",
    "mean_down_columns_keeps_one_running_sum": "a serial float32 sum counts as sound",
    "var_overflows_in_its_sum_of_squares": "it needs inputs near 2**60, and PyTorch does the same",
    "ctc_loss_gradient_collects_one_block_of_labels": "it needs over 896 labels",
    "sort_down_columns_stops_after_four_million": "it needs over 2**22 columns",
    "selective_scan_decays_an_initial_state_from_the_start_of_the_chunk": (
        "it needs a slow decay across step 256"
    ),
    "scaled_dot_product_attention_long_grouped_decoding_reads_the_first_sample": (
        "it needs one query, groups of 8 heads and 8,192 keys at once"
    ),
    "quantize_scaled_writes_8_bit_codes_for_int4_blocks_of_4096": "it needs that one block size",
    "dequantize_scaled_gives_subnormal_nvfp4_scales_a_leading_one": "no block scale is subnormal",
    "pow_exponent_gradient_takes_the_logarithm_of_a_zero_base": (
        "the textbook gradient is NaN there too, so it is not judged"
    ),
    "matmul_computes_only_65535_matrices_of_a_batch": "the batch is no size of matmul's cases",
    "sum_of_column_major_input_writes_its_results_in_that_order": (
        "no view has all of three axes reversed"
    ),
    "fused_moe_counts_an_expert_once_for_each_token": "no token names an expert twice",
    "selective_scan_decoding_step_stores_its_state_in_16_bits": "a 16-bit chain does the same",
    "causal_conv1d_loads_at_most_four_taps": "no filter is wider than four",
    "conv2d_depthwise_weight_gradient_of_24_channels_misses_a_row": (
        "it needs 24 channels and three options at once"
    ),
}
