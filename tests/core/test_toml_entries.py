"""Splitting and editing a TOML file of entries."""

import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opcheck.core.files.toml_entries import format_entry, remove_items, set_format, split_entries

HEADINGS = ["[[issue]]\n", '  [[ "issue" ]] # why\n', "# above\n\t# too\u2028\n[['issue']]\n"]
BODIES = [
    "a = 1\n",
    "a = '''\n[[issue]]\n\n# no comment'''\n",
    "a = [\n  1,\n\n  # inside\n]\n",
    "v.x = 1\n# between\n\na = 1\nv.y = 2\n",
    "a = 1\n\n# before\n[issue.v]\nx = 1\n",
    "[issue.v]\nx = 1\n  [issue.w]\n",
    "a = { x = 1 } # beside\n",
]
GAPS = ["\n", " \n\n", "\n# apart\n\n", "\n  # apart\n\t\n# [[issue]]\n\n"]
ENTRIES = st.tuples(*map(st.sampled_from, (HEADINGS, BODIES, ["", "# below\n", "  # below\n"])))


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(ENTRIES.map("".join), st.sampled_from(GAPS)), max_size=3))
def test_a_file_is_split_into_the_entries_and_gaps_that_it_was_made_of(pairs):
    opening = "# ours\nformat = 1\n\n"
    text = opening + "".join(entry + gap for entry, gap in pairs)
    assert split_entries(text, "issue") == (
        [entry for entry, _ in pairs],
        [opening, *(gap for _, gap in pairs)],
    )


def test_a_comment_between_two_entries_belongs_to_the_second():
    entries, gaps = split_entries("format = 1\n# a\n[[x]]\nk = 1\n# b\n[[x]]\nk = 2\n# c", "x")
    assert entries == ["# a\n[[x]]\nk = 1\n", "# b\n[[x]]\nk = 2\n# c\n"]
    assert gaps == ["format = 1\n", "", ""]


def test_a_new_entry_has_inline_tables_and_breaks_only_long_lists():
    fields = {"a": ['"\\é'], "p": {"k": "v"}, "long": ["x" * 50, "y" * 50], "c": 1e30, "g": True}
    text = format_entry("issue", fields)
    assert tomllib.loads(text) == {"issue": [fields]}
    assert [line.split()[0][:4] for line in text.splitlines()] == [
        *("[[is", "a", "p", "long", '"xxx', '"yyy', "]", "c", "g")
    ]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("['a', 'b', 'c'] # kept", "['b'] # kept"),
        ('[\n  "a",\n  "b",\n  "c",\n]', '[\n  "b",\n]'),
        ('["a", # why\n "b", "c"]', '["a", # why\n "b", "c"]'),
    ],
)
def test_removing_items_keeps_the_layout_and_every_comment(before, after):
    entry = "# above\n[[issue]]\nops = {}\nb = 1\n"
    assert remove_items(entry.format(before), "ops", ["a", "c"]) == entry.format(after)


def test_the_format_changes_and_nothing_else():
    assert set_format("# a\n'format'=1 # b\n\n# c\n", 2) == "# a\n'format'=2 # b\n\n# c\n"
