"""Stages that make several pipes of one.

`a, b = pipe.fork(2)` puts a `Junction` after `pipe`, and a `Branch` on it for each of `a` and `b`. When the plan opens,
the branches find their common `ForkBuffer` (`sharing.py`), which opens `pipe` once. A branch that has nothing waiting
reads the next item, and puts it into the queue of every branch that is to get it (`queues.py`). `demux` and `unzip`
differ only in who gets an item, and what of it.

A branch's mark is the input's position before its next item. So a restore opens the input at the branch that was
furthest behind, and reads on to the one that was furthest ahead.

Workers and prefetching read branches early, and by amounts that depend on timing. `accounting.py` keeps that from
deciding when the buffer is full. `random_split` needs none of this: each of its parts reads the input for itself.
"""
