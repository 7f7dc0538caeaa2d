"""Plug-ins, written as docs/extending.md shows them."""

import json
import re
import shutil
import sys

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader

from tests.support.commands import (
    CONST,
    ROOT,
    SMALL_OWN_DATA,
    TINY,
    figures,
    history,
    metrics,
    refusal,
    sets,
    unite,
)
from tests.support.datasets import frame, frames, save, settings, write_folder
from tests.support.searches import write_search
from tests.support.studies import in_this_process
from tests.support.submitting import submit
from unite import UserError
from unite.building import build, splits
from unite.building.experiment import Overrides, load_experiment
from unite.building.resolve import resolve
from unite.data.sampling.batches import TrainingBatches
from unite.plugins import FusionLayer, Head, Option, Task, Trunk, check_part, register
from unite.settings.layers import Layer
from unite.utils.parts import plugged_in

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)
PARTS_PY, CHECK_PY, _, _, NETWORK_PY, TASK_PY, *LATER = EXAMPLES  # see training/test_objective.py
TRANSFORM_PY, CALLBACK_PY, WRITER_PY, FORMAT_PY = LATER
MINE = {"MODEL.FUSION": "gated", "OPTIONS.gated.START": 0.1, "TASKS.seg.LOSS": "focal"}
NAMED = ("--set", "PLUGINS=my_parts.py")


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch, no_plugins):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_parts.py").write_text(PARTS_PY + NETWORK_PY + TASK_PY)


def test_every_kind_of_part_works_in_every_command_once_it_is_named(tmp_path, no_plugins):
    data = write_folder(tmp_path / "data")
    for split, index, maps in frames([(40, 48)] * 3):
        save(data / f"{split}/saliency/{index}.png", maps["seg"] > 2)
    chosen = settings(data) | MINE | {"MTL.TASKS": "[seg, saliency]", "MODEL.HEAD": "linear"}
    chosen |= {"MTL.BACKBONE_TYPE": "strided", "OPTIONS.strided.WIDTH": 4}
    train = ["train", CONST, "--out", "run", *TINY, *sets(chosen)]
    unite(*train, "--batches", 3, "--slots", 2, *NAMED)

    no_plugins()
    for command in (["evaluate", "run"], [*train, "--resume"]):
        assert "PLUGINS" in refusal(*command)
    assert "the fusion layer 'gated'" in (message := refusal("evaluate", "run"))
    assert "--set 'PLUGINS=[my_parts.py]'" in message
    assert not plugged_in()
    scores = figures(unite("evaluate", "run", "--json", *NAMED).stdout)
    assert scores == pytest.approx(metrics(tmp_path / "run"), abs=0.02)
    assert "OPTIONS.gated.START cannot change" in refusal(
        "evaluate", "run", "--set", "OPTIONS.gated.START=1"
    )
    unite("predict", "run", data / "val/images", "--out", "predictions")
    truth = np.stack(
        [maps["seg"] > 2 for split, _, maps in frames([(40, 48)] * 3) if split == "val"]
    )
    guess = np.stack([np.load(f"predictions/saliency/{index}.npy") for index in (100, 101, 102)])
    assert scores["saliency_error"] == pytest.approx(np.abs(guess - truth).mean(), rel=1e-4)
    unite("report", "run", "--out", "report.html")
    assert "saliency_error" in (tmp_path / "report.html").read_text()
    unite("export", "run", "--out", "model.pt2", "--size", 40, 48)
    started = unite("train", CONST, "--out", "next", "--from", "run", "--batches", 1, *sets(chosen))
    assert "saliency keeps all of its tensors" in started.stderr

    no_plugins()
    result = unite("evaluate", "model.pt2", "--trust", "--json", "--set", f"DATASET_DIR={data}")
    assert json.loads(result.stdout)["mIoU"] == pytest.approx(scores["mIoU"], abs=0.05)
    assert "the kind saliency are left out" in result.stderr
    assert not plugged_in()

    edited = (tmp_path / "my_parts.py").read_text().replace("nn.ReLU()", "nn.Tanh()")
    (tmp_path / "my_parts.py").write_text(edited)
    assert "differs from the trained one's" in refusal("evaluate", "run", *NAMED)


