"""The plan for objects: which are learned, of which classes, and at what resolution."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import unite as api
from tests.support.commands import ROOT
from tests.support.datasets import add_line, save
from tests.support.exports import SPLITS, coco_json, photo, write_json
from tests.support.stripes import SMALL
from unite.building import build
from unite.building.experiment import Overrides, experiment_from, load_experiment, read_experiment
from unite.inference.scale import predictor_for
from unite.modules.predictor import Predictor
from unite.planning.measure import Measures
from unite.planning.objects import ObjectSample, ObjectSizes, take_census
from unite.planning.rules import draft_plan
from unite.planning.task_choice import choose_tasks
from unite.utils.trial_folders import OWN_DATA_RECIPE
from unite.utils.yaml_files import read_yaml

KEY = "TASKS.instances.CLASSES"
CELLS = Measures(60, 9, (400, 500), [], False, [], 0, objects=None, has_classes=False)


def disc(size, row, column, radius):
    return np.hypot(*(np.indices(size) - np.array([row, column])[:, None, None])) < radius


def sample_of(*images, names=("ground", "thing")):
    censuses = [take_census(ids, (ids > 0).astype(int), 2, ids.shape) for ids in images]
    return ObjectSample(censuses, names)


@pytest.mark.parametrize("seed", range(5))
def test_a_census_agrees_with_looking_at_each_object(seed):
    rng = np.random.default_rng(seed)
    ids = np.zeros((30, 40), np.int32)
    for number in range(1, 14):
        ids[disc(ids.shape, *rng.uniform((0, 0, 1), (30, 40, 7)))] = number
    ids[:, 20] = -1
    mask = np.where(rng.random(ids.shape) < 0.9, ids % 2, 2)
    census = take_census(ids, mask, 3, ids.shape)
    objects = {n: ids == n for n in np.unique(ids[ids > 0])}
    classes = {n: np.bincount(mask[one]).argmax() for n, one in objects.items()}
    for place, (number, one) in enumerate(objects.items()):
        near = set(ids[ndimage.binary_dilation(one, np.ones((3, 3)))]) - {number, 0, -1}
        edges = sum(edge.any() for edge in (one[0], one[-1], one[:, 0], one[:, -1]))
        assert (census.areas[place], census.classes[place]) == (one.sum(), classes[number])
        assert census.is_touching[place] == (classes[number] in map(classes.get, near))
        assert census.is_spanning[place] == (edges > 1)


def test_cracks_and_skies_are_not_countable_but_plants_and_pieces_are():
    rows, columns = np.indices((200, 200)) - 100
    radii, angles = np.hypot(rows, columns), np.arctan2(rows, columns)
    drawings = {
        "crack": (abs(rows - 20 * np.sin(columns / 30)) < 2) & (abs(columns) < 80),
        "sky": rows < -40,
        "plant": (radii < 60) & (np.sin(20 * angles) > 0),
        "pieces": (np.hypot(rows, abs(columns) - 85) < 8),
        "worm": (abs(rows) < 4) & (abs(columns) < 50),
    }
    verdicts = {k: sample_of(v.astype(int)).uncountable().get("thing") for k, v in drawings.items()}
    assert verdicts == {"crack": "drawn as lines", "sky": "spanning the images"} | dict.fromkeys(
        ["plant", "pieces", "worm"]
    )


@pytest.mark.parametrize("growth", [0, 1])
def test_sizes_say_whether_objects_grow_with_their_images(growth):
    images = [disc((s, s), s / 2, s / 2, 10 * (s / 64) ** growth) for s in (64, 128, 256)]
    sizes = sample_of(*(image.astype(int) for image in images)).sizes(["thing"])
    assert sizes.growth == pytest.approx(growth, abs=0.03)
    assert sizes.median == pytest.approx(20 * 2**growth, rel=0.02)
    assert sample_of(images[0].astype(int)).sizes(["thing"]).growth is None


def write_street(root, gap):
    """A sky in two halves, a marking in two lines, and two cars that are `gap` pixels apart."""
    shapes = [
        ("sky", "rectangle", [[0, 0], [31, 11]]),
        ("sky", "rectangle", [[32, 0], [63, 11]]),
        ("car", "rectangle", [[10, 16], [19, 25]]),
        ("car", "rectangle", [[20 + gap, 16], [29 + gap, 25]]),
        ("marking", "line", [[10, 38], [25, 38]]),
        ("marking", "line", [[25, 38], [40, 38]]),
    ]
    listed = [dict(zip(("label", "shape_type", "points"), s, strict=True)) for s in shapes]
    for number, split in enumerate(["train", "train", "val"]):
        photo(root / split / f"{number}.png", 4 * number)
        write_json(
            root / split / f"{number}.json", {"shapes": listed, "imagePath": f"{number}.png"}
        )
    return root


def loaded(root, stated):
    overrides = Overrides({"DATASET_DIR": str(root)} | stated)
    return load_experiment(ROOT / OWN_DATA_RECIPE, ROOT, overrides)


def choice_for(root, stated):
    experiment = loaded(root, stated)
    return choose_tasks(experiment.cfg, experiment.layers, stated)


def test_shapes_give_objects_where_some_of_a_countable_class_touch(tmp_path):
    touching, apart = write_street(tmp_path / "a", 0), write_street(tmp_path / "b", 3)
    choice = choice_for(touching, {})
    assert choice.settings == {"MTL.TASKS": ["seg", "instances"], KEY: ["car"]}
    for words in ("100% of those of 'car'", "'sky', spanning", "'marking', drawn as lines"):
        assert words in choice.reason
    assert choice.sizes.median == pytest.approx(2 * math.sqrt(100 / math.pi))
    assert loaded(touching, {}).cfg.MTL.TASKS == ["seg"]
    for stated in ({"MTL.TASKS": ["seg"]}, {"MTL.LOSS_FACTORS": [2]}):
        assert choice_for(touching, stated) == ({}, "", None)

    assert choice_for(apart, {}).settings == {}
    assert "add --set 'MTL.TASKS=[seg, instances]'" in choice_for(apart, {}).reason
    for tasks in (["seg", "instances"], ["instances"]):
        assert choice_for(apart, {"MTL.TASKS": tasks}).settings == {KEY: ["car"]}
    skies = choice_for(apart, {KEY: ["Sky"]})
    assert skies.settings == {"MTL.TASKS": ["seg", "instances"]}
    assert skies.sizes.median == pytest.approx(2 * math.sqrt(32 * 12 / math.pi))


def test_crowds_alone_give_classes_and_no_objects(tmp_path):
    for split, numbers in SPLITS.items():
        content = coco_json(numbers)
        content["annotations"] = [entry | {"iscrowd": 1} for entry in content["annotations"]]
        write_json(tmp_path / split / "_annotations.coco.json", content)
        for number in numbers:
            photo(tmp_path / split / f"f{number}.png", number)
    assert choice_for(tmp_path, {}).settings == {}
    assert list(api.check(tmp_path)["splits"]["train"]["tasks"]) == ["seg"]


def write_cells(root, sides=(48, 48, 48), with_classes=True):
    """Each image has two bright discs that touch. The last one is for validation."""
    for number, side in enumerate(sides):
        split = root / ("train" if number < len(sides) - 1 else "val")
        ids = np.zeros((side, side), np.uint16)
        for place in (1, 2):
            ids[disc(ids.shape, 14 + 5 * number, 2 + 13 * place, 8)] = place
        noise = np.random.default_rng(number).integers(80, size=(side // 8, side // 8, 3))
        image = noise.repeat(8, 0).repeat(8, 1) + 150 * (ids > 0)[..., None]
        save(split / f"images/{number}.png", image.astype("B"))
        save(split / f"instances/{number}.png", ids)
        if with_classes:
            save(split / f"seg/{number}.png", (ids > 0).astype("B"))
    if with_classes:
        add_line(root / "class_names.txt", "ground\ncell")
    return root


def test_check_and_score_take_a_data_sets_objects_as_its_plan_does(tmp_path):
    data = write_cells(tmp_path / "data")
    findings = api.check(data)
    assert list(findings["splits"]["train"]["tasks"]) == ["seg", "instances"]
    assert not findings["files"]["unused"]
    assert api.score(data, data / "val")["PQ"] == 100
    save(tmp_path / "classes/seg/2.png", np.zeros((48, 48), "B"))
    assert "PQ" not in api.score(data, tmp_path / "classes")
    assert loaded(write_cells(tmp_path / "b", with_classes=False), {}).cfg.MTL.TASKS == [
        "instances"
    ]


def test_faulty_objects_say_how_to_train_the_classes_alone(tmp_path):
    data = write_cells(tmp_path)
    (data / "train/instances/0.png").write_bytes(b"no picture")
    with pytest.raises(api.UserError, match=r"0\.png.*add --set 'MTL.TASKS=\[seg\]'"):
        choice_for(data, {})
    with pytest.raises(api.UserError, match=r"0\.png"):
        api.check(data)


def test_a_run_that_starts_from_another_keeps_its_tasks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touching, apart = write_street(tmp_path / "a", 0), write_street(tmp_path / "b", 3)
    for number, stated in enumerate([{"MTL.TASKS": ["seg"]}, {KEY: ["sky"]}]):
        run = api.train(touching, f"run{number}", settings=SMALL | stated, batches=1, batch_size=2)
        start = {"TRAIN.START_FROM": str(run.path)}
        if KEY in stated:
            assert "PQ" in run.metrics
            assert choice_for(apart, start).settings == {"MTL.TASKS": ["seg", "instances"]} | stated
        else:
            assert choice_for(touching, start).settings == {}
            assert "the earlier run has none" in choice_for(touching, start).reason


def resolved(draft):
    config = read_experiment(ROOT / OWN_DATA_RECIPE)
    config["hyperparameters"] = {"global_batch_size": 8, "config": draft.base, **draft.settings}
    return experiment_from(config, "test", ROOT, Overrides({"DATASET_NAME": "folder"})).cfg


def zoom_of(cfg, size):
    return cfg.INPUT_SHORT_SIDE / min(size) or build.zoom(cfg)


@settings(max_examples=40)
@given(
    size=st.tuples(st.integers(32, 9000), st.integers(32, 9000)),
    diameter=st.floats(2, 2000),
    growth=st.sampled_from([None, 0, 1]),
    width=st.none() | st.floats(1e-3, 1),
    uprightness=st.sampled_from([0, 1]),
    on_gpu=st.booleans(),
    stated=st.sampled_from(
        [
            *[{}] * 4,
            {"INPUT_SHORT_SIDE": 0},
            {"TRAIN.RANDOM_SCALE": False},
            {"INPUT_SHORT_SIDE": 0, "INFERENCE.SCALES": [1.5]},
            {"INPUT_SHORT_SIDE": 0, "TRAIN.SCALE_RANGE": [0.4, 0.9]},
        ]
    ),
)
def test_objects_train_near_the_scale_of_prediction_and_classes_lose_nothing(
    size, diameter, growth, width, uprightness, on_gpu, stated
):
    data = replace(CELLS, size=size, objects=ObjectSizes(diameter, diameter, diameter, growth))
    tasks = {"MTL.TASKS": ["instances"]}
    if width:
        data = replace(data, class_widths=[(width, "a")], uprightness=uprightness, has_classes=True)
        tasks = {"MTL.TASKS": ["seg", "instances"], "CLASS_NAMES": ["a", "b"]}
    cfg = resolved(draft_plan(data, tasks | stated, on_gpu))
    scales = cfg.TRAIN.SCALE_RANGE if cfg.TRAIN.RANDOM_SCALE else [1, 1]
    smallest, largest = (scale / cfg.INFERENCE.SCALES[0] for scale in scales)
    if any(key.startswith("TRAIN.") for key in stated):
        assert smallest * largest == pytest.approx(1, rel=0.02)
    else:
        enlargement = 1 if width else 1.2
        smallest, largest = enlargement * smallest, enlargement * largest
        assert largest == pytest.approx(1.25, rel=0.01)
        assert smallest == pytest.approx(0.8, rel=0.01) or (diameter > 24 and 0.54 < smallest < 0.8)
    assert (not width) == cfg.TRAIN.RANDOM_PASTE
    assert ("AdamW" if on_gpu else "Muon") == cfg.OPTIMIZER
    if stated:
        return
    zoom = zoom_of(cfg, size)
    if width:
        alone = resolved(draft_plan(replace(data, objects=None), tasks, on_gpu))
        assert zoom >= zoom_of(alone, size) - 0.005
        assert (cfg.LOSS, cfg.TRAIN.MATCH_AREAS) == (alone.LOSS, True)
        assert cfg.TRAIN.RANDOM_TURN == alone.TRAIN.RANDOM_TURN
    elif 15 <= diameter <= 200 and min(size) >= 256:
        assert 29 <= zoom * diameter / 1.2 <= 96 * 1.1  # since a change of under 10% is not made


@pytest.mark.parametrize(("growth", "short_side"), [(0, 0), (1, 240), (None, 240)])
def test_only_images_at_one_pixel_scale_are_resized_by_a_factor(growth, short_side, monkeypatch):
    monkeypatch.setattr("unite.planning.rules._MOST_DIAMETER", 50)
    data = replace(CELLS, objects=ObjectSizes(80, 100, 120, growth))
    chosen = draft_plan(data, {}, on_gpu=False).settings
    assert chosen["INPUT_SHORT_SIDE"] == short_side
    assert chosen.get("INFERENCE.SCALES") == (None if short_side else [0.6])


@pytest.mark.parametrize("growth", [0, 1])
def test_a_plans_own_resolution_gives_the_same_plan_when_it_is_stated(growth):
    data = replace(CELLS, size=(3000, 4000), objects=ObjectSizes(15, 20, 30, growth))
    first = draft_plan(data, {}, on_gpu=False)
    settings = {"INFERENCE.SCALES": [1]} | first.settings
    resolution = ["INPUT_SHORT_SIDE", "INFERENCE.SCALES"]
    for keys in (resolution, [*resolution, "TRAIN.RANDOM_SCALE", "TRAIN.SCALE_RANGE"]):
        again = draft_plan(data, {key: settings[key] for key in keys}, on_gpu=False)
        assert (again.settings, again.steps) == (settings, first.steps)


@pytest.mark.slow
def test_a_factor_holds_for_rasters_exports_and_later_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_cells(tmp_path / "data", (48, 96, 144, 48), with_classes=False)
    small = {key: value for key, value in SMALL.items() if key != "INPUT_SHORT_SIDE"}
    small |= {"INFERENCE.WINDOW": [72, 72], "INFERENCE.MIRROR": False}
    monkeypatch.setattr("unite.planning.rules._zoom_for_objects", lambda _: 1.5 / 1.2)
    run = api.train(data, settings=small, batches=30, batch_size=2)
    assert read_yaml(run.path / "plan.yaml")["hyperparameters"]["INFERENCE"]["SCALES"] == [1.5]

    api.export(run, tmp_path / "model.onnx")
    stored, exported = (api.load(place)._trained for place in (run, tmp_path / "model.onnx"))
    assert stored.window((999, 999)) == exported.window((999, 999)) == (48, 48)
    image = torch.rand(1, 3, 120, 120, generator=torch.Generator().manual_seed(0)) * 255
    seen, coarse = [], Predictor._coarse
    monkeypatch.setattr(Predictor, "_coarse", lambda *a: seen.append(a[1].shape[2:]) or coarse(*a))
    with torch.no_grad():
        expected = stored.predictor(image.round())["instances"]
        as_raster = predictor_for(stored, (120, 120), (1, 1))(image.round())["instances"]
        stored.raster_predictor((48, 48)).window_outputs(image[..., :48, :48])
        assert set(seen) == {(72, 72)}
        from_file = exported.predictor(image.round())["instances"]
    torch.testing.assert_close(as_raster, expected)
    assert (from_file - expected).abs().mean() < 0.1 * expected.std()

    later = api.train(write_cells(tmp_path / "more", with_classes=False), start_from=run, batches=1)
    cfg = api.load(later)._trained.cfg
    assert (cfg.INPUT_SHORT_SIDE, cfg.INFERENCE.SCALES) == (0, [1.5])
    assert cfg.TRAIN.SCALE_RANGE == stored.cfg.TRAIN.SCALE_RANGE
