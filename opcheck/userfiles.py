"""Reads the TOML files that users write, however their editors saved them."""

import re
import tomllib
from pathlib import Path
from typing import Any

from opcheck.errors import UsageError

MAX_BYTES = 2**20


def read_toml(path: Path, holds: str, only_with: str = "") -> dict[str, Any]:
    """A file that lacks the word `only_with` is someone else's, and counts as empty."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        if len(data) > MAX_BYTES:
            raise UsageError(f"it is over the limit of {MAX_BYTES:,} bytes. Make it shorter")
        if only_with not in data.decode(encoding, errors="replace"):
            return {}
        return tomllib.loads(re.sub("\r\n?", "\n", data.decode(encoding)))
    except OSError as error:
        raise UsageError(f"cannot read {holds} from {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: byte {error.start} is not UTF-8. Save it as UTF-8") from None
    except RecursionError:
        raise UsageError(f"{path}: nested too deeply. A value is at most a list of texts") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None
