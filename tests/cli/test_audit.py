import json

import numpy as np
import pytest
import torch

from tests.support.commands import ROOT, SMALL_OWN_DATA, refusal, sets, unite
from tests.support.datasets import frame, frames, normal_bytes, save, write_folder
from unite.data.synthetic.rooms import CLASS_NAMES
from unite.labelling import audit, judges

RECIPE = ROOT / "experiments/folder/dinov2.yaml"
SIZE = (48, 64)
ROBOFLOW = "IMG_20240612_101530_jpg.rf.3f9a1c7e5b2d48f0a6c1e9d7b3a5f2c8"


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(judges, "_STEPS", 100)
    monkeypatch.setattr(judges, "_BATCH", 256)


def command(root, out, **more):
    given = SMALL_OWN_DATA | {"DATASET_DIR": root, "MODEL.OUTPUT_STRIDE": 8, "INPUT_SHORT_SIDE": 97}
    return ["audit", RECIPE, "--out", out, *sets(given | more)]


def test_wrong_labels_come_first_and_the_page_shows_them(tmp_path, page, monkeypatch):
    root = write_folder(tmp_path / "set", [SIZE] * 12)
    (root / "class_names.txt").write_text("\n".join(f"<i>{name}" for name in CLASS_NAMES))
    swap, (wall, floor) = np.arange(256, dtype=np.uint8), map(CLASS_NAMES.index, ("wall", "floor"))
    swap[[wall, floor]] = floor, wall
    by_image = {maps["image"].tobytes(): maps for _, _, maps in frames([SIZE] * 12)}
    for number in (3, 11):
        save(root / f"train/seg/{number}.png", swap[frame(number, SIZE)["seg"]])
    for number, other in ((102, 109), (109, 102)):
        save(root / f"val/seg/{number}.png", frame(other, SIZE)["seg"])
    save(root / "train/normal/7.png", normal_bytes(-frame(7, SIZE)["normal"]))

    def features(_, image):
        """A random trunk sees nothing, so these hint at the truth, as a trained one's do."""
        own, rng = by_image[image.tobytes()], np.random.default_rng(0)
        hints = np.dstack([np.eye(256)[own["seg"], :6], own["normal"]])[2::4, 2::4]
        return torch.from_numpy(hints + rng.normal(0, 0.2, hints.shape)).float()

    monkeypatch.setattr(audit.Features, "__call__", features)
    for path in list(root.glob("val/*/102.png")):
        path.rename(path.with_stem(ROBOFLOW))
    arguments = command(root, tmp_path / "a.html", **{"MTL.TASKS": "[seg, normal]"})
    found = json.loads(unite(*arguments, "--count", 4, "--json").stdout)
    findings = {own["label"]: own["finding"] for own in found["seg"]}
    swapped = {f"val/seg/{ROBOFLOW}.png", "val/seg/109.png"}
    assert findings.keys() == {"train/seg/3.png", "train/seg/11.png", *swapped}
    assert "is labelled <i>floor and looks like <i>wall" in findings["train/seg/3.png"]
    assert found["normal"][0]["image"] == "train/images/7.png"
    assert found["normal"][0]["score"] > 4 * found["normal"][1]["score"]

    page.goto((tmp_path / "a.html").as_uri())
    assert found["seg"][0]["finding"] in page.inner_text(".caption")
    assert page.locator("img").count() == 4 * (len(found["seg"]) + 4)
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_it_runs_on_a_real_trunk_and_needs_a_few_images(tmp_path):
    few, enough = (write_folder(tmp_path / str(n), [SIZE] * n) for n in (2, 3))
    assert "needs 5 labelled images" in refusal(*command(few, tmp_path / "a.html"))
    printed = unite(*command(enough, tmp_path / "a.html")).stdout
    assert printed.count("from what the others suggest") == 12  # both splits, normals and depth


def test_a_swap_counts_more_than_as_many_pixels_that_are_wrong_one_way():
    logits, taught = 5 * torch.eye(3)[[0, 0, 1, 1]], torch.arange(3)
    scores = [
        judges._disputed(logits, torch.tensor(labels), taught, "abc")[0]
        for labels in ([0, 0, 1, 1], [2, 0, 2, 1], [1, 0, 0, 1])
    ]
    assert scores == pytest.approx([0, 1.5, 7.5])
