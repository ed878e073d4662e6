"""Caches on disk and in memory, and the crash-safe files that they are made of."""
