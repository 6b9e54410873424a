"""Real ranks under a real launcher, kept alive to run one function after another."""

import gc
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch_command(processes, *arguments, port=None):
    """The command for `accelerate launch`, which starts several processes only with --multi_gpu, also on CPUs."""
    options = ["--multi_gpu", "--num_processes", str(processes), "--main_process_port", str(port or free_port())]
    return [sys.executable, "-m", "accelerate.commands.launch", *options, *map(str, arguments)]


def environment(**more):
    """The environment for ranks on the CPU, with one thread each."""
    return {**os.environ, "ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **more}


def rank():
    return int(os.environ.get("RANK", 0))


@contextmanager
def logged():
    """The package's log messages during the block."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("sentence_transformers.accelerated")
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)


class Ranks:
    """Ranks that start on their first use. With `machines`, that many launchers on 127.0.0.1 share them."""

    def __init__(self, size, machines=1, on_gpus=False):
        self.size = size
        self._machines = machines
        self._on_gpus = on_gpus
        self._launchers = []
        self._channels = []  # in rank order
        self._pids = []

    def __reduce__(self):
        """A function that is sent to the ranks may read `ranks.size`."""
        return Ranks, (self.size,)

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        address = f"{self._folder.name}/socket"
        port = free_port()
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(address)
            server.listen()
            server.settimeout(180)
            for machine in range(self._machines):
                self._launchers.append(self._launch(machine, address, port))
            channels = {}
            for _ in range(self.size):
                connection, _ = server.accept()
                channel = Connection(connection.detach())
                number, pid = channel.recv()
                channels[number] = channel
                self._pids.append(pid)
        self._channels = [channels[number] for number in range(self.size)]

    def _launch(self, machine, address, port):
        place = ["--num_machines", self._machines, "--machine_rank", machine, "--main_process_ip", "127.0.0.1"]
        command = launch_command(self.size, *place, "--same_network", "-m", __name__, address, port=port)
        variables = environment()
        if self._on_gpus:
            # NCCL lets two ranks share a GPU if it takes them for different machines.
            nccl = {"NCCL_HOSTID": f"machine{machine}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
            variables = environment(ACCELERATE_USE_CPU="false", **nccl)
        return subprocess.Popen(command, cwd=ROOT, env=variables)

    def outcomes(self, function, timeout=120):
        """Run the function on every rank, and return each rank's (result, exception)."""
        if not self._channels:
            self._start()
        for channel in self._channels:
            channel.send_bytes(cloudpickle.dumps(function))
        deadline = time.monotonic() + timeout
        try:
            for number, channel in enumerate(self._channels):
                assert channel.poll(max(0, deadline - time.monotonic())), f"rank {number} hangs"
            return [pickle.loads(channel.recv_bytes()) for channel in self._channels]
        except BaseException:
            self.stop()
            raise

    def run(self, function):
        """Return each rank's result. No rank may fail."""
        outcomes = self.outcomes(function)
        for _, error in outcomes:
            assert error is None, error.printed
        return [result for result, _ in outcomes]

    def errors(self, function):
        """Return each rank's exception. Every rank must fail."""
        errors = [error for _, error in self.outcomes(function)]
        assert all(errors), errors
        return errors

    def stop(self):
        """Kill the ranks and their launchers. The next call starts new ones."""
        for pid in self._pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for launcher in self._launchers:
            launcher.kill()
            launcher.wait()
        self._launchers = []
        self._channels = []
        self._pids = []


def _serve(address):
    """Run on each rank: call the functions that arrive from the socket, and send back their outcomes."""
    if hasattr(os, "SCHED_BATCH") and int(os.environ["WORLD_SIZE"]) == 2:
        # Gloo's thread would otherwise interrupt the one that it then waits for, for a millisecond in each collective.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gc.disable()  # collecting among the libraries' objects takes seconds, and finds nothing
    import sentence_transformers  # noqa: F401
    import transformers

    gc.freeze()
    gc.enable()
    transformers.logging.disable_progress_bar()
    client = socket.socket(socket.AF_UNIX)
    client.connect(address)
    channel = Connection(client.detach())
    channel.send((rank(), os.getpid()))
    with suppress(EOFError):
        while request := channel.recv_bytes():
            try:
                outcome = (pickle.loads(request)(), None)
            except BaseException as error:
                error.printed = traceback.format_exc()
                outcome = (None, error)
            channel.send_bytes(cloudpickle.dumps(outcome))


if __name__ == "__main__":
    _serve(sys.argv[1])
