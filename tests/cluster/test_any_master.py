"""What a user types, against the stub master, or against a real one with `make test-master`.

These tests reach the master only through `det`, `unite` and Determined's REST client.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from determined.common import api
from determined.common.api import authentication, bindings, certs

from tests.support.commands import BIN, ROOT, history, metrics, refusal, sets, unite
from tests.support.datasets import settings, write_folder
from tests.support.oracles import one_cycle_rates
from tests.support.stub_master import StubMaster
from tests.support.studies import in_this_process
from tests.support.submitting import assert_only_code, det, make_clone, small
from unite.storage.run_config import forbidden_changes
from unite.utils.yaml_files import read_yaml

ASHA = "experiments/search/asha.yaml"
TWO_TASKS = ("seg", "normal")
DOCUMENTED = [
    line.strip()
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for line in re.findall(r"^ *det .*", page.read_text().replace("\\\n", ""), re.M)
]

PLUGIN = """
import torch
from tasks import START
from unite.plugins import FusionLayer, register

@register("gate")
class Gate(FusionLayer):
    def __init__(self, channels, n_tasks):
        super().__init__()
        self.gate = torch.nn.Parameter(torch.tensor(START))

    def forward(self, maps):
        return [x + self.gate * sum(maps) for x in maps]
"""


@dataclass
class Cluster:
    environment: dict
    clone: Path
    host: Path  # a folder that the agents have too
    inside: Path  # where containers mount folders
    is_stub: bool = False

    def write(self, experiment, **changes):
        (self.clone / experiment).write_text(json.dumps(small(experiment, **changes)))

    def type(self, start, number=42, uuid="UUID", status=0):
        """Run the one line of the docs that starts so, with this cluster's paths and numbers."""
        lines = {tuple(shlex.split(x, comments=True)) for x in DOCUMENTED if x.startswith(start)}
        (words,) = lines
        places = {"/srv": str(self.host), "/mnt": str(self.inside)}
        words = [re.sub("/srv|/mnt", lambda match: places[match[0]], word) for word in words]
        words = [{"42": number, "UUID": uuid}.get(word, word) for word in words]
        return det(self, *words[1:], folder=self.clone, status=status)

    def create(self, start):
        return int(re.search(r"Created experiment (\d+)", self.type(start))[1])

    def ended(self, number):
        """Wait for the experiment to end, and return its trials as the master lists them."""
        address = api.canonicalize_master_url(os.environ["DET_MASTER"])
        session = authentication.login_with_cache(address, cert=certs.default_load(address))
        for _ in range(3000):
            state = bindings.get_GetExperiment(session, experimentId=number).experiment.state
            if state.name in ("COMPLETED", "ERROR"):
                trials = bindings.get_GetExperimentTrials(session, experimentId=number).trials
                for trial in trials:
                    trial.log = "".join(line.message for line in api.trial_logs(session, trial.id))
                return trials
            time.sleep(0.2)
        pytest.fail(f"Experiment {number} has not ended")


@pytest.fixture
def cluster(request, tmp_path, monkeypatch):
    clone = make_clone(tmp_path / "clone")
    monkeypatch.chdir(clone)
    if (address := request.config.getoption("--master")) is not None:
        if not (address and (mount := request.config.getoption("--mount"))):
            pytest.exit("Give both: make test-master MASTER=URL MOUNT=FOLDER")
        monkeypatch.setenv("DET_MASTER", address)
        with tempfile.TemporaryDirectory(dir=mount, ignore_cleanup_errors=True) as host:
            os.chmod(host, 0o755)
            yield Cluster(dict(os.environ), clone, Path(host), Path("/mnt"))
        return
    with StubMaster(tmp_path) as master:
        for name, value in master.login.items():
            monkeypatch.setenv(name, value)
        master.schedule()
        yield Cluster(master.environment, clone, tmp_path / "srv", tmp_path / "mnt", is_stub=True)


def assert_fails_once(trial, message):
    assert (trial.state.name, trial.restarts) == ("ERROR", 0), trial.log[-3000:]
    assert trial.logPolicyMatched == "Mistake"
    before_the_launchers_traceback = trial.log.partition("Traceback")[0]
    assert message in "\n".join(before_the_launchers_traceback.splitlines()[-8:])


def assert_same_run(local, pulled, cluster):
    """Only the stub's containers are sure to have this machine's torch, and so its numbers."""
    here, there = (read_yaml(run / "config.yaml") for run in (local, pulled))
    assert forbidden_changes(there, here | {"SEED": there["SEED"]}, ["RUN.seed"]) == []
    assert [e["step"] for e in history(local)] == [e["step"] for e in history(pulled)]
    assert {"torch", "numpy"} <= there["RUN"]["versions"].keys()
    if cluster.is_stub:
        assert there["RUN"]["versions"] == here["RUN"]["versions"]
        assert metrics(local) == metrics(pulled)


