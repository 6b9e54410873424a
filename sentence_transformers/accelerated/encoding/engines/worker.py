"""A pool's worker process: the parent's handle on it, and the loop that it runs."""

from __future__ import annotations

import gc
import logging
import os
import pickle
import signal
import stat
import subprocess
import sys
import threading
import time
import warnings
from contextlib import suppress
from typing import Any, NoReturn

import cloudpickle
import torch
from sentence_transformers import SentenceTransformer

from ...distributed.process_group import RemoteError, describe_error, restore_error
from ...modeling.cpu.allocator import memory_kept
from ...modeling.probe import Padding
from ...utils.checks import is_out_of_memory
from ...utils.logging import logger
from ...utils.torch_settings import TorchSettings
from ..encoder import Options, encoder_for
from .channels import Channel, SocketChannel, channel_to_parent, has_socket_pairs, socket_pair, start_interpreter
from .shared_rows import Places, SharedRows, put
from .transfer import Parcel, load_model

_FORK_PATIENCE = 60.0  # seconds; a fork can inherit a lock that another thread held, and then never gets ready


class WorkerDiedError(RuntimeError):
    pass


class Worker:
    """A process behind a private channel.

    A CPU worker on Linux is forked, and so starts at once and shares the weights' memory. Any other is a new
    interpreter that runs our code alone, never the user's script. The workers of a pool share the set `warned`, so
    that the parent logs each of their warnings once.
    """

    def __init__(self, device: str, threads: int, warned: set[str]) -> None:
        self.device, self._threads, self._warned = device, threads, warned
        self.pid: int | None = None
        self.exitcode: int | None = None
        self.padding = Padding.MATTERS
        self._channel: Channel | None = None
        self._popen: subprocess.Popen[bytes] | None = None
        self._reaping = threading.RLock()

    def start(self, model: SentenceTransformer, graph: bytes | None, parcel: Parcel, settings: TorchSettings) -> None:
        """Start the process and wait until it is ready. An earlier process of this handle is ended first."""
        self.close()
        if self._may_fork(model):
            with suppress(WorkerDiedError):
                self._fork(model, graph, settings)
                self.padding = self._receive(_FORK_PATIENCE)
                return
        data = parcel.data()
        popen, channel = start_interpreter(__name__)
        self._adopt(popen.pid, channel, popen)
        self._send(pickle.dumps((graph, self.device, self._threads, settings, os.getpid())))
        self._send(data)
        del data
        self.padding = self._receive()

    def _may_fork(self, model: SentenceTransformer) -> bool:
        allowed = os.environ.get("SENTENCE_TRANSFORMERS_ACCELERATED_FORK") != "0"
        possible = sys.platform == "linux" and hasattr(os, "fork") and has_socket_pairs()
        on_cpu = self.device == "cpu" and all(tensor.is_cpu for tensor in (*model.parameters(), *model.buffers()))
        return allowed and possible and on_cpu

    def _fork(self, model: SentenceTransformer, graph: bytes | None, settings: TorchSettings) -> None:
        channel, theirs = socket_pair()
        parent = os.getpid()
        warnings.filterwarnings("ignore", r".*use of fork\(\) may lead to deadlocks", DeprecationWarning, __name__)
        if (pid := os.fork()) == 0:
            _run_forked(theirs, model, graph, self._threads, settings, parent)
        theirs.close()
        self._adopt(pid, channel, None)

    def _adopt(self, pid: int, channel: Channel, popen: subprocess.Popen[bytes] | None) -> None:
        with self._reaping:
            self._channel, self._popen, self.pid, self.exitcode = channel, popen, pid, None

    def call(
        self, texts: list[Any], options: Options, settings: TorchSettings, places: Places, shared: SharedRows | None
    ) -> Any:
        """Return the chunk's vectors or, if they have been put in `shared`, their `Layout`."""
        # A cross-encoder's activation may be a lambda.
        self._send(cloudpickle.dumps((texts, options)))
        self._send(pickle.dumps((settings, shared and places)), shared)
        return self._receive()

    def _send(self, data: bytes | memoryview, shared: SharedRows | None = None) -> None:
        assert self._channel is not None and self.pid is not None
        try:
            self._channel.send_bytes(data)
            if shared is not None:
                assert isinstance(self._channel, SocketChannel)
                self._channel.send_descriptor(shared.descriptor)
        except OSError:
            self._died()

    def _receive(self, patience: float = float("inf")) -> Any:
        assert self._channel is not None
        deadline = time.monotonic() + patience
        try:
            while not self._channel.poll(0.5):
                if (not self.is_alive() and not self._channel.poll()) or time.monotonic() > deadline:
                    self._died()
            succeeded, value, notes = pickle.loads(self._channel.recv_bytes())
        except (EOFError, OSError):
            self._died()
        for template, message in notes.items():
            if template not in self._warned:
                self._warned.add(template)
                logger.warning(message)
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
            if not self.is_alive() or self.pid is None:
                return
            if hasattr(signal, "SIGKILL"):
                os.kill(self.pid, signal.SIGKILL)
            elif self._popen is not None:
                self._popen.terminate()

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


