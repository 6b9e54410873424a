"""Two launchers in network and mount namespaces of their own, joined by one cable and with no folder in common."""

import shlex
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
from sentence_transformers import SentenceTransformer

from ..support.models import examples
from ..support.ranks import environment, launch_command
from ..support.reference import assert_same_training, weights
from ..support.trainers import dataset_of

ADDRESSES = ("10.77.0.1", "10.77.0.2")  # which exist in the two namespaces alone
SCRIPT = """
import os, sys, time, torch
from datasets import load_from_disk
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

def evaluator(model, steps, **_):
    if steps == 5 and not os.path.exists("resuming"):
        open("waiting", "w").close()
        time.sleep(600)
    return float(steps)

torch.manual_seed(int(os.environ.get("RANK", 0)))
model = SentenceTransformer("bert")
model.fit(
    [(load_from_disk("rows"), MultipleNegativesRankingLoss(model))], evaluator, 2, evaluation_steps=1, warmup_steps=2,
    batch_size=8 // int(os.environ.get("WORLD_SIZE", 1)), optimizer_params={"lr": 1e-2, "eps": 1e-3},
    output_path="model", checkpoint_path="checkpoints", checkpoint_save_steps=2, resume_from_checkpoint=True,
)
"""


@contextmanager
def machines(folders, mount):
    """Yield for each machine the command that enters it. Each sees its own folder at `mount`, and not the other's."""
    holders = []
    try:
        for folder in folders:
            setup = f"mount --bind {shlex.quote(str(folder))} {shlex.quote(str(mount))}"
            setup += f" && mount -t tmpfs none {shlex.quote(str(folder.parent))} && echo ready && exec sleep 600"
            command = ["unshare", "--net", "--mount", "sh", "-c", setup]
            holders.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
            if not holders[-1].stdout.readline():
                pytest.skip("needs the right to create namespaces")
        enter = [["nsenter", "--net", "--mount", f"--target={each.pid}", "env", "-C", str(mount)] for each in holders]
        cable = ["ip", "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", str(holders[1].pid)]
        if subprocess.run([*enter[0], *cable]).returncode:
            pytest.skip("needs veth devices")
        for inside, address in zip(enter, ADDRESSES):
            for setting in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                subprocess.run([*inside, "ip", *setting.split()], check=True)
        yield enter
    finally:
        for holder in holders:
            holder.kill()
            holder.wait()


@contextmanager
def launched(enter):
    variables = environment(GLOO_SOCKET_IFNAME="cable", HF_HUB_OFFLINE="1")
    place = ["--num_machines", 2, "--main_process_ip", ADDRESSES[0], "--same_network", "--machine_rank"]
    commands = (
        [*inside, *launch_command(2, *place, rank, "train.py", port=29500)] for rank, inside in enumerate(enter)
    )
    launchers = [psutil.Popen(command, env=variables) for command in commands]
    try:
        yield launchers
    finally:
        for launcher in launchers:
            kill(launcher)


def kill(launcher):
    with suppress(psutil.NoSuchProcess):
        for process in (*launcher.children(recursive=True), launcher):
            process.send_signal(signal.SIGKILL)
        launcher.wait()


@pytest.mark.slow
@pytest.mark.skipif(not all(map(shutil.which, ("unshare", "nsenter", "ip"))), reason="needs util-linux and iproute2")
def test_training_a_kill_and_a_resume(zoo, tmp_path, monkeypatch):
    folders = [tmp_path / "disks" / name for name in "ab"]
    alone = tmp_path / "alone"
    for folder in (*folders, alone):
        shutil.copytree(zoo / "bert", folder / "bert")
        dataset_of(examples(27, 3), labelled=False).save_to_disk(folder / "rows")
        (folder / "train.py").write_text(SCRIPT)
    mount = tmp_path / "work"
    mount.mkdir()

    with machines(folders, mount) as enter:
        with launched(enter) as launchers:
            deadline = time.monotonic() + 180
            while not (folders[0] / "waiting").exists():
                assert time.monotonic() < deadline and all(each.poll() is None for each in launchers)
                time.sleep(0.1)
        assert [len(list(folder.glob("checkpoints/checkpoint-*"))) for folder in folders] == [2, 0]
        (folders[0] / "resuming").touch()
        written = (folders[0] / "checkpoints" / "checkpoint-2").stat().st_mtime_ns
        with launched(enter) as launchers:
            assert [each.wait(180) for each in launchers] == [0, 0]
        assert (folders[0] / "checkpoints" / "checkpoint-2").stat().st_mtime_ns == written

    monkeypatch.chdir(alone)
    (alone / "resuming").touch()
    exec(SCRIPT, {})
    results = [weights(SentenceTransformer(str(folder / "model"))) for folder in (*folders, alone)]
    assert_same_training(results[:2], (weights(SentenceTransformer(str(zoo / "bert"))), results[2]))
