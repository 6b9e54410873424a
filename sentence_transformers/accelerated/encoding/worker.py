"""What a pool's worker process runs."""

from __future__ import annotations

import os
import pickle
import signal
import threading
import time
from multiprocessing.connection import Connection

import torch
from sentence_transformers import SentenceTransformer

from ..errors import describe_error
from ..speed.memory import memory_kept
from .encoder import is_out_of_memory
from .runtimes import encoder_for
from .transfer import load_model


def serve(
    channel: Connection, model: SentenceTransformer | None, graph: bytes | None, device: str, threads: int, parent: int
) -> None:
    """Answer each (texts, options) with (True, vectors) or (False, error). The first answer says "ready".

    (None, error) says that the device is lost to this process, which must be replaced.
    """
    for stop in (signal.SIGINT, signal.SIGTERM):  # Ctrl-C reaches the whole process group, and is the parent's
        signal.signal(stop, signal.SIG_IGN if stop == signal.SIGINT else signal.SIG_DFL)
    # In a new thread: after a fork, OpenMP's team of the old one has no members, and waiting for them never ends.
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
            request = channel.recv_bytes()
            try:
                answer = pickle.dumps((True, encoder.encode(*pickle.loads(request))))
            except Exception as error:
                answer = pickle.dumps((False if _still_works(device) else None, describe_error(error)))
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
