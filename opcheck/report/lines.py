"""The lines of a JSONL file, however it was packed, saved or cut off."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from opcheck.core.errors import UsageError
from opcheck.core.userfiles import encoding_of

MAX_LINE, MAX_SIZE = 2**26, 2**32
# Stands for the line, and all after it, at which a file is cut off.
CUT = object()
_PACKERS: dict[bytes, Callable[..., Any]] = {
    b"\xfd7zXZ": lzma.open,
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
}
_ZIP, _ZSTD = b"PK\x03\x04", b"\x28\xb5\x2f\xfd"
_DAMAGE = (
    OSError,
    lzma.LZMAError,
    zlib.error,
    zipfile.BadZipFile,
    NotImplementedError,
    RuntimeError,
)

Lines = Iterator[tuple[int, Any]]


def documents_in(path: Path) -> Iterator[Lines]:
    """The file's own lines, with their numbers, or those of each JSONL file in a zip archive."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise UsageError(f"cannot read it: {error.strerror}") from None
    with file, ExitStack() as cleanup:
        if not file.peek(8).startswith(_ZIP):
            yield _parsed(file)
            return
        try:
            archive = cleanup.enter_context(zipfile.ZipFile(file))
            names = [n for n in archive.namelist() if is_jsonl(n) and "__MACOSX" not in n]
            members = [cleanup.enter_context(archive.open(name)) for name in names]
        except _DAMAGE as error:
            raise UsageError(f"cannot unpack it: {error}") from None
        if not members:
            raise UsageError("the archive holds no .jsonl file")
        yield from map(_parsed, members)


def is_jsonl(name: str) -> bool:
    return name.endswith((".jsonl", ".jsonl.xz", ".jsonl.gz", ".jsonl.bz2"))


def _parsed(file: Any) -> Lines:
    lines = _lines(file)
    for number, line in lines:
        try:
            yield number, CUT if line is None else json.loads(line.lstrip("\ufeff"))
        except RecursionError:
            raise UsageError(f"line {number} is nested too deeply to be a result") from None
        except ValueError as error:
            assert line is not None
            if not line.lstrip("\ufeff \t").startswith(("{", "\0")) or next(lines, None):
                raise UsageError(
                    f"line {number} is damaged or is no JSON ({str(error).partition(':')[0]}). "
                    "Each line must be one whole object, as opcheck wrote it"
                ) from None
            yield number, CUT


def _lines(file: Any) -> Iterator[tuple[int, str | None]]:
    """None, if a compressed file ends early."""
    number = size = 0
    try:
        text = _decoded(file)
        while line := text.readline(MAX_LINE + 1):
            number, size = number + 1, size + len(line)
            if len(line) > MAX_LINE or size > MAX_SIZE:
                raise UsageError(
                    f"it is over the limit of {MAX_SIZE:,} characters, or {MAX_LINE:,} in a line"
                )
            if not line.isspace():
                yield number, line
    except EOFError:
        yield number + 1, None
    except _DAMAGE as error:
        raise UsageError(f"it is damaged after line {number}: {error}") from None


def _decoded(file: Any) -> IO[str]:
    start = file.peek(8)
    if start.startswith(_ZSTD):
        raise UsageError("it is packed with zstd. Unpack it first, or use xz, gzip, bzip2 or zip")
    file = next(
        (unpack(file) for magic, unpack in _PACKERS.items() if start.startswith(magic)), file
    )
    return io.TextIOWrapper(file, encoding_of(file.peek(8)), errors="replace")
