"""The messages for data that does not fit its declared type."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import pytest
from msgspec import Struct

from opcheck import UsageError
from opcheck.core.result import Status
from opcheck.core.validation import Count, Finite, convert, errors_at


@dataclass
class Plain:
    size: Count = 0


class Inner(Struct, forbid_unknown_fields=True):
    name: str
    status: Status = Status.PASS

    def __post_init__(self):
        if not self.name:
            raise UsageError("give it a name")


class Outer(Struct, forbid_unknown_fields=True):
    items: Sequence[Inner] = ()
    times: Mapping[str, Finite] = {}
    seed: Count | None = None
    level: Literal["quick", "full"] = "quick"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "the file must be a table of keys and values: []"),
        ({"sede": 1}, "unknown key 'sede'. Nearest: seed."),
        ({"\udcff": 1}, "unknown key '\\udcff'."),
        ({"seed": "1"}, "seed must be a whole number from 0 up, without quotes: '1'"),
        ({"seed": True}, "seed must be a whole number from 0 up: True"),
        ({"seed": -1}, "seed must be a whole number from 0 up: -1"),
        ({"level": "ful"}, "unknown level 'ful'. Nearest: full."),
        ({"items": "a"}, "items must be a list: 'a'"),
        ({"items": [{"name": "a"}, {}]}, "an item of items lacks name"),
        ({"items": [{"name": "a", "status": "passed"}]}, "unknown status 'passed'. Nearest: pass."),
        ({"items": [{"name": ""}]}, "give it a name"),
        ({"times": {"a": 1, "b": float("nan")}}, "b in times must be a finite number: nan"),
        ({"times": {"a": float("-inf")}}, "a in times must be a finite number: -inf"),
        ({"times": {"a": 16**5000}}, "a in times must be a finite number"),
    ],
    ids=range(14),
)
def test_an_error_names_the_place_the_innermost_wrong_part_and_the_fix(data, message):
    with pytest.raises(UsageError, match=f"^a.toml: {re.escape(message)}"), errors_at("a.toml"):
        convert(data, Outer, "the file")


def test_a_dataclass_refuses_unknown_keys_too():
    assert convert({"size": 2**70}, Plain) == Plain(2**70)
    with pytest.raises(UsageError, match="Nearest: size"):
        convert({"sise": 1}, Plain)
