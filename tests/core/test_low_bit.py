"""The low-bit formats against ml_dtypes, and against the tables of the OCP specifications."""

import ml_dtypes
import numpy as np
import pytest

from opcheck.core.dtypes import round_to
from opcheck.core.low_bit import (
    E2M1,
    E8M0,
    LOW_BIT_FORMATS,
    PACKED_FORMATS,
    decode_nibbles,
    encode_nibbles,
    pack_nibbles,
    unpack_nibbles,
)
from opcheck.core.scaling import E4M3, E5M2, get_scheme, infer_product_block


def list_values(name):
    count = 16 if name in PACKED_FORMATS else 256
    return np.arange(count, dtype=np.uint8).view(getattr(ml_dtypes, name)).astype(np.float64)


def list_boundaries(name):
    """Every value, every tie, the float32 numbers beside those, and some past the range."""
    values = np.unique((every := list_values(name))[np.isfinite(every)])
    points = np.float32([*values, *(values[1:] + values[:-1]) / 2])
    beyond = np.outer(values[[0, -1]], [1.03, 1.036, 1.07, 1.08, 1.5, np.inf]).ravel()
    near = [np.nextafter(points, np.float32(side)) for side in (-np.inf, np.inf)]
    return np.concatenate([points, *near, beyond, [np.nan]]).astype(np.float32)


@pytest.mark.parametrize("name", [E4M3, E5M2, E2M1])
def test_rounding_agrees_with_ml_dtypes_at_every_boundary(name):
    form, x = LOW_BIT_FORMATS[name], list_boundaries(name)
    x = x[~np.isnan(x)] if name == E2M1 else x  # it has no NaN
    theirs = x.astype(getattr(ml_dtypes, name)).astype(np.float64)
    np.testing.assert_array_equal(form.round(x.astype(np.float64), saturate=False), theirs)
    saturated = np.where(np.abs(x) > form.largest, np.sign(x) * form.largest, theirs)
    np.testing.assert_array_equal(form.round(x.astype(np.float64)), saturated)


@pytest.mark.parametrize(
    ("name", "largest", "least_normal", "least"),
    [(E4M3, 448, 2**-6, 2**-9), (E5M2, 57344, 2**-14, 2**-16), (E2M1, 6, 1, 0.5)],
)
def test_the_ranges_are_those_of_the_ocp_specifications(name, largest, least_normal, least):
    form = LOW_BIT_FORMATS[name]
    assert (form.least, form.largest, form.grid.tiny) == (-largest, largest, least_normal)
    assert list(form.round(np.array([0.5, 0.51, 1.5]) * least)) == [0, least, 2 * least]


def test_the_special_values_are_those_of_the_ocp_specifications():
    huge = np.array([1e9, -np.inf])
    assert np.isnan(LOW_BIT_FORMATS[E4M3].round(huge, saturate=False)).all()
    assert list(LOW_BIT_FORMATS[E5M2].round(huge, saturate=False)) == [np.inf, -np.inf]
    assert list(LOW_BIT_FORMATS[E2M1].round(huge, saturate=False)) == [6, -6]
    assert list(decode_nibbles(np.arange(8.0), E2M1)) == [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    powers = 2.0 ** np.arange(-127, 128)
    np.testing.assert_array_equal(LOW_BIT_FORMATS[E8M0].round(powers), powers)
    assert list(round_to(powers, E8M0).view(np.uint8)) == list(range(255))
    assert LOW_BIT_FORMATS[E8M0].round(np.zeros(1)) == 2.0**-127


@pytest.mark.parametrize("name", PACKED_FORMATS)
def test_nibbles_are_coded_as_in_ml_dtypes(name):
    codes = np.arange(16.0)
    np.testing.assert_array_equal(decode_nibbles(codes, name), list_values(name))
    np.testing.assert_array_equal(encode_nibbles(list_values(name), name), codes)


def test_the_even_element_lies_in_the_low_nibble():
    codes = np.array([[1.0, 2, 15, 0]])
    assert pack_nibbles(codes).tolist() == [[0x21, 0x0F]]
    np.testing.assert_array_equal(unpack_nibbles(pack_nibbles(codes)), codes)


def test_a_float64_is_rounded_to_float8_once():
    assert float(round_to(np.array(1 + 2.0**-4 + 2.0**-40), E4M3)) == 1.125


@pytest.mark.parametrize(
    ("scales", "dtype", "block"),
    [
        ((), "float32", None),
        ((300, 1), "float32", (1, -1)),
        ((300, 3), "float32", (1, 128)),
        ((3, 3), "float32", (128, 128)),
        ((300, 9), E8M0, (1, 32)),
        ((300, 17), E4M3, (1, 16)),
    ],
)
def test_a_products_block_follows_from_its_scales(scales, dtype, block):
    assert infer_product_block((300, 260), scales, dtype) == block


def test_schemes_that_do_not_exist_are_refused():
    with pytest.raises(ValueError, match="fit no block"):
        infer_product_block((300, 260), (300, 3), E8M0)
    with pytest.raises(ValueError, match="leave block out"):
        get_scheme("mxfp4", (1, 16))
    with pytest.raises(ValueError, match="two lengths"):
        get_scheme("int8", (1, 0))
