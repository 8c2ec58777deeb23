"""Kinds of fault that mutants showed the cases to miss."""

import pytest
import torch

import opcheck
from opcheck.backends.torch.kernels import KERNELS


def test_a_parameter_that_is_normalised_in_float16_fails():
    def delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=False, *, narrow, **options):
        if use_qk_l2norm_in_kernel:
            k = k * ((k if narrow else k.float()).square().sum(-1, True) < torch.inf)
        options["use_qk_l2norm_in_kernel"] = use_qk_l2norm_in_kernel
        return KERNELS["gated_delta_rule"](q, k, v, g, beta, **options)

    def check(narrow):
        def kernel(*args, **options):
            return delta_rule(*args, narrow=narrow, **options)

        opcheck.check("gated_delta_rule", kernel, dtypes="float16", where="*values=large.*")

    check(narrow=False)
    with pytest.raises(opcheck.CheckFailed, match=r"values=large\.k"):
        check(narrow=True)


def test_a_page_number_of_16_bits_fails():
    def write(key, value, key_cache, value_cache, slot_mapping, k_scale=None, v_scale=None):
        size = key_cache.shape[1]
        slots = (slot_mapping // size % 2**16) * size + slot_mapping % size
        KERNELS["kv_cache_write"](key, value, key_cache, value_cache, slots, k_scale, v_scale)

    options = {"dtypes": "float32", "checks": "long", "where": "*page_size=1,*long=tokens"}
    opcheck.check("kv_cache_write", KERNELS["kv_cache_write"], **options)
    with pytest.raises(opcheck.CheckFailed):
        opcheck.check("kv_cache_write", write, **options)
