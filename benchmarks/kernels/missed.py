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
    "varlen_attention_of_long_sequences_masks_before_the_start_of_a_block": (
        "it needs over 4,096 causal queries"
    ),
    "elu_subtracts_one_from_its_exponential": "that is the textbook formula; its grade drops",
    "log_softmax_adds_the_maximum_to_the_logarithm_first": "as x - logsumexp(x); its grade drops",
    "mean_down_columns_keeps_one_running_sum": "a serial float32 sum counts as sound",
    "var_overflows_in_its_sum_of_squares": "it needs inputs near 2**60, and PyTorch does the same",
    "ctc_loss_gradient_collects_one_block_of_labels": "it needs over 896 labels",
    "sort_down_columns_stops_after_four_million": "it needs over 2**22 columns",
    "kv_cache_write_page_offset_wraps_at_32_bits": "it needs a cache of over 2**32 elements",
    "interpolate_to_the_same_size_copies_only_in_the_forward_pass": (
        "copying and sampling both pass, and each pass is judged by itself"
    ),
    "varlen_attention_decoding_misplaces_the_logsumexp_of_no_keys": (
        "it needs one query a sequence, a sequence with no keys and the logsumexp at once"
    ),
    "add_rms_norm_pipeline_is_right_only_for_four_blocks_of_1024": (
        "it needs 512 rows of a multiple of 1,024 in bfloat16"
    ),
    "div_floors_a_quotient_by_the_opposite_infinity_to_zero": "floor(x / y) does the same",
    "cumsum_of_half_a_million_now_and_then_carries_too_little": (
        "it loses 64 terms at random past 2**19, where a spread axis holds only fillers"
    ),
    "clip_grad_norm_reads_every_gradient_in_the_type_of_the_first": (
        "the tensors of one list all have one dtype"
    ),
}
