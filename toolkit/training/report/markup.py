"""HTML in which a plain `str` is always text, so that no name or setting can become markup."""

import html
from collections.abc import Iterable
from pathlib import Path

from toolkit.common.errors import printable

# A page that cannot fetch anything is sure to work offline.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
_VOID = ("img", "meta")


class Markup(str):
    """Finished HTML."""


def _escape(text: object) -> str:
    return html.escape(printable(str(text)))


def join(parts: Iterable[object]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else _escape(part) for part in parts))


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """In an attribute's name, a last underscore is dropped and the others become dashes."""
    pairs = "".join(f' {key.rstrip("_").replace("_", "-")}="{_escape(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{pairs}>" + ("" if name in _VOID else f"{join(children)}</{name}>"))


def asset(name: str) -> Markup:
    return Markup(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def document(title: str, body: Markup, style_sheet: str) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", asset(style_sheet)),
    )
    return "<!doctype html>" + tag("html", head, tag("body", body), lang="en")
