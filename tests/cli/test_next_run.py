"""The second week: stopping early, starting from a run, and data that has changed."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score

import unite as api
from tests.support.commands import CONST, TINY, history, metrics, refusal, sets, unite
from tests.support.datasets import frame, save, settings, write_folder
from tests.support.searches import ASHA, write_search
from unite.data.synthetic.rooms import CLASS_NAMES
from unite.inference.trained import load_trained
from unite.storage.run_folder import RunFolder
from unite.storage.selection import find_checkpoint

# One class is dropped, one is new, one is in capitals, and all have moved.
LATER = ["lamp", *(name for name in CLASS_NAMES[:0:-1])]
LATER[1] = LATER[1].upper()
TO_LATER = np.array([0, 5, 4, 3, 2, 1] + [255] * 250, np.uint8)
STILL = {"BASE_LR": 0, "TRAIN.FREEZE_BN": True}


def train(root, run, tasks=("seg", "normal"), *options, **more):
    given = settings(root, "folder", tasks) | more
    return unite("train", CONST, "--out", run, "--epochs", 2, *TINY, *sets(given), *options).stderr


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    folder = tmp_path_factory.mktemp("week")
    later = shutil.copytree(write_folder(folder / "first", [(40, 48)] * 6), folder / "later")
    (later / "class_names.txt").write_text("\n".join(LATER))
    for path in later.glob("*/seg/*.png"):
        save(path, TO_LATER[np.asarray(Image.open(path))])
    train(folder / "first", folder / "old", ("seg", "normal"), "--epochs", 8, BASE_LR=0.03)
    train(later, folder / "new", ("normal", "seg", "depth"), "--from", folder / "old")
    return folder


@torch.no_grad()
def outputs(run):
    predictor = load_trained(find_checkpoint(run), torch.device("cpu"), fast=False).predictor
    return predictor(torch.from_numpy(frame(100)["image"]).permute(2, 0, 1)[None])


@pytest.mark.parametrize(
    "model",
    [
        {"MODEL.RESIDUAL": False},
        {"MODEL.SIMILARITY": "bilinear", "MODEL.CONTEXT_FROM": "other", "MODEL.FROZEN_STAGES": -1},
        {"MODEL.FUSION": "cross-stitch", "MODEL.SHARED_STAGES": 2},
    ],
    ids=["additive", "bilinear", "stitch"],
)
def test_a_run_from_another_starts_with_its_very_outputs(week, tmp_path, model):
    old, new = tmp_path / "old", tmp_path / "new"
    train(week / "first", old, ("seg", "normal"), "--epochs", 1, BASE_LR=0.03, **model)
    log = train(week / "later", new, ("normal", "depth", "seg"), "--from", old, **STILL)
    assert f"with 5 classes; new: lamp; dropped: {CLASS_NAMES[0]}." in log
    assert "New tasks: depth." in log
    before, after = outputs(old), outputs(new)
    torch.testing.assert_close(after["normal"], before["normal"], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        after["seg"][:, 1:], before["seg"].flip(1)[:, :5], atol=1e-4, rtol=1e-4
    )
    assert (after["seg"][:, 0] <= before["seg"].amax(1)).all()


def test_tasks_may_be_dropped_and_mistakes_are_named(week, tmp_path):
    log = train(week / "later", tmp_path / "a", ("depth", "seg"), "--from", week / "new")
    assert "Dropped tasks: normal." in log
    assert "keep what they had for depth, seg" in log
    start = ["train", CONST, "--out", tmp_path / "b", *TINY, "--from"]
    assert "(--from): " in refusal(*start, tmp_path / "absent")
    assert "has none of them" in refusal(*start, week / "old", "--set", "MTL.TASKS=[depth]")
    assert "is a Mini" in refusal(*start, week / "old", "--set", "MTL.BACKBONE_TYPE=R18V3")
    assert not (tmp_path / "b").exists()
    spaces = {"MODEL.RESIDUAL": {"type": "categorical", "vals": [True, False]}}
    file = write_search(tmp_path, spaces | {"TRAIN.START_FROM": str(week / "old")}, ASHA)
    assert "MODEL.RESIDUAL cannot differ" in refusal("search", file, "--out", tmp_path / "s")


def expected_miou(run, names):
    """On the later data, by scikit-learn."""
    predictor, truth, said = api.load(run)._trained.predictor, [], []
    known = [i for i, name in enumerate(names) if name.lower() in map(str.lower, LATER)]
    for maps in map(frame, range(100, 106)):
        with torch.no_grad():
            logits = predictor(torch.from_numpy(maps["image"]).permute(2, 0, 1)[None])["seg"][0]
        counted = (maps["seg"] > 0) & (maps["seg"] < 255)
        truth += [CLASS_NAMES[i] for i in maps["seg"][counted]]
        said += [names[known[i]].lower() for i in logits[known].argmax(0).numpy()[counted]]
    present = [name for name in CLASS_NAMES[1:] if name in {*truth, *said}]
    return 100 * jaccard_score(truth, said, labels=present, average="macro")


def test_runs_are_scored_over_the_classes_and_tasks_that_they_share(week, tmp_path, page):
    result = unite("evaluate", week / "old", week / "new", "--json")
    found = json.loads(result.stdout)
    old, new = found["runs"].values()
    assert old["mIoU"] == pytest.approx(expected_miou(week / "old", CLASS_NAMES), abs=0.02)
    assert new["mIoU"] == pytest.approx(expected_miou(week / "new", LATER), abs=0.02)
    assert old["mean"] == pytest.approx(metrics(week / "old")["mean"], abs=0.01)
    assert (list(new["tasks"]), new["class_iou"]["seg"]["lamp"]) == (["normal", "seg"], None)
    assert "depth is left out" in result.stderr
    assert "do not count: lamp." in result.stderr
    gap = found["differences"]["new"]["mIoU"]
    assert gap["low"] < gap["difference"] == pytest.approx(new["mIoU"] - old["mIoU"])
    assert "new against old" in unite("evaluate", week / "old", week / "new").stdout

    other = ("--set", f"DATASET_DIR={week / 'later'}")
    unite("report", week / "old", "--out", tmp_path / "r.html", *other)
    page.goto((tmp_path / "r.html").as_uri())
    shown = page.locator("#results tr", has_text="mIoU").locator("td").first.inner_text()
    assert float(shown) == pytest.approx(old["mIoU"], abs=0.01)
    assert "do not count: lamp." in page.inner_text("body")
    assert page.locator("img[alt=error]").count() == 12


def test_any_split_is_scored_and_tasks_with_no_labels_are_left_out(week, tmp_path):
    root = shutil.copytree(week / "later", tmp_path / "set", ignore=shutil.ignore_patterns("depth"))
    shutil.copytree(root / "val", root / "test")
    for path in list(root.glob("test/*/100.*")):
        path.unlink()

    def frames(split):
        own = api.evaluate(
            week / "new", settings={"DATASET_DIR": root}, split=split, per_frame=True
        )
        assert list(own["tasks"]) == ["normal", "seg"]
        return own["frames"]

    parts = [frames(split) for split in ("train", "val", "test")]
    assert list(map(len, parts)) == [6, 6, 5]
    assert frames("all") == parts[0] | parts[1] | parts[2]
    (root / "class_names.txt").write_text("\n".join("abcdef"))
    renamed = ("evaluate", week / "new", "--set", f"DATASET_DIR={root}")
    assert "under two names in common" in refusal(*renamed)
    by_position = json.loads(unite(*renamed, "--set", "CLASS_NAMES=[]", "--json").stdout)
    assert by_position["mIoU"] == pytest.approx(metrics(week / "new")["mIoU"], abs=0.02)


def test_no_run_is_scored_on_a_hold_out_that_another_trained_on(week, tmp_path):
    train(week / "first", tmp_path / "held", ("seg",), **{"TRAIN.HOLDOUT": 0.3})
    for runs, split in (([tmp_path / "held"], "train"), ([week / "old", tmp_path / "held"], "val")):
        frames = api.evaluate(runs, per_frame=True)["runs"]["held"]["frames"]
        assert {name.partition("/")[0] for name in frames} == {split}


def test_patience_ends_a_run_until_it_is_raised(tmp_path):
    command = ["train", CONST, "--out", tmp_path / "run", "--epochs", 6, *TINY, *sets(STILL)]
    assert "Stopping at step 9 of 18" in unite(*command, "--set", "TRAIN.PATIENCE=2").stderr
    assert "still that of step 3" in unite(*command, "--resume").stderr
    assert history(tmp_path / "run")[-1]["step"] == 9
    log = unite(*command, "--resume", "--set", "TRAIN.PATIENCE=5").stderr
    assert "too few validations" in log
    assert history(tmp_path / "run")[-1]["step"] == 18


def test_a_resume_notices_edited_files(week, tmp_path):
    root, run = (shutil.copytree(week / name, tmp_path / name) for name in ("first", "old"))
    resume = ["train", CONST, "--out", run, "--resume", "--set", f"DATASET_DIR={root}"]
    assert "has changed" not in unite(*resume).stderr
    save(root / "train/seg/2.png", frame(2)["seg"][::-1])
    log = unite(*resume, "--epochs", 9).stderr
    assert f"training data has changed since step 24: {root / 'train/seg/2.png'} was" in log
    assert "validation data" not in log

    kept = set(RunFolder(run).complete_checkpoints())
    for number in range(100, 106):  # which makes every later score worse
        save(root / f"val/seg/{number}.png", frame(number)["seg"][::-1])
    log = unite(*resume, "--epochs", 10).stderr
    assert "100.png and 5 more files were edited" in log
    assert "training data" not in log
    assert set(RunFolder(run).complete_checkpoints()) == kept | {30}
    assert api.load(run, best=True).step == 30
