"""`decode`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from feedline.core import checks
from feedline.core.skips import DEFAULT_MAX_SKIPS, OnError, skip_policy
from feedline.io.fields import FieldDecoder
from feedline.io.images import MODES, Crop, Mode
from feedline.io.media.geometry import Size, check_crop, check_size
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
        crop: Crop | None = None,
        mode: Mode = "rgb",
        exif: bool = False,
        fields: Mapping[str, Mapping[str, Any]] | None = None,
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
            size: Resize images to `(height, width)`, as `decode_image` does. So do `crop`, `mode` and `exif`.
            fields: Other values of those four for an extension or a field's name, such as
                `{"mask.png": {"mode": "raw"}}`. A field that is named here is an image, whatever its extension.
            decoders: Your own function for an extension or a field's name, or `None` to keep its bytes. For a
                Hugging Face column of `{"bytes", "path"}`, it is called with the bytes.
            allow_pickle: Also load pickles, `pt` files and arrays of objects. They can run code, so trust the data.
        """
        own = {
            _key(extension): fn if fn is None else checks.function(f"decoders[{extension!r}]", fn)
            for extension, fn in (decoders or {}).items()
        }
        image = _image_settings({"size": size, "crop": crop, "mode": mode, "exif": exif})
        settings = {}
        for name, changes in (fields or {}).items():
            if not isinstance(changes, Mapping) or not changes.keys() <= image.keys():
                raise ValueError(f"fields[{name!r}] must be a dict of size, crop, mode and exif, not {changes!r}.")
            if _key(name) in own:
                raise ValueError(f"{name!r} is in both fields and decoders.\nLeave it out of one.")
            settings[_key(name)] = _image_settings({**image, **changes})
        stage = Map(self._stage, FieldDecoder(image, allow_pickle, own, settings), title="decode")
        return self._of(with_policy(stage, skip_policy(on_error, max_skips)))


def _key(name: str) -> str:
    return name.lower().lstrip(".")


def _image_settings(settings: dict[str, Any]) -> dict[str, Any]:
    checks.one_of("mode", settings["mode"], MODES)
    checks.one_of("exif", settings["exif"], (False, True))
    if settings["crop"] is not None and not callable(settings["crop"]):
        check_crop(settings["crop"])
    return settings if settings["size"] is None else settings | {"size": check_size(settings["size"])}
