"""Compares arrays bit for bit, on the host or on a device."""

import numpy as np

from opcheck.core.arrays import Array, DeviceArray, as_array, view_bits


def have_same_bits(first: Array, second: Array) -> bool:
    """Compare two arrays of one shape and dtype. If either lies on a device, that does the work."""
    if isinstance(first, DeviceArray) or isinstance(second, DeviceArray):
        return np.array_equal(view_bits(first), view_bits(second))
    return first.tobytes() == second.tobytes()


def mark_changes(first: Array, second: Array) -> Array:
    """Mark the elements whose bits differ between two arrays of one shape and dtype."""
    if first.itemsize > 8:  # no integer is as wide as a complex128
        return as_array(first.view(f"V{first.itemsize}") != second.view(f"V{first.itemsize}"))
    return as_array(view_bits(first) != view_bits(second))
