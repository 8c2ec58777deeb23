"""Reads the TOML and JSON files that users edit, however their editors saved them."""

import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opcheck.errors import UsageError

MAX_BYTES = 2**20


def read_toml(path: Path, holds: str, only_with: str = "") -> dict[str, Any]:
    """A file that lacks the word `only_with` is someone else's, and counts as empty."""

    def parse(data: bytes) -> dict[str, Any]:
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        if only_with not in data.decode(encoding, errors="replace"):
            return {}
        return tomllib.loads(re.sub("\r\n?", "\n", data.decode(encoding)))

    return _read(path, holds, MAX_BYTES, parse)


def read_json(path: Path, holds: str, most_bytes: int) -> Any:
    return _read(path, holds, most_bytes, lambda data: json.loads(data, object_pairs_hook=_unique))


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
