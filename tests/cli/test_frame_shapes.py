"""Frames of any shape and size, and data sets of few images."""

import json

import numpy as np
import pytest
import torch

import unite
from tests.support.commands import (
    CONST,
    ROOT,
    SMALL_OWN_DATA,
    TINY_SETTINGS,
    assert_same_weights,
    weights,
)
from tests.support.datasets import frames, save, write_folder
from unite.building import splits
from unite.building.experiment import Overrides, load_experiment
from unite.training.state import TrialState

RECIPES = ROOT / "experiments/folder"


def epoch(recipe, root, **more):
    """Its batches of samples, and the frames."""
    loaded = load_experiment(RECIPES / recipe, ROOT, Overrides({"DATASET_DIR": str(root), **more}))
    state = TrialState(loaded.cfg, {}, loaded.loop, 0, 4, 0, 1, None, None)
    batches = [[state.training[key] for key in keys] for keys in state.training_batches.of_epoch(0)]
    return batches, loaded.cfg


def numbered(root, sizes, cells):
    """Masks whose classes number a grid of cells."""
    (write_folder(root, sizes) / "class_names.txt").write_text("\n".join(map(str, range(cells**2))))
    for split, index, maps in frames(sizes):
        rows, columns = (np.arange(side) * cells // side for side in maps["seg"].shape)
        save(root / f"{split}/seg/{index}.png", (cells * rows[:, None] + columns).astype("B"))
    return root


@pytest.mark.parametrize(("recipe", "side"), [("dinov2.yaml", 336), ("cpu.yaml", 145)])
def test_the_own_data_recipes_see_all_of_every_frame(tmp_path, recipe, side):
    sizes = [(45, 80)] * 8 + [(80, 45)] * 8 + [(33, 160), (46, 80)]
    batches, _ = epoch(recipe, numbered(tmp_path, sizes, 8))
    long = round(side * 16 / 9)
    shapes = [{tuple(sample["image"].shape[1:]) for sample in batch} for batch in batches]
    assert sorted(map(tuple, shapes)) == [((side, long),)] * 3 + [((long, side),)] * 2
    samples = {int(sample["index"]): sample["seg"] for batch in batches for sample in batch}
    assert len(samples) == len(sizes)
    assert all(set(range(64)) <= set(mask.unique().tolist()) for mask in samples.values())
    assert sum((mask != 255).all() for mask in samples.values()) >= 16


def test_tiles_cover_each_image_at_its_own_resolution(tmp_path):
    root, own = numbered(tmp_path, [(100, 150), (30, 50)], 10), {"TRAIN.OUTPUT_SIZE": [42, 56]}
    batches, cfg = epoch("tiles.yaml", root, **own, **{"TRAIN.RANDOM_MIRROR": False})
    tiles = {int(sample["index"]): sample for batch in batches for sample in batch}
    assert len(tiles) == 3 * 3 + 1
    whole, canvas = next(frames([(100, 150)]))[2]["image"], np.zeros((100, 150, 3), "B")
    for index in range(9):
        top, left = 29 * (index // 3), 47 * (index % 3)
        canvas[top : top + 42, left : left + 56] = tiles[index]["image"].permute(1, 2, 0)
        assert tiles[index]["seg"][0, 0] == top // 10 * 10 + left // 15
    assert (canvas == whole).all()
    assert (tiles[9]["seg"] != 255).sum() == 30 * 50
    assert splits.validation_samples(cfg).load(0)["image"].shape == (3, 100, 150)


@pytest.mark.parametrize(
    ("recipe", "more"),
    [
        ("dinov2.yaml", {}),
        ("tiles.yaml", {"INPUT_SHORT_SIDE": 0, "TRAIN.OUTPUT_SIZE": [33, 41]}),
    ],
)
@pytest.mark.slow("tiles")
def test_mixed_shapes_and_partial_labels_train_and_resume_exactly(tmp_path, recipe, more):
    root = write_folder(tmp_path / "set", [(40, 60), (60, 40)] * 8)
    for path in sorted(root.glob("train/depth/*"))[1:]:
        path.unlink()
    own = SMALL_OWN_DATA | more | {"DATASET_DIR": root, "SCHEDULER": "Poly", "POLY_POWER": 0}
    own |= {"CACHE.ENABLED": True, "CACHE.DIR": tmp_path / "cache", "TEST.LIMIT": 2}
    given = {"settings": own, "batch_size": 4}
    whole = unite.train(RECIPES / recipe, tmp_path / "whole", batches=5, **given)
    run = unite.train(RECIPES / recipe, tmp_path / "run", batches=3, **given)
    assert unite.train(RECIPES / recipe, run, batches=5, resume=True).metrics == whole.metrics
    assert_same_weights(run.path, whole.path)
    assert json.loads((run.path / "history.jsonl").read_text().split("\n")[0])["depth_loss"] > 0


def _statistics(run):
    return torch.cat([own.log() for key, own in weights(run).items() if key.endswith("_var")])


@pytest.mark.slow
def test_a_run_of_30_steps_scores_as_its_weights_deserve(tmp_path):
    """The oracle goes on with a rate of zero, until the running statistics have settled."""
    own = TINY_SETTINGS | {"MTL.TASKS": ["depth"], "OPTIMIZER": "AdamW", "BASE_LR": 0.02}
    own |= {"ROOMS.N_TRAIN": 32, "TRAIN.DROPOUT": False, "SCHEDULER": "Poly", "POLY_POWER": 0}

    def score(name, batches=30, **more):
        run = unite.train(CONST, tmp_path / name, settings=own | more, batches=batches)
        return run.metrics["depth_rmse"]

    fresh, _ = score("fresh"), score("lagging", **{"TRAIN.REFRESH_BN": False})
    still = {"TRAIN.REFRESH_BN": False, "BASE_LR": 0, "MTL.WEIGHT_PER_TASK": tmp_path / "lagging"}
    settled = score("settled", 120, **still)
    assert abs(fresh - settled) < 0.02 * settled
    gaps = [
        _statistics(tmp_path / name) - _statistics(tmp_path / "settled")
        for name in ("fresh", "lagging")
    ]
    assert gaps[0].abs().median() < gaps[1].abs().median() / 2
