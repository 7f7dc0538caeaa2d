from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.commands import CONST, TINY, unite
from unite.building import splits
from unite.inference.held_out import held_out_measures
from unite.inference.measure.intervals import Entry, interval_columns, pieces_of
from unite.inference.trained import load_trained
from unite.measuring.tables import read_rows
from unite.settings.layers import Layer
from unite.storage.selection import find_checkpoint
from unite.tasks.measures import stored_measures
from unite.tasks.totals import fit_errors

TRUE = np.random.default_rng(0).integers(20, 60, 40)
PREDICTED = TRUE + np.random.default_rng(1).integers(-6, 7, 40)
MODELS = {
    "share": fit_errors(TRUE / 1000, PREDICTED / 1000, np.ones(40)),
    "count": fit_errors(TRUE, PREDICTED),
}


def errors(n_images=40, names=("weed",)):
    task = {
        measure: {"images": n_images, "models": dict.fromkeys(names, tuple(model))}
        for measure, model in MODELS.items()
    }
    return {"reason": "", "tasks": {"seg": task}}


def entries(n, of=errors(), pieces=1.0, **columns):  # noqa: B008
    row = {"class": "weed", "area": 40.0 * pieces, "count": round(40 * pieces)}
    return [
        Entry({"image": f"{i}.jpg", **row, **columns}, 1000.0 * pieces, of, pieces)
        for i in range(n)
    ]


def ends(columns, key):
    return columns[f"{key}_low"], columns[f"{key}_high"]


def test_area_share_and_count_agree():
    columns = interval_columns(entries(50))
    low, high = ends(columns, "area")
    assert 1800 < low < 2000 < high < 2200
    assert ends(columns, "share") == pytest.approx((low / 50_000, high / 50_000))
    assert ends(columns, "count") == (round(low), round(high))
    assert columns["note"] is None


def test_a_raster_is_many_images_and_a_video_is_one():
    one, many = (np.array(ends(interval_columns(entries(n)), "count")) for n in (1, 100))
    assert ends(interval_columns(entries(1, pieces=100)), "count") == pytest.approx(many, abs=5)
    video = interval_columns(entries(100, image="clip.mp4"))
    assert ends(video, "count") == pytest.approx(100 * one, abs=50)


def test_a_corrected_image_is_exact_and_a_flagged_one_is_unknown():
    low, high = ends(interval_columns(entries(20)), "count")
    corrected = entries(1, None, corrected="a.json")
    assert ends(interval_columns(entries(20) + corrected), "count") == (low + 40, high + 40)
    columns = interval_columns(entries(20) + entries(1, familiarity="unfamiliar"))
    assert ends(columns, "count") == (low, high + 80)
    assert "flagged" in columns["note"]


@pytest.mark.parametrize(
    ("some", "words"),
    [
        (entries(5) + entries(1, familiarity="blank"), "flags 1 of 6"),
        (entries(3, errors(7, ())), "Too few images were held out: 7"),
        (entries(3, errors(40, ["crop"])), "Under 5 held-out images"),
        (entries(3) + entries(1, errors(41)), "Several models"),
        (entries(3) + entries(1, None), "without their model"),
    ],
)
def test_a_note_stands_in_place_of_an_interval_that_would_not_hold(some, words):
    columns = interval_columns(some)
    assert words in columns.pop("note")
    assert set(columns.values()) == {None}


def test_the_background_of_objects_asks_for_no_more_labels():
    assert interval_columns(entries(3, **{"class": "background"}))["note"] is None


def test_errors_hold_only_for_the_weights_and_settings_that_were_validated(tiny_run):
    place, cpu = find_checkpoint(tiny_run), torch.device("cpu")
    trained = load_trained(place, cpu)
    measures, reason = held_out_measures(trained)
    assert (bool(measures["seg"]["classes"]), reason) == (True, "")
    mirrored = load_trained(place, cpu, [Layer({"INFERENCE.MIRROR": True}, "")])
    later = replace(trained, record=trained.record | {"step": trained.record["step"] + 1})
    earlier = replace(trained, record=trained.record | {"details": {"seg": {}}})
    for other, words in ((mirrored, "MIRROR"), (later, "not validated"), (earlier, "--from")):
        measures, reason = held_out_measures(other)
        assert (measures, words in reason) == ({}, True)

    pixels = held_out_measures(trained)[0]["seg"]["mean_pixels"]
    scale = trained.image_sizes.scale(trained.cfg.INPUT_SHORT_SIDE)
    assert pieces_of(trained, 400 * pixels, (scale / 2, scale / 2)) == pytest.approx(100)
    assert pieces_of(trained, 1.3 * pixels, (scale, scale)) == 1


@pytest.fixture(scope="module")
def validated(tmp_path_factory):
    """A run with enough held-out images, which lie in the folder `photos` beside it."""
    folder = tmp_path_factory.mktemp("validated")
    unite("train", CONST, "--out", folder / "run", "--epochs", 1, *TINY, "--set", "ROOMS.N_VAL=9")
    trained = load_trained(find_checkpoint(folder / "run"), torch.device("cpu"))
    frames = splits.validation_samples(trained.cfg).frames
    (folder / "photos").mkdir()
    for index in range(len(frames)):
        frames.image(index).save(folder / f"photos/{index}.png")
    return folder, trained


def totals(folder):
    return {row["class"]: row for row in read_rows(folder / "totals.csv")}


def test_predict_measures_as_validation_did_and_its_intervals_hold_the_labels(validated, tmp_path):
    folder, trained = validated
    arguments = (folder / "run", folder / "photos", "--out", tmp_path, "--format", "csv")
    printed, rows = unite("predict", *arguments).stdout, totals(tmp_path)
    classes = stored_measures(trained.record["details"])["seg"]["classes"]
    for name, scores in classes.items():
        share, count, row = scores["share"], scores["count"], rows[name]
        assert 100 * row["share"] == pytest.approx(share["predicted"], abs=0.02)
        assert row["count"] == pytest.approx(count["predicted"], abs=1)
        if share["images"] < 5:
            assert (row["share_low"], "Under 5" in row["note"]) == (None, True)
        else:
            assert row["share_low"] < share["true"] / 100 < row["share_high"]
            assert row["count_low"] <= count["true"] <= row["count_high"]
    assert f"{rows['wall']['share_low']:.2%} to {rows['wall']['share_high']:.2%}" in printed

    unite("measure", tmp_path, "--out", tmp_path, "--set", "PIXEL_SIZE=2mm")
    in_mm = ends(totals(tmp_path)["wall"], "area")
    assert in_mm == pytest.approx([4 * end for end in ends(rows["wall"], "area")], rel=1e-4)


@pytest.mark.slow
def test_an_exported_file_has_errors_only_if_they_are_its_own(validated, tmp_path):
    folder, trained = validated

    def exported(*options):
        unite("export", folder / "run", "--out", tmp_path / "a.onnx", "--task", "seg", *options)
        return held_out_measures(
            load_trained((tmp_path / "a.onnx").rename(tmp_path / "b.onnx"), trained.device)
        )[0]

    of_the_run = held_out_measures(trained)[0]["seg"]["classes"]["wall"]
    assert exported("--size", 40, 48)["seg"]["classes"]["wall"] == of_the_run
    assert exported("--size", 64, 64) == {}
    in_int8 = exported("--size", 64, 64, "--int8")["seg"]["classes"]["wall"]
    assert in_int8["share"]["true"] == of_the_run["share"]["true"]
    assert in_int8 != of_the_run
