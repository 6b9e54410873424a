"""Starting a new interpreter as a worker, with a private channel to it that no other process can connect to.

On Unix the channel is a socket pair, which can also carry the descriptor of shared memory. Windows can hand a child
only its standard streams, so there the channel is the child's input and output.
"""

from __future__ import annotations

import io
import os
import queue
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import reduction
from multiprocessing.connection import Connection, Pipe
from typing import BinaryIO

_LENGTH = struct.Struct("<Q")
_GREETING = b"sentence-transformers-accelerated worker\n"  # start-up scripts may print before it
_BOOTSTRAP = f"""
import importlib, os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
module, descriptor, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
if descriptor == "stdio":
    ends = [os.dup(0), os.dup(1)]
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.write(ends[1], {_GREETING!r})
else:
    ends = [int(descriptor)]
importlib.import_module(module).main(ends)
"""


class SocketChannel:
    """Messages and file descriptors over one end of a socket pair."""

    def __init__(self, connection: Connection) -> None:
        self.send_bytes = connection.send_bytes
        self.recv_bytes = connection.recv_bytes
        self.poll = connection.poll
        self.fileno = connection.fileno
        self.close = connection.close

    def send_descriptor(self, descriptor: int) -> None:
        with self._socket() as end:
            reduction.sendfds(end, [descriptor])

    def receive_descriptor(self) -> int:
        with self._socket() as end:
            return reduction.recvfds(end, 1)[0]

    def _socket(self) -> socket.socket:
        end = socket.fromfd(self.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
        end.setblocking(True)  # under `socket.setdefaulttimeout`, the copy has made the channel itself non-blocking
        return end


class StreamChannel:
    """Messages over two pipes. A thread reads ahead, since Windows cannot wait for a pipe with a time limit."""

    def __init__(self, source: io.RawIOBase, sink: io.RawIOBase, greeting: bytes = b"") -> None:
        self.has_ended = False
        self._sink = sink
        self._messages: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._arrived = threading.Semaphore(0)
        threading.Thread(target=self._read, args=(source, greeting), daemon=True, name="encoding-channel").start()

    def _read(self, source: io.RawIOBase, greeting: bytes) -> None:
        with suppress(OSError, EOFError), io.BufferedReader(source) as stream:
            if greeting:
                _skip_past(greeting, stream)
            while True:
                self._deliver(_read_message(stream))  # no variable holds on to it, since it may be a whole model
        self.has_ended = True
        self._deliver(None)

    def _deliver(self, message: bytes | None) -> None:
        self._messages.put(message)
        self._arrived.release()

    def poll(self, seconds: float = 0.0) -> bool:
        """Wait until `recv_bytes` would not block, and return whether that time has come."""
        arrived = self._arrived.acquire(timeout=seconds)
        if arrived:
            self._arrived.release()
        return arrived

    def recv_bytes(self) -> bytes:
        self._arrived.acquire()
        message = self._messages.get()
        if message is None:
            raise EOFError
        return message

    def send_bytes(self, data: bytes | memoryview) -> None:
        self._write(_LENGTH.pack(len(data)))
        self._write(data)

    def _write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            written = self._sink.write(rest)
            rest = rest[written:]

    def close(self) -> None:
        with suppress(OSError):
            self._sink.close()


def _skip_past(greeting: bytes, stream: BinaryIO) -> None:
    for line in stream:
        if line.endswith(greeting):
            return


def _read_message(stream: BinaryIO) -> bytes:
    [size] = _LENGTH.unpack(_read_exactly(stream, _LENGTH.size))
    return _read_exactly(stream, size)


def _read_exactly(stream: BinaryIO, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError
    return data


Channel = SocketChannel | StreamChannel


def has_socket_pairs() -> bool:
    return sys.platform != "win32" and hasattr(socket, "AF_UNIX") and hasattr(reduction, "recvfds")


def socket_pair() -> tuple[SocketChannel, SocketChannel]:
    ours, theirs = Pipe()
    return SocketChannel(ours), SocketChannel(theirs)


def start_interpreter(
    module: str, variables: Mapping[str, str] | None = None
) -> tuple[subprocess.Popen[bytes], Channel]:
    """Start a Python that runs `main(ends)` of the module. `channel_to_parent(ends)` is its end of the channel.

    `variables` are added to its environment.
    """
    environment = {**os.environ, **variables} if variables else None
    command = [sys.executable, "-c", _BOOTSTRAP, module]
    paths = [path for path in sys.path if isinstance(path, str)]
    if not has_socket_pairs():
        pipe = subprocess.PIPE
        process = subprocess.Popen([*command, "stdio", *paths], stdin=pipe, stdout=pipe, bufsize=0, env=environment)
        assert isinstance(process.stdout, io.RawIOBase) and isinstance(process.stdin, io.RawIOBase)
        return process, StreamChannel(process.stdout, process.stdin, _GREETING)
    ours, theirs = socket_pair()
    try:
        command += [str(theirs.fileno()), *paths]
        process = subprocess.Popen(
            command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, start_new_session=True, env=environment
        )
    finally:
        theirs.close()
    return process, ours


def channel_to_parent(ends: list[int]) -> Channel:
    """Open a worker's end of the channel from its file descriptors: one socket, or two pipes."""
    if len(ends) == 1:
        os.set_inheritable(ends[0], False)
        return SocketChannel(Connection(ends[0]))
    return StreamChannel(io.FileIO(ends[0], "r"), io.FileIO(ends[1], "w"))
