"""The methods that cache."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from feedline.core import checks
from feedline.core.buffers import DEFAULT_BUFFER, BufferSize, buffer_spec
from feedline.core.skips import DEFAULT_MAX_SKIPS, OnError, skip_policy
from feedline.core.stage import walk
from feedline.io.cache.cached_function import CachedFunction
from feedline.io.cache.memory import InMemoryCache
from feedline.io.cache.store import Store, local_folder
from feedline.pipe.base import PipeBase, T_co
from feedline.run.cache_blocks.block import BlockStart, finish_block, open_block
from feedline.run.cache_blocks.maker import Checks
from feedline.stages.maps import Map
from feedline.stages.skipping import with_policy

if TYPE_CHECKING:
    from feedline.pipe import Pipe

U = TypeVar("U")
Path = str | os.PathLike[str]


class Caching(PipeBase[T_co]):
    def cached_map(
        self,
        fn: Callable[[T_co], U],
        directory: Path,
        *,
        key_fn: Callable[[T_co], Any] | None = None,
        version: str | int | None = None,
        max_bytes: int | None = None,
        allow_pickle: bool = False,
        on_error: OnError = "raise",
        max_skips: int | None = DEFAULT_MAX_SKIPS,
    ) -> Pipe[U]:
        """Yield `fn(item)`, and keep it in `directory` for later passes, runs and processes.

        The function is not part of the key, so give each one a folder, and change `version` when you change it.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     list(fl.items(["a b", "c"]).cached_map(str.split, folder))
        [['a', 'b'], ['c']]

        Args:
            key_fn: Returns what identifies an item. By default the whole item is hashed.
            max_bytes: The limit on all entries in the folder. The least recently used go first.
            allow_pickle: Store and load any object, and not only arrays, bytes and plain containers. Loading a pickle
                runs code, so everyone who can write to the folder must be trusted.
        """
        if not isinstance(version, str | int | float | None):
            raise TypeError(f"version must be a string or a number, not {version!r}.")
        limit = None if max_bytes is None else checks.positive("max_bytes", max_bytes)
        store = Store(local_folder("directory", directory), limit)
        cached = CachedFunction(checks.function("fn", fn), store, _optional("key_fn", key_fn), version, allow_pickle)
        for stage in walk(self._stage):
            if isinstance(stage, Map) and isinstance(stage.fn, CachedFunction) and cached.clashes_with(stage.fn):
                raise ValueError(
                    f"{stage.label} at {stage.made_at} uses {store.directory} too, so each function could get the "
                    "other's results.\nGive each one a folder or a version of its own."
                )
        return self._of(with_policy(Map(self._stage, cached, "cached_map"), skip_policy(on_error, max_skips)))

    def on_disk_cache(
        self,
        filepath_fn: Callable[[T_co], Path] | None = None,
        hash_dict: Mapping[str, str] | Mapping[os.PathLike[str], str] | None = None,
        hash_type: str = "sha256",
        extra_check_fn: Callable[[str], object] | None = None,
    ) -> Pipe[T_co]:
        """Open a block of stages whose results are kept as files. They do not run for an item that is cached.

        The stages up to `end_caching` turn each item into any number of `(name, data)` pairs.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     block = fl.items([2, 3]).on_disk_cache(lambda n: f"{folder}/{n}.txt")
        ...     paths = block.map(lambda n: (n, str(n * n))).end_caching(same_filepath_fn=True)
        ...     list(fl.read_lines(paths))
        ['4', '9']

        Args:
            filepath_fn: Returns the path by which an item is known. By default the item is that path.
            hash_dict: Each output path's expected hash. A new file that differs is an error, and a cached one is made
                again.
            hash_type: An algorithm of `hashlib`.
            extra_check_fn: Takes a cached file's path. If it returns something false, the item is made again.
        """
        algorithms = sorted(name for name in hashlib.algorithms_available if not name.startswith("shake"))
        checks.one_of("hash_type", hash_type, algorithms)
        hashes = None
        if hash_dict is not None:
            if not isinstance(hash_dict, Mapping) or not all(isinstance(each, str) for each in hash_dict.values()):
                raise TypeError("hash_dict must map each path to its hash, as a string of hex digits.")
            hashes = {os.path.abspath(path): expected.lower() for path, expected in hash_dict.items()}
        extra = _optional("extra_check_fn", extra_check_fn)
        wanted = None if hashes is None and extra is None else Checks(hashes, hash_type, extra)
        return self._of(BlockStart(self._stage, _optional("filepath_fn", filepath_fn), wanted))

    def end_caching(
        self,
        mode: Literal["wb", "w", "wt"] = "wb",
        filepath_fn: Callable[[Any], Path] | None = None,
        *,
        same_filepath_fn: bool = False,
        skip_read: bool = False,
        timeout: float = 300,
        on_error: OnError = "raise",
        max_skips: int | None = DEFAULT_MAX_SKIPS,
    ) -> Pipe[str]:
        """Close the block that `on_disk_cache` opened: write its `(name, data)` pairs, and yield the paths in order.

        `data` is bytes, text, a file object or an iterable of chunks. An item that is no pair is both name and data.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     block = fl.items(["ab"]).on_disk_cache(lambda word: f"{folder}/{word}").flatmap(list)
        ...     [path.removeprefix(folder) for path in block.end_caching(same_filepath_fn=True)]
        ['/a', '/b']

        Args:
            mode: Makes no difference: bytes are written as they are, and text as UTF-8.
            filepath_fn: LaneRoundRobin a name into a path. By default the name is the path.
            same_filepath_fn: Use the `filepath_fn` of `on_disk_cache`.
            skip_read: Iterate over `data`, and never call its `read`.
            timeout: Seconds to wait for another process that is making the same item and writing nothing.
            on_error: As for `map`. A source item that fails is left out, and nothing of it is cached.
        """
        checks.one_of("mode", mode, ("wb", "w", "wt"))
        if same_filepath_fn and filepath_fn is not None:
            raise ValueError("Pass end_caching either filepath_fn or same_filepath_fn=True, not both.")
        start, inside = open_block(self._stage)
        path_fn = start.key_fn if same_filepath_fn else _optional("filepath_fn", filepath_fn)
        timeout, policy = checks.seconds("timeout", timeout), skip_policy(on_error, max_skips)
        return self._of(finish_block(start, inside, path_fn, skip_read, timeout, policy))

    def in_memory_cache(self, buffer_size: BufferSize = DEFAULT_BUFFER) -> Pipe[T_co]:
        """Serve a loader's later epochs from memory, once one pass has run from start to end.

        The input always runs as in epoch 0, so shuffle and augment after the cache. Every epoch gets the same objects.
        More items than `buffer_size` is a `BufferError`.

        >>> with fl.Loader(fl.items("ab").map(print).in_memory_cache()) as loader:
        ...     epochs = list(loader), list(loader)
        a
        b
        """
        return self._of(InMemoryCache(self._stage, buffer_spec(buffer_size)))


def _optional(name: str, fn: U | None) -> U | None:
    return None if fn is None else checks.function(name, fn)
