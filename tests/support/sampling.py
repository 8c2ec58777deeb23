"""Divides a test's parameters between `make test` and `make test-long`."""

from random import Random

import pytest


def mark_long_except(count, parameters):
    """Mark all but a seeded sample of `count` parameters as long. A tuple is several arguments."""
    parameters = list(parameters)
    short = set(Random(0).sample(range(len(parameters)), count))
    return [
        pytest.param(
            *(values if isinstance(values, tuple) else [values]),
            marks=() if number in short else pytest.mark.long,
        )
        for number, values in enumerate(parameters)
    ]
