"""Users' datapipes. They are in a module so that worker processes can import them."""

import os
import threading
from queue import Queue

from feedline.datapipes.iter import IterableWrapper, IterDataPipe, Mapper


def numbers(size):
    return IterableWrapper(range(size))


def with_pid(item):
    return item, os.getpid()


class Passing(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from self.source


class Buffering(IterDataPipe):
    def __init__(self, *sources):
        self.sources, self.buffer = {"all": list(sources)}, []

    def reset(self):
        self.buffer.clear()

    def __iter__(self):
        for source in self.sources["all"]:
            for item in source:
                self.buffer.append(item)
                if len(self.buffer) == 3:
                    yield self.buffer.pop(0)
        while self.buffer:
            yield self.buffer.pop(0)


class Hiding(IterDataPipe):
    """Builds its datapipes on each pass, where no walk of the graph finds them."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        yield from numbers(self.size).shuffle().sharding_filter()


class Closing(IterDataPipe):
    """Reads its input through a closure."""

    def __init__(self, source):
        self.source, self.read = source, lambda: iter(source.map(int))

    def __iter__(self):
        return self.read()


class Threaded(Passing):
    def __iter__(self):
        queue = Queue()
        reader = threading.Thread(target=lambda: [*map(queue.put, self.source), queue.put(None)])
        reader.start()
        reader.join()
        yield from iter(queue.get, None)


class Derived(Mapper):
    def __iter__(self):
        yield from super().__iter__()


class OwnIterator(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        self.items = iter(self.source)
        return self

    def __next__(self):
        return next(self.items)

    def __getstate__(self):
        return {"source": self.source}


class SelfSharding(IterDataPipe):
    def __init__(self, size):
        self.size, self.shards, self.shard = size, 1, 0

    def apply_sharding(self, num_of_instances, instance_id):
        self.shards, self.shard = num_of_instances, instance_id

    def __iter__(self):
        return iter(range(self.shard, self.size, self.shards))


class WorkerAware(IterDataPipe):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        from torch.utils.data import get_worker_info

        worker = get_worker_info()
        yield from range(self.size) if worker is None else range(worker.id, self.size, worker.num_workers)


def sharded(size=24):
    return numbers(size).shuffle().sharding_filter()


EVERY_NUMBER_ONCE = {
    "no filter": lambda: numbers(24).filter(lambda x: True).shuffle(buffer_size=5),
    "filter": lambda: sharded().map(lambda x: x).shuffle(buffer_size=3),
    "filter in one of two inputs": lambda: sharded(10).concat(IterableWrapper(range(10, 24))),
    "fork": lambda: (lambda a, b: a.zip(b).map(max))(*sharded().fork(2)),
    "buckets": lambda: numbers(24).bucketbatch(2, batch_num=3).unbatch(),
    "datapipes from flatmap": lambda: numbers(2).flatmap(lambda n: IterableWrapper(range(n, 24, 2)).shuffle()),
    "filter inside": lambda: Passing(sharded()),
    "filter deep inside": lambda: Passing(Buffering(sharded()).map(int)),
    "filter inside and after": lambda: Passing(numbers(24).shuffle()).sharding_filter(),
    "filter in one of a user's inputs": lambda: Buffering(sharded(10), IterableWrapper(range(10, 24)).shuffle()),
    "branches inside": lambda: Buffering(*sharded().demux(2, lambda x: x % 2)),
    "hidden filter": lambda: Hiding(24),
    "closure": lambda: Closing(sharded()),
    "thread": lambda: Threaded(sharded()),
    "subclass of a built-in": lambda: Derived(Passing(sharded()), int),
    "own iterator": lambda: OwnIterator(sharded()),
    "own apply_sharding": lambda: SelfSharding(24).map(int),
    "own use of the worker's number": lambda: WorkerAware(24),
}
