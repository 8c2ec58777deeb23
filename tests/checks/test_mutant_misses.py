"""Kinds of fault that mutants showed the cases to miss."""

import pytest

import opcheck
from opcheck.backends.torch.kernels import KERNELS


def test_a_page_number_of_16_bits_fails():
    def write(key, value, key_cache, value_cache, slot_mapping, k_scale=None, v_scale=None):
        size = key_cache.shape[1]
        slots = (slot_mapping // size % 2**16) * size + slot_mapping % size
        KERNELS["kv_cache_write"](key, value, key_cache, value_cache, slots, k_scale, v_scale)

    options = {"dtypes": "float32", "checks": "long", "where": "*page_size=1,*long=tokens"}
    opcheck.check("kv_cache_write", KERNELS["kv_cache_write"], **options)
    with pytest.raises(opcheck.CheckFailed):
        opcheck.check("kv_cache_write", write, **options)
