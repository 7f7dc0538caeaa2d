"""A Determined master on loopback, as the source of 0.38.1 says that one behaves.

It takes an experiment from the real `det`, and runs its trials in turn through the real launcher.
"""

import base64
import json
import random
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ruamel.yaml import YAML

from tests.support.commands import offline_environment
from tests.support.container import launch
from tests.support.stub_searcher import Searcher

DEFAULTS = {
    "checkpoint_policy": "best",
    "log_policies": [{"name": "CUDA OOM", "pattern": ".*CUDA out of memory.*", "action": None}],
    "max_restarts": 5,
    "min_checkpoint_period": {"batches": 0},
    "min_validation_period": {"batches": 0},
    "optimizations": {
        "aggregation_frequency": 1,
        "average_aggregated_gradients": True,
        "gradient_compression": False,
    },
    "perform_initial_validation": False,
    "profiling": {"enabled": False},
    "reproducibility": {"experiment_seed": 0},
    "resources": {"slots_per_trial": 1},
    "scheduling_unit": 100,
}
_START = "2024-01-01T00:00:00Z"


@dataclass
class Trial:
    id: int
    hparams: dict
    seed: int
    state: str = "ACTIVE"
    restarts: int = 0
    label: str | None = None  # the name of the log policy that it matched
    log: str = ""
    reports: list = field(default_factory=list)  # of the group, the step and the metrics
    checkpoints: list = field(default_factory=list)  # of the step and the name

    def reported(self, group):
        return {step: metrics for own, step, metrics in self.reports if own == group}

    def as_json(self):
        summary = {
            group: {name: {"last": value} for name, value in metrics.items()}
            for group, _, metrics in self.reports
        }
        last = max(self.reported("validation"), default=None)
        validation = {"totalBatches": last, "metrics": {"avgMetrics": {}}, "numInputs": 0}
        return {
            "id": self.id,
            "experimentId": 1,
            "hparams": self.hparams,
            "restarts": self.restarts,
            "startTime": _START,
            "state": f"STATE_{self.state.replace('ACTIVE', 'RUNNING')}",
            "totalBatchesProcessed": 0,
            "logPolicyMatched": self.label,
            "summaryMetrics": summary,
            "latestValidation": None if last is None else validation,
        }


def merged(base, changes):
    own = {
        key: merged(base[key], value)
        for key, value in changes.items()
        if isinstance(value, dict)
        and isinstance(base.get(key), dict)
        and not key.endswith(("_length", "_period"))
    }
    return base | changes | own


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, master = self.path.partition("?")[0], self.server
        if path.endswith("/signals/preemption"):
            self._answer(
                {"preempt": master.preempt.wait(0 if "seconds=0" in self.path.lower() else 1)}
            )
        elif path.endswith("/info"):
            self._answer({"version": "0.38.1"})
        elif path.endswith("/workloads"):
            self._answer({"workloads": [], "pagination": {"endIndex": 0, "total": 0}})
        elif number := re.search(r"/trials/(\d+)$", path):
            self._answer({"trial": master.trials[int(number[1]) - 1].as_json()})
        else:
            self._answer({"error": "not found"}, 404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        master, answer = self.server, {}
        master.posts.append((self.path, body))
        if self.path.endswith(("/experiments", "/experiments/continue")):
            master.create(body) if "config" in body else master.go_on(body)
            names = ["name", "username", "searcherType", "jobId", "originalConfig"]
            experiment = dict.fromkeys(names, "") | {"state": "STATE_ACTIVE", "config": {}}
            experiment |= {"id": 1, "archived": False, "numTrials": 0, "projectId": 1}
            experiment |= {"projectOwnerId": 1, "startTime": _START}
            answer = {"experiment": experiment, "config": {}}
        elif self.path.endswith("/metrics"):
            master.take_report(body["group"], body["metrics"])
        elif self.path.endswith("/checkpoints"):
            master.running.checkpoints.append((body["metadata"]["steps_completed"], body["uuid"]))
        self._answer(answer)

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
        self.upload, self.storage = home / "upload", home / "storage"
        self.trials, self.running = [], None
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

    def create(self, request):
        for file in request["modelDefinition"]:
            if file["type"] != ord("5"):
                (self.upload / file["path"]).parent.mkdir(parents=True, exist_ok=True)
                (self.upload / file["path"]).write_bytes(base64.b64decode(file["content"]))
        given = YAML(typ="safe").load(request["config"])
        self.config = merged(DEFAULTS, given)
        self.config["log_policies"] = DEFAULTS["log_policies"] + given.get("log_policies", [])
        self.searcher = Searcher(self.config, random.Random(), self._add_trial)
        self.searcher.start()

    def go_on(self, request):
        """The one trial gets whatever the new config says, unchecked."""
        self.config = merged(self.config, YAML(typ="safe").load(request["overrideConfig"]))
        (trial,) = self.trials
        trial.hparams, trial.state, trial.restarts = self.config["hyperparameters"], "ACTIVE", 0

    def _add_trial(self, hparams, seed):
        self.trials.append(Trial(len(self.trials) + 1, hparams, seed))

    def take_report(self, group, report):
        trial, metrics = self.running, report["metrics"]["avgMetrics"]
        if group == "validation":
            time.sleep(0.3)  # so that a trial that does not wait for the answer asks too early
            if self.searcher.stops(trial.id, metrics):
                trial.state = "STOPPING_COMPLETED"  # and no signal is sent
        trial.reports.append((group, report["stepsCompleted"], metrics))

    def run(self, trial, **container):
        """Until it ends or is preempted. A failed trial is restarted from its last checkpoint."""
        self.running = trial
        while trial.state == "ACTIVE":
            status, log = launch(self, trial, **container)
            trial.log += log
            log = re.sub(r".*New trial runner in.*", "", log)  # the line that holds the config
            matched = [p for p in self.config["log_policies"] if re.search(p["pattern"], log)]
            trial.label = matched[-1]["name"] if matched else trial.label
            if status == 0 and self.preempt.is_set():
                break
            if status == 0:  # also after an early exit, of which the searcher hears nothing
                trial.state = "COMPLETED"
            elif trial.restarts == self.config["max_restarts"] or any(
                policy["action"] == "cancel_retries" for policy in matched
            ):
                trial.state = "ERROR"
                self.searcher.failed(trial.id)
            elif trial.state == "ACTIVE":
                trial.restarts += 1
            else:
                trial.state = "ERROR"
        return trial