def test_every_det_line_of_the_docs_is_typed_in_this_file():
    starts = re.findall(r'"(det [^"]+)"', Path(__file__).read_text())
    assert [line for line in DOCUMENTED if not line.startswith(tuple(starts))] == []


def test_the_test_modes_pass(cluster):
    cluster.write("const.yaml", optimizations={"aggregation_frequency": 2})
    assert "test succeeded" in cluster.type("det experiment create --test")


def test_the_local_test_mode_needs_no_master(cluster, tmp_path):
    cluster.write("const.yaml")
    cluster.environment = cluster.environment | {"XDG_DATA_HOME": str(tmp_path / "data")}
    assert "The test experiment passed" in cluster.type("det experiment create --local --test")
    (code,) = tmp_path.glob("data/determined/*/code")
    assert (code / "experiments/configs/rooms.yaml").is_file()
    assert_only_code(code)


def test_a_run_on_mounted_data_is_pulled_continued_and_used(cluster):
    write_folder(cluster.host / "mydata")
    mount = {"host_path": f"{cluster.host}/mydata", "container_path": f"{cluster.inside}/mydata"}
    cluster.write(
        "const.yaml",
        hyperparameters=settings(cluster.inside / "mydata"),
        bind_mounts=[mount],
        min_validation_period={"epochs": 3},  # so that the run ends on a checkpoint's step alone
    )
    number, run = cluster.create("det experiment create const.yaml"), cluster.clone / "runs/pulled"
    cluster.type("det experiment wait", number)
    # The master also keeps the latest checkpoint of those that have no validation.
    assert "completed. New checkpoints: 2." in unite("pull", number, "--out", run).stdout
    scored_here = json.loads(unite("evaluate", run, "--json").stdout)
    assert scored_here["mIoU"] == pytest.approx(metrics(run)["mIoU"], abs=0.05)
    assert scored_here["mean"] == pytest.approx(metrics(run)["mean"], rel=1e-3)
    first = history(run)
    assert first[-1]["kind"] == "validation"

    cluster.type("det experiment continue", number)
    (trial,) = cluster.ended(number)
    assert (trial.state.name, trial.restarts) == ("COMPLETED", 0), trial.log
    unite("pull", number, "--out", run)
    assert (history(run)[: len(first)], history(run)[-1]["epoch"]) == (first, 5)
    assert "New checkpoints: 0." in unite("pull", number, "--out", run).stdout
    result = unite("report", run, "--out", "report.html")
    assert "no pictures" not in result.stderr
    assert re.search(r'alt="[^"]*mIoU', Path("report.html").read_text())
    assert "--from" in refusal("train", ROOT / "const.yaml", "--out", run, "--resume")

    changes = ["--config=hyperparameters.global_batch_size=3", "--config=scheduling_unit=5"]
    changes += ["--config=hyperparameters.MODEL.SHORTCUT=false"]
    det(cluster, "experiment", "continue", number, *changes)
    changed = "MODEL.SHORTCUT was True and is now False; global_batch_size was 2 and is now 3"
    assert_fails_once(*cluster.ended(number), changed)
    assert changed in unite("pull", number, "--out", run).stdout
    assert "global_batch_size: 2" in (run / "config.yaml").read_text()

    latest = re.search(r"latest.*checkpoints/(\S+)", (run / "checkpoints.txt").read_text())[1]
    cluster.type("det checkpoint download", uuid=latest)
    assert "step 10 of 10" in unite("export", "checkpoint", "--out", "model.pth").stderr


