"""A pool's worker process: the parent's handle on it, and the loop that it runs."""

from __future__ import annotations

import gc
import os
import pickle
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recvfds, sendfds
from typing import Any, NoReturn

import cloudpickle
import torch
from sentence_transformers import SentenceTransformer

from ...distributed.process_group import RemoteError, describe_error, restore_error
from ...modeling.cpu.allocator import memory_kept
from ...modeling.probe import Padding
from ...utils.checks import is_out_of_memory
from ..encoder import Options, encoder_for
from .shared_rows import Places, SharedRows, put
from .transfer import Parcel, load_model

_FORK_PATIENCE = 60.0  # seconds; a fork can inherit a lock that another thread held, and then never gets ready
_BOOTSTRAP = """
import importlib, sys
from multiprocessing.connection import Connection
channel = Connection(int(sys.argv[1]))
sys.path[:], arguments = channel.recv()
importlib.import_module(sys.argv[2]).serve(channel, None, *arguments)
"""


class WorkerDiedError(RuntimeError):
    pass


class Worker:
    """A process behind a socket pair, which no other process can connect to.

    A CPU worker on Linux is forked, and so starts at once and shares the weights' memory. Any other is a new
    interpreter that runs our code alone, never the user's script.
    """

    def __init__(self, device: str, threads: int) -> None:
        self.device, self._threads = device, threads
        self.pid: int | None = None
        self.exitcode: int | None = None
        self.padding = Padding.MATTERS
        self._channel: Connection | None = None
        self._popen: subprocess.Popen[bytes] | None = None
        self._reaping = threading.RLock()

    def start(self, model: SentenceTransformer, graph: bytes | None, parcel: Parcel) -> None:
        """Start the process and wait until it is ready. An earlier process of this handle is ended first."""
        forkable = sys.platform == "linux" and self.device == "cpu" and model.device.type == "cpu"
        if forkable and os.environ.get("SENTENCE_TRANSFORMERS_ACCELERATED_FORK") != "0":
            with suppress(WorkerDiedError):
                self._launch(model, graph)
                self.padding = self._receive(_FORK_PATIENCE)
                return
        data = parcel.data()
        self._launch(None, None)
        self._send(pickle.dumps((sys.path, (graph, self.device, self._threads, os.getpid()))))
        self._send(data)
        del data
        self.padding = self._receive()

    def _launch(self, model: SentenceTransformer | None, graph: bytes | None) -> None:
        self.close()
        channel, theirs = Pipe()
        parent, popen = os.getpid(), None
        if model is None:
            command = [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), __name__]
            popen = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, start_new_session=True
            )
            pid = popen.pid
        else:
            warnings.filterwarnings("ignore", r".*use of fork\(\) may lead to deadlocks", DeprecationWarning, __name__)
            if (pid := os.fork()) == 0:
                _run_forked(theirs, model, graph, self._threads, parent)
        theirs.close()
        with self._reaping:
            self._channel, self._popen, self.pid, self.exitcode = channel, popen, pid, None

    def call(self, texts: list[Any], options: Options, places: Places, shared: SharedRows | None) -> Any:
        """Return the chunk's vectors or, if they have been put in `shared`, their `Layout`."""
        # A cross-encoder's activation may be a lambda.
        self._send(cloudpickle.dumps((texts, options)))
        self._send(pickle.dumps(shared and places), shared)
        return self._receive()

    def _send(self, data: bytes | memoryview, shared: SharedRows | None = None) -> None:
        assert self._channel is not None and self.pid is not None
        try:
            self._channel.send_bytes(data)
            if shared is not None:
                with _socket_of(self._channel) as end:
                    sendfds(end, [shared.descriptor])
        except OSError:
            self._died()

    def _receive(self, patience: float = float("inf")) -> Any:
        assert self._channel is not None
        deadline = time.monotonic() + patience
        try:
            while not self._channel.poll(0.5):
                if (not self.is_alive() and not self._channel.poll()) or time.monotonic() > deadline:
                    self._died()
            succeeded, value = pickle.loads(self._channel.recv_bytes())
        except (EOFError, OSError):
            self._died()
        if succeeded is None:
            self.close()  # the next chunk starts a new process
        if not succeeded:
            text, error = restore_error(value)
            raise error from RemoteError(f"In the worker on {self.device}:\n{text}")
        return value

    def _died(self) -> NoReturn:
        self.close()
        raise WorkerDiedError(f"the worker on {self.device} (pid {self.pid}) ended with exit code {self.exitcode}")

    def is_alive(self) -> bool:
        with self._reaping:
            if self.pid is not None and self.exitcode is None:
                self.exitcode = self._popen.poll() if self._popen else _exit_code(self.pid)
            return self.pid is not None and self.exitcode is None

    def kill(self) -> None:
        with self._reaping, suppress(ProcessLookupError):
            if self.is_alive() and self.pid is not None:
                os.kill(self.pid, signal.SIGKILL)

    terminate = kill

    def join(self, timeout: float | None = None) -> None:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while self.is_alive() and time.monotonic() < deadline:
            time.sleep(0.005)

    def close(self) -> None:
        self.kill()
        self.join()
        if self._channel is not None:
            self._channel.close()


def _socket_of(channel: Connection) -> socket.socket:
    end = socket.fromfd(channel.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
    end.setblocking(True)  # under `socket.setdefaulttimeout`, the copy has made the channel itself non-blocking
    return end


def _exit_code(pid: int) -> int | None:
    try:
        ended, status = os.waitpid(pid, os.WNOHANG)
    except ChildProcessError:  # the program reaps its children itself
        return 1
    return os.waitstatus_to_exitcode(status) if ended else None


def _run_forked(
    channel: Connection, model: SentenceTransformer, graph: bytes | None, threads: int, parent: int
) -> NoReturn:
    try:
        gc.freeze()  # a collection would touch, and so copy, every page of the parent's objects
        signal.set_wakeup_fd(-1)
        # Inherited sockets and pipes would keep the parent's connections and child programs waiting.
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                kind = stat.S_IFMT(os.fstat(descriptor).st_mode)
                if descriptor not in (1, 2, channel.fileno()) and kind in (stat.S_IFSOCK, stat.S_IFIFO):
                    os.dup2(null, descriptor)
        serve(channel, model, graph, "cpu", threads, parent)
    finally:
        os._exit(1)


def serve(
    channel: Connection, model: SentenceTransformer | None, graph: bytes | None, device: str, threads: int, parent: int
) -> None:
    """Answer each (texts, options) with (True, vectors) or (False, error). The first answer says "ready".

    (None, error) says that the device is lost to this process, which must be replaced.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the workers too, and is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Work in a new thread: after a fork, the old thread's OpenMP threads are gone, and it would wait for them for ever.
    work = threading.Thread(target=_work, args=(channel, model, graph, device, threads), daemon=True)
    with memory_kept():
        work.start()
        while work.is_alive() and os.getppid() == parent:
            time.sleep(0.2)
        os._exit(0)


def _work(
    channel: Connection, model: SentenceTransformer | None, graph: bytes | None, device: str, threads: int
) -> None:
    # A GPU would wait for a tokenizer on one thread. After a fork, the tokenizer's threads may be gone.
    if device == "cpu":
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
    else:
        os.environ.setdefault("RAYON_NUM_THREADS", str(threads))
    torch.set_num_threads(threads)
    try:
        try:
            if model is None:
                model = load_model(channel.recv_bytes(), device)
            model.default_prompt_name = model.truncate_dim = None  # each call brings its own
            encoder = encoder_for(model, graph)
        except Exception as error:
            channel.send_bytes(pickle.dumps((False, describe_error(error))))
            return
        channel.send_bytes(pickle.dumps((True, encoder.padding)))
        while True:
            request, places = channel.recv_bytes(), channel.recv()
            with _socket_of(channel) as end:
                descriptor = recvfds(end, 1)[0] if places else None
            try:
                vectors = encoder.encode(*pickle.loads(request))
                answer = pickle.dumps((True, vectors if descriptor is None else put(vectors, places, descriptor)))
            except Exception as error:
                answer = pickle.dumps((False if _still_works(device) else None, describe_error(error)))
            if descriptor is not None:
                os.close(descriptor)
            channel.send_bytes(answer)
    except (EOFError, OSError):  # the parent is gone
        return


def _still_works(device: str) -> bool:
    """After a device-side assert or an illegal memory access, CUDA fails every later operation of the process."""
    try:
        torch.ones(1, device=device).sum().item()
    except Exception as error:
        return is_out_of_memory(error)
    return True
