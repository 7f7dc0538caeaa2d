"""Results that a person can act on."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from sklearn.metrics import precision_score, recall_score

import unite
from tests.support.commands import CONST, TINY, TINY_SETTINGS, history, sets
from tests.support.commands import unite as command
from tests.support.datasets import add_line, frame, save, settings, write_folder
from tests.support.oracles import seg_metrics
from unite.data.synthetic.rooms import CLASS_NAMES, Rooms
from unite.storage.checkpoint import read_checkpoint
from unite.storage.run_folder import RunFolder
from unite.storage.selection import find_checkpoint
from unite.training.starting_weights import StartingWeights

ROOMS = Rooms("val", 5, (40, 48))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Its last three classes start so far down that they are never predicted."""
    run, load = tmp_path_factory.mktemp("results") / "run", StartingWeights.load_into

    def held_down(self, net):
        load(self, net)
        net.branch("seg").head.output.bias.data[3:] = -50

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StartingWeights, "load_into", held_down)
        tasks = sets({"MTL.TASKS": ["seg", "normal", "depth"]})
        return run, command("train", CONST, "--out", run, "--epochs", 3, *TINY, *tasks).stdout


def test_each_class_and_each_frame(trained):
    run, printed = trained
    model = unite.load(run)
    said = [model.predict(ROOMS.image(index))["seg"] for index in range(5)]
    true = [ROOMS.label(index, "seg", None, None) for index in range(5)]
    never = [CLASS_NAMES[number] for number in np.setdiff1d(true, said)]
    found = json.loads(command("evaluate", run, "--per-frame", "--json").stdout)
    assert found["never_predicted"]["seg"] == never != []
    wall = [np.equal(own, 1) for own in (said, true)]
    iou = 100 * (wall[0] & wall[1]).sum() / (wall[0] | wall[1]).sum()
    assert found["class_iou"]["seg"]["wall"] == pytest.approx(iou)
    scores, flat = found["classes"]["seg"]["wall"], [own.ravel() for own in wall[::-1]]
    expected = [
        100 * precision_score(*flat),
        100 * recall_score(*flat),
        wall[0].sum() / wall[1].sum(),
    ]
    assert [scores[key] for key in ("precision", "recall", "area")] == pytest.approx(expected)
    assert found["mIoU"] == pytest.approx(seg_metrics(np.stack(said), np.stack(true))["mIoU"])
    assert {name: own["mIoU"] for name, own in found["frames"].items()} == pytest.approx(
        {ROOMS.name(i): seg_metrics(said[i], true[i])["mIoU"] for i in range(5)}
    )
    again = json.loads(command("train", CONST, "--out", run, "--resume", "--json").stdout)
    assert (again["step"], again["never_predicted"]) == (9, found["never_predicted"])
    for text in (printed, command("evaluate", run).stdout):
        assert (
            re.findall(r"^(\w+) +0.0 +- +0.0 +0.00 .* pixels +never predicted", text, re.M) == never
        )
        figures = [f"{scores[key]:.1f}" for key in ("iou", "precision", "recall")]
        assert ["wall", *figures, f"{scores['area']:.2f}", f"{wall[1].sum():,}", "pixels"] in map(
            str.split, text.splitlines()
        )
        assert re.search(r"^rmse +[\d.]+ +normal +degrees", text, re.M)
        assert re.search(r"^30 +[\d.]+ +normal +% of pixels within 30°", text, re.M)
        assert re.search(r"^depth_rmse +[\d.]+ +depth +metres", text, re.M)


def test_every_command_says_which_step_it_took(trained, tmp_path):
    run, photo = (
        shutil.copytree(trained[0], tmp_path / "run"),
        save(tmp_path / "a.png", frame(0)["image"]),
    )
    scored = [entry for entry in history(run) if entry["kind"] == "validation"]
    config = RunFolder(run).read_config()  # so that the best is the first
    config["RUN"] |= {"metric": "step", "smaller_is_better": True}
    RunFolder(run).write_config(config)
    for name, *more in (
        ["evaluate"],
        ["predict", photo, "--out", tmp_path / "out"],
        ["export", "--out", tmp_path / "m.pth"],
        ["report", "--out", tmp_path / "r.html"],
    ):
        used, latest = command(name, run, *more, "--best").stderr.splitlines()[:2]
        assert used.startswith("Using step 3 of 9, the best by step.")
        for line, entry in ((used, scored[0]), (latest, scored[2])):
            assert all(
                f"{key}={entry[key]:.4g}" in line for key in ("mIoU", "mean", "depth_delta1")
            )


