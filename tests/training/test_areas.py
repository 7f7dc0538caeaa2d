"""TRAIN.MATCH_AREAS: a class is predicted as large as it is labelled, in every checkpoint."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import unite as api
from tests.support.commands import assert_same_weights, rewound, sets, unite
from tests.support.datasets import save
from tests.support.exports import write_json
from tests.support.stripes import LABELS, SMALL, write_stripes
from unite.storage.run_folder import RunFolder
from unite.training.callbacks.areas import area_shifts
from unite.utils.yaml_files import read_yaml, to_yaml

FAVOURING = SMALL | {"CACHE.ENABLED": False, "LOSS.CLASS_BALANCE": 1}  # 3 times too large
FAVOURING |= {"TRAIN.RANDOM_TURN": False}  # so the views are the whole images that are counted


def test_shifted_logits_give_each_class_its_area():
    labels = torch.multinomial(torch.tensor([0.9, 0.08, 0.02]), 50_000, replacement=True)
    logits = 3 * F.one_hot(labels, 4) + torch.randn(50_000, 4) + torch.tensor([0, 1, 0, -9])
    before = logits.argmax(1).bincount() / labels.bincount()
    shifts = area_shifts(logits, labels)
    after = (logits + shifts).argmax(1).bincount() / labels.bincount()
    assert before[1:].min() > 1.3
    assert (after - 1).abs().max() < 0.02
    assert shifts[3] == 0  # which has no labels


def half_labelled(root, as_labelme=False):
    """Half of a stripe's columns are labelled, at random. A class balance would claim all."""
    data, labelled = write_stripes(root, n_images=20), 0
    for path in list(data.glob("train/seg/*.png")):
        columns = np.random.default_rng(int(path.stem)).integers(2, size=64, dtype="B")
        save(path, mask := np.array(Image.open(path)) * columns)
        labelled += (mask > 0).sum()
        if as_labelme:
            top = int(mask.any(1).argmax())
            boxes = [[[x, top], [x + 0.9, top + 3.9]] for x in np.flatnonzero(columns).tolist()]
            shapes = [{"label": "stripe", "shape_type": "rectangle", "points": b} for b in boxes]
            content = {"imagePath": path.name, "imageHeight": 48, "imageWidth": 64}
            write_json(data / f"train/images/{path.stem}.json", content | {"shapes": shapes})
            path.unlink()
    return data, labelled


def predicted_area(checkpoint, data):
    model = api.load(checkpoint)
    return sum(model.predict(path)["seg"].sum() for path in data.glob("train/images/*.png"))


@pytest.mark.parametrize("slots", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_every_checkpoint_has_true_areas_and_training_does_not_notice(tmp_path, slots):
    data, labelled = half_labelled(tmp_path / "data")
    planned = api.train(data, tmp_path / "planned", settings=FAVOURING | LABELS, batches=1)
    plan = read_yaml(planned.path / "plan.yaml")
    plan["searcher"]["max_length"] = plan["min_validation_period"] = {"batches": 20}
    plan["min_checkpoint_period"] = {"batches": 20}
    (once := tmp_path / "once.yaml").write_text(to_yaml(plan))
    api.train(once, tmp_path / "once", slots=slots)

    plan |= {"min_validation_period": {"batches": 10}, "min_checkpoint_period": {"batches": 15}}
    (often := tmp_path / "often.yaml").write_text(to_yaml(plan))
    stopped = rewound(often, tmp_path, 15, "--slots", slots)
    for checkpoint in RunFolder(stopped).complete_checkpoints().values():
        assert predicted_area(checkpoint, data) / labelled == pytest.approx(1, abs=0.2)
    unite("train", often, "--out", stopped, "--resume", "--slots", slots)
    assert_same_weights(stopped, tmp_path / "once")
    assert predicted_area(stopped, data) / labelled == pytest.approx(1, abs=0.2)


def test_polygons_from_labelme_are_matched_as_masks_are(tmp_path):
    data, labelled = half_labelled(tmp_path / "data", as_labelme=True)
    (data / "train/seg").rmdir()
    (data / "class_names.txt").unlink()
    unite("train", data, "--out", tmp_path / "run", "--batches", 20, *sets(FAVOURING))
    assert predicted_area(tmp_path / "run", data) / labelled == pytest.approx(1, abs=0.2)
