"""Run a loader's per-item stages on Ray actors: `Loader(pipe, workers=RayWorkers(8))`."""

from feedline.ray.workers import RayWorkers

__all__ = ["RayWorkers"]
