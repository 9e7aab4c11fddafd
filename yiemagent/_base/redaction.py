"""Keeping keys and passwords out of errors and logs."""

import re
from collections.abc import Iterable
from urllib.parse import quote

from .jsonable import to_json

_SEARCHED_CHARS = 20_000
_SHOWN_CHARS = 600
# The keys of well-known providers, and any bearer token.
_KEY_LIKE = r"\b(?:sk-|gsk_|xai-|AIza)[\w-]{12,}|(?<=Bearer )[\w.~+/=-]{12,}"


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    # A shorter one is a placeholder for a local server, such as "none", and also an ordinary word.
    for secret in sorted((secret for secret in secrets if len(secret) >= 6), key=len, reverse=True):
        for form in (
            secret,
            to_json(secret, ensure_ascii=True)[1:-1],
            secret.replace("/", "\\/"),
            quote(secret, safe=""),
        ):
            text = text.replace(form, "[redacted]")
    return re.sub(_KEY_LIKE, "[redacted]", text)


def readable(text: str, secrets: Iterable[str] = ()) -> str:
    """One short line. Keys go before the cut, which could otherwise leave half of one."""
    text = " ".join(redact(text[:_SEARCHED_CHARS], secrets).split())
    text = "".join(char if char.isprintable() else "\ufffd" for char in text[: _SHOWN_CHARS + 1])
    return text if len(text) <= _SHOWN_CHARS else text[:_SHOWN_CHARS] + "..."


def public_url(url: str) -> str:
    """`url` without the parts that may hold credentials: user, password and query."""
    scheme, slashes, rest = url.partition("://") if "://" in url else ("", "", url)
    # A password with a slash or a question mark in it spoils the URL, and must not show in the complaint.
    well_formed = re.match(r"([^/?#]*@)?([^/?#:@]*|\[[^/?#@]*\])(:\d+)?([/?#]|$)", rest)
    rest = rest[len(well_formed[1] or "") :] if well_formed else rest.rpartition("@")[2]
    return scheme + slashes + re.split(r"[?#]", rest)[0]
