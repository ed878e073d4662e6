"""Writing, reading back and deleting whole objects in a store that fsspec knows."""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from feedline.io.remote.client import Client
from feedline.io.remote.endpoint import Cancellation
from feedline.io.remote.errors import NetworkError
from feedline.io.remote.filesystems import FileSystem

T = TypeVar("T")

_BYTES_PER_TIMEOUT = 1 << 22
"""An upload is one call, so it gets a further timeout for each so many bytes."""


def upload(path: str, url: str, storage_options: Mapping[str, Any] | None) -> None:
    """Copy a local file to a URL. In an object store it appears whole or not at all."""

    def put(system: Any, key: str) -> None:
        # Object stores have no folders, and making one there would try to create the bucket.
        if not system.async_impl:
            system.makedirs(key.rpartition("/")[0], exist_ok=True)
        system.put_file(path, key)

    _request("write", url, storage_options, put, 1 + os.path.getsize(path) // _BYTES_PER_TIMEOUT)


def is_there(url: str, storage_options: Mapping[str, Any] | None) -> bool:
    def look(system: Any, key: str) -> Any:
        system.invalidate_cache(key)
        return system.info(key)

    return _unless_absent("find", url, storage_options, look) is not None


def read_if_there(url: str, storage_options: Mapping[str, Any] | None) -> bytes | None:
    return _unless_absent("read", url, storage_options, lambda system, key: bytes(system.cat_file(key)))


def delete_if_there(url: str, storage_options: Mapping[str, Any] | None) -> None:
    _unless_absent("delete", url, storage_options, lambda system, key: system.rm_file(key))


def _unless_absent(verb: str, url: str, options: Mapping[str, Any] | None, call: Callable[[Any, str], T]) -> T | None:
    try:
        return _request(verb, url, options, call)
    except NetworkError as error:
        if error.status != 404:
            raise
        return None


def _request(
    verb: str, url: str, options: Mapping[str, Any] | None, call: Callable[[Any, str], T], timeouts: int = 1
) -> T:
    client = Client(url, options)
    endpoint = client.endpoint
    assert isinstance(endpoint, FileSystem)
    return client.call(verb, lambda cancellation: endpoint._call(call, cancellation, timeouts), Cancellation())
