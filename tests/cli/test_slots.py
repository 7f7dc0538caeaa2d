import subprocess
from itertools import islice

import numpy as np
import pytest
from PIL import Image

from tests.support.commands import (
    CONST,
    FORKED_PYTHON,
    TINY,
    assert_same_update,
    figures,
    history,
    metrics,
    refusal,
    sets,
    unite,
    variant,
)
from tests.support.datasets import write_list_layout
from unite.data.sampling.batches import TrainingBatches
from unite.storage.selection import find_checkpoint

PLAIN = {"TRAIN.FREEZE_BN": True, "TRAIN.DROPOUT": False, "SCHEDULER": "Step"}


@pytest.mark.parametrize(("slots", "limit"), [(2, 5), (3, 2)])
@pytest.mark.slow("3")
def test_evaluation_does_not_depend_on_the_slots(tiny_run, slots, limit):
    def evaluate(n):
        options = ("--slots", n, "--batch-size", n, "--set", f"TEST.LIMIT={limit}", "--json")
        return figures(unite("evaluate", tiny_run, *options).stdout)

    assert evaluate(slots) == pytest.approx(evaluate(1), abs=0.02)


@pytest.mark.slow
def test_three_slots_validate_fewer_images_and_their_checkpoint_opens_on_one(tmp_path):
    options = ("--slots", 3, "--batch-size", 3, "--batches", 2, "--set", "ROOMS.N_VAL=2")
    unite("train", CONST, "--out", tmp_path / "run", *TINY, *options)
    alone = figures(unite("evaluate", tmp_path / "run", "--json").stdout)
    assert metrics(tmp_path / "run") == pytest.approx(alone, abs=0.02)
    script = "import sys, determined.pytorch as p; p.load_trial_from_checkpoint_path(sys.argv[1])"
    subprocess.run(
        [*FORKED_PYTHON, "-c", script, find_checkpoint(tmp_path / "run")], cwd=tmp_path, check=True
    )


@pytest.mark.parametrize("void_rows", [20, 40])
@pytest.mark.slow("40")
def test_a_step_on_two_slots_equals_the_global_batch_on_one(tmp_path, void_rows):
    root = write_list_layout(tmp_path / "nyu", sizes=[(40, 48)] * 2)
    _, [(_, second)] = islice(TrainingBatches(2, 2, seed=0, slots=2), 2)
    for folder in ("seg", "normal_mask"):
        pixels = np.array(Image.open(root / folder / f"{second}.png"))
        pixels[:void_rows] = 255
        Image.fromarray(pixels).save(root / folder / f"{second}.png")
    options = ["--batches", 1, *TINY, *sets({"DATASET_NAME": "nyud", "DATASET_DIR": root, **PLAIN})]
    options += ["--set", "LOSS.DICE=2"]
    unite("train", CONST, "--out", tmp_path / "start", *options, "--set", "BASE_LR=0")
    for slots in (1, 2):
        unite("train", CONST, "--out", tmp_path / str(slots), *options, "--slots", slots)
    assert_same_update(tmp_path / "1", tmp_path / "2", tmp_path / "start")
    assert history(tmp_path / "2")[0] == pytest.approx(history(tmp_path / "1")[0], abs=1e-4)


@pytest.mark.parametrize("name", ["uncertainty", "dwa", "geometric"])
@pytest.mark.slow("dwa", "geometric")
def test_a_weighting_agrees_across_slots(tmp_path, name):
    settings = PLAIN | {"MTL.WEIGHTING": name, "ROOMS.N_TRAIN": 2, "BASE_LR": 0.0003}
    for slots in (1, 2):
        options = ["--epochs", 4, *TINY, *sets(settings), "--slots", slots]
        unite("train", CONST, "--out", tmp_path / str(slots), *options)
    one, two = (history(tmp_path / slots)[::2] for slots in "12")
    assert two == [pytest.approx(entry, abs=1e-4) for entry in one]
    assert abs(one[-1]["seg_weight"] - 1) > 2e-4


def test_accumulated_batches_equal_larger_ones_on_the_same_schedule(tmp_path):
    settings = PLAIN | {"SCHEDULER": "Poly", "TRAIN.RANDOM_SCALE": False, "ROOMS.N_TRAIN": 8}
    options = ["--epochs", 1, *TINY, *sets(settings)]
    unite("train", CONST, "--out", tmp_path / "start", *options, "--set", "BASE_LR=0")
    unite("train", CONST, "--out", tmp_path / "large", *options, "--batch-size", 4)
    twice = variant(tmp_path, "scheduling_unit: 20", "optimizations: {aggregation_frequency: 2}")
    unite("train", twice, "--out", tmp_path / "accumulated", *options, "--slots", 2)
    assert_same_update(tmp_path / "large", tmp_path / "accumulated", tmp_path / "start")


def test_mistakes_on_any_slot(tmp_path):
    train = ("train", CONST, "--out", tmp_path / "run", *TINY)
    assert "split evenly" in refusal(*train, "--slots", 3)
    assert "TRAIN.SYNC_BN needs GPUs" in refusal(
        *train, "--slots", 2, "--set", "TRAIN.SYNC_BN=true"
    )
    root = write_list_layout(tmp_path / "nyu", [(40, 48)] * 10)
    (root / "img" / "109.png").write_bytes(b"")  # the second slot's, and unread by the first checks
    data = sets({"DATASET_NAME": "nyud", "DATASET_DIR": root})
    assert "109.png cannot be read" in refusal(*train, "--slots", 2, "--batches", 1, *data)
