"""Balancing, cosines and losses across tasks, on real networks and with the manual's plug-ins."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.commands import (
    CONST,
    ROOT,
    TINY,
    assert_same_update,
    assert_same_weights,
    figures,
    history,
    metrics,
    refusal,
    rewound,
    sets,
    unite,
    variant,
)
from tests.support.models import as_if_trained
from tests.support.studies import write_study
from unite import UserError
from unite.building import build, splits
from unite.building.resolve import resolve
from unite.building.unused import warn_of_unused
from unite.data.sampling.samples import collate
from unite.plugins import CrossTaskLoss, Loss, Weighting, check_part, register
from unite.settings.layers import Layer
from unite.storage.experiment_file import find_file
from unite.studies.definition import read_study
from unite.studies.folder import StudyFolder
from unite.studies.runs import plan
from unite.tasks.losses import mean_across_tasks, mean_losses
from unite.training.objective import Objective

pytest.importorskip("torchjd")

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)
SMALL = {"DATASET_NAME": "rooms", "MTL.BACKBONE_TYPE": "Mini", "MTL.WEIGHT_PER_TASK": "random"}
SMALL |= {"ROOMS.SIZE": [33, 44], "TRAIN.OUTPUT_SIZE": [33, 33], "TRAIN.DROPOUT": False}
NAMED = {"PLUGINS": "mine.py"}
THREE = {"MTL.TASKS": ["seg", "normal", "depth"]}
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch, no_plugins):
    monkeypatch.chdir(tmp_path)
    ours = (code for code in EXAMPLES if "(CrossTaskLoss)" in code or "(Weighting)" in code)
    (tmp_path / "mine.py").write_text("".join(ours))


def configured(settings):
    return resolve([Layer(SMALL | settings, "test", ROOT.cwd())])


def batch_of(cfg, count=2):
    samples = splits.training_samples(cfg, seed=0)
    return collate([samples.load(index) for index in range(count)])[0]


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).double()


def own_gradients(cfg, net, batch):
    """Each task's gradient of every trained parameter, from a float64 network and pass each."""
    rows = []
    for (name, task), factor in zip(build.tasks(cfg).items(), cfg.MTL.LOSS_FACTORS, strict=True):
        twin = copy.deepcopy(net).double()
        outputs = twin(batch["image"].double(), coarse=True)
        (factor * mean_losses({name: task}, outputs, batch)).sum().backward()
        trained = ((k, p) for k, p in twin.named_parameters() if p.requires_grad)
        rows.append({k: torch.zeros_like(p) if p.grad is None else p.grad for k, p in trained})
    return rows


@pytest.mark.parametrize(
    ("model", "stages"),
    [
        ({"FUSION": "unite", "SHARED_STAGES": 3}, "12345"),
        ({"FUSION": "nddr", "FROZEN_STAGES": -1, "N_ADAPTERS": 2}, "45"),
        ({"FUSION": "cross-stitch", "FROZEN_STAGES": 3}, "45"),
        ({"FUSION": "shared", "FROZEN_STAGES": -1, "N_ADAPTERS": 3}, "345"),
        ({"FUSION": "none", "SHARED_STAGES": 2, "FROZEN_STAGES": 1}, "2"),
        ({"FUSION": "none"}, ""),
    ],
)
def test_shared_parameters_are_balanced_and_the_others_keep_their_gradient(model, stages):
    settings = {"MODEL": model, "MTL.WEIGHTING": "imtl-g", "TRAIN.COSINES_EVERY": 1, "LOSS.GAPS": 0}
    cfg = configured(settings | {"TRAIN.FREEZE_BN": True})
    as_if_trained(net := build.network(cfg))
    first, second = own_gradients(cfg, net, batch := batch_of(cfg))
    shared = [key for key in first if first[key].any() and second[key].any()]
    assert not [key for key in shared if "head" in key or "shortcut" in key]

    outputs = net(batch["image"].float(), coarse=True)
    step = Objective(cfg, net, CPU)(outputs, batch, scale=torch.tensor(1024.0))
    step.total.backward()
    expected = {key: first[key] + second[key] for key in first}
    cosines = {name[18:]: value.item() for name, value in step.cosines.items() if not value.isnan()}
    assert list(cosines) == (["all", *stages] if stages else [])
    if shared:
        a, b = (flat(row[key] for key in shared) for row in (first, second))
        weights = torch.stack([b.norm(), a.norm()]) / (a.norm() + b.norm())  # IMTL-G's, for two
        expected |= {key: weights[0] * first[key] + weights[1] * second[key] for key in shared}
        assert cosines["all"] == pytest.approx(F.cosine_similarity(a, b, 0).item(), abs=1e-4)
        stage = int(stages[-1]) - 1
        inside = rf"trunk\.stages\.{stage}\.|adapters\.stages\.0\.|fusions\.{len(net.fusions) - 1}"
        keys = [key for key in shared if re.search(inside, key)]
        a, b = (flat(row[key] for key in keys) for row in (first, second))
        assert cosines[stages[-1]] == pytest.approx(F.cosine_similarity(a, b, 0).item(), abs=1e-4)
    for key, gradient in expected.items():
        assert (net.get_parameter(key).grad - gradient).norm() < 1e-3 * gradient.norm() + 1e-6, key


