"""Reads the lines of a JSONL file that may be compressed, in a zip archive, or cut off."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from opcheck.core.errors import UsageError
from opcheck.core.files.folder import JSONL_SUFFIXES

MAX_LINE, MAX_SIZE = 2**26, 2**32
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\xfd7zXZ": lzma.open,
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
}
_ZIP, _ZSTD = b"PK\x03\x04", b"\x28\xb5\x2f\xfd"
# zipfile raises RuntimeError for an encrypted member or an unknown method.
_UNPACKING_ERRORS = (OSError, RuntimeError, lzma.LZMAError, zlib.error, zipfile.BadZipFile)
# A key whose value is null counts as left out.
_DECODER = json.JSONDecoder(
    object_hook=lambda table: (
        {k: v for k, v in table.items() if v is not None} if None in table.values() else table
    )
)


class CutOff(Exception):
    """The file ends early. The argument is the number of the first line that is not whole."""


def open_members(path: Path) -> Iterator[Any]:
    """Open the file itself or, if it is a zip archive, each JSONL file in it, as bytes."""
    try:
        with path.open("rb") as file:
            if not file.peek(8).startswith(_ZIP):
                yield file
                return
            with zipfile.ZipFile(file) as archive:
                names = [n for n in archive.namelist() if "__MACOSX" not in n]
                if not (names := [name for name in names if name.endswith(JSONL_SUFFIXES)]):
                    raise UsageError("the archive holds no .jsonl file")
                yield from map(archive.open, names)
    except OSError as error:
        raise UsageError(f"cannot read it: {error.strerror}") from None
    except _UNPACKING_ERRORS as error:
        raise UsageError(f"cannot unpack it: {error}") from None


def parse_lines(file: Any) -> Iterator[tuple[int, Any]]:
    """Yield each line's number and JSON value. Raise CutOff if the last line is not whole."""
    lines = _read_lines(file)
    for number, line in lines:
        try:
            yield number, _DECODER.decode(line)
        except RecursionError:
            raise UsageError(f"line {number} is nested too deeply to be a result") from None
        except ValueError as error:
            # After a power cut, the end of a file may be zeros.
            if line.lstrip().startswith(("{", "\0")) and next(lines, None) is None:
                raise CutOff(number) from None
            raise UsageError(
                f"line {number} is damaged or is no JSON ({str(error).partition(':')[0]}). "
                "Each line must be one whole object, as opcheck wrote it"
            ) from None


def _read_lines(file: Any) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line that is not blank."""
    number = size = 0
    try:
        file = _decompress(file)
        encoding = json.detect_encoding(file.peek(8))
        with io.TextIOWrapper(file, encoding, errors="replace") as text:
            while line := text.readline(MAX_LINE + 1):
                number, size = number + 1, size + len(line)
                if len(line) > MAX_LINE or size > MAX_SIZE:
                    limits = f"{MAX_SIZE:,} characters, or {MAX_LINE:,} in a line"
                    raise UsageError(f"it is over the limit of {limits}")
                if not line.isspace():
                    yield number, line.lstrip("\ufeff")  # `cat` leaves each file's BOM in
    except EOFError:
        raise CutOff(number + 1) from None
    except _UNPACKING_ERRORS as error:
        raise UsageError(f"it is damaged after line {number}: {error}") from None


def _decompress(file: Any) -> Any:
    start = file.peek(8)
    if start.startswith(_ZSTD):
        raise UsageError("it is packed with zstd. Unpack it first, or use xz, gzip, bzip2 or zip")
    for magic, decompress in _DECOMPRESSORS.items():
        if start.startswith(magic):
            return decompress(file)
    return file