@pytest.mark.parametrize("seeds", [1, 2])
@pytest.mark.slow("2")
@pytest.mark.usefixtures("no_plugins")
def test_a_study_gives_the_same_folder_there_and_here(cluster, tmp_path, monkeypatch, seeds):
    """The plug-in lies outside the clone, and imports a module that is named as one of unite's."""
    (mine := tmp_path / "mine").mkdir()
    (mine / "gate.py").write_text(PLUGIN)
    (mine / "tasks.py").write_text("START = 0.25")
    monkeypatch.syspath_prepend(mine)
    monkeypatch.setitem(sys.modules, "tasks", None)
    del sys.modules["tasks"]
    changes = {"searcher": {"max_length": {"epochs": 1}}, "hyperparameters": {"ROOMS.N_VAL": 2}}
    if seeds > 1:
        data = write_folder(cluster.host / "mydata")
        changes["hyperparameters"] = settings(inside := cluster.inside / "mydata", tasks=TWO_TASKS)
        changes["bind_mounts"] = [{"host_path": str(data), "container_path": str(inside)}]
    cluster.write("const.yaml", **changes)
    rows = {"single": {"alone": True}, "gate": {"MODEL.FUSION": "gate", "start_from": "single"}}
    study = {"experiment": str(cluster.clone / "const.yaml"), "PLUGINS": ["gate.py"], "rows": rows}
    first = 7 if cluster.is_stub else int(time.time())  # a real master has the last test's runs
    (mine / "study.yaml").write_text(json.dumps(study | {"seeds": [first, first - 1][:seeds]}))
    trained_here = in_this_process(monkeypatch)

    def compare(out, *options):
        return unite("compare", mine / "study.yaml", "--out", tmp_path / out, "--json", *options)

    master = ["--master", os.environ["DET_MASTER"]]
    there = json.loads(compare("there", *master).stdout)
    again = compare("on another machine", *master)
    assert (json.loads(again.stdout), "Submitted" in again.stderr) == (there, False)
    assert (json.loads(compare("there").stdout), trained_here) == (there, [])

    here = json.loads(compare("here").stdout)
    assert len(trained_here) == 3 * seeds
    for name in trained_here:
        assert_same_run(tmp_path / "here" / name, tmp_path / "there" / name, cluster)
    for name in ("study.json", "table.csv", "table.tex") if cluster.is_stub else ["study.json"]:
        assert (tmp_path / "here" / name).read_text() == (tmp_path / "there" / name).read_text()
    assert here == there or not cluster.is_stub


def test_a_command_runs_on_the_cluster(cluster, tiny_run):
    shutil.copytree(tiny_run, cluster.host / "work/run")
    (cluster.host / "work/photos").mkdir()
    shutil.copy(tiny_run / "samples.png", cluster.host / "work/photos/a.png")
    (cluster.host / "work").chmod(0o777)
    assert "Predicted 1 image" in cluster.type("det cmd run")
    assert (cluster.host / "work/predictions/seg/a.png").is_file()


@pytest.mark.slow
def test_python_runs_the_command_from_the_uploaded_folder(cluster):
    said = det(cluster, "cmd", "run", "-c", ".", "--", "python3", "-m", "unite", "--version")
    assert subprocess.check_output([BIN / "unite", "--version"], text=True) in said


def test_a_length_in_records_has_a_schedule_that_spans_it(cluster):
    cluster.write(
        "distributed.yaml",
        hyperparameters={"global_batch_size": 5},
        searcher={"max_length": {"records": 100}},
        min_validation_period={"records": 50},
        min_checkpoint_period={"records": 50},
    )
    cluster.ended(number := cluster.create("det experiment create distributed.yaml"))
    unite("pull", number, "--out", "run")
    rates = {e["step"]: e["lr_trunk"] for e in history(Path("run")) if e["kind"] == "training"}
    assert list(rates) == list(range(2, 21, 2))
    assert list(rates.values()) == pytest.approx(one_cycle_rates(0.003, 20)[1::2])


def test_a_mistyped_setting_fails_once(cluster):
    cluster.write("const.yaml", hyperparameters={"BASE_RL": 0.1})
    trials = cluster.ended(cluster.create("det experiment create const.yaml"))
    assert_fails_once(*trials, "Did you mean BASE_LR")


def test_a_search_with_two_lengths_is_refused_there_and_here(cluster):
    cluster.write(ASHA, searcher={"max_time": 4, "max_trials": 1})
    message = "searcher.max_length is 2 epochs, but searcher.max_time is 4"
    (trial,) = cluster.ended(cluster.create("det experiment create experiments/search"))
    assert_fails_once(trial, message)
    assert trial.totalBatchesProcessed == 0
    for command in ("search", "train"):
        assert message in refusal(command, shutil.copy(ASHA, ".."), "--out", command)


def test_a_search_is_pulled_with_a_recipe_that_trains_from_any_folder(cluster, tmp_path):
    held_out = {"TRAIN.HOLDOUT": 0.15}
    cluster.write(ASHA, searcher={"max_time": 2, "max_trials": 2}, hyperparameters=held_out)
    trials = cluster.ended(number := cluster.create("det experiment create experiments/search"))
    out = tmp_path / "search"
    rows = json.loads(unite("pull", number, "--out", out, "--json").stdout)["search"]["trials"]
    assert {row["trial"]: row["steps"] for row in rows} == {
        trial.id: trial.totalBatchesProcessed for trial in trials
    }
    best = out / rows[0]["run"]
    seed, again = read_yaml(best / "config.yaml")["RUN"]["seed"], tmp_path / "again"
    unite("train", out / "best.yaml", "--out", again, "--seed", seed, *sets(held_out))
    assert_same_run(again, best, cluster)
    unite("train", out / "best.yaml", "--out", tmp_path / "next", "--from", best, "--batches", 1)
