"""Telling URLs from paths, and keeping their credentials out of sight."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_URL = re.compile(r"(?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+://")
_LINK = re.compile(r"::(?=[A-Za-z][A-Za-z0-9+.-]+://)")
_URL_IN_TEXT = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://[^\s'\"<>]+")
# Cloud secrets hold slashes, and people paste them unescaped; a port or an IPv6 address is not a password.
_PASSWORD = re.compile(r"(?<=://)(?:[^/?#:\[]*:[^/?#]*|[^/?#:@\[]*:(?!\d+(?:[/?#]|$))[^@]*)@")
_USER = re.compile(r"(?<=://)[^/?#]*@")
_SECRET_OPTION = re.compile(r"key|secret|token|pass|auth|cred|cookie|header|sas|connection_string", re.IGNORECASE)

# For each way of signing a URL: the parameters that give it away, and all that belong to it.
_SIGNING = (
    ({"x-amz-signature"}, r"x-amz-.*"),
    ({"x-goog-signature"}, r"x-goog-.*"),
    ({"signature", "expires"}, r"signature|expires|awsaccesskeyid|googleaccessid|key-pair-id|x-amz-security-token"),
    ({"signature", "policy"}, r"signature|policy|key-pair-id"),
    ({"sig", "sv"}, r"sig|s[vepritsk]|s(?:pr|ip|rt|es|dd)|sk[a-z]+"),
)


def is_url(path: object) -> bool:
    """Tell a URL from a local path.

    >>> is_url("s3://bucket/a.tar"), is_url("data/a.tar")
    (True, False)
    """
    return isinstance(path, str) and _URL.match(path) is not None


def is_web(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def redact(path: str | os.PathLike[str]) -> str:
    """Return `path` as it may be shown: a URL loses its user, password and query.

    >>> redact("https://ann:hunter2@example.org/a.tar?X-Amz-Signature=f00d")
    'https://example.org/a.tar'
    """
    text = os.fspath(path)
    if not is_url(text):
        return text
    return "::".join(split_query(split_login(link)[0])[0] for link in _LINK.split(text))


def identity(url: str) -> str:
    """Return what tells this object from others, whoever signed the URL and whenever. It is for hashing, not showing.

    >>> identity("https://example.org/get?id=7&X-Amz-Date=20240101&X-Amz-Signature=f00d")
    'https://example.org/get?id=7'
    """
    if not is_url(url):
        return url
    base, query = split_query("::".join(split_login(link)[0] for link in _LINK.split(url)))
    fields = [(field.partition("=")[0].lower(), field) for field in query.split("&") if field]
    for signs, members in _SIGNING:
        if signs <= {name for name, _ in fields}:
            fields = [(name, field) for name, field in fields if not re.fullmatch(members, name)]
    return f"{base}?{'&'.join(field for _, field in fields)}" if fields else base


def split_login(url: str) -> tuple[str, str]:
    """Return the URL without its `user:password`, and that."""
    start = url.find("://") + 3
    # Elsewhere a bare name before the @ is no secret: a container in Azure, or a repository on the Hub.
    found = _PASSWORD.match(url, start) or (_USER.match(url, start) if is_web(url) else None)
    return (url[:start] + url[found.end() :], found[0][:-1]) if found else (url, "")


def split_query(url: str) -> tuple[str, str]:
    """Return the URL without its query, and that. Outside HTTP, a `?` with no `=` after it is a wildcard."""
    if is_web(url):
        base, _, query = url.partition("#")[0].partition("?")
        return base, query
    found = re.search(r"\?[\w.-]+=", url)
    return (url[: found.start()], url[found.start() + 1 :]) if found else (url, "")


def scrub(text: str, url: str, options: Mapping[str, Any]) -> str:
    """Take out of another library's message whatever is secret in `url` and `options`, and redact its URLs."""
    text = _URL_IN_TEXT.sub(lambda found: redact(found[0]), text)
    secrets = list(_secret_options(options, False))
    for link in _LINK.split(url):
        bare, login = split_login(link)
        query = split_query(bare)[1]
        secrets += [login, *login.split(":", 1), query, *(field.partition("=")[2] for field in query.split("&"))]
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        if len(secret) >= 4:
            text = text.replace(secret, "***").replace(repr(secret)[1:-1], "***")
    return text


def _secret_options(value: Any, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secret_options(inner, secret or bool(_SECRET_OPTION.search(str(name))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secret_options(inner, secret)
    elif secret and isinstance(value, str):
        yield value
        yield from value.split()[1:]  # "Bearer abc"