def test_it_warns_if_nothing_is_shared_and_refuses_a_compiled_network(caplog):
    for fusion, is_idle in (("shared", False), ("none", True)):
        settings = {"MTL.WEIGHTING": "pcgrad", "MODEL.FUSION": fusion}
        warn_of_unused(configured(settings), [Layer(settings, "test")])
        assert ("MTL.WEIGHTING has no effect when the tasks share no" in caplog.text) == is_idle
    for settings in ({"MTL.WEIGHTING": "mgda"}, {"TRAIN.COSINES_EVERY": 9}):
        with pytest.raises(UserError, match=r"Set SPEED\.COMPILE to false"):
            configured(settings | {"SPEED.COMPILE": True})


def test_cosines_change_no_bit_and_reach_the_history_tensorboard_and_the_report(tiny_run, tmp_path):
    unite("train", CONST, "--out", "run", "--epochs", 2, *TINY, "--set", "TRAIN.COSINES_EVERY=2")
    assert_same_weights(tmp_path / "run", tiny_run)
    entries = history(tmp_path / "run")
    assert [{k: v for k, v in e.items() if "cosine" not in k} for e in entries] == history(tiny_run)
    logged = {e["step"]: e["cosine/seg-normal/3"] for e in entries if e["kind"] == "training"}
    curve = EventAccumulator("run/tensorboard").Reload().Scalars("cosine/seg-normal/3")
    assert {point.step: point.value for point in curve} == pytest.approx(logged)
    unite("report", "run", "--out", "report.html")
    page = (tmp_path / "report.html").read_text()
    assert '<figcaption>seg and normal</figcaption><img src="data:image/svg' in page
    assert f"<td>{sum(logged.values()) / len(logged):+.3f}</td>" in page


EVERYTHING = NAMED | THREE | {"LOSS.ACROSS_TASKS": "tilt", "TRAIN.COSINES_EVERY": 2}
EVERYTHING |= {"MAX_GRAD_NORM": 1, "SPEED.RECOMPUTE": True, "MODEL.FUSION": "shared"}
EVERYTHING |= {"ROOMS.N_VAL": 2, "MODEL.FROZEN_STAGES": 2}
ACCUMULATING = "min_checkpoint_period: {batches: 3}\noptimizations: {aggregation_frequency: 2}"


@pytest.mark.parametrize("name", ["pcgrad", "nash-mtl", "cagrad", "upgrad", "fairgrad"])
@pytest.mark.slow("nash-mtl", "cagrad", "upgrad", "fairgrad")
def test_a_method_resumes_exactly_and_two_slots_agree_with_one(tmp_path, no_plugins, name):
    """From the middle of an update, with clipping, recomputing and a loss across tasks."""
    plain = {"TRAIN.FREEZE_BN": True, "TRAIN.DROPOUT": False, "SCHEDULER": "Poly"}
    experiment = variant(tmp_path, "min_checkpoint_period: {epochs: 1}", ACCUMULATING)
    options = ["--batches", 6, *TINY, *sets(EVERYTHING | plain | {"MTL.WEIGHTING": name})]
    run, whole = rewound(experiment, tmp_path, 3, *options), tmp_path / "whole"
    resumed = unite("train", experiment, "--out", run, "--resume", *sets(NAMED))
    assert "from step 3" in resumed.stderr
    assert_same_weights(run, whole)
    assert history(run) == history(whole)
    assert history(run)[0]["tilt_loss"] > 0
    assert abs(history(run)[0]["seg_weight"] - 1) > 0.01

    unite("train", experiment, "--out", "two", *options, "--slots", 2)
    unite("train", experiment, "--out", "start", *options, "--set", "BASE_LR=0", "--batches", 2)
    assert_same_update(whole, tmp_path / "two", tmp_path / "start")
    assert history(tmp_path / "two")[0] == pytest.approx(history(whole)[0], abs=1e-3)
    no_plugins()
    assert figures(unite("evaluate", run, "--json").stdout) == pytest.approx(metrics(run), abs=0.02)


