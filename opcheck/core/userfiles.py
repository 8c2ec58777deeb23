"""Reads and rewrites the TOML and JSON files that users edit, however their editors saved them."""

import codecs
import json
import os
import re
import shutil
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from opcheck.core.errors import UsageError, require

MAX_BYTES = 2**22
# The parser's time grows with the square of a dotted key's length.
_MOST_KEY_PARTS = 32
# A comment or a quoted text. One that is never closed matches too, which keeps the search linear.
COMMENT_OR_STRING = re.compile(
    r"""\#[^\n]*+
    | \"\"\" (?: [^"\\]++ | \\. | "(?!"") )*+ "{0,5}
    | ''' (?: [^']++ | '(?!'') )*+ '{0,5}
    | " (?: [^"\\\n]++ | \\. )*+ "?
    | ' [^'\n]*+ '?""",
    re.VERBOSE | re.DOTALL,
)
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{_MOST_KEY_PARTS}}}")


def read_toml(path: Path, holds: str, only_with: str = "") -> dict[str, Any]:
    """A file that lacks the word `only_with` is someone else's, and counts as empty."""

    def parse(data: bytes) -> dict[str, Any]:
        encoding = encoding_of(data)
        if only_with not in data.decode(encoding, errors="replace"):
            return {}
        return tomllib.loads(_refuse_long_keys(_text(data)))

    return _read(path, holds, MAX_BYTES, parse)


def _refuse_long_keys(text: str) -> str:
    bare = COMMENT_OR_STRING.sub(lambda match: "s" + "\n" * match[0].count("\n"), text)
    if key := _LONG_KEY.search(bare):
        line = bare.count("\n", 0, key.start()) + 1
        raise UsageError(
            f"the key on line {line} has over {_MOST_KEY_PARTS} parts. "
            "Put it in quotes, or take out the needless dots"
        )
    return text


def read_json(path: Path, holds: str, most_bytes: int) -> Any:
    return _read(path, holds, most_bytes, lambda data: json.loads(data, object_pairs_hook=_unique))


def require_format(document: dict[str, Any], newest: int, entry: str) -> list[dict[str, Any]]:
    """The entries of a TOML file that holds its `format` and a list of tables."""
    version = document.get("format")
    require_readable(version, newest)
    for key in document:
        require("key", key, ("format", entry))
    if type(version) is not int or version < 1:
        raise UsageError(f"its first line must be: format = {newest}")
    entries = document.get(entry, [])
    if not (isinstance(entries, list) and all(isinstance(table, dict) for table in entries)):
        raise UsageError(f"start each entry with [[{entry}]], in double brackets")
    return entries


def require_readable(version: object, newest: int) -> None:
    if type(version) is int and version > newest:
        raise UsageError(f"it has format {version}, newer than {newest}. Upgrade opcheck")


def text_of(path: Path, holds: str) -> str:
    return _read(path, holds, MAX_BYTES, _text)


def rewrite(path: Path, holds: str, change: Callable[[str], str]) -> None:
    """The file keeps its encoding and line ends."""
    with replacing(path, holds) as file:
        data = path.read_bytes() if path.exists() else b""
        line_end = re.search("\r\n?|\n", data.decode(encoding_of(data)))
        text = change(_text(data)).replace("\n", line_end[0] if line_end else "\n")
        file.write(text.encode(encoding_of(data)))


@contextmanager
def replacing(path: Path, holds: str) -> Iterator[BinaryIO]:
    """Writes all at once or not at all. The file keeps its mode and the links to it."""
    target = path.resolve()
    if os.path.exists(target) and not target.is_file():  # such as /dev/null
        raise UsageError(f"cannot write {holds} to {path}: it is no regular file. Choose another")
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise UsageError(f"cannot write {holds} to {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def encoding_of(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"


def _text(data: bytes) -> str:
    return re.sub("\r\n?", "\n", data.decode(encoding_of(data)))


def _read(path: Path, holds: str, most_bytes: int, parse: Callable[[bytes], Any]) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
        if len(data) > most_bytes:
            raise UsageError(f"it is over the limit of {most_bytes:,} bytes. Make it shorter")
        return parse(data)
    except OSError as error:
        raise UsageError(f"cannot read {holds} from {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: byte {error.start} is not UTF-8. Save it as UTF-8") from None
    except RecursionError:
        raise UsageError(f"{path}: nested too deeply. Take out the needless brackets") from None
    except json.JSONDecodeError as error:
        raise UsageError(f"{path} is damaged or is no JSON: {error}") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise UsageError(f"the key {key[:80]!r} comes twice. Rename or remove one")
        found[key] = value
    return found
