"""Running a trial or a command as its container would."""

import json
import os
import socket
import subprocess
import sysconfig
import uuid
import venv
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from tests.support.commands import BIN
from tests.support.startup import forking

STARTUP = Path(__file__).with_name("startup") / "sitecustomize.py"

# Determined reads a container's files from fixed paths.
SITECUSTOMIZE = """
import os, sys
READERS = ("determined.exec.harness", "determined.exec.launch", "determined.launch.torch")
if any(word.startswith(READERS) for word in sys.orig_argv[:3]):
    from determined import _info, constants
    folder = os.environ["STUB_CONTAINER"]
    for name in ("Cluster", "Trial", "Rendezvous", "Resources"):
        reader = getattr(_info, name + "Info")._from_file.__func__
        reader.__defaults__ = (os.path.join(folder, name.lower() + ".json"),)
    constants.MANAGED_TRAINING_MODEL_COPY = os.environ["STUB_MODEL"]
    from determined import ipc
    server = ipc.ZMQBroadcastServer.__init__
    def on_loopback(self, num_connections, pub_url=None, pull_url=None):
        urls = [url and url.replace("*", "127.0.0.1") for url in (pub_url, pull_url)]
        server(self, num_connections, *urls)
    ipc.ZMQBroadcastServer.__init__ = on_loopback
if "determined.exec.harness" in sys.orig_argv[:3]:
    exec(os.environ.get("STUB_PRELUDE", ""))
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(master, trial, hook=False, gpus=False, **container):
    """Run a trial once, and return its exit status and log. With `gpus`, each slot gets one."""
    config = trial.experiment.config
    master.storage.mkdir(exist_ok=True)
    storage = {"type": "directory", "container_path": str(master.storage)}
    slots = config["resources"]["slots_per_trial"]
    source = (0, config["searcher"]["source_checkpoint_uuid"])
    step, checkpoint = trial.checkpoints[-1] if trial.checkpoints else source
    files = {
        "cluster": {
            "slot_ids": list(range(slots)),
            "task_type": "TRIAL",
            "latest_checkpoint": checkpoint,
        },
        "trial": {
            "experiment_id": trial.experiment.id,
            "trial_run_id": 1,
            "trial_id": trial.id,
            "trial_seed": trial.seed,
            "hparams": trial.hparams,
            "config": config | {"checkpoint_storage": storage},
            "steps_completed": step,
            "debug": False,
            "inter_node_network_interface": None,
        },
        "rendezvous": {
            "container_addrs": ["127.0.0.1"],
            "container_rank": 0,
            "container_slot_counts": [slots],
        },
        "resources": {"gpu_uuids": [f"GPU-{slot}" for slot in range(slots) if gpus]},
    }
    command = ["python3", "-m", "determined.exec.launch"]
    return _run(master, config, trial.experiment.upload, files, command, hook, **container)


def run_command(master, config, upload, **container):
    """Run what `det cmd run` sent, and return its exit status and log."""
    files = {"cluster": {"slot_ids": [], "task_type": "COMMAND"}}
    return _run(master, config, upload, files, config["entrypoint"], True, **container)


@cache
def _image(folder):
    """Return a Python that has this one's packages but not unite, as a container's has."""
    return image(folder, ("__editable__", "unite"))


def image(folder, lacking):
    """Make an environment with this one's packages, less those that start with `lacking`."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(lacking) and entry.name != "__pycache__":
            (packages / entry.name).symlink_to(entry)
    return folder / "bin/python3"


@contextmanager
def _mounted(mounts):
    """Move each host folder to its container's path meanwhile, so only one of the two exists."""
    with ExitStack() as undo:
        for mount in mounts:
            inside = Path(mount["container_path"])
            inside.parent.mkdir(parents=True, exist_ok=True)
            Path(mount["host_path"]).rename(inside)
            undo.callback(inside.rename, mount["host_path"])
        yield


def _run(master, config, upload, files, command, hook, python=None, variables=None):
    environment = dict(master.environment)
    if python:  # which lacks packages that the server has imported
        forking.leave_out(environment)
    python = python or _image(master.home / "stock-image")
    container, allocation = master.home / f"container-{uuid.uuid4().hex}", uuid.uuid4().hex
    container.mkdir()
    files["cluster"] |= dict.fromkeys(["cluster_id", "agent_id", "task_id"], "stub")
    files["cluster"] |= {"master_url": master.url, "allocation_id": allocation}
    files["cluster"] |= {"session_token": "stub"}
    for name, content in files.items():
        (container / f"{name}.json").write_text(json.dumps(content))
    (container / "sitecustomize.py").write_text(STARTUP.read_text() + SITECUSTOMIZE)
    ports = ("C10D_PORT", "INTER_TRAIN_PROCESS_COMM_PORT_1", "INTER_TRAIN_PROCESS_COMM_PORT_2")
    environment |= {name: str(free_port()) for name in ports}
    programs = [place for place in environment["PATH"].split(":") if place != str(BIN)]
    environment |= {
        "PATH": ":".join([os.path.dirname(python), *programs]),
        "PYTHONPATH": f"{container}:{STARTUP.parent}",
        "STUB_CONTAINER": os.fspath(container),
        "STUB_MODEL": os.fspath(upload),
        "XDG_CACHE_HOME": os.fspath(container / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1],
        "DET_SESSION_TOKEN": "stub",
        "DET_RESOURCES_ID": "stub",
        "DET_ALLOCATION_ID": allocation,
        "DET_PYTHON_EXECUTABLE": os.fspath(python),
    }
    script = 'set -x; source startup-hook.sh; set +x; exec "$@"' if hook else 'exec "$@"'
    with _mounted(config.get("bind_mounts", [])):
        result = subprocess.run(
            ["bash", "-ec", script, "bash", *command],
            cwd=upload,
            env=environment | (variables or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
    return result.returncode, result.stdout
