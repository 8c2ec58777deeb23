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


def test_a_kernel_that_loses_the_last_slot_of_a_full_block_table_fails():
    def attend(query, key_cache, value_cache, block_tables, seq_lens, **options):
        lengths = seq_lens.clamp(max=block_tables.shape[1] * key_cache.shape[1] - 1)
        operands = (query, key_cache, value_cache, block_tables, lengths)
        return KERNELS["paged_attention"](*operands, **options)

    with pytest.raises(opcheck.CheckFailed):
        opcheck.check("paged_attention", attend, dtypes="float32", level="quick", checks="parity")


def test_a_failure_is_reported_though_its_labels_are_invalid_under_another_option():
    def loss(input, target, weight=None, **options):
        y = KERNELS["cross_entropy"](input, target, weight, **options)
        return y * 1.5 if (target == -100).any() else y

    with pytest.raises(opcheck.CheckFailed):
        opcheck.check("cross_entropy", loss, dtypes="float32", level="quick", checks="parity")
