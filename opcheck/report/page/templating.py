"""Loads the page's templates, with the filters that they use, and its scripts and styles."""

import hashlib
import re
from base64 import b64encode
from importlib.resources import files
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from opcheck.core.result import ERROR_CAP
from opcheck.core.result_text import format_label_counts
from opcheck.core.wording import abbreviate, format_count
from opcheck.report.summary import SIGNS

_PACKAGE = "opcheck.report.page"


def load_template() -> Template:
    templates = Environment(
        loader=PackageLoader(_PACKAGE),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}  # keys keep their order
    templates.globals |= {"signs": SIGNS, "query": _build_query}
    templates.filters |= {
        "number": "{:,}".format,
        "count": format_count,
        "label_counts": format_label_counts,
        "css": lambda label: label.replace(" ", "-"),
        "short": shorten_dtype,
        "share": _format_share,
        "time": _format_time,
        "abbreviate": abbreviate,
        "hash": lambda script: b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    return templates.get_template("page.html.jinja")


def read_scripts(*names: str) -> Markup:
    return Markup("\n".join(['"use strict";', *(_read(f"scripts/{name}.js") for name in names)]))


def read_style() -> Markup:
    return Markup(_read("style.css"))


def shorten_dtype(dtype: str) -> str:
    """Return such as f32, bf16 or i64."""
    return re.sub("loat|nt", "", dtype)


def _read(path: str) -> str:
    return files(_PACKAGE).joinpath(path).read_text(encoding="utf-8")


def _build_query(**filters: str | list[str] | None) -> str:
    """Encode a part of the page's address, which scripts/address.js describes."""
    return urlencode(
        {key: value for key, value in filters.items() if value}, True, errors="replace"
    )


def _format_time(text: str) -> str:
    return re.sub(r"T(\d\d:\d\d):\d\d\+00:00$", r" \1 UTC", text)


def _format_share(share: float | None) -> str:
    """Format a share of a budget as "40%", or beyond 1 as a factor. The scripts do the same."""
    if share is None or share <= 1:
        return "" if share is None else f"{share:.0%}"
    times = f"{share:g}" if share < 1000 else re.sub(r"\+0?", "", f"{share:.0e}")
    return f"{times}\N{MULTIPLICATION SIGN}" if share < ERROR_CAP else "∞"
