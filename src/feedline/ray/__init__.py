"""Run a loader's lanes and maps on Ray actors: `Loader(pipe, workers=RayWorkers(8))`."""

from feedline.ray.workers import RayWorkers

__all__ = ["RayWorkers"]
