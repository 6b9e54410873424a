"""Running a job on a rank for each local device, without a launcher and without running the user's script again."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
import transformers
from sentence_transformers.base.model import BaseModel

from ..distributed import launcher
from ..distributed.process_group import describe_error, restore_error
from ..encoding.engines.channels import Channel, channel_to_parent, start_interpreter
from ..encoding.engines.pool import resolve_devices
from ..encoding.engines.transfer import ModelPickle, load_model
from ..encoding.runtime import Runtime
from ..jobs.options import check_device
from .job import run_job
from .options import FineTuningOptions
from .result import FineTuningResult

_MODELS = ("model", "teacher", "retriever")
_LOOPBACK = "127.0.0.1"
_SECONDS_TO_STOP = 120  # in which the ranks end their step and write a checkpoint
_SECONDS_TO_FAIL = 10  # in which the others follow a rank that has ended
_POLL_SECONDS = 0.05


def choose_rank_devices(devices: Sequence[str] | None) -> list[str]:
    """Return a device for each rank to start: by default every GPU. There are none if this process is to train."""
    if launcher.world_size() > 1:
        if devices is not None:
            raise ValueError("Under a launcher its ranks do the training. Leave out `devices`.")
        return []
    if isinstance(devices, str) or devices == []:
        raise ValueError(f"devices must be a list such as ['cuda:0', 'cuda:1'], got {devices!r}.")
    for name in devices or ():
        check_device(name, "devices")
    present = ["cpu"] if launcher.is_on_cpu() else resolve_devices(None, Runtime())
    if devices is None:
        return present if len(present) > 1 and present[0].startswith("cuda") else []
    chosen = ["cuda:0" if name == "cuda" else name for name in resolve_devices(devices, Runtime())]
    if len(chosen) == 1 and chosen[0] == present[0]:
        return []
    are_distinct_gpus = all(name.startswith("cuda:") for name in chosen) and len(set(chosen)) == len(chosen)
    if set(chosen) != {"cpu"} and not are_distinct_gpus:
        raise ValueError(f"`devices` must be distinct CUDA devices, or else all cpu, got {list(devices)}.")
    return chosen


def run_on_local_ranks(options: FineTuningOptions, devices: Sequence[str]) -> FineTuningResult:
    """Start the ranks, pass on what they say, and return their result or raise their error."""
    call = _pickle_call(options)
    store = dist.TCPStore(_LOOPBACK, 0, is_master=True, wait_for_workers=False)
    processes = []
    channels = []
    try:
        for rank in range(len(devices)):
            process, channel = start_interpreter(__name__, _describe_rank(rank, devices, store.port))
            processes.append(process)
            channels.append(channel)
        for channel in channels:
            channel.send_bytes(call)
        return _wait_for_result(options, processes, channels)
    except (KeyboardInterrupt, SystemExit):
        for process in processes:
            process.terminate()
        _wait_for_all(processes, _SECONDS_TO_STOP)
        raise
    finally:
        _wait_for_all(processes, 0)
        for channel in channels:
            channel.close()


def _pickle_call(options: FineTuningOptions) -> bytes:
    values: dict[str, Any] = {"say": print}
    models = {}
    for name in _MODELS:
        if isinstance(getattr(options, name), BaseModel):
            models[name] = ModelPickle(getattr(options, name)).data().tobytes()
            values[name] = None
    for name in ("data", "corpus"):
        if isinstance(getattr(options, name), Iterator):
            values[name] = list(getattr(options, name))
    return cloudpickle.dumps((replace(options, **values), models))


def _describe_rank(rank: int, devices: Sequence[str], port: int) -> dict[str, str]:
    """Return the environment that torchrun would give a rank."""
    variables = {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, launcher.usable_cores() // len(devices))))
    }
    if len(devices) > 1:
        variables.update(RANK=str(rank), LOCAL_RANK=str(rank))
        variables.update(WORLD_SIZE=str(len(devices)), LOCAL_WORLD_SIZE=str(len(devices)))
        variables.update(MASTER_ADDR=_LOOPBACK, MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    if devices[0] == "cpu":
        variables["ACCELERATE_USE_CPU"] = "true"
    else:
        numbers = [torch.device(name).index for name in devices]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = [visible.split(",")[number] if visible else str(number) for number in numbers]
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    return variables


def _wait_for_result(
    options: FineTuningOptions, processes: list[subprocess.Popen[bytes]], channels: list[Channel]
) -> FineTuningResult:
    running = dict(enumerate(channels))
    result = None
    while running:
        for rank, channel in list(running.items()):
            if not channel.poll(_POLL_SECONDS):
                continue
            try:
                kind, value = pickle.loads(channel.recv_bytes())
            except (EOFError, OSError):
                raise RuntimeError(
                    f"Rank {rank} ended with the code {processes[rank].wait()}, perhaps for want of memory. Run the "
                    "same command to resume."
                ) from None
            if kind == "say":
                options.say(value)
            elif kind == "result":
                result = value
                del running[rank]
            else:
                text, error = restore_error(value)
                _wait_for_all(processes, _SECONDS_TO_FAIL)
                raise error from RuntimeError(f"On rank {rank}:\n{text}")
    _wait_for_all(processes, _SECONDS_TO_FAIL)
    assert result is not None
    return result


def _wait_for_all(processes: list[subprocess.Popen[bytes]], seconds: float) -> None:
    """Wait for the processes to end, and kill those that take longer."""
    deadline = time.monotonic() + seconds
    for process in processes:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def main(ends: list[int]) -> None:
    """Run one rank, in an interpreter that `run_on_local_ranks` has started."""
    channel = channel_to_parent(ends)
    options, models = pickle.loads(channel.recv_bytes())
    threading.Thread(target=_end_with_parent, args=(channel,), daemon=True).start()
    signal.signal(signal.SIGTERM, _exit_on_signal)
    transformers.logging.disable_progress_bar()

    def say(line: str) -> None:
        channel.send_bytes(pickle.dumps(("say", line)))

    try:
        loaded = {name: load_model(data, "cpu") for name, data in models.items()}
        answer: tuple[str, object] = ("result", run_job(replace(options, say=say, **loaded)))
    except BaseException as error:
        answer = ("error", describe_error(error))
    with suppress(OSError):
        channel.send_bytes(pickle.dumps(answer))
    os._exit(0)  # the parent may close the channel at any time from now


def _exit_on_signal(number: int, frame: object) -> None:
    raise SystemExit(128 + number)


def _end_with_parent(channel: Channel) -> None:
    with suppress(EOFError, OSError):
        channel.recv_bytes()  # nothing more is sent, so this returns only when the parent is gone
    os._exit(1)
