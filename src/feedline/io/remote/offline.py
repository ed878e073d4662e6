"""What lets a `cache_dir` stand in for a server that is down.

A copy is named after its object's version, and files are found by listing, so both normally need the server. Its last
answers are therefore kept as notes in the cache's folder. They hold no credentials.
"""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from feedline.io.cache.store import Store
from feedline.io.remote.client import Client
from feedline.io.remote.endpoint import Cancellation, File, Info
from feedline.io.remote.errors import Fault
from feedline.io.remote.urls import identity, redact, split_login, split_query

T = TypeVar("T")

FORMAT = 1

_ATTEMPTS = 3
# A server that lets requests time out is left alone for ten times as long as it took to find that out.
_SLOW_SECONDS, _REST_FACTOR = 2.0, 10
_LOGIN, _QUERY = "\0login\0", "\0query\0"

_down: dict[str, float] = {}
"""The servers that were down when last asked, and the time before which they are not asked again."""


def address(url: str, storage_options: Mapping[str, Any] | None) -> list[str]:
    """What tells a URL's object from all others, whatever its version."""
    options = storage_options or {}
    server = options.get("endpoint_url") or options.get("client_kwargs", {}).get("endpoint_url") or ""
    return [identity(url), identity(server)]


def key_of_copy(address: list[str], info: Info) -> str:
    return _key(*address, info.size, info.tag or info.modified, *(["decoded"] if info.decoded else []))


def _key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps([FORMAT, *parts]).encode()).hexdigest()


def unless_down(client: Client, request: Callable[[], T], cancellation: Cancellation) -> T | None:
    """Make a request for which the cache has an answer too. Return `None` if the server seems to be down."""
    server = "/".join(redact(client.url).split("/")[:3])
    began, failures = time.monotonic(), 0
    if began < _down.get(server, 0):
        return None
    while True:
        try:
            result = request()
        except Fault as caught:
            fault = caught
        else:
            _down.pop(server, None)
            return result
        failures += 1
        if fault.is_outage and (server in _down or failures >= min(_ATTEMPTS, client.retries + 1) or fault.pause):
            break
        client.recover(f"reach {redact(client.url)}", fault, failures, cancellation)
    if server not in _down:
        message = "%s is down (%s). Using what cache_dir holds, which may be out of date."
        logging.getLogger("feedline").warning(message, server, client.reason(fault))
    now = time.monotonic()
    _down[server] = now + _REST_FACTOR * (now - began) if now - began > _SLOW_SECONDS else now
    return None


def note_version(store: Store, address: list[str], info: Info, about: str | None) -> None:
    store.write_note(_key("version", address), info._asdict(), about)


def cached_version(store: Store, address: list[str]) -> Info | None:
    """The version of the object that was used last, if the cache still has its copy."""
    try:
        return Info(**store.read_note(_key("version", address)))
    except TypeError:
        return None


def note_listing(
    store: Store, patterns: Sequence[str], options: Mapping[str, Any] | None, listed: list[list[File]]
) -> None:
    note = [
        [[None if url == pattern else _swap(url, _credentials(pattern)), size] for url, size in files]
        for pattern, files in zip(patterns, listed, strict=True)
    ]
    if store.read_note(key := _key_of_listing(patterns, options)) != note:
        store.write_note(key, note)


def cached_listing(store: Store, patterns: Sequence[str], options: Mapping[str, Any] | None) -> list[list[File]] | None:
    """The last listing of these patterns. Without one, URLs that all have copies stand for themselves."""
    if (note := store.read_note(_key_of_listing(patterns, options))) is not None:
        listed = []
        for pattern, files in zip(patterns, note, strict=True):
            back = [(placeholder, secret) for secret, placeholder in _credentials(pattern)]
            listed.append([(pattern if url is None else _swap(url, back), size) for url, size in files])
        return listed
    listed = []
    for pattern in patterns:
        if (info := cached_version(store, address(pattern, options))) is None:
            return None
        listed.append([(pattern, info.size)])
    return listed


def _key_of_listing(patterns: Sequence[str], options: Mapping[str, Any] | None) -> str:
    return _key("listing", [address(pattern, options) for pattern in patterns])


def _credentials(pattern: str) -> list[tuple[str, str]]:
    """The parts of a pattern that the URLs of its files repeat and that may be secret, each with its placeholder."""
    found = []
    for number, link in enumerate(pattern.split("::") if pattern.count("://") > 1 else [pattern]):
        bare, login = split_login(link)
        query = split_query(bare)[1]
        found += [(login and f"{login}@", f"{_LOGIN}{number}\0"), (query and f"?{query}", f"{_QUERY}{number}\0")]
    return found


def _swap(url: str, pairs: list[tuple[str, str]]) -> str:
    for old, new in pairs:
        url = url.replace(old, new) if old else url
    return url
