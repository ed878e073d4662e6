"""The loader: a pipe, epoch after epoch."""

from feedline.loader.loader import Loader

__all__ = ["Loader"]