def test_float16_skips_its_overflows_and_then_trains_as_float32_does(tmp_path):
    settings = {"MTL.WEIGHTING": "upgrad", "MODEL.FUSION": "shared", "MODEL.FROZEN_STAGES": -1}
    settings |= {"MODEL.N_ADAPTERS": 2, "MODEL.ADAPTER_WIDTH": 8, "TRAIN.FREEZE_BN": True}
    results = {}
    for precision, scale in (("float32", 1.0), ("float16", 256.0), ("float16", 2.0**40)):
        torch.manual_seed(0)
        cfg = configured(settings | {"SPEED.PRECISION": precision, "MODEL.HEAD": "pyramid"})
        net, batch = build.speed(cfg).prepare(build.network(cfg), CPU, True), batch_of(cfg)
        outputs = net(batch["image"].float(), coarse=True)
        (scale * Objective(cfg, net, CPU)(outputs, batch, scale=scale).total).backward()
        results[scale] = flat(p.grad for p in net.parameters() if p.requires_grad) / scale
    assert (results[256] - results[1]).norm() < 0.05 * results[1].norm()
    assert not results[2**40].isfinite().all()


@pytest.mark.slow
def test_a_run_in_float16_lowers_its_scale_and_goes_on(tmp_path):
    settings = {"MTL.WEIGHTING": "cagrad", "SPEED.PRECISION": "float16", "MODEL.FUSION": "shared"}
    settings |= {"MTL.LOSS_FACTORS": [30, 30], "MAX_GRAD_NORM": 1, "TRAIN.COSINES_EVERY": 1}
    unite("train", CONST, "--out", "run", "--epochs", 6, *TINY, *sets(settings))
    first, *_, last = (e for e in history(tmp_path / "run") if e["kind"] == "training")
    assert "cosine/seg-normal/all" not in first  # every step has overflowed
    assert abs(last["cosine/seg-normal/all"]) < 1
    assert last["loss"] < first["loss"]


def test_the_manuals_loss_is_zero_on_the_rooms_exact_geometry_in_any_view():
    views = {"ROOMS.SIZE": [97, 129], "TRAIN.OUTPUT_SIZE": [65, 65], "TRAIN.RANDOM_TURN": True}
    chosen = {"LOSS.ACROSS_TASKS": "tilt", "OPTIONS.tilt.FACTOR": 1, "TRAIN.RANDOM_SCALE": False}
    cfg = configured(NAMED | THREE | views | chosen)
    labels, tasks = batch_of(cfg, 8), build.tasks(cfg)
    tilt = build.losses_across_tasks(cfg)["tilt"]
    exact = {"depth": labels["depth"][:, None], "normal": labels["normal"]}
    valid = {name: tasks[name].valid(labels[name]) for name in exact}
    assert tilt(exact, labels, valid)[0].quantile(0.8) < 1e-4  # the rest are edges and curves
    assert mean_across_tasks("tilt", tilt, tasks, exact, labels) < 0.05
    for signs in ([-1, 1, 1], [1, 1, -1]):
        wrong = exact | {"normal": exact["normal"] * torch.tensor(signs)[:, None, None]}
        assert mean_across_tasks("tilt", tilt, tasks, wrong, labels) > 0.25


def test_a_loss_across_tasks_trains_only_where_its_tasks_are():
    chosen = NAMED | {"LOSS.ACROSS_TASKS": "tilt", "MTL.WEIGHTING": "pcgrad"}
    assert not build.losses_across_tasks(configured(chosen | {"MTL.TASKS": "depth"}))
    with pytest.raises(UserError, match="tilt reads depth and normal, but"):
        configured(chosen)
    with pytest.raises(UserError, match="Did you mean tilt"):
        configured(chosen | {"LOSS.ACROSS_TASKS": "tilts"})
    cfg = configured(chosen | THREE | {"MTL.LOSS_FACTORS": [1, 0, 0]})
    net, batch = build.network(cfg), batch_of(cfg)
    outputs = net(batch["image"].float(), coarse=True)
    objective, head = Objective(cfg, net, CPU), net.branch("normal").head.output.weight
    alone = mean_across_tasks("", objective.across_tasks["tilt"], build.tasks(cfg), outputs, batch)
    (expected,) = torch.autograd.grad(alone, head, retain_graph=True)
    objective(outputs, batch).total.backward()
    assert expected.any()
    torch.testing.assert_close(head.grad, expected)


