"""Just enough of a Determined master, on loopback, to submit an experiment and run its trial."""

import base64
import json
import os
import socket
import subprocess
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.commands import offline_environment

DEFAULTS = {
    "checkpoint_policy": "best",
    "min_checkpoint_period": {"batches": 0},
    "min_validation_period": {"batches": 0},
    "optimizations": {
        "aggregation_frequency": 1,
        "average_aggregated_gradients": True,
        "gradient_compression": False,
    },
    "perform_initial_validation": False,
    "profiling": {"enabled": False},
    "scheduling_unit": 100,
}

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
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, master = self.path.partition("?")[0], self.server
        if path.endswith("/signals/preemption"):
            self._answer(
                {"preempt": master.preempt.wait(0 if "seconds=0" in self.path.lower() else 1)}
            )
        elif path.endswith("/info"):
            self._answer({"version": "0.38.1"})
        elif "/trials/" in path:
            self._answer({"trial": {}})
        else:
            self._answer({"error": "not found"}, 404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        self.server.posts.append((self.path, body))
        if self.path.endswith("/experiments"):
            fields = [
                "name",
                "startTime",
                "state",
                "username",
                "searcherType",
                "jobId",
                "originalConfig",
            ]
            experiment = dict.fromkeys(fields, "") | {"state": "STATE_ACTIVE", "config": {}}
            experiment |= {"id": 1, "archived": False, "numTrials": 0, "projectId": 1}
            self._answer({"experiment": experiment | {"projectOwnerId": 1}, "config": {}})
        else:
            self._answer({})

    def _answer(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class StubMaster(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.home, self.posts, self.preempt = home, [], threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = offline_environment(home) | {
            "DET_MASTER": self.url,
            "DET_USER": "user",
            "DET_USER_TOKEN": "token",
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # a trial that ends drops its long poll

    def posted(self, ending):
        return [body for path, body in self.posts if path.endswith(ending)]

    def unpack(self, folder):
        """Write out the last submission's upload."""
        for file in self.posted("/experiments")[-1]["modelDefinition"]:
            if file["type"] != ord("5"):
                (folder / file["path"]).parent.mkdir(parents=True, exist_ok=True)
                (folder / file["path"]).write_bytes(base64.b64decode(file["content"]))

    def launch(self, model, config, slots=1, checkpoint=None, step=0):
        """Run the trial as its container would."""
        container, allocation = self.home / "container", uuid.uuid4().hex
        container.mkdir(exist_ok=True)
        (self.home / "storage").mkdir(exist_ok=True)
        storage = {"type": "directory", "container_path": str(self.home / "storage")}
        files = {
            "cluster": {
                **dict.fromkeys(["cluster_id", "agent_id", "task_id", "session_token"], "stub"),
                "master_url": self.url,
                "slot_ids": list(range(slots)),
                "allocation_id": allocation,
                "task_type": "TRIAL",
                "latest_checkpoint": checkpoint,
            },
            "trial": {
                **dict.fromkeys(["trial_id", "experiment_id", "trial_seed", "trial_run_id"], 1),
                "hparams": config["hyperparameters"],
                "config": DEFAULTS | config | {"checkpoint_storage": storage},
                "steps_completed": step,
                "debug": False,
                "inter_node_network_interface": None,
            },
            "rendezvous": {
                "container_addrs": ["127.0.0.1"],
                "container_rank": 0,
                "container_slot_counts": [slots],
            },
            "resources": {"gpu_uuids": []},
        }
        for name, content in files.items():
            (container / f"{name}.json").write_text(json.dumps(content))
        (container / "sitecustomize.py").write_text(SITECUSTOMIZE)
        ports = ("C10D_PORT", "INTER_TRAIN_PROCESS_COMM_PORT_1", "INTER_TRAIN_PROCESS_COMM_PORT_2")
        environment = self.environment | {name: str(free_port()) for name in ports}
        environment |= {
            "PYTHONPATH": os.fspath(container),
            "STUB_CONTAINER": os.fspath(container),
            "STUB_MODEL": os.fspath(model),
            "CUDA_VISIBLE_DEVICES": "",
            "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1],
            "DET_SESSION_TOKEN": "stub",
            "DET_RESOURCES_ID": "stub",
            "DET_ALLOCATION_ID": allocation,
        }
        result = subprocess.run(
            [sys.executable, "-m", "determined.exec.launch"],
            cwd=model,
            env=environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr
