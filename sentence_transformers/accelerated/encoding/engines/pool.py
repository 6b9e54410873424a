"""A pool of worker processes."""

from __future__ import annotations

import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.util import get_device_name

from ...distributed.launcher import usable_cores
from ...modeling.probe import Padding
from ...utils.checks import is_out_of_memory
from ...utils.compat import is_dispatched, stock_stop_pool
from ...utils.fingerprint import model_digest
from ...utils.logging import logger
from ...utils.torch_settings import TorchSettings
from ..batching import Window
from ..encoder import Encoded, Runtime, encoder_for, joined
from .local import Engine, InProcess, Job, Results, in_order
from .queues import InputQueue, ThisProcess
from .shared_rows import Places, SharedRows, can_share_rows
from .transfer import Parcel
from .worker import Worker, WorkerDiedError

_STOPPED = "The pool has been stopped. Start another with model.start_multi_process_pool()."
_FEWEST_SHARED = 64  # rows, for which shared memory is quicker than a pickle
_ATTEMPTS = 3  # for a single text


@dataclass(frozen=True)
class Snapshot:
    """A snapshot of the model, as it was when a call began."""

    model: SentenceTransformer
    digest: str
    graph: bytes | None
    parcel: Parcel
    settings: TorchSettings

    @classmethod
    def of(cls, model: SentenceTransformer, runtime: Runtime) -> Snapshot:
        digest = model_digest(model)
        return cls(model, digest, runtime.graph(model, digest), Parcel(model), TorchSettings.current())


class Request(NamedTuple):
    """What the chunks of one window have in common."""

    snapshot: Snapshot
    window: Window
    job: Job
    shared: SharedRows | None


class WorkerSupervisor:
    """Runs the thread that feeds one worker from the work queue, and that replaces the worker when it dies.

    Signals reach only the main thread, so no interrupt can cut a message in two; and each chunk has its own
    future, so no answer can reach another call.
    """

    def __init__(self, worker: Worker, work: queue.SimpleQueue[Any], stopped: threading.Event, first: Snapshot) -> None:
        self.worker, self._work, self._stopped = worker, work, stopped
        self._loaded: str | None = None
        self.ready: Future[None] = Future()
        self.thread = threading.Thread(target=self._serve, args=(first,), daemon=True, name="encoding-pool")
        self.thread.start()

    def _serve(self, first: Snapshot) -> None:
        _settle(self.ready, partial(self._load, first))
        while (request := self._work.get()) is not None:
            future, *arguments = request
            _settle(future, partial(self._encode, *arguments))
            del request, future, arguments
        self.worker.close()

    def _load(self, snapshot: Snapshot) -> None:
        if self._stopped.is_set():
            raise RuntimeError(_STOPPED)
        if self._loaded != snapshot.digest or not self.worker.is_alive():
            self._loaded = None
            try:
                self.worker.start(snapshot.model, snapshot.graph, snapshot.parcel, snapshot.settings)
            except WorkerDiedError as death:
                raise RuntimeError(f"A worker could not start: {death}.") from None
            if model_digest(snapshot.model) != snapshot.digest:
                raise RuntimeError("The model changed while it was encoding, so its vectors would not match.")
            self._loaded = snapshot.digest

    def _encode(self, request: Request, positions: np.ndarray, deaths: int = 0) -> list[Any]:
        """Encode a chunk. If its worker dies, redo it whole, and after that in halves, to find the text at fault."""
        if deaths >= 2 and len(positions) > 1:
            return [part for half in np.array_split(positions, 2) for part in self._encode(request, half, deaths=1)]
        snapshot, window, job, shared = request
        self._load(snapshot)
        texts = window.at(positions.tolist())
        try:
            places = Places(positions, len(window.texts))
            return [self.worker.call(texts, job.options, job.settings, places, shared)]
        except WorkerDiedError as death:
            if self._stopped.is_set():
                raise RuntimeError(_STOPPED) from None
            if deaths + 1 >= _ATTEMPTS:
                raise RuntimeError(
                    f"The text in row {window.first + positions[0]} keeps killing workers ({texts[0]!r:.80}): {death}."
                ) from None
            logger.warning(f"Replacing a worker and redoing its {len(texts)} texts: {death}.")
        return self._encode(request, positions, deaths + 1)


def _settle(future: Future[Any], work: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


class Workers:
    def __init__(self, model: SentenceTransformer, devices: list[str], runtime: Runtime) -> None:
        if is_dispatched(model):
            raise ValueError("A model spread over devices by `device_map` cannot go to workers. Load it on one device.")
        self._model = model
        self._home: torch.device | None = None  # where the model was, while it makes room for a worker
        shares_device = model.device.type != "cpu" and any(_is_same(model.device, device) for device in devices)
        if shares_device:
            _release_cached_memory(model.device)
        try:
            self._start(model, devices, runtime)
            return
        except Exception as error:
            if not (shares_device and is_out_of_memory(error)):
                raise
        self._home = model.device
        logger.warning(
            f"{self._home} has no room for a second copy, so the model waits on the CPU until the pool stops."
        )
        _move(model, torch.device("cpu"))
        _release_cached_memory(self._home)
        self._start(model, devices, runtime)

    def stop(self) -> None:
        self._end_processes()
        home, self._home = self._home, None
        if home is not None and self._model.device.type == "cpu" and os.getpid() == self._owner:
            _move(self._model, home)

    def _start(self, model: SentenceTransformer, devices: list[str], runtime: Runtime) -> None:
        self._work: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._stopped, self._submitting = threading.Event(), threading.Lock()
        self._owner = os.getpid()
        self.runtime, snapshot = runtime, Snapshot.of(model, runtime)
        cores = max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        threads = [max(1, (cores + index) // len(devices)) for index in range(len(devices))]
        warned: set[str] = set()
        self.processes = [Worker(device, count, warned) for device, count in zip(devices, threads)]
        self._supervisors = [WorkerSupervisor(worker, self._work, self._stopped, snapshot) for worker in self.processes]
        self._end_processes = weakref.finalize(
            self, _stop, self._supervisors, self._work, self._stopped, self._submitting, self._owner
        )
        try:
            for supervisor in self._supervisors:
                supervisor.ready.result()
        except BaseException:
            self.stop()
            raise

    def submit(self, request: Request, chunk: list[int]) -> Future[list[Any]]:
        if os.getpid() != self._owner:
            raise RuntimeError("A pool works only in the process that started it.")
        future: Future[list[Any]] = Future()
        with self._submitting:
            if self._stopped.is_set():
                raise RuntimeError(_STOPPED)
            self._work.put((future, request, np.array(chunk)))
        return future


def _is_same(device: torch.device, name: str) -> bool:
    other = torch.device(name)
    return (device.type, device.index or 0) == (other.type, other.index or 0)


def _release_cached_memory(device: torch.device) -> None:
    """Free the blocks that this process's allocator has cached, so that a worker can use the memory."""
    getattr(torch.get_device_module(device), "empty_cache", lambda: None)()


@torch.inference_mode(False)
def _move(model: SentenceTransformer, device: torch.device) -> None:
    model.to(device)


def _stop(
    supervisors: list[WorkerSupervisor], work: queue.SimpleQueue[Any], stopped: threading.Event, lock: Any, owner: int
) -> None:
    if os.getpid() != owner:
        return
    with lock:
        stopped.set()
        for _ in supervisors:
            work.put(None)
    for supervisor in supervisors:
        while supervisor.thread.is_alive() and supervisor.thread is not threading.current_thread():
            supervisor.worker.kill()
            supervisor.thread.join(0.05)


class OnWorkers:
    """The engine that sends chunks to workers. Up to two windows are under way, so that no worker runs dry."""

    def __init__(self, workers: Workers, model: SentenceTransformer) -> None:
        self.workers, self._snapshot = workers, Snapshot.of(model, workers.runtime)

    def run(self, windows: Iterable[Window], job: Job) -> Results:
        pending: deque[tuple[Request, list[list[int]], list[Future[list[Any]]]]] = deque()
        processes = self.workers.processes
        on_gpus = all(each.device != "cpu" for each in processes) and processes[0].padding is Padding.INERT

        def finish_oldest() -> tuple[Window, Encoded]:
            (_, window, _, shared), chunks, futures = pending[0]
            for chunk, future in zip(chunks, futures):
                future.result()
                job.on_done(len(chunk))
            pending.popleft()
            if shared is not None:
                return window, shared.vectors({layout for future in futures for layout in future.result()})
            return window, in_order(chunks, [joined(future.result()) for future in futures])

        try:
            unread = iter(windows)
            while True:
                try:
                    if (window := next(unread, None)) is None:
                        break
                except Exception:  # what was read before the input failed is still delivered
                    if pending:
                        yield finish_oldest()
                    raise
                chunks = job.chunks(window, len(processes), processes[0].padding, on_gpus)
                is_large = len(window.texts) >= _FEWEST_SHARED and job.options.output_value == "sentence_embedding"
                request = Request(self._snapshot, window, job, SharedRows() if is_large and can_share_rows() else None)
                futures: list[Future[list[Any]]] = []
                pending.append((request, chunks, futures))
                futures.extend(self.workers.submit(request, chunk) for chunk in chunks)
                if len(pending) > 1:
                    yield finish_oldest()
            while pending:
                yield finish_oldest()
        finally:
            for _, _, futures in pending:
                for future in futures:
                    future.cancel()


def in_process(model: SentenceTransformer, runtime: Runtime) -> InProcess:
    return InProcess(encoder_for(model, None if runtime.is_torch else runtime.graph(model, model_digest(model))))


class StockPool(dict[str, Any], AbstractContextManager["StockPool"]):
    """Stock's pool, as a context manager."""

    def __exit__(self, *error: object) -> None:
        stock_stop_pool(self)


class Pool(dict[str, Any], AbstractContextManager["Pool"]):
    """What `start_multi_process_pool` returns. Without workers, the pool stands for the launcher's ranks.

    With `engine`, the pool lends the engine of a call under way to the model's own `encode`.
    """

    def __init__(
        self, model: SentenceTransformer, workers: Workers | None, runtime: Runtime, engine: Engine | None = None
    ) -> None:
        self.workers, self.runtime, self.engine = workers, runtime, engine
        processes = [ThisProcess()] if workers is None else workers.processes
        new_engine = partial(in_process, model, runtime) if workers is None else partial(OnWorkers, workers, model)
        pool_of = partial(Pool, model, None, runtime)
        self._input = InputQueue(model, new_engine if engine is None else lambda: engine, pool_of, len(processes))
        super().__init__(input=self._input, output=self._input.output, processes=processes)

    def stop(self) -> None:
        self._input.close()
        if self.workers is not None:
            self.workers.stop()

    def __exit__(self, *error: object) -> None:
        self.stop()


def devices_for(target_devices: Iterable[Any] | None, runtime: Runtime) -> list[str]:
    """Check the workers' devices. The default is every GPU, or else one single-threaded worker for each core."""
    if target_devices is None:
        kind = get_device_name().split(":")[0]
        if kind in ("cuda", "npu", "xpu") and runtime.is_torch:
            return [f"{kind}:{index}" for index in range(torch.get_device_module(kind).device_count())]
        return ["cpu"] * usable_cores()
    if isinstance(target_devices, str) or not (devices := [torch.device(device) for device in target_devices]):
        raise ValueError(f"target_devices must be a list such as ['cuda:0', 'cuda:1'], got {target_devices!r}.")
    for device in devices:
        if device.type != "cpu" and not runtime.is_torch:
            raise ValueError(f"The ONNX runtimes work on CPUs only. Use runtime='torch' on {device}.")
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise ValueError(f"There is no device {device}: torch sees {torch.cuda.device_count()} CUDA devices.")
    return ["cpu" if device.type == "cpu" else str(device) for device in devices]