def test_the_latest_and_the_best_are_listed(trained):
    run, printed = trained
    lines = (run / "checkpoints.txt").read_text().splitlines()
    assert all(line in printed for line in lines)
    for mark, best in (("latest", False), ("best", True)):
        (line,) = (line for line in lines if mark in line)
        named = run / re.search(r"checkpoints/\S+", line)[0]
        assert unite.load(named).step == unite.load(run, best=best).step == int(line.split()[1])


def test_a_model_is_handed_on_as_one_file(trained, tmp_path):
    run, photo = trained[0], frame(0)["image"]
    whole = shutil.copy(
        RunFolder(run).complete_checkpoints()[9] / "state_dict.pth", tmp_path / "a b.bin"
    )
    unite.export(run, slim := tmp_path / "model.pth")
    assert slim.stat().st_size < 0.7 * whole.stat().st_size
    for file in (whole, slim):
        np.testing.assert_equal(unite.load(file).predict(photo), unite.load(run).predict(photo))
    own = sets({"MTL.WEIGHT_PER_TASK": slim})
    assert (
        "is at step 9"
        in command("train", CONST, "--out", tmp_path / "next", "--batches", 1, *TINY, *own).stderr
    )


def test_some_of_the_tasks_give_what_they_give_among_all(trained):
    all_of_them = unite.load(trained[0]).predict(frame(0)["image"])
    some = unite.load(trained[0], settings={"MTL.TASKS": ["depth", "seg"]}).predict(
        frame(0)["image"]
    )
    np.testing.assert_equal(some, {name: all_of_them[name] for name in ("depth", "seg")})


@pytest.mark.parametrize("backbone", ["Mini", "R18V1"])
@pytest.mark.parametrize("unit", [0.001, 0.01])
def test_depth_starts_near_the_datas_scale(tmp_path, backbone, unit):
    own = TINY_SETTINGS | settings(write_folder(tmp_path / "set"), tasks=["depth"])
    own |= {"LABELS.DEPTH_UNIT": unit, "MTL.BACKBONE_TYPE": backbone, "BASE_LR": 0}
    run = unite.train(CONST, tmp_path / "run", settings=own, batches=1, batch_size=2)
    spread = 1000 * unit * np.std([frame(index)["depth"][:-1] for index in (100, 101, 102)])
    assert run.metrics["depth_rmse"] < 1.3 * spread


@torch.no_grad()
def test_a_model_says_which_field_of_view_its_depth_is_for(trained, tmp_path):
    """The rooms' focal length is 38.4 pixels at 40×48, and the network sees 33 rows."""
    run, photo = trained[0], frame(0)["image"]
    record = read_checkpoint(find_checkpoint(run)).record
    assert record["focal_length"] == pytest.approx(38.4 * 33 / 40)
    assert record["fields_of_view"] == [[64.01, 55.02]]  # twice atan(24 / 38.4) and atan(20 / 38.4)
    log = command("predict", run, save(tmp_path / "a.png", photo), "--out", tmp_path).stderr
    assert "Depth holds for the training camera's field of view" in log


def test_check_warns_of_rare_and_absent_classes(tmp_path):
    root = write_folder(tmp_path, [(40, 48)] * 12)
    add_line(root / "class_names.txt", "mouse\nunicorn")
    mask = frame(0)["seg"]
    mask[20:, 20:] = 6
    save(root / "train/seg/0.png", mask)
    found = "\n".join(unite.check(CONST, settings=settings(root))["warnings"])
    assert re.search(r"too rare to learn: mouse \(1 image, 2.6% of pixels\)", found)
    assert "absent from train, so they cannot be learned: unicorn" in found
    assert re.search("absent from val, so the mIoU leaves each out, or .*: mouse, unicorn", found)