def test_only_training_needs_a_loss(tmp_path, no_plugins, tiny_run):
    focal = ["--epochs", 2, *TINY, *NAMED, "--set", "TASKS.seg.LOSS=focal"]
    unite("train", CONST, "--out", "plain", *focal, "--set", "OPTIONS.focal.GAMMA=0")
    assert history(tmp_path / "plain") == [pytest.approx(e, abs=0.02) for e in history(tiny_run)]
    unite("train", CONST, "--out", "run", *focal)
    assert history(tmp_path / "run")[0]["seg_loss"] < 0.9 * history(tiny_run)[0]["seg_loss"]
    no_plugins()
    assert figures(unite("evaluate", "run", "--json").stdout) == pytest.approx(
        metrics(tmp_path / "run"), abs=0.02
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"OPTIONS.gated.START": 2}, "START must be at most 1"),
        ({"OPTIONS.gated.STRAT": 1}, "Did you mean OPTIONS.gated.START"),
        ({"OPTIONS.strided.WIDTH": 1.5}, "a whole number from 1"),
        ({"TASKS.normal.LOSS": "focal"}, "is for tasks of the kind seg"),
        ({"MODEL.HEAD": "liner"}, "Did you mean linear"),
        ({"MTL.BACKBONE_TYPE": "timm/convnext_tiny"}, "written as timm:convnext_tiny"),
        ({"PLUGINS": "absent.py"}, "absent.py is not a file"),
        ({"PLUGINS": "no_such_module"}, "cannot be imported"),
    ],
)
def test_a_wrong_option_or_name_is_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        resolve([Layer({"PLUGINS": "my_parts.py"} | changes, "test", tmp_path)])


def test_a_search_ranges_over_an_option_and_a_comparison_lists_the_layer(tmp_path, monkeypatch):
    spaces = MINE | {"PLUGINS": "my_parts.py"}
    spaces["OPTIONS.gated.START"] = {"type": "categorical", "vals": [0, 1]}
    search = write_search(tmp_path, spaces, {"name": "grid", "max_length": {"batches": 1}})
    trials = json.loads(unite("search", search, "--out", "search", "--json").stdout)["trials"]
    assert {trial["settings"]["OPTIONS.gated.START"] for trial in trials} == {0, 1}
    assert trials[0]["metrics"] != trials[1]["metrics"]

    started = in_this_process(monkeypatch)
    options = ["--out", "compared", "--seeds", 1, "--rows", "gated"]
    table = unite("compare", "search/best.yaml", *options).stdout
    assert started == ["seg-0", "normal-0", "gated-0"]
    assert re.search(r"^\| gated .*\| [+−]\d", table, re.M)


@pytest.mark.slow
def test_a_plugin_beside_the_trial_is_uploaded_and_pulled_without_running(master, monkeypatch):
    trial = submit(master, "const.yaml", hyperparameters=MINE | {"PLUGINS": ["my_parts.py"]})
    shutil.copy("my_parts.py", trial.experiment.upload)
    assert master.run(trial, hook=True).state == "COMPLETED", trial.log
    for name, value in master.login.items():
        monkeypatch.setenv(name, value)
    unite("pull", 1, "--out", "run")
    assert not plugged_in()
    score = json.loads(unite("evaluate", "run", "--json", *NAMED).stdout)["mean"]
    assert score == pytest.approx(trial.reported("validation")[6]["mean"], rel=1e-3)


def test_an_installed_plugin_needs_no_naming(tmp_path, monkeypatch):
    (record := tmp_path / "my_parts-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: my_parts\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[unite.plugins]\nmine = my_parts\n")
    monkeypatch.syspath_prepend(tmp_path)
    parts = sys.modules["unite.utils.parts"]
    monkeypatch.setattr(parts, "_installed", parts._installed.__wrapped__)
    try:
        net = build.network(resolve([Layer(MINE | {"MTL.BACKBONE_TYPE": "Mini"}, "test")]))
    finally:
        del sys.modules["my_parts"]
    assert net.fusions[0].gates.flatten()[0].item() == pytest.approx(0.1)


