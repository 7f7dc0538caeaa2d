"""`unite train DATA`: measuring a data set, planning its run, and the commands after it."""

import json
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import unite as api
from tests.support.commands import ROOT, refusal, sets, unite
from tests.support.datasets import write_folder
from tests.support.exports import labelme_json, photo, write_json
from tests.support.stripes import LABELS, SMALL, write_stripes
from unite.building.experiment import Overrides, experiment_from, load_experiment, read_experiment
from unite.planning.measure import Measures, measure
from unite.planning.rules import draft_plan
from unite.planning.timing import Costs, fit_to_minutes
from unite.utils.trial_folders import OWN_DATA_RECIPE
from unite.utils.yaml_files import read_yaml

LEAVES = Measures(40, 20, (483, 648), [], False, [(0.013, "leaf")], 0.05)


def measured(root, **settings):
    overrides = Overrides({"DATASET_DIR": str(root)} | settings)
    return measure(load_experiment(ROOT / OWN_DATA_RECIPE, ROOT, overrides).cfg)


def test_the_measures_are_those_of_the_drawing(tmp_path):
    anywhere = measured(write_stripes(tmp_path / "a", range(1, 44), 16), **LABELS)
    assert (anywhere.n_training, anywhere.n_validation, anywhere.size) == (13, 3, (48, 64))
    assert min(anywhere.class_widths) == (pytest.approx(4 / 48), "stripe")
    assert anywhere.uprightness < 0.15
    at_the_top = measured(write_stripes(tmp_path / "b", range(1, 17)), **LABELS)
    assert at_the_top.uprightness == pytest.approx((1 + 4 / 44) / 2)
    assert measured(write_folder(tmp_path / "c")).geometry == ["normal", "depth"]


@pytest.mark.parametrize("shape", ["point", "rectangle"])
def test_labelme_files_of_points_alone_get_the_plan_for_points(tmp_path, shape):
    for number in range(4):
        photo(tmp_path / f"f{number}.png", number)
        corners = {"crate": [[2, 3], [9, 9]], "pallet": [[15, 13], [20, 19]]}
        shapes = [
            {"label": name, "shape_type": shape, "points": points[: 1 + (shape != "point")]}
            for name, points in corners.items()
        ]
        write_json(tmp_path / f"f{number}.json", labelme_json(number) | {"shapes": shapes})
    assert measured(tmp_path).has_only_points == (shape == "point")


@pytest.mark.parametrize("side", [32, 41])
def test_a_small_stated_side_gets_views_that_the_settings_allow(side):
    draft = draft_plan(LEAVES, {"INPUT_SHORT_SIDE": side}, on_gpu=False)
    assert draft.settings["TRAIN.OUTPUT_SIZE"] == [42, 42]


@given(
    size=st.tuples(st.integers(32, 9000), st.integers(32, 9000)),
    width=st.floats(1e-4, 1) | st.just(math.inf),
    uprightness=st.floats(0, 1),
    n_training=st.integers(1, 10**5),
    geometry=st.sampled_from([[], ["depth"]]),
    on_gpu=st.booleans(),
    n_classes=st.sampled_from([2, 40]),
)
def test_every_plan_resolves_and_bounds_the_trunks_input(
    size, width, uprightness, n_training, geometry, on_gpu, n_classes
):
    data = Measures(n_training, 5, size, geometry, False, [(width, "a")] * n_classes, uprightness)
    draft = draft_plan(data, {"MTL.TASKS": ["seg", *geometry], "CLASS_NAMES": ["a", "b"]}, on_gpu)
    config = read_experiment(ROOT / OWN_DATA_RECIPE)
    config["hyperparameters"] = {"global_batch_size": 8, "config": draft.base, **draft.settings}
    cfg = experiment_from(config, "test", ROOT, Overrides({"DATASET_NAME": "folder"})).cfg
    assert 8 * draft.steps >= n_training * max(cfg.TRAIN.VIEWS, 1)
    assert (cfg.MODEL.LORA_RANK > 0, cfg.TRAIN.VIEWS == 0) == (on_gpu, on_gpu)
    if not geometry:
        side, aspect = cfg.INPUT_SHORT_SIDE or min(size), max(size) / min(size)
        view = (
            math.prod(cfg.TRAIN.OUTPUT_SIZE) if cfg.TRAIN.OUTPUT_SIZE[0] > 0 else side**2 * aspect
        )
        assert view <= 1.81 * 504**2
        assert side * width >= 5 or side >= min(size) - 7


@pytest.mark.parametrize(
    ("widths", "head", "trunk"),
    [
        ([11, 13, 20, 30] * 9, "pyramid", "DINOv2B"),  # in pixels of 336, as in NYUv2
        ([2, 5, *[20] * 38], "pyramid", "DINOv2B"),
        ([2, 5, 8, 9, 11, 13, 14, 15, 22, 31, 87], "detail", "DINOv2S"),  # CamVid's streets
        ([57, 289], "detail", "DINOv2S"),
    ],
)
def test_many_wide_classes_get_the_larger_trunk(widths, head, trunk):
    data = replace(LEAVES, uprightness=0.6, class_widths=[(width / 336, "a") for width in widths])
    chosen = draft_plan(data, {}, on_gpu=False).settings
    assert (chosen["MODEL.HEAD"], chosen["MTL.BACKBONE_TYPE"]) == (head, trunk)


