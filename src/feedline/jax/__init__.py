"""feedline with JAX: a loader of global arrays, which Orbax saves and restores."""

from feedline.core.extras import require as _require

_require("jax", "jax", "feedline.jax")

from feedline.jax.loader import Loader  # noqa: E402

__all__ = ["Loader"]
