"""What connects the caller with one worker process: a socket for messages, and one shared page."""

from __future__ import annotations

import array
import enum
import mmap
import os
import socket
import struct
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

from feedline.workers import memory
from feedline.workers.forwarding import OpenSegments, Span, read_span
from feedline.workers.pickling import Parcel, unpack
from feedline.workers.stacks import LARGE_ARRAY

_HEADER = struct.Struct("qqqqqd")
_PERMIT = struct.Struct("q")
_SPAN = struct.Struct("qq")
_INLINE = -1


class Kind(enum.IntEnum):
    # To the worker
    SETUP = 0
    JOB = 1
    CLASS = 2
    TASK = 3
    # From the worker
    READY = 4
    RESULT = 5
    ERROR = 6
    NOTICE = 7
    BLOCK = 8
    # To the worker, before a task: a descriptor, and where some of the task's arrays lie in that segment
    SPANS = 9


class Message(NamedTuple):
    kind: int
    serial: int
    number: float
    data: memoryview
    shared: bool
    blocks: tuple[memoryview, ...] = ()

    def value(self) -> Any:
        # Without the copy, one array that the user keeps would hold on to its whole chunk, without a bound.
        return unpack(self.data, copy=not self.shared, blocks=self.blocks)


class Page:
    """What a worker shows of itself. The caller can read it while the worker is stuck, or after it has died."""

    SIZE = mmap.PAGESIZE

    def __init__(self, fd: int) -> None:
        page = memoryview(memory.attach(fd, self.SIZE))
        self.beacon = page[:24].cast("q")
        #: The serial number of the task in hand, and whether the job's function is running.
        self.task = page[24:32].cast("q")
        self.timed = page[32:40].cast("q")
        self.payload_slots = page[64 : 64 + memory.SLOTS]
        self.result_slots = page[64 + memory.SLOTS : 64 + 2 * memory.SLOTS]


def grant_permit(fd: int, serial: int) -> None:
    """Allow a task to start. Whoever reads the permit from the pipe owns the task: the worker, or the caller again."""
    os.write(fd, _PERMIT.pack(serial))


def take_permit(fd: int) -> int:
    """The serial number of the oldest task that has not started, or 0."""
    try:
        data = os.read(fd, _PERMIT.size)
    except BlockingIOError:
        return 0
    return int(_PERMIT.unpack(data)[0]) if data else 0