def test_large_images_of_thin_things_are_tiled_and_the_users_settings_stay():
    large = replace(LEAVES, size=(3000, 4000), class_widths=[(0.004, "leaf")])
    chosen = draft_plan(large, {}, on_gpu=False).settings
    assert chosen["INPUT_SHORT_SIDE"] == 1500
    assert chosen["TRAIN.OUTPUT_SIZE"] == chosen["INFERENCE.WINDOW"] == [504, 504]
    draft = draft_plan(large, {"INPUT_SHORT_SIDE": 280}, on_gpu=False)
    assert draft.settings["TRAIN.OUTPUT_SIZE"] == [280, 280]
    assert draft.reasons["Resolution"] == "You set INPUT_SHORT_SIDE=280."


@pytest.mark.parametrize("minutes", [2, 5, 60])
def test_a_plan_fits_its_minutes(minutes):
    draft, costs = draft_plan(LEAVES, {}, on_gpu=False), Costs(11, 0.1, 0.8, 0.15, 20, 2)
    fit_to_minutes(draft, LEAVES, costs, 8, minutes)
    filling = 0.8 * min(40 * draft.settings["TRAIN.VIEWS"], 8 * draft.steps)
    early = sum(k * math.ceil(draft.steps / 4) <= 200 for k in range(1, 5))
    stepping = 0.15 * (draft.steps + early * 5 * 0.35)  # with the five batches that refresh norms
    assert 11 + 40 * 0.1 + 20 + 3 * 2 + filling + stepping == pytest.approx(60 * minutes, abs=1)
    with pytest.raises(api.UserError, match="shortest run on this data takes about 2 minutes"):
        fit_to_minutes(draft_plan(LEAVES, {}, on_gpu=False), LEAVES, costs, 8, 1)


def test_slow_validations_leave_their_time_to_training():
    draft, costs = draft_plan(LEAVES, {}, on_gpu=False), Costs(11, 0, 0.1, 0.1, 20, 15)
    fitted = fit_to_minutes(draft, LEAVES, costs, 8, 1)
    assert fitted.n_validations == 1
    filling = 0.1 * 40 * draft.settings["TRAIN.VIEWS"]
    assert 11 + 20 + filling + 0.1 * draft.steps == pytest.approx(60, abs=1)


def test_from_a_folder_to_a_run_that_later_commands_need_no_settings_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, run = write_stripes(tmp_path / "my data"), tmp_path / "runs" / "my data"
    assert unite("check", data, *sets(LABELS), "--json").stdout
    output = unite("train", "my data", "--batches", 40, *sets(SMALL | LABELS)).stderr
    assert "Mirrors and quarter turns" in output
    assert "no effect" not in output
    score = json.loads((run / "metrics.json").read_text())["mIoU"]
    assert score > 90
    plan = read_yaml(run / "plan.yaml")
    mount = {"host_path": str(data), "container_path": str(data), "read_only": True}
    assert mount in plan["bind_mounts"]

    again = api.train(run / "plan.yaml", tmp_path / "again")
    assert again.metrics["mIoU"] == score
    assert "stripe" in api.check(run)["splits"]["train"]["tasks"]["seg"]["class_percent"]
    assert "Resuming from step 40" in unite("train", data, "--resume", "--batches", 42).stderr
    places = {"CACHE.DIR": "cache", "MTL.WEIGHT_PER_TASK": "again"}
    later = api.train(data, start_from=run, batches=1, settings=places)
    mounted = {mount["host_path"] for mount in read_yaml(later.path / "plan.yaml")["bind_mounts"]}
    assert mounted == {str(path) for path in (data, run, tmp_path / "cache", again.path)}
    assert later.path.name == "my data-2"
    assert later.metrics["mIoU"] > 90

    api.export(run, tmp_path / "model.onnx", size=(48, 64))
    exported = api.evaluate(tmp_path / "model.onnx", settings={"DATASET_DIR": data})
    assert exported["mIoU"] == pytest.approx(api.evaluate(run)["mIoU"], abs=0.1)

    text = (run / "plan.yaml").read_text()
    for old, new, words in (
        ("model_def:UNITETrial", "evil:Trial", "entrypoint of its own"),
        ("hyperparameters:", "hyperparameters:\n  PLUGINS: [evil.py]", "names the plug-in"),
    ):
        (run / "plan.yaml").write_text(text.replace(old, new))
        assert words in refusal("train", run, "--resume")
        assert words in refusal("train", data, "--out", run, "--resume")


def test_a_search_around_a_plan_begins_with_the_plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("unite.searching.search_file._N_TRIALS", 2)
    run = api.train(write_stripes(tmp_path / "data"), settings=SMALL | LABELS, batches=2)
    first, second = sorted(api.search(run, "search")["trials"], key=lambda trial: trial["trial"])
    assert first["settings"] == {"BASE_LR": 0.006, "WEIGHT_DECAY": 0.01, "LOSS.DICE": 1}
    assert first["curve"][-1][-1] == pytest.approx(run.metrics["overall"], abs=0.5)
    assert second["settings"] != first["settings"]


def test_refusals_leave_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(data := write_stripes(tmp_path / "data"))
    small = sets(SMALL | LABELS | {"CACHE.DIR": tmp_path / "cache"})
    assert "Raise --minutes" in refusal("train", ".", "--minutes", 0.01, *small)
    assert "no other length" in refusal("train", ".", "--minutes", 3, "--epochs", 1)
    assert "Give it a data set" in refusal("train", "const.yaml", "--minutes", 3)
    assert "leave out DATASET_DIR" in refusal("train", ".", "--set", "DATASET_DIR=x")
    assert "Train on it" in refusal("search", ".", "--out", tmp_path / "search")
    assert not (data / "runs").exists()
    assert not list(tmp_path.glob("runs/*"))
