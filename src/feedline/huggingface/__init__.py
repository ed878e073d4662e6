"""feedline inside Hugging Face's `Trainer`, TRL's trainers and Accelerate."""

from feedline.core.extras import require as _require

_require("accelerate", "accelerate", "feedline.huggingface")

from feedline.huggingface.accelerator import register  # noqa: E402
from feedline.huggingface.trainer import attach  # noqa: E402

__all__ = ["attach", "register"]