def test_in_a_study_the_manuals_parts_leave_the_single_tasks_alone(tmp_path):
    mine = {"LOSS.ACROSS_TASKS": "tilt", "OPTIONS.tilt.FACTOR": 1, "MTL.WEIGHTING": "fairgrad"}
    rows = {"single": {"alone": True}, "same": {"alone": True, **mine}, "usual": {}, "mine": mine}
    file = write_study(tmp_path, rows, **NAMED, **{"MTL.TASKS": ["depth", "normal"]})
    study = plan(read_study(find_file(file, None), None), StudyFolder(tmp_path / "out"))
    assert study.table["rows"]["same"] == study.table["rows"]["single"]
    losses = {run.name: list(build.losses_across_tasks(run.experiment.cfg)) for run in study.runs}
    assert losses == {"depth-0": [], "normal-0": [], "usual-0": [], "mine-0": ["tilt"]}


@pytest.mark.slow
def test_a_studys_page_draws_its_rows_cosines(tmp_path):
    rows = {"single": {"alone": True}, "pcgrad": {"MTL.WEIGHTING": "pcgrad"}}
    unite("compare", write_study(tmp_path, rows, **{"TRAIN.COSINES_EVERY": 1}), "--out", "out")
    unite("report", "out", "--out", "page.html")
    assert "cosine between the gradients of normal and seg" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("name", "last"), [("tilt", "gradients"), ("fairgrad", "resuming"), ("dwa", "resuming")]
)
def test_the_manuals_parts_keep_the_contract(name, last):
    assert check_part(name, settings=NAMED | {"MODEL.FUSION": "shared"})[-1] == last


class Forgetful(Weighting):
    steps = 0

    def forward(self, losses, shared, epoch):
        self.steps += 1
        return self.steps * losses.sum(), torch.ones_like(losses)


class Reciprocal(Weighting):
    def forward(self, losses, shared, epoch):
        return (losses / losses.detach()).sum(), 1 / losses


class NoWeights(Weighting):
    def forward(self, losses, shared, epoch):
        return losses.sum()


class NoMask(CrossTaskLoss):
    tasks = ("seg", "depth")

    def __call__(self, outputs, labels, valid):
        return outputs["depth"][:, 0]


class OneNumber(Loss):
    def __call__(self, output, label):
        return F.cross_entropy(output, label)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (Forgetful, "resuming"),
        (Reciprocal, "gradients: .* where a task has no label"),
        (NoWeights, "gradients: The weighting faulty must return two tensors"),
        (NoMask, "gradients: The loss faulty must return two tensors"),
        (OneNumber, "shapes: The loss faulty returns one number"),
    ],
)
def test_the_contract_finds_each_fault(part, message):
    register("faulty")(part)
    with pytest.raises(UserError, match=f"faulty fails the check of {message}"):
        check_part("faulty", settings={"MODEL.FUSION": "shared"})


def test_a_loss_gets_the_mask_if_it_asks_and_may_have_a_weightings_name():
    @register("geometric")
    class Masked(Loss):
        def __call__(self, output, label, valid):
            return valid.sum() + 0 * output[:, 0]

    @register("plain")
    class Plain(Loss):
        def __call__(self, output, label, third=7.0):
            return third + 0 * output[:, 0]

    labels, outputs = {"seg": torch.tensor([[[0, 255, 2]]])}, {"seg": torch.zeros(1, 6, 1, 3)}
    for name, expected in (("geometric", 2), ("plain", 7)):
        tasks = build.tasks(configured({"MTL.TASKS": "seg", "TASKS.seg.LOSS": name}))
        assert mean_losses(tasks, outputs, labels) == expected
    register("scalar")(OneNumber)
    message = refusal("train", CONST, "--out", "run", *TINY, "--set", "TASKS.seg.LOSS=scalar")
    assert "The loss scalar returns one number. Return a loss for each pixel" in message
