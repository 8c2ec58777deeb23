"""Saved blocks."""

import json
import re
import shutil
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import opcheck
from opcheck.blocks import storage
from opcheck.blocks.shipped import SHIPPED
from opcheck.reference.frontends.blocks import make_block_op

# Written once, and never again: every later version must open it.
FORMAT_1 = Path(__file__).parents[1] / "saved" / "format1.json"


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_loaded_block_gives_the_same_bits(tmp_path, dtype, mixed, mixed_inputs, bits):
    block = mixed()
    block.run(*mixed_inputs(dtype), training=True)
    block.save(tmp_path / "new" / "mixed.json")
    loaded = opcheck.load_block(tmp_path / "new" / "mixed.json")
    for training in (False, True):
        ours, theirs = (
            each.run(*mixed_inputs(dtype), training=training) for each in (block, loaded)
        )
        assert bits(ours) == bits(theirs)
        assert bits(block.parameters) == bits(loaded.parameters)
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == [
        "mixed.json",
        "mixed.safetensors",
    ]


def test_every_shipped_block_comes_back_as_it_was(tmp_path, copy_of):
    for shipped in SHIPPED:
        block = copy_of(shipped)
        block.save(tmp_path / "block.json")
        loaded = opcheck.load_block(tmp_path / "block.json")
        for training in (False, True):
            assert loaded.summary(training=training) == block.summary(training=training)


def test_format_1_opens_and_is_checked_with_its_own_parameters(mixed):
    block = opcheck.load_block(FORMAT_1)
    assert block.summary(training=True) == mixed().summary(training=True)
    case = make_block_op(block).space.make_case("", "float32", {})
    assert (case.operands["weight"].prepare() == block.parameters["weight"]).all()
    assert {result.status for result in opcheck.check(block, level="quick")} == {"pass"}


@pytest.fixture
def saved(tmp_path):
    for suffix in (".json", ".safetensors"):
        shutil.copy(FORMAT_1.with_suffix(suffix), tmp_path)
    return tmp_path / FORMAT_1.name


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_opens_as_editors_and_formatters_save_it(saved, encoding, mixed_inputs, bits):
    text = json.dumps(json.loads(saved.read_text()), sort_keys=True, indent="\t")
    saved.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    x = mixed_inputs(np.float32)
    assert bits(opcheck.load_block(saved).run(*x)) == bits(opcheck.load_block(FORMAT_1).run(*x))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"tensor": "x"', '"tensor": "conv1d_1"', "form a cycle: "),
        ('"tensor": "where_1"', '"tensor": "conv1d_1"', "conv1d_1 -> conv1d_1"),
        ('"tensor": "weight"', '"tensor": "wieght"', "Nearest: weight"),
        ('"op": "conv1d"', '"op": "os.system"', "unknown op"),
        ('"op": "conv1d"', '"op": ["conv1d"]', "must be a text"),
        ('"op": "conv1d"', '"op": "conv1d", "op": "relu"', "comes twice"),
        ('"op": "conv1d"', '"op": "relu"', "It is called as relu(input)"),
        ('"format": 1', '"format": 2', "Upgrade opcheck"),
        ('"format": 1,', "", "format must be a whole number"),
        ('"outputs"', '"output"', "Nearest: outputs"),
        ('"role": "state"', '"role": "buffer"', "unknown role"),
        ('"name": "mixed"', '"name": "<b>"', "cannot be a name"),
        ('"dim": 1', '"dim": {"a": 1}', "cannot take this dict"),
        ('"dim": 1', '"dim": ' + "[" * 500 + "]" * 500, "nested too deeply"),
        ('"sha256": "', '"sha256": "0', "is another block's"),
        ("{", "[" * 100_000, "nested too deeply"),
        ("}", "", "is damaged or is no JSON"),
        ("{", " " * storage.MAX_JSON_BYTES + "{", "over the limit"),
    ],
    ids=lambda text: text[:24],
)
@pytest.mark.usefixtures("usual_recursion_limit")
def test_a_bad_graph_is_refused_with_its_cause(saved, old, new, words):
    assert old in saved.read_text()
    saved.write_text(saved.read_text().replace(old, new, 1))
    with pytest.raises(opcheck.UsageError, match=re.escape(words)) as raised:
        opcheck.load_block(saved)
    assert str(saved) in str(raised.value)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def test_no_value_in_any_place_gives_another_error(saved):
    text, refused = saved.read_text(), 0
    for number, (*path, last) in enumerate(list(places(json.loads(text)))[1:]):
        for junk in ([None, "x", {}], [-1, [[]], 10**12], [1.5, True, {"tensor": "x"}])[number % 3]:
            owner = document = json.loads(text)
            for key in path:
                owner = owner[key]
            owner[last] = junk
            saved.write_text(json.dumps(document))
            try:
                opcheck.load_block(saved)
            except opcheck.UsageError:
                refused += 1
    assert refused > 300


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.unlink(), "which goes beside it"),
        (lambda path: path.write_bytes(path.read_bytes()[:-3]), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x01"), "is damaged"),
    ],
)
def test_damaged_tensors_are_refused(saved, damage, words):
    damage(saved.with_suffix(".safetensors"))
    with pytest.raises(opcheck.UsageError, match=words):
        opcheck.load_block(saved)


def test_a_save_that_fails_loses_nothing(saved, monkeypatch, mixed, mixed_inputs):
    before, write = {path: path.read_bytes() for path in saved.parent.iterdir()}, Path.write_bytes

    def full_disk(path, data):
        if ".json" in path.name:
            raise OSError(28, "No space left on device")
        write(path, data)

    monkeypatch.setattr(Path, "write_bytes", full_disk)
    block = mixed()
    block.run(*mixed_inputs(np.float16))
    with pytest.raises(opcheck.UsageError, match="No space left"):
        block.save(saved)
    assert {path: path.read_bytes() for path in saved.parent.iterdir()} == before


@pytest.fixture
def usual_recursion_limit():
    """Inductor raises the limit for the rest of its process."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)
    yield
    sys.setrecursionlimit(before)
