"""Saving finds in a file that users edit."""

from pathlib import Path

import pytest

from opcheck import UsageError
from opcheck.core.files import finds
from opcheck.core.files.finds import Find

FORMAT_1 = Path(__file__).parents[1] / "saved" / "finds1.toml"


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_saving_sorts_and_keeps_every_other_byte(encoding, end, tmp_path):
    path, text = tmp_path / "finds.toml", FORMAT_1.read_text()
    path.write_text(text, encoding, newline=end)
    path.chmod(0o640)
    (tmp_path / "link.toml").symlink_to(path)
    first, last = Find("parity:abs:float32:", 1, 'a "b"\n\\ é'), Find("second:abs:float32:")
    for find in (last, first, last):
        finds.save(tmp_path / "link.toml", find)
    first_text = '[[find]]\ncase = "parity:abs:float32:"\nseed = 1\nnote = "a \\"b\\" \\\\ é"\n'
    last_text = '[[find]]\ncase = "second:abs:float32:"\nseed = 0\n'
    wanted = text.replace("# Mended", f"{first_text}\n# Mended") + f"\n{last_text}"
    assert path.read_bytes() == wanted.replace("\n", end).encode(encoding)
    assert (path.stat().st_mode & 0o777, finds.load(path)[0].note) == (0o640, 'a "b" \\ é')


def test_a_heading_within_a_note_is_left_alone(tmp_path):
    path = tmp_path / "finds.toml"
    note = 'note = """\n[[find]]\n"""'
    path.write_text(f'format = 1\n[[find]]\ncase = "a:a:a:"\n{note}\n[[find]]\ncase = "c:c:c:"')
    finds.save(path, Find("b:b:b:"))
    assert [find.note for find in finds.load(path)] == ["[[find]]\n", "", ""]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("format = 2\nfinds = 1", "format 2, newer than 1. Upgrade"),
        ('[[find]]\ncase = "a:a:a:"', "format = 1"),
        ('format = 1\n[[find]]\ncase = "a:a:a:"\nsead = 1', "find 1: .*'sead'. Nearest: seed"),
        ('format = 1\n[[find]]\ncase = "softmax"', "find 1: give its id"),
        ('format = 1\n[[find]]\ncase = "a:a:a:"\nseed = "1"', "without quotes"),
        ('format = 1\nfind = [{ case = "a:a:a:" }]', "Start each of its entries"),
        ("format = 1\n" + '[[find]]\ncase = "a:a:a:"\n' * finds.MAX_FINDS, "is full"),
    ],
    ids=range(7),
)
def test_a_file_that_cannot_take_a_find_is_named_and_left_as_it_is(text, words, tmp_path):
    (tmp_path / "finds.toml").write_text(text)
    with pytest.raises(UsageError, match=words):
        finds.save(tmp_path / "finds.toml", Find("b:b:b:"))
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]
