"""A Determined master on loopback, which behaves as a real one of 0.38.1 was seen to.

It takes experiments and commands from the real `det`, and runs one container at a time through the
real launcher. A test calls `run` for each trial, or `schedule` to leave that to the master.
"""

import re
import shutil
import threading
import time
from urllib.parse import parse_qs, urlsplit

from tests.support.container import launch, run_command
from tests.support.loopback import Loopback, split
from tests.support.stub_experiment import ENDED, TIME, Experiment, Refusal, unpack


def _page(name, entries):
    size = len(entries)
    return {name: entries, "pagination": {"startIndex": 0, "endIndex": size, "total": size}}


def _log_lines(text, **ids):
    common = {"id": "", "level": "LOG_LEVEL_INFO", "timestamp": TIME, **ids}
    return [{"result": common | {"message": f"{x}\n", "log": x}} for x in text.splitlines()]


class StubMaster(Loopback):
    def __init__(self, home):
        super().__init__(home)
        self.storage, self.posts, self.preempt = home / "storage", [], threading.Event()
        self.experiments, self.trials, self.commands = [], [], []
        self.running, self._closed, self._agent = None, threading.Event(), threading.Lock()

    def __exit__(self, *error):
        self._closed.set()
        with self._agent:
            super().__exit__(*error)

    def posted(self, ending):
        return [body for path, body in self.posts if path.endswith(ending)]

    def answer(self, method, address, body):
        path, query = split(address)
        if method == "POST":
            self.posts.append((path, body))
            return self._post(path, body)
        if path.endswith("/signals/preemption"):
            return {"preempt": self.preempt.wait(0 if query.get("timeout_seconds") == "0" else 1)}
        if path == "/info":
            return {"version": "0.38.1"}
        if path.endswith("/trial_metrics"):
            reports = self.trials[int(query["trialIds"]) - 1].metrics_as_json(query["group"])
            return [{"result": {"metrics": reports}}] if reports else []
        match path.split("/")[3:]:
            case ["experiments"]:  # those that have every label
                labels = set(parse_qs(urlsplit(address).query).get("labels", []))
                listed = [e.as_json() for e in self.experiments if labels <= {*e.config["labels"]}]
                return _page("experiments", listed)
            case ["trials", number] if not 0 < int(number) <= len(self.trials):
                raise Refusal(404, f"trial '{number}' not found")
            case ["experiments", number] if not 0 < int(number) <= len(self.experiments):
                raise Refusal(404, f"experiment '{number}' not found")
            case ["experiments", number]:
                return {"experiment": self.experiments[int(number) - 1].as_json()}
            case ["experiments", number, "trials"]:
                trials = self.experiments[int(number) - 1].trials
                return _page("trials", [trial.as_json() for trial in trials])
            case ["trials", number]:
                return {"trial": self.trials[int(number) - 1].as_json()}
            case ["trials", number, "checkpoints"]:
                listed = (trial := self.trials[int(number) - 1]).checkpoints_as_json()
                if trial.experiment.state in ENDED:
                    self._collect_garbage(trial)  # later than the end, and at the worst moment
                return _page("checkpoints", listed)
            case ["trials", number, "logs"]:
                return _log_lines(self.trials[int(number) - 1].log, trialId=int(number))
            case ["trials", _, "workloads"]:
                return _page("workloads", [])
            case ["checkpoints", name]:
                listed = [c for trial in self.trials for c in trial.checkpoints_as_json()]
                for checkpoint in (c for c in listed if c["uuid"] == name):
                    return {"checkpoint": checkpoint}
                raise Refusal(404, f"checkpoint '{name}' not found")
            case ["tasks", number, "logs"]:  # which the command's `det` follows to its end
                with self._agent:
                    _, log = run_command(self, *self.commands[int(number)])
                return _log_lines(log, taskId=number)
        raise Refusal(404, "Not Found")

    def _post(self, path, body):
        match path.split("/")[3:]:
            case ["experiments"]:
                experiment = Experiment(self, body)
                if not body.get("validateOnly"):
                    self.experiments.append(experiment)
                    experiment.searcher.start()
                return {"experiment": experiment.as_json(), "config": {}}
            case ["experiments", "continue"]:
                (experiment := self.experiments[body["id"] - 1]).go_on(body["overrideConfig"])
                return {"experiment": experiment.as_json()}
            case ["experiments", number, "archive"]:
                self.experiments[int(number) - 1].archived = True
            case ["commands"]:
                number = str(len(self.commands))
                unpack(body["files"], upload := self.home / f"command-{number}")
                self.commands.append((body["config"], upload))
                command = dict.fromkeys(["description", "jobId", "resourcePool", "username"], "")
                command |= {"id": number, "startTime": TIME, "state": "STATE_QUEUED"}
                return {"command": command | {"workspaceId": 1}, "config": body["config"]}
            case ["trials", _, "metrics"]:
                self._take_report(body["group"], body["metrics"])
            case ["checkpoints"]:
                self.running.checkpoints.append((body["metadata"]["steps_completed"], body["uuid"]))
        return {}

    def _take_report(self, group, report):
        trial, metrics = self.running, report["metrics"]["avgMetrics"]
        if group == "validation" and trial.experiment.searcher.rungs:
            time.sleep(0.3)  # so that a trial that does not wait for the answer asks too early
            if trial.experiment.searcher.stops(trial.id, metrics):
                trial.state = "STOPPING_COMPLETED"  # and no signal is sent
        trial.reports.append((group, report["stepsCompleted"], metrics))

    def schedule(self):
        """From now on, run every waiting trial in turn, with its start-up hook."""

        def work():
            while not self._closed.wait(0.05):
                for trial in [trial for trial in self.trials if trial.state not in ENDED][:1]:
                    with self._agent:
                        self.run(trial, hook=True)

        threading.Thread(target=work, daemon=True).start()

    def run(self, trial, **container):
        """Until it ends or is preempted. A failed trial is restarted from its last checkpoint."""
        self.running, experiment = trial, trial.experiment
        while trial.state == "ACTIVE" and not self._closed.is_set():
            status, log = launch(self, trial, **container)
            trial.log += log
            log = re.sub(r'.*"log_policies":.*', "", log)  # the line that holds the config
            matched = [p for p in experiment.config["log_policies"] if re.search(p["pattern"], log)]
            trial.label = matched[-1]["name"] if matched else trial.label
            if status == 0 and self.preempt.is_set():
                break
            if status == 0:  # also after an early exit, of which the searcher hears nothing
                trial.garbage = self._garbage_of(trial)
                trial.state = "COMPLETED"
            elif trial.restarts == experiment.config["max_restarts"] or any(
                policy.get("action") == "cancel_retries" for policy in matched
            ):
                experiment.searcher.failed(trial.id)
                trial.state = "ERROR"
            elif trial.state == "ACTIVE":
                trial.restarts += 1
            else:
                trial.state = "ERROR"
        return trial

    def _garbage_of(self, trial):
        """Keep the latest checkpoint, the best, and the latest of those with no validation."""
        searcher, scores = trial.experiment.config["searcher"], trial.reported("validation")
        sign = 1 if searcher["smaller_is_better"] else -1
        scored = [checkpoint for checkpoint in trial.checkpoints if checkpoint[0] in scores]
        best = sorted(scored, key=lambda c: sign * scores[c[0]][searcher["metric"]])[:1]
        unscored = [checkpoint for checkpoint in trial.checkpoints if checkpoint not in scored]
        return {name for _, name in set(trial.checkpoints[:-1]) - {*best, *unscored[-1:]}}

    def _collect_garbage(self, trial):
        for name in trial.garbage:
            trial.deleted.add(name)
            shutil.rmtree(self.storage / name, ignore_errors=True)
