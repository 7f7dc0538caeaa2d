"""The stub master's experiments and trials, and how a real master lists them."""

import base64
import random
from dataclasses import dataclass, field

from ruamel.yaml import YAML

from tests.support.stub_searcher import Searcher

DEFAULTS = {
    "bind_mounts": [],
    "checkpoint_policy": "best",
    "description": None,
    "labels": [],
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
    "searcher": {"smaller_is_better": True, "source_checkpoint_uuid": None},
}
BUILT_IN_POLICIES = [
    {"name": "CUDA OOM", "pattern": ".*CUDA out of memory.*"},
    {"name": "ECC Error", "pattern": ".*uncorrectable ECC error encountered.*"},
]
TIME = "2024-01-01T00:00:00Z"
ENDED = ("COMPLETED", "ERROR", "CANCELED")


class Refusal(Exception):
    """Becomes an error reply, with its status and its text."""


def merged(base, changes):
    nested = {
        key: merged(base[key], value)
        for key, value in changes.items()
        if isinstance(value, dict)
        and isinstance(base.get(key), dict)
        and "type" not in value
        and not key.endswith(("_length", "_period"))
    }
    return base | changes | nested


def unpack(files, folder):
    for file in files:
        if file["type"] != ord("5"):  # which is a folder
            (folder / file["path"]).parent.mkdir(parents=True, exist_ok=True)
            (folder / file["path"]).write_bytes(base64.b64decode(file["content"]))


def _as_spaces(hyperparameters):
    """A master stores every plain value as a `const`."""
    return {
        key: {"type": "const", "val": value}
        if not isinstance(value, dict)
        else (value if "type" in value else _as_spaces(value))
        for key, value in hyperparameters.items()
    }


@dataclass
class Trial:
    id: int
    experiment: "Experiment"
    hparams: dict
    seed: int
    state: str = "ACTIVE"
    restarts: int = 0
    label: str | None = None  # the name of the log policy that it matched
    log: str = ""
    reports: list = field(default_factory=list)  # of the group, the step and the metrics
    checkpoints: list = field(default_factory=list)  # of the step and the name
    deleted: set = field(default_factory=set)  # names of checkpoints
    garbage: set = field(default_factory=set)  # names of those that the master is going to delete

    def reported(self, group):
        return {step: metrics for kind, step, metrics in self.reports if kind == group}

    def as_json(self):
        summary = {
            group: {name: {"last": value} for name, value in metrics.items()}
            for group, _, metrics in self.reports
        }
        last = max(self.reported("validation"), default=None)
        validation = {"totalBatches": last, "metrics": {"avgMetrics": {}}, "numInputs": 0}
        listed = {
            "id": self.id,
            "experimentId": self.experiment.id,
            "hparams": self.hparams,
            "restarts": self.restarts,
            "startTime": TIME,
            "state": f"STATE_{self.state.replace('ACTIVE', 'RUNNING')}",
            "totalBatchesProcessed": max(self.reported("training"), default=0),
            "summaryMetrics": summary,
            "latestValidation": None if last is None else validation,
        }
        return listed | ({"logPolicyMatched": self.label} if self.label else {})

    def metrics_as_json(self, group):
        key = "validation_metrics" if group == "validation" else "avg_metrics"
        common = {"trialId": self.id, "endTime": TIME, "archived": False, "trialRunId": 1}
        return [
            common | {"id": step, "group": group, "totalBatches": step, "metrics": {key: metrics}}
            for step, metrics in self.reported(group).items()
        ]

    def checkpoints_as_json(self):
        """Deleted ones too, and not in the order of their steps."""
        training = {"trialId": self.id, "experimentId": self.experiment.id, "hparams": self.hparams}
        training["experimentConfig"] = self.experiment.config_as_json()
        training["validationMetrics"] = {"avgMetrics": {}}
        return [
            {
                "uuid": name,
                "metadata": {"steps_completed": step},
                "reportTime": TIME,
                "resources": {},
                "state": "STATE_DELETED" if name in self.deleted else "STATE_COMPLETED",
                "training": training,
            }
            for step, name in sorted(self.checkpoints, key=lambda checkpoint: checkpoint[1])
        ]


class Experiment:
    def __init__(self, master, request):
        self.master, self.id, self.trials = master, len(master.experiments) + 1, []
        self.archived = False
        self.upload = master.home / f"upload-{self.id}"
        unpack(request["modelDefinition"], self.upload)
        written = YAML(typ="safe").load(request["config"])
        self.config = merged(DEFAULTS, written)
        self.config["log_policies"] = written.get("log_policies", []) + BUILT_IN_POLICIES
        self.config["checkpoint_storage"] = {"type": "shared_fs", "host_path": str(master.storage)}
        self.searcher = Searcher(self.config, random.Random(), self._add_trial)

    def _add_trial(self, hparams, seed):
        self.trials.append(Trial(len(self.master.trials) + 1, self, hparams, seed))
        self.master.trials.append(self.trials[-1])

    @property
    def state(self):
        """A trial that ends by itself is not replaced, so this may complete with trials to come."""
        states = {trial.state for trial in self.trials}
        if not states or states - set(ENDED):
            return "RUNNING"
        return states.pop() if len(states) == 1 else "COMPLETED"

    def go_on(self, override):
        """The change is stored, whatever the trial then makes of it."""
        changes = YAML(typ="safe").load(override) or {}
        if self.config["searcher"]["name"] == "grid" and not changes:
            for trial in (trial for trial in self.trials if trial.state != "COMPLETED"):
                trial.restarts, trial.state = 0, "ACTIVE"
            return
        if "searcher" in changes and "name" not in changes["searcher"]:
            raise Refusal(
                400,
                "parsing override config: unable to unmarshal experiment config as version 0: "
                f'json: unknown field "{next(iter(changes["searcher"]))}"',
            )
        if self.config["searcher"]["name"] != "single":
            raise Refusal(400, "Unsupported searcher type provided")
        self.config = merged(self.config, changes)
        (trial,) = self.trials
        trial.hparams, trial.restarts, trial.state = self.config["hyperparameters"], 0, "ACTIVE"

    def config_as_json(self):
        return self.config | {"hyperparameters": _as_spaces(self.config["hyperparameters"])}

    def as_json(self):
        listed = dict.fromkeys(["username", "jobId", "originalConfig"], "")
        return listed | {
            "id": self.id,
            "name": self.config["name"],
            "labels": self.config["labels"],
            "state": f"STATE_{self.state}",
            "progress": int(self.state == "COMPLETED"),
            "config": self.config_as_json(),
            "searcherType": self.config["searcher"]["name"],
            "numTrials": len(self.trials),
            "archived": self.archived,
            "projectId": 1,
            "projectOwnerId": 1,
            "startTime": TIME,
        }