def _exit_code(pid: int) -> int | None:
    try:
        ended, status = os.waitpid(pid, os.WNOHANG)
    except ChildProcessError:  # the program reaps its children itself
        return 1
    return os.waitstatus_to_exitcode(status) if ended else None


def _run_forked(
    channel: SocketChannel,
    model: SentenceTransformer,
    graph: bytes | None,
    threads: int,
    settings: TorchSettings,
    parent: int,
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
        _serve(channel, model, graph, "cpu", threads, settings, parent)
    finally:
        os._exit(1)


def main(ends: list[int]) -> None:
    """Run a worker that is a new interpreter."""
    channel = channel_to_parent(ends)
    with suppress(EOFError):
        _serve(channel, None, *pickle.loads(channel.recv_bytes()))


def _serve(
    channel: Channel,
    model: SentenceTransformer | None,
    graph: bytes | None,
    device: str,
    threads: int,
    settings: TorchSettings,
    parent: int,
) -> None:
    """Work until the parent is gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the workers too, and is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def has_parent() -> bool:
        # On Windows a process keeps the id of its dead parent, and a virtual environment puts a launcher between them.
        return os.getppid() == parent if isinstance(channel, SocketChannel) else not channel.has_ended

    # Work in a new thread: after a fork, the old thread's OpenMP threads are gone, and it would wait for them for ever.
    work = threading.Thread(target=_work, args=(channel, model, graph, device, threads, settings), daemon=True)
    with memory_kept():
        work.start()
        while work.is_alive() and has_parent():
            time.sleep(0.2)
        os._exit(0)


class _Answers(logging.Handler):
    """Packs a worker's answers, each with the warnings since the last, which belong in the parent's log."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._notes: dict[str, str] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self._notes[str(record.msg)] = record.getMessage()

    def pack(self, succeeded: bool | None, value: Any) -> bytes:
        answer = pickle.dumps((succeeded, value, self._notes))
        self._notes = {}
        return answer


def _work(
    channel: Channel,
    model: SentenceTransformer | None,
    graph: bytes | None,
    device: str,
    threads: int,
    settings: TorchSettings,
) -> None:
    """Answer each chunk with (True, vectors) or (False, error). The first answer says "ready".

    (None, error) says that the device is lost to this process, which must be replaced.
    """
    # A GPU would wait for a tokenizer on one thread. After a fork, the tokenizer's threads may be gone.
    if device == "cpu":
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
    else:
        os.environ.setdefault("RAYON_NUM_THREADS", str(threads))
    torch.set_num_threads(threads)
    answers = _Answers()
    logger.handlers, logger.propagate = [answers], False
    try:
        try:
            settings.apply_to_process()
            torch.set_flush_denormal(settings.flush_denormal)  # before OpenMP's threads start, which inherit it
            _make_current(torch.device(device))
            if model is None:
                model = load_model(channel.recv_bytes(), device)
            model.default_prompt_name = model.truncate_dim = None  # each call brings its own
            encoder = encoder_for(model, graph)
        except Exception as error:
            channel.send_bytes(answers.pack(False, describe_error(error)))
            return
        channel.send_bytes(answers.pack(True, encoder.padding))
        while True:
            request = channel.recv_bytes()
            earlier = settings
            settings, places = pickle.loads(channel.recv_bytes())
            descriptor = channel.receive_descriptor() if places and isinstance(channel, SocketChannel) else None
            try:
                if settings != earlier:
                    settings.apply_to_process()
                with settings.in_thread(torch.device(device).type):
                    vectors = encoder.encode(*pickle.loads(request))
                answer = answers.pack(True, vectors if descriptor is None else put(vectors, places, descriptor))
            except Exception as error:
                answer = answers.pack(False if _still_works(device) else None, describe_error(error))
            if descriptor is not None:
                os.close(descriptor)
            channel.send_bytes(answer)
    except (EOFError, OSError):  # the parent is gone
        return


def _make_current(device: torch.device) -> None:
    """Keep kernels and pinned memory that name no device from taking memory on the first GPU."""
    if device.index is not None and hasattr(module := torch.get_device_module(device), "set_device"):
        module.set_device(device)


def _still_works(device: str) -> bool:
    """After a device-side assert or an illegal memory access, CUDA fails every later operation of the process."""
    try:
        torch.ones(1, device=device).sum().item()
    except Exception as error:
        return is_out_of_memory(error)
    return True