class Channel:
    """One end of the socket. Large parcels go through shared memory where they can.

    The worker's socket blocks. The caller's does not, so there `flush` and `receive` do what they can and return.
    """

    def __init__(
        self, connection: socket.socket, sending: memoryview, receiving: memoryview, segments: OpenSegments
    ) -> None:
        self.socket = connection
        self._segments = segments
        #: Told how much shared memory could not be had, before the parcel goes through the socket instead.
        self.on_shortage: Callable[[str], None] = lambda detail: None
        self.unsent: deque[tuple[memoryview, int | None]] = deque()
        self._outbox = memory.Outbox(sending)
        self._inbox = memory.Inbox(receiving)
        self._header = b""
        self._body: memoryview | None = None
        self._filled = 0
        self._fds = array.array("i")

    def send(self, kind: Kind, serial: int, content: Parcel | bytes = b"", number: float = 0.0) -> None:
        if isinstance(content, Parcel) and (taken := self._take_slot(content.nbytes)) is not None:
            content.lay_out(memoryview(taken[1]))
            self._send_slot(kind, serial, taken, content.nbytes, number)
        else:
            body = content.tobytes() if isinstance(content, Parcel) else content
            header = _HEADER.pack(kind, serial, _INLINE, 0, len(body), number)
            pieces = [header + body] if len(body) < LARGE_ARRAY else [header, body]
            self.unsent.extend((memoryview(piece), None) for piece in pieces)
        self.flush()

    def forward(self, parcel: Parcel) -> Parcel:
        """Say where those of a parcel's arrays are that lie in shared memory, and return the rest, to be sent next."""
        in_blocks: list[int | None] = [None] * len(parcel.arrays)
        numbers = count()
        for fd, spans in self._segments.to_forward(parcel.arrays).items():
            body = b"".join(_SPAN.pack(span.offset, span.nbytes) for span in spans.values())
            self.unsent.append((memoryview(_HEADER.pack(Kind.SPANS, 0, _INLINE, 0, len(body), 0) + body), os.dup(fd)))
            for index in spans:
                in_blocks[index] = next(numbers)
        return parcel.without(in_blocks)

    def read_spans(self, message: Message) -> list[memoryview]:
        """Copies of the arrays that `forward` has told of, in the message that was received last."""
        fd = self._take_fd()
        try:
            return [read_span(Span(fd, *place)) for place in _SPAN.iter_unpack(message.data)]
        finally:
            os.close(fd)

    def reserve(self, nbytes: int) -> memoryview | None:
        """Shared memory to fill, which the other side gets with the next result or error."""
        if (taken := self._take_slot(nbytes)) is None:
            return None
        self._send_slot(Kind.BLOCK, 0, taken, nbytes, 0.0)
        self.flush()
        return memoryview(taken[1])[:nbytes]

    def _send_slot(self, kind: Kind, serial: int, taken: memory.Taken, nbytes: int, number: float) -> None:
        slot, segment, fd = taken
        header = _HEADER.pack(kind, serial, slot, 0 if fd is None else len(segment), nbytes, number)
        self.unsent.append((memoryview(header), fd))

    def _take_slot(self, nbytes: int) -> memory.Taken | None:
        try:
            return self._outbox.take(nbytes) if nbytes >= LARGE_ARRAY else None
        except OSError as error:
            self.on_shortage(f"{nbytes:,} bytes of shared memory ({error.strerror})")
            return None

    def flush(self) -> None:
        while self.unsent:
            data, fd = self.unsent[0]
            rights = [] if fd is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))]
            try:
                sent = self.socket.sendmsg([data], rights, getattr(socket, "MSG_NOSIGNAL", 0))
            except BlockingIOError:
                return
            except ConnectionError:  # `receive` reports the end, after what the other side had still sent
                self._discard_unsent()
                return
            if fd is not None:
                os.close(fd)
            if sent == len(data):
                self.unsent.popleft()
            else:
                self.unsent[0] = data[sent:], None

    def receive(self) -> Message | None:
        """The next message, or `None` if it has not all arrived. Raises `EOFError` when the other side is gone."""
        try:
            while len(self._header) < _HEADER.size:
                self._read_header()
            kind, serial, slot, new_size, nbytes, number = _HEADER.unpack(self._header)
            data = self._read_body(nbytes) if slot == _INLINE else self._lease(slot, new_size)[:nbytes]
        except BlockingIOError:
            return None
        except ConnectionError:
            raise EOFError from None
        self._header, self._body, self._filled = b"", None, 0
        return Message(kind, serial, number, data, slot != _INLINE)

    def _read_header(self) -> None:
        data, rights, _, _ = self.socket.recvmsg(_HEADER.size - len(self._header), socket.CMSG_SPACE(4))
        for _, _, fds in rights:
            self._fds.frombytes(fds)
        if not data:
            raise EOFError
        self._header += data

    def _read_body(self, nbytes: int) -> memoryview:
        if self._body is None:
            self._body = memoryview(bytearray(nbytes))
        while self._filled < nbytes:
            if not (received := self.socket.recv_into(self._body[self._filled :])):
                raise EOFError
            self._filled += received
        return self._body

    def _lease(self, slot: int, new_size: int) -> memoryview:
        if new_size:
            fd = self._take_fd()
            try:
                self._segments.offer(self._inbox, slot, fd, self._inbox.add(slot, fd, new_size))
            finally:
                os.close(fd)
        return self._inbox.lease(slot)

    def _take_fd(self) -> int:
        if not self._fds:
            raise OSError("Too many open files to receive shared memory. Raise the limit (ulimit -n).")
        return self._fds.pop()

    def _discard_unsent(self) -> None:
        while self.unsent:
            if (fd := self.unsent.pop()[1]) is not None:
                os.close(fd)

    def close(self) -> None:
        self._discard_unsent()
        while self._fds:
            os.close(self._fds.pop())
        self.socket.close()
        self._segments.forget(self._inbox)
        del self._outbox, self._inbox
