"""The loader: a pipe, epoch after epoch."""

from feedline.loader.loader import Loader, compiled_of, driver_of, items_left, plan_of, rebuilt

__all__ = ["Loader", "compiled_of", "driver_of", "items_left", "plan_of", "rebuilt"]
