"""No model is scored on an image that it has trained on, or on a near-copy of one."""

import json
import shutil
from itertools import product

import numpy as np
import pytest

import unite
from tests.support.commands import ROOT, SMALL_OWN_DATA, refusal, sets
from tests.support.commands import unite as command
from tests.support.photos import add, photo, sides
from unite.data.splits.seen import training_difference
from unite.storage.checkpoint import read_without_weights
from unite.storage.run_folder import RunFolder
from unite.storage.selection import find_checkpoint

RECIPE = ROOT / "experiments/folder/cpu.yaml"


def train(root, out, **options):
    settings = SMALL_OWN_DATA | {"DATASET_DIR": root} | options.pop("settings", {})
    return unite.train(RECIPE, out, settings=settings, batches=1, batch_size=2, **options)


def record(run):
    return read_without_weights(find_checkpoint(run.path)).record


def scored(*runs, **options):
    results = unite.evaluate(list(runs), per_frame=True, **options)["runs"]
    return {name.rpartition("/")[2] for name in next(iter(results.values()))["frames"]}


@pytest.mark.parametrize(
    "pattern",
    [
        "s{source}_jpg.rf.{source}ab{piece}cd.png",
        "s{source}_frame_{piece}.png",
        "s{source}_mp4-{piece}_jpg.rf.00{piece}.png",
        "s{source}_x{piece}_y256.png",
        "s{source}_r0_c{piece}.png",
        "s{source}-tile{piece}.png",
    ],
)
def test_the_pieces_of_one_source_stay_together_by_their_names(tmp_path, pattern):
    for source, piece in product(range(10), range(3)):
        add(tmp_path, pattern.format(source=source, piece=piece), photo((source, piece)))
    training, held = ({name[:2] for name in names} for names in sides(tmp_path))
    assert (len(held), training & held) == (2, set())
    training, held = sides(tmp_path, **{"TRAIN.SPLIT_BY_CONTENT": False})
    assert {name[:2] for name in training} & {name[:2] for name in held}


def test_copies_under_unrelated_names_stay_together(tmp_path):
    for source in range(30):
        add(tmp_path, f"a_{source:02}.png", photo(source))
        add(tmp_path, f"b_{source:02}.jpg", photo(source, (192, 128)))
    training, held = ({name[2:4] for name in names} for names in sides(tmp_path))
    assert (len(held), training & held) == (5, set())


def test_one_long_video_is_held_out_in_runs_of_neighbours(tmp_path):
    panorama = photo(0, (1200, 64))
    for index in range(120):
        add(tmp_path, f"{index}.png", panorama.crop((5 * index, 0, 5 * index + 96, 64)))
    held = sorted(int(name[:-4]) for name in sides(tmp_path)[1])
    assert 18 <= len(held) <= 36
    assert np.count_nonzero(np.diff(held) > 1) <= 3


def test_an_image_that_is_also_in_validation_is_not_trained_on(tmp_path, caplog):
    for index in range(4):
        add(tmp_path, f"{index}.png", photo(index, (384, 256)))
    add(tmp_path, "same.png", photo(0, (384, 256)), "val")
    add(tmp_path, "saved again.jpg", photo(1, (300, 200)), "val")
    scratched = photo(2, (384, 256))  # as a fixed camera gives it, and so another image
    scratched.paste((255, 255, 255), (100, 100, 105, 105))
    scratched.paste((0, 0, 0), (110, 100, 115, 105))
    add(tmp_path, "scratched.png", scratched, "val")
    assert sides(tmp_path)[0] == ["2.png", "3.png"]
    assert "2 images are in validation too" in caplog.text


@pytest.fixture
def trained(tmp_path):
    for index in range(20):
        add(tmp_path / "data", f"{index}.png", photo(index))
    return tmp_path / "data", train(tmp_path / "data", tmp_path / "run")


def test_a_runs_hold_out_stays_put_when_files_are_added_or_moved(trained, tmp_path):
    data, run = trained
    held = scored(run)
    assert len(held) == 3
    for index in range(20, 60):
        add(data, f"{index}.png", photo(index))
    for folder in ("images", "seg"):
        (data / "train" / folder).rename(data / "moved")
        (data / "train" / folder).mkdir()
        (data / "moved").rename(data / "train" / folder / "week 1")
    assert scored(run) == held

    later = train(data, tmp_path / "later", start_from=run)
    new = scored(later) - held
    assert (len(new), min(int(name[:-4]) for name in new) >= 20) == (6, True)
    shutil.rmtree(run.path)
    unite.train(RECIPE, later.path, resume=True, batches=2)
    assert scored(later) == held | new


def test_no_model_is_scored_on_what_it_trained_on_unless_told(trained, tmp_path):
    data, run = trained
    held = scored(run)
    other = train(data, tmp_path / "other", settings={"TRAIN.HOLDOUT": 0.05})
    assert scored(run, other) == scored(other, run) == scored(other) < held

    seen = min({f"{index}.png" for index in range(20)} - held)
    for name, folder in product((seen, *held), ("images", "seg")):
        (data / "val" / folder).mkdir(parents=True, exist_ok=True)
        (data / "train" / folder / name).rename(data / "val" / folder / name)
    result = command("evaluate", run.path, "--per-frame", "--json")
    assert {name.rpartition("/")[2] for name in json.loads(result.stdout)["frames"]} == held
    assert "1 of the 4 val images are not scored" in result.stderr
    assert len(scored(run, split="all")) == 20
    for name, folder in product(held, ("images", "seg")):
        (data / "val" / folder / name).unlink()
    assert "--split all" in refusal("evaluate", run.path)


def test_a_second_export_is_scored_on_the_same_photos(trained, tmp_path):
    _, run = trained
    for index in range(20):
        add(tmp_path / "again", f"export {99 - index}.jpg", photo(index).resize((144, 96)))
    again = scored(run, settings={"DATASET_DIR": tmp_path / "again"})
    assert {f"{99 - int(name[7:-4])}.png" for name in again} == scored(run)

    later = train(tmp_path / "again", tmp_path / "later", start_from=run)
    assert scored(later) == scored(run, later) == again
    assert training_difference(record(run), record(later)) == (17, 17, True, 17, 17)


def test_a_run_from_another_keeps_its_resolution_and_label_settings(tmp_path):
    for index in range(4):
        add(tmp_path / "data", f"{index}.png", photo(index))
    earlier = {"INPUT_SHORT_SIDE": 48, "IGNORE_LABEL": 9}
    run = train(tmp_path / "data", tmp_path / "run", settings=earlier)
    small = {k: v for k, v in SMALL_OWN_DATA.items() if k != "INPUT_SHORT_SIDE"}
    options = [*sets(small | {"DATASET_DIR": tmp_path / "data"}), "--batches", 1]
    result = command("train", RECIPE, "--out", tmp_path / "next", "--from", run.path, *options)
    assert RunFolder(tmp_path / "next").read_config().items() >= earlier.items()
    assert "INPUT_SHORT_SIDE=48" in result.stderr
