"""The main loop of a worker process."""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import sys
from typing import Any, NoReturn

from feedline.workers import confinement
from feedline.workers.blocks import blocks
from feedline.workers.channel import Channel, Kind, Message, Page, take_permit
from feedline.workers.forwarding import OpenSegments
from feedline.workers.pickling import Parcel
from feedline.workers.serving import Server, flush_output
from feedline.workers.shipping import unpack_job


def main(parent: int, connection: int, permits: int, page: int, inherited: dict[int, Any] | None = None) -> NoReturn:
    """Serve until the caller hangs up. `inherited` holds a forked worker's functions, by job number."""
    status = 1
    try:
        confinement.end_with(parent)
        confinement.ignore_trainer_signals()
        confinement.keep_freed_memory()
        if inherited is not None:
            confinement.limit_loaded_libraries()
        with contextlib.suppress(EOFError):
            _Child(connection, permits, page, inherited).serve()
        if inherited is None:  # a forked worker's exit handlers are the trainer's
            atexit._run_exitfuncs()
        status = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        flush_output()
        os._exit(status)


class _Child:
    def __init__(self, connection: int, permits: int, page: int, inherited: dict[int, Any] | None) -> None:
        self._page = Page(page)
        os.close(page)
        for fd in (connection, permits):
            os.set_inheritable(fd, False)
        self._channel = Channel(
            socket.socket(fileno=connection), self._page.result_slots, self._page.payload_slots, OpenSegments()
        )
        self._channel.on_shortage = lambda detail: self._notify("memory", detail)
        self._channel.socket.setblocking(True)
        self._server = Server(self._page.timed, self._notify)
        blocks.reserve, blocks.arrays = self._channel.reserve, []
        self._permits = permits
        self._permit = 0
        self._inherited = inherited
        self._forwarded: list[memoryview] = []
        """The arrays of the next task that have come from other results."""

    def serve(self) -> None:
        handlers = {
            Kind.SETUP: self._set_up,
            Kind.JOB: self._load,
            Kind.CLASS: self._define,
            Kind.SPANS: self._fetch,
            Kind.TASK: self._run,
        }
        while True:
            message = self._channel.receive()
            assert message is not None
            handlers[Kind(message.kind)](message)
            del message  # frees its slot before the wait

    def _set_up(self, message: Message) -> None:
        sys.argv, *self._identity = message.value()
        self._channel.send(Kind.READY, 0)

    def _load(self, message: Message) -> None:
        def load() -> Any:
            return unpack_job(message.data) if self._inherited is None else self._inherited[message.serial]

        if message.number:  # it is the initializer
            self._server.initialize(lambda: load()(*self._identity))
        else:
            self._server.load(message.serial, load)
        flush_output()
        self._channel.send(Kind.READY, message.serial)

    def _define(self, message: Message) -> None:
        self._server.define(message.data)

    def _fetch(self, message: Message) -> None:
        self._forwarded += self._channel.read_spans(message)

    def _run(self, message: Message) -> None:
        message, self._forwarded = message._replace(blocks=tuple(self._forwarded)), []
        if self._permit < message.serial:
            self._permit = take_permit(self._permits)
        if self._permit == message.serial:
            self._page.task[0] = message.serial
            succeeded, parcel, seconds = self._server.run(int(message.number), message.value, self._page.beacon)
            self._channel.send(Kind.RESULT if succeeded else Kind.ERROR, message.serial, parcel, seconds)
            self._page.task[0] = 0
            blocks.arrays.clear()

    def _notify(self, topic: str, detail: Any) -> None:
        self._channel.send(Kind.NOTICE, self._permit, Parcel((topic, detail), reply=True))
