"""The main loop of a worker process."""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from feedline.workers import confinement
from feedline.workers.channel import Channel, Kind, Message, Page, take_permit
from feedline.workers.failures import Caught
from feedline.workers.global_seeds import DrawDetector, seed_globals
from feedline.workers.pickling import Parcel, loads_definition
from feedline.workers.pool import Lost, prepare
from feedline.workers.shipping import unpack_job

# Looking for draws costs as much as a small task, so after the first few tasks it is done only now and then.
_WATCHED_TASKS = 16


def main(parent: int, connection: int, permits: int, page: int, inherited: dict[int, Any] | None = None) -> NoReturn:
    """Serve until the caller hangs up. `inherited` holds a forked worker's functions, by job number."""
    status = 1
    try:
        confinement.end_with(parent)
        confinement.ignore_trainer_signals()
        if inherited is not None:
            confinement.limit_loaded_libraries()
        seed_globals(int.from_bytes(os.urandom(8)))
        with contextlib.suppress(EOFError):
            _Server(connection, permits, page, inherited).serve()
        if inherited is None:  # a forked worker's exit handlers are the trainer's
            atexit._run_exitfuncs()
        status = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        flush_output()
        os._exit(status)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


class _Loaded:
    """A job in this worker. A failure to set it up is kept for the first task, and the next task tries again."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load: Callable[[], Any] | None = load
        self._fn: Any = None
        self._prepared = False
        self._failure: BaseException | None = None
        self.tasks = 0
        try:
            self.function()
        except BaseException as error:
            self._failure = error

    def function(self) -> Any:
        if (failure := self._failure) is not None:
            self._failure = None
            raise failure
        if self._load is not None:
            self._fn = self._load()
            self._load = None
        if not self._prepared:
            prepare(self._fn)
            self._prepared = True
        return self._fn


class _Server:
    def __init__(self, connection: int, permits: int, page: int, inherited: dict[int, Any] | None) -> None:
        self._page = Page(page)
        os.close(page)
        for fd in (connection, permits):
            os.set_inheritable(fd, False)
        self._channel = Channel(socket.socket(fileno=connection), self._page.result_slots, self._page.payload_slots)
        self._channel.on_shortage = lambda detail: self._notify("memory", detail)
        self._channel.socket.setblocking(True)
        self._permits = permits
        self._permit = 0
        self._inherited = inherited
        self._jobs: dict[int, _Loaded] = {}
        self._setup_failure: BaseException | None = None
        self._noticed: set[str] = set()

    def serve(self) -> None:
        handlers = {Kind.SETUP: self._set_up, Kind.JOB: self._load, Kind.CLASS: self._define, Kind.TASK: self._run}
        while True:
            message = self._channel.receive()
            assert message is not None
            handlers[Kind(message.kind)](message)
            del message  # frees its slot before the wait

    def _function(self, message: Message) -> Any:
        return unpack_job(message.data) if self._inherited is None else self._inherited[message.serial]

    def _set_up(self, message: Message) -> None:
        sys.argv, worker_id, size = message.value()
        self._identity = worker_id, size
        self._channel.send(Kind.READY, 0)

    def _load(self, message: Message) -> None:
        if message.number:  # the initializer
            try:
                self._function(message)(*self._identity)
            except BaseException as error:
                self._setup_failure = error
        elif self._setup_failure is None:
            self._jobs[message.serial] = _Loaded(lambda: self._function(message))
        flush_output()
        self._channel.send(Kind.READY, message.serial)

    def _define(self, message: Message) -> None:
        try:
            loads_definition(message.data)
        except Exception:  # the payload that needs the class reports that it is missing
            sys.excepthook(*sys.exc_info())

    def _run(self, message: Message) -> None:
        if self._permit < message.serial:
            self._permit = take_permit(self._permits)
        if self._permit != message.serial:
            return
        self._page.status[Page.TASK] = message.serial
        seconds = 0.0
        try:
            result, seconds = self._call(message)
            try:
                kind, parcel = Kind.RESULT, Parcel(result, reply=True)
            except Exception as error:
                raise Lost.in_transit("gave a result that cannot be pickled", error) from None
        except BaseException as error:
            kind, parcel = Kind.ERROR, Parcel(Caught(error), reply=True)
        flush_output()
        self._channel.send(kind, message.serial, parcel, seconds)
        self._page.status[Page.TASK] = 0

    def _call(self, message: Message) -> tuple[Any, float]:
        if self._setup_failure is not None:
            raise self._setup_failure
        job = self._jobs[int(message.number)]
        fn = job.function()
        try:
            payload = message.value()
        except Exception as error:
            raise Lost.in_transit("cannot be unpickled in a worker", error) from None
        job.tasks += 1
        watched = job.tasks <= _WATCHED_TASKS or job.tasks % _WATCHED_TASKS == 0
        watched = watched and "draws" not in self._noticed and not getattr(fn, "seeds_globals", False)
        detector = DrawDetector() if watched else None
        beacon, status = self._page.beacon, self._page.status
        status[Page.TIMED] = 1
        began = time.perf_counter()
        try:
            result = fn(payload, beacon)
        finally:
            seconds = time.perf_counter() - began
            status[Page.TIMED] = 0
            beacon[0] = beacon[1] = beacon[2] = -1
        if detector is not None and (drawn := detector.drawn()):
            self._notify("draws", " and ".join(drawn))
        return result, seconds

    def _notify(self, topic: str, detail: str) -> None:
        if topic not in self._noticed:
            self._noticed.add(topic)
            self._channel.send(Kind.NOTICE, self._permit, Parcel((topic, detail), reply=True))
