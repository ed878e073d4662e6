"""Pools that run functions on threads, on an event loop or in processes. They know nothing of stages or positions."""
