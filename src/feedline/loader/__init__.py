"""The loader: a pipe, epoch after epoch."""

from feedline.loader.loader import Loader, compiled_of, driver_of, plan_of, rebuilt

__all__ = ["Loader", "compiled_of", "driver_of", "plan_of", "rebuilt"]
