"""A report shows one checkpoint on today's labels, in words that need no expert."""

import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import unite
from tests.support.commands import CONST, TINY_SETTINGS
from tests.support.commands import unite as command
from tests.support.datasets import save, settings, write_folder
from unite.reports import charts
from unite.reports.gains import Run
from unite.reports.opening import opening
from unite.storage.run_folder import RunFolder
from unite.tasks import Seg
from unite.training.harness import _Loop, pytorch
from unite.utils.text import interval_in_words

ROBOFLOW = "IMG_20240612_101530_jpg.rf.3f9a1c7e5b2d48f0a6c1e9d7b3a5f2c8"


def train(root, run, **length):
    own = TINY_SETTINGS | settings(root, tasks=["seg"])
    return unite.train(CONST, run, settings=own, batch_size=4, **length)


def swap(first, second):
    contents = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(contents)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`small` trained on 4 images while each split had two masks swapped, and `large` on all 8."""
    folder = tmp_path_factory.mktemp("current")
    root = write_folder(folder / "set", [(40, 48)] * 8)
    for path in list(root.glob("val/*/*")):
        path.rename(path.with_stem(ROBOFLOW + path.stem))
    pairs = [sorted(root.glob(f"{split}/seg/*"))[:2] for split in ("train", "val")]
    later = [path for path in root.glob("train/*/*") if int(path.stem) >= 4]
    aside = {path: path.read_bytes() for path in later}
    for pair in pairs:
        swap(*pair)
    for path in later:
        path.unlink()
    train(root, folder / "small", batches=1)
    for pair in pairs:
        swap(*pair)
    for path, contents in aside.items():
        path.write_bytes(contents)
    with pytest.MonkeyPatch.context() as patch:  # so that step 3 is saved, and is never validated
        start = _Loop.__init__
        period = {"checkpoint_period": pytorch.Batch(1)}
        patch.setattr(_Loop, "__init__", lambda *a, **k: start(*a, **k | period))
        patch.setattr(RunFolder, "prune", lambda *_: None)
        train(root, folder / "large", epochs=2)
    for step, checkpoint in RunFolder(folder / "large").saves():
        if step > 3:
            shutil.rmtree(checkpoint)
    return folder


@pytest.fixture(autouse=True)
def _no_charts(monkeypatch):
    monkeypatch.setattr(charts, "_chart", lambda *_: "data:,")


@pytest.fixture
def no_data(folder):
    (folder / "set").rename(folder / "away")
    yield
    (folder / "away").rename(folder / "set")


def text_of(*runs, **options):
    unite.report(runs, out := runs[0].parent / "report.html", **options)
    body = out.read_text(encoding="utf-8").partition("<body>")[2]
    return " ".join(re.sub(r"<[^>]*>", " ", body).split())


@pytest.mark.parametrize(
    ("name", "best", "step"), [("small", False, 1), ("large", False, 3), ("large", True, 2)]
)
def test_the_page_equals_evaluate(folder, name, best, step):
    text, now = text_of(folder / name, best=best), unite.evaluate(folder / name, best=best)
    shown = re.search(r"mIoU ↑ seg ([\d.]+)", text)[1]
    assert float(shown) == pytest.approx(now["mIoU"], abs=0.006)
    assert f"Scored at step {step} of" in text
    assert text.count(interval_in_words(now["intervals"]["mIoU"])) == 2
    for label, scores in now["classes"]["seg"].items():
        assert f"{label} {scores['iou']:.1f} ".replace("nan", "−") in text

    model, wrong = unite.load(folder / name, best=best), {}
    for path in (folder / "set").glob("val/images/*"):
        mask = np.array(Image.open(folder / "set/val/seg" / path.name))
        wrong[path.name] = 100 * (model.predict(path)["seg"] != mask)[mask != 255].mean()
    worst = [(image, f"{wrong[image]:.1f}") for image in sorted(wrong, key=wrong.get)[-3:]]
    assert re.findall(r"Worst val/images/(\S+): ([\d.]+)%", text) == worst


@pytest.mark.usefixtures("no_data")
def test_with_no_data_the_page_says_when_it_was_scored(folder):
    text = text_of(folder / "large")
    assert "large was scored at step 2, on 8 images. It then trained on to step 3" in text
    assert "Scored at step 2 of 4" in text
    unvalidated = RunFolder(folder / "large").complete_checkpoints()[1]
    with pytest.raises(unite.UserError, match="has not been validated, and cannot be scored now"):
        text_of(unvalidated)


@pytest.mark.usefixtures("no_data")
def test_stored_scores_on_other_labels_share_no_table_or_chart(folder):
    text = text_of(folder / "small", folder / "large")
    assert "their scores do not compare" in text
    assert len(re.findall(r"mIoU ↑ seg [\d.]+ %", text)) == 2
    assert re.findall(r"mIoU, validation of (\w+)", text) == ["small", "large"]
    with pytest.raises(unite.UserError, match="is not a folder"):
        text_of(folder / "small", baselines=[folder / "large"])


def test_two_runs_on_a_phone(folder, page):
    text = text_of(folder / "small", folder / "large")
    assert "large trained on 8 images, and small on 4. In common: 4. Added: 4. Removed: 0." in text
    assert "In common, but with other labels: 2." in text
    assert all(f"{term} is " in text for term in ("Precision", "Recall", "area", "union)"))
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto((folder / "report.html").as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
    assert ROBOFLOW in page.inner_text("body")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("#classes tr").nth(1).inner_text().split() == ["small", "large"] * 4


def test_train_evaluate_and_score_give_the_same_interval_on_two_images(tmp_path):
    root = write_folder(tmp_path / "set", [(40, 48)] * 2)
    run = train(root, tmp_path / "run", batches=1)
    ends = run.results["intervals"]["mIoU"]
    assert 0 <= ends["low"] < run.metrics["mIoU"] < ends["high"] <= 100
    for path in root.glob("val/images/*"):
        save(tmp_path / "said/seg" / path.name, unite.load(run).predict(path)["seg"])
    scored = unite.score(CONST, tmp_path / "said", settings=settings(root, tasks=["seg"]))
    for results in (scored, unite.evaluate(run, batch_size=1), unite.evaluate(run, per_frame=True)):
        assert results["intervals"]["mIoU"] == pytest.approx(ends, abs=0.2)
    assert re.search(r"^mIoU .*95% interval [\d.]+ to", command("evaluate", run.path).stdout, re.M)
    assert "too few" in command("evaluate", run.path, "--set", "TEST.LIMIT=1").stdout


def sentences(confusion, extremes):
    task, state = (
        Seg("seg", ["road", "crack", "stain", "leaf"]),
        {"confusion": torch.tensor(confusion)},
    )
    details = task.details(state) | {"intervals": {"mIoU": {"low": 20.0, "high": 60.0}}}
    record = {"metrics": task.metrics(state), "details": {"seg": details}}
    return opening(Run("run", None, {}, {"seg": task}, record, 0, 0, 12), {"seg": extremes})


def test_the_opening_names_the_weakest_labelled_class_and_what_it_is_taken_for():
    confusion = [[85, 10, 0, 5], [5, 10, 15, 0], [0, 0, 45, 0], [0, 0, 0, 0]]
    images = [
        {"name": "a.png", "confused": [0, 9, 9, 0]},
        {"name": "b.png", "confused": [9, 1, 0, 0]},
    ]
    good, fails, label = sentences(confusion, images)
    assert "is 45.24 out of 100 (mIoU, 95% interval 20 to 60)" in good  # 85/105, 1/4, 3/4 and 0
    assert fails == (
        "The weakest class is “crack” (IoU 25.0%): 50% of it is taken for “stain”, and 50% of what "
        "the model marks as this class is really “road”."
    )
    assert label.endswith("that show “crack”, ideally beside “stain”, in scenes like a.png.")
    assert sentences(np.diag([5, 5, 5, 0]), [])[1].startswith("No class fails")
