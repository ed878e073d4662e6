"""Whole lanes in worker processes, so that the trainer's process pays for batches and not for records.

A *host* is a worker that reads, shuffles, maps and batches one or more lanes. `placing` decides which part of a plan
goes there, `host` is what the worker runs, `messages` is what the two sides say, and `lane` is the trainer's side.
"""
