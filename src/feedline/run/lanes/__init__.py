"""Lanes: splitting a plan into disjoint parts, and dealing their items to ranks."""

from feedline.run.lanes.layout import ALONE, Layout, Uneven

__all__ = ["ALONE", "Layout", "Uneven"]
