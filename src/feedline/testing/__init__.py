"""Checks for your own pipelines, sources and stages."""

from feedline.testing.check import check_pipe

__all__ = ["check_pipe"]