def test_mlflow_and_tensorboard_get_every_report(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    (tmp_path / "my_parts.py").write_text(CALLBACK_PY)
    unite("train", CONST, "--out", "run", "--epochs", 2, *TINY, *NAMED)
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (run,) = client.search_runs(client.get_experiment_by_name("unite").experiment_id)
    assert (run.info.status, run.data.params["BASE_LR"]) == ("FINISHED", "0.003")
    curves = EventAccumulator("run/tensorboard").Reload()
    assert not [tag for tag in curves.Tags()["scalars"] if "Determined" in tag]
    for kind, name, tag in (
        ("training", "seg_loss", "seg/training loss"),
        ("validation", "mean", "normal/validation mean (degrees, the mean angle off)"),
    ):
        expected = {e["step"]: e[name] for e in history(tmp_path / "run") if e["kind"] == kind}
        tracked = client.get_metric_history(run.info.run_id, f"{kind}/{name}")
        assert {point.step: point.value for point in tracked} == expected
        assert {point.step: point.value for point in curves.Scalars(tag)} == pytest.approx(expected)


@pytest.mark.parametrize(
    "name", ["strided", *(pytest.param(n, marks=pytest.mark.slow) for n in ("linear", "focal"))]
)
def test_the_guides_parts_keep_the_contract(name):
    assert check_part(name, settings={"PLUGINS": "my_parts.py"})[-1] == "export"


def test_the_guides_check_runs_and_passes_a_kind_of_task(capsys):
    exec(CHECK_PY, {})
    assert "'save and load'" in capsys.readouterr().out
    assert "scores and files" in check_part("saliency")


class Faulty(FusionLayer):
    options = (Option("FAULT", ""),)

    def __init__(self, channels, n_tasks, fault):
        super().__init__()
        self.fault, self.noise = fault, 1 + torch.rand(channels, 1, 1) * (fault == "state")
        self.unused = nn.Parameter(torch.zeros(1), requires_grad=fault == "unused")

    def forward(self, maps):
        if self.fault == "square":
            return [x + x.mT for x in maps]
        return [x * self.noise for x in maps]


class Shifted(Trunk):
    def __init__(self, output_stride):
        pad, conv = nn.ZeroPad2d((0, 8, 0, 8)), nn.Conv2d(3, 4, 9, 4)
        super().__init__([nn.Sequential(pad, conv), nn.Conv2d(4, 4, 3, 1, 1)], [4, 4], 4)


class TooNarrow(Head):
    def __init__(self, trunk, n_outputs):
        super().__init__()

    def forward(self, x, stages, image):
        return x[:, :1]


@pytest.mark.parametrize(
    ("part", "fault", "check"),
    [
        (TooNarrow, "", "shapes"),
        (Faulty, "square", "odd sizes"),
        (Faulty, "unused", "gradients"),
        (Shifted, "", "no shift"),
        (Faulty, "state", "save and load"),
    ],
)
def test_the_contract_finds_each_fault(part, fault, check):
    register("faulty")(part)
    with pytest.raises(UserError, match=f"faulty fails the check of {check}"):
        check_part("faulty", settings={"OPTIONS.faulty.FAULT": fault} if fault else {})


def test_a_name_is_not_taken_twice_and_a_notebooks_part_stays_in_its_process():
    with pytest.raises(UserError, match="unite already has a part called 'nddr'"):
        register("nddr")(Faulty)
    register("faulty")(type("InANotebook", (Faulty,), {"__module__": "__main__"}))
    train = ["train", CONST, "--batches", 1, *TINY, "--set", "MODEL.FUSION=faulty"]
    assert "a file of its own" in refusal(*train, "--out", "two", "--slots", 2)
    unite(*train, "--out", "one")


def test_a_role_outside_training_has_its_names_to_itself():
    for role in ("first role", "second role"):
        register("nddr")(type("Part", (), {"role": role}))
        assert list(plugged_in([role])) == ["nddr"]
    assert not plugged_in()
    with pytest.raises(UserError, match="unite already has a part called 'nddr'"):
        register("nddr")(TooNarrow)


@pytest.mark.parametrize(
    ("base", "option", "message"),
    [
        (Head, Option("width", 1), "in capitals"),
        (Head, Option("WIDTH", 1, minimum=2), "The default in mine"),
        (Task, Option("BASELINE", 1.0), "Another kind of task has an option BASELINE"),
    ],
)
def test_an_option_that_cannot_become_a_setting_is_refused(base, option, message):
    register("mine")(type("Mine", (base,), {"options": (option,), "__module__": __name__}))
    with pytest.raises(UserError, match=message):
        resolve([])


def test_a_plugin_may_have_the_name_and_the_options_of_instances(tmp_path, no_plugins):
    tasks = {"MTL.TASKS": "[instances]"}
    unite("train", CONST, "--out", "run", "--batches", 1, *TINY, *sets(tasks))
    clashing = TASK_PY.replace("import Task", "import Option, Task")
    clashing = clashing.replace("n_outputs = 1", 'n_outputs, options = 1, [Option("CLASSES", 2)]')
    (tmp_path / "my_parts.py").write_text(clashing)
    both = {"TASKS.saliency.CLASSES": 3, "TASKS.instances.CLASSES": ["wall"]}
    chosen = settings(tmp_path, tasks=["saliency", "instances"], PLUGINS="my_parts.py") | both
    built = build.tasks(resolve([Layer(chosen, "the test")]))
    assert (built["saliency"].classes, built["instances"].label_kind.classes) == (3, ("wall",))
    no_plugins()
    (tmp_path / "my_parts.py").write_text(TASK_PY.replace('"saliency"', '"instances"'))
    assert "Open it without that plug-in" in refusal("evaluate", "run", *NAMED)


def test_the_manuals_transform_keeps_the_contract(tmp_path):
    (tmp_path / "haze.py").write_text(TRANSFORM_PY)
    assert check_part("haze", settings={"PLUGINS": "haze.py"}) == ["repeatable images"]


def test_the_manuals_output_format(tmp_path, tiny_run):
    (tmp_path / "my_parts.py").write_text(WRITER_PY)
    save(tmp_path / "photo.png", frame(0)["image"])
    unite("predict", tiny_run, "photo.png", "--out", "out", "--format", "tiffs", *NAMED)
    mask = np.asarray(Image.open("out/seg/photo.png"))
    np.testing.assert_array_equal(tifffile.imread("out/tiffs/photo.tif"), mask)
    assert (tmp_path / "out/shares.csv").read_text() == f"photo,{(mask > 0).mean()}\n"


def test_the_manuals_label_format(tmp_path):
    (tmp_path / "my_parts.py").write_text(FORMAT_PY)
    labels = re.search(r'{"kitchen.*', (ROOT / "docs/extending.md").read_text())[0]
    for index, split in enumerate(("train", "val")):
        save(tmp_path / f"data/images/{split}.jpg", frame(index)["image"])
        (tmp_path / f"data/{split}.outlines").write_text(labels.replace("kitchen", split))
    findings = unite("check", "data", *NAMED).stdout
    assert "outlines as JSON" in findings
    assert "table" in findings


def test_parts_reach_a_loaders_worker_that_is_not_forked(tmp_path):
    """That is how workers start on macOS and Windows, and from Python 3.14 on."""
    (tmp_path / "my_parts.py").write_text(TASK_PY + TRANSFORM_PY + FORMAT_PY)
    labels = re.search(r'{"kitchen.*', (ROOT / "docs/extending.md").read_text())[0]
    for index, split in enumerate(("train", "val")):
        save(tmp_path / f"data/images/{split}.jpg", frame(index)["image"])
        save(tmp_path / f"data/saliency/{split}.png", frame(index)["seg"] > 2)
        (tmp_path / f"data/{split}.outlines").write_text(labels.replace("kitchen", split))
    chosen = {"DATASET_DIR": "data", "PLUGINS": "my_parts.py", "MTL.TASKS": ["seg", "saliency"]}
    chosen |= {"TRAIN.AUGMENT": ["haze"]} | SMALL_OWN_DATA
    cfg = load_experiment(ROOT / "experiments/folder/cpu.yaml", ROOT, Overrides(chosen)).cfg
    samples = splits.training_samples(cfg, 0)
    keys = [next(iter(TrainingBatches(1, 1, 0, 1, samples.sizes, samples.labelled())))]
    options = {"batch_sampler": keys, "collate_fn": list}
    spawned = DataLoader(samples, num_workers=1, multiprocessing_context="spawn", **options)
    assert str(list(spawned)) == str(list(DataLoader(samples, **options)))
