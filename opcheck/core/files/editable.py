"""Reads and rewrites the TOML and JSON files that users edit, however their editors saved them.

In every function, `content` is what an error calls the file's content, such as "known issues".
"""

import json
import os
import re
import shutil
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from opcheck.core.errors import UsageError, require
from opcheck.core.validation import require_readable

MAX_BYTES = 2**22
# The parser's time grows with the square of a dotted key's length.
_MAX_KEY_PARTS = 32
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{_MAX_KEY_PARTS}}}")
# One that is never closed matches too, which keeps the search linear.
_COMMENT_OR_STRING = re.compile(
    r"""\#[^\n]*+
    | \"\"\" (?: [^"\\]++ | \\. | "(?!"") )*+ "{0,5}
    | ''' (?: [^']++ | '(?!'') )*+ '{0,5}
    | " (?: [^"\\\n]++ | \\. )*+ "?
    | ' [^'\n]*+ '?""",
    re.VERBOSE | re.DOTALL,
)


def read_toml(path: Path, content: str, only_with: str = "") -> dict[str, Any]:
    """Parse a TOML file. One that lacks the word `only_with` is not ours, and counts as empty."""
    with _reading(path, content) as data:
        if only_with not in _decode(data, errors="replace"):
            return {}
        return tomllib.loads(_refuse_long_keys(_decode(data)))


def read_json(path: Path, content: str, max_bytes: int) -> Any:
    """Parse a JSON file, and refuse a key that comes twice."""
    with _reading(path, content, max_bytes) as data:
        return json.loads(data, object_pairs_hook=_refuse_repeats)


def read_text(path: Path, content: str) -> str:
    with _reading(path, content) as data:
        return _decode(data)


def require_entries(document: dict[str, Any], key: str, newest: int) -> list[dict[str, Any]]:
    """Return the `[[key]]` tables of a TOML file that holds only those and its `format`."""
    version = document.get("format")
    require_readable(version, newest)
    for name in document:
        require("key", name, ("format", key))
    if type(version) is not int or version < 1:
        raise UsageError(f"its first line must be: format = {newest}")
    entries = document.get(key, [])
    if not (isinstance(entries, list) and all(isinstance(table, dict) for table in entries)):
        raise UsageError(f"start each entry with [[{key}]], in double brackets")
    return entries


def fits_limit(text: str) -> bool:
    """True if a text can be read again, whether it is saved as UTF-8 or as UTF-16."""
    return len(text.encode("utf-16")) <= MAX_BYTES


def rewrite_text(path: Path, content: str, text: str) -> None:
    """Replace a file's text, and keep its encoding and its line ends."""
    with open_atomically(path, content) as file:
        old = path.read_bytes() if path.exists() else b""
        encoding = json.detect_encoding(old)
        line_end = re.search("\r\n?|\n", old.decode(encoding))
        file.write(text.replace("\n", line_end[0] if line_end else "\n").encode(encoding))


@contextmanager
def open_atomically(path: Path, content: str) -> Iterator[BinaryIO]:
    """Open a file to be replaced all at once or not at all. Its mode and its symlinks stay."""
    target = path.resolve()
    if os.path.exists(target) and not target.is_file():  # such as /dev/null
        raise UsageError(f"cannot write {content} to {path}: it is no regular file. Choose another")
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
        raise UsageError(f"cannot write {content} to {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def _reading(path: Path, content: str, max_bytes: int = MAX_BYTES) -> Iterator[bytes]:
    """Give a file's bytes, and turn an error in reading or parsing them into a UsageError."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise UsageError(f"it is over the limit of {max_bytes:,} bytes. Make it shorter")
        yield data
    except OSError as error:
        raise UsageError(f"cannot read {content} from {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: byte {error.start} is not UTF-8. Save it as UTF-8") from None
    except RecursionError:
        raise UsageError(f"{path}: nested too deeply. Take out the needless brackets") from None
    except json.JSONDecodeError as error:
        raise UsageError(f"{path} is damaged or is no JSON: {error}") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


def _decode(data: bytes, errors: str = "strict") -> str:
    return re.sub("\r\n?", "\n", data.decode(json.detect_encoding(data), errors))


def _refuse_long_keys(text: str) -> str:
    bare = _COMMENT_OR_STRING.sub(lambda match: "s" + "\n" * match[0].count("\n"), text)
    if key := _LONG_KEY.search(bare):
        line = bare.count("\n", 0, key.start()) + 1
        raise UsageError(
            f"the key on line {line} has over {_MAX_KEY_PARTS} parts. "
            "Put it in quotes, or take out the needless dots"
        )
    return text


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise UsageError(f"the key {key[:80]!r} comes twice. Rename or remove one")
        found[key] = value
    return found
