"""The Hugging Face Hub: listed through its file system, and read as the HTTP URLs that it resolves to."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from feedline.io.remote.endpoint import Cancellation, Info, Response
from feedline.io.remote.filesystems import FileSystem
from feedline.io.remote.web import Web


class Hub(FileSystem):
    may_decode = False
    _web: Web | None = None

    def stat(self, cancellation: Cancellation) -> Info:
        info = self._call(lambda system, path: system.info(path), cancellation)
        # The Hub's API and its downloads give one file different tags, and only like can be compared with like.
        return Info(is_folder=True) if info["type"] == "directory" else self._file(cancellation).stat(cancellation)

    def sizes(self, names: Collection[str], cancellation: Cancellation) -> dict[str, int]:
        children = self.children(cancellation)
        return {name: info.size for name, _, info in children if not info.is_folder and info.size is not None}

    @contextmanager
    def get(self, offset: int, stop: int | None, cancellation: Cancellation) -> Iterator[Response]:
        with self._file(cancellation).get(offset, stop, cancellation) as reply:
            yield reply

    def _file(self, cancellation: Cancellation) -> Web:
        if self._web is None:
            self._web = self._call(self._locate, cancellation)
        return self._web

    def _locate(self, system: Any, path: str) -> Web:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined, unused-ignore]

        return Web(system.url(path), {"headers": build_hf_headers(token=system.token)}, self._timeout)
