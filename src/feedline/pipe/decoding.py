"""`decode`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from feedline.core import checks
from feedline.core.skips import DEFAULT_MAX_SKIPS, OnError, skip_policy
from feedline.io.fields import FieldDecoder
from feedline.io.images import Size, check_size
from feedline.pipe.base import PipeBase, T_co
from feedline.stages.maps import Map
from feedline.stages.skipping import with_policy

if TYPE_CHECKING:
    from feedline.pipe import Pipe


class Decoding(PipeBase[T_co]):
    def decode(
        self,
        *,
        size: int | Size | None = None,
        decoders: Mapping[str, Callable[[bytes], Any] | None] | None = None,
        allow_pickle: bool = False,
        on_error: OnError = "raise",
        max_skips: int | None = DEFAULT_MAX_SKIPS,
    ) -> Pipe[Any]:
        """Decode the fields of each sample, or the bytes of each `(path, bytes)`, by extension. It runs as a map does.

        Images become RGB arrays, `txt` a string, `cls` an integer, `json` its value, `npy` an array and `npz` a dict of
        arrays. Fields with another extension stay bytes.

        >>> list(fl.items([{"cls": b"7", "meta.json": b"[1]", "bin": b"?"}]).decode())
        [{'cls': 7, 'meta.json': [1], 'bin': b'?'}]

        Args:
            size: Resize images to `(height, width)`, as `decode_image` does.
            decoders: Your own function for an extension or a field's name, or `None` to keep its bytes.
            allow_pickle: Also load pickles, `pt` files and arrays of objects. They can run code, so trust the data.
        """
        own = {
            extension.lower().lstrip("."): fn if fn is None else checks.function(f"decoders[{extension!r}]", fn)
            for extension, fn in (decoders or {}).items()
        }
        stage = Map(self._stage, FieldDecoder(check_size(size), allow_pickle, own), title="decode")
        return self._of(with_policy(stage, skip_policy(on_error, max_skips)))
