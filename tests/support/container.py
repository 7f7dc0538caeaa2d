"""Running a trial as its container would."""

import json
import os
import socket
import subprocess
import sys
import uuid
from pathlib import Path

STARTUP = Path(__file__).with_name("startup") / "sitecustomize.py"

# Determined reads a container's files from fixed paths.
SITECUSTOMIZE = """
import os, sys
READERS = (
    "determined.exec.harness", "determined.exec.launch", "determined.launch.torch",
    "unite.training.needs",
)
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


def launch(master, trial, python=sys.executable, hook=False, gpus=False, variables=None):
    """Returns the exit status and the log. With `gpus`, the master gives each slot one."""
    container, allocation = master.home / "container", uuid.uuid4().hex
    container.mkdir(exist_ok=True)
    master.storage.mkdir(exist_ok=True)
    storage = {"type": "directory", "container_path": str(master.storage)}
    slots = master.config["resources"]["slots_per_trial"]
    source = (0, master.config["searcher"].get("source_checkpoint_uuid"))
    step, checkpoint = trial.checkpoints[-1] if trial.checkpoints else source
    files = {
        "cluster": {
            **dict.fromkeys(["cluster_id", "agent_id", "task_id", "session_token"], "stub"),
            "master_url": master.url,
            "slot_ids": list(range(slots)),
            "allocation_id": allocation,
            "task_type": "TRIAL",
            "latest_checkpoint": checkpoint,
        },
        "trial": {
            **dict.fromkeys(["experiment_id", "trial_run_id"], 1),
            "trial_id": trial.id,
            "trial_seed": trial.seed,
            "hparams": trial.hparams,
            "config": master.config | {"checkpoint_storage": storage},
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
    for name, content in files.items():
        (container / f"{name}.json").write_text(json.dumps(content))
    (container / "sitecustomize.py").write_text(STARTUP.read_text() + SITECUSTOMIZE)
    ports = ("C10D_PORT", "INTER_TRAIN_PROCESS_COMM_PORT_1", "INTER_TRAIN_PROCESS_COMM_PORT_2")
    environment = master.environment | {name: str(free_port()) for name in ports}
    environment |= {
        "PATH": f"{os.path.dirname(python)}:{environment['PATH']}",
        "PYTHONPATH": os.fspath(container),
        "STUB_CONTAINER": os.fspath(container),
        "STUB_MODEL": os.fspath(master.upload),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1],
        "DET_SESSION_TOKEN": "stub",
        "DET_RESOURCES_ID": "stub",
        "DET_ALLOCATION_ID": allocation,
        "DET_PYTHON_EXECUTABLE": os.fspath(python),
    }
    script = "source startup-hook.sh\n" * hook + "exec python3 -m determined.exec.launch"
    result = subprocess.run(
        ["bash", "-ec", script],
        cwd=master.upload,
        env=environment | (variables or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    return result.returncode, result.stdout
