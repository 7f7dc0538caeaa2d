"""A setting that is given and can have no effect gets a warning."""

import pytest

from tests.support.commands import CONST, EXPERIMENTS, ROOT, TINY, refusal, sets, unite
from unite.building.experiment import Overrides, load_experiment
from unite.building.resolve import resolve
from unite.building.unused import warn_of_unused
from unite.settings.layers import Layer
from unite.settings.schema import OPTIMISERS
from unite.training import optimiser


def warnings(caplog, settings):
    caplog.clear()
    warn_of_unused(resolve(layers := [Layer(settings, "test")]), layers)
    return caplog.messages


@pytest.mark.parametrize(
    ("key", "value", "idle", "in_use"),
    [
        ("MODEL.N_ADAPTERS", 3, {"MODEL.FROZEN_STAGES": 2}, {"MODEL.FROZEN_STAGES": -1}),
        ("POLY_POWER", 2, {}, {"SCHEDULER": "Poly"}),
        ("CACHE.DIR", "x", {}, {"CACHE.ENABLED": True, "TRAIN.VIEWS": 1, "MODEL.FROZEN_STAGES": 1}),
        ("TRAIN.SCALE_RANGE", [1, 2], {"TRAIN.RANDOM_SCALE": False}, {}),
        ("MODEL.SIMILARITY", "bilinear", {"MODEL.FUSION": "nddr"}, {}),
        ("MODEL.FUSION", "nddr", {"MTL.TASKS": ["seg"]}, {}),
        ("CLASSIFIER_FACTOR", 1, {}, {"MTL.BACKBONE_TYPE": "R18V3"}),
        ("BASE_FACTOR", 2, {"MODEL.FROZEN_STAGES": -1}, {"MODEL.FROZEN_STAGES": 4}),
        ("LABELS.DEPTH_UNIT", "cm", {}, {"MTL.TASKS": ["depth"]}),
        ("LOSS.NORMAL", "chord", {"TASKS.normal.LOSS": "cosine"}, {}),
        ("LABELS.OFFSET", 1, {"MTL.TASKS": ["normal"]}, {"MTL.TASKS": ["edge"]}),
        ("TASKS.floor.KIND", "seg", {}, {"MTL.TASKS": ["floor"]}),
        ("TASKS.seg.UNIT", "cm", {}, None),
    ],
)
def test_only_where_it_is_idle(caplog, key, value, idle, in_use):
    (message,) = warnings(caplog, {key: value} | idle)
    assert message.startswith(f"{key} has no effect ")
    assert in_use is None or warnings(caplog, {key: value} | in_use) == []


@pytest.mark.parametrize("path", EXPERIMENTS, ids=lambda path: path.stem)
def test_no_recipe_has_one(caplog, path):
    own = {"CLASS_NAMES": ["a", "b"]} if "folder" in (path.parent.name, path.stem) else {}
    loaded = load_experiment(path, ROOT, Overrides(own))
    warn_of_unused(loaded.cfg, loaded.layers)
    assert caplog.messages == []


def test_the_commands_warn_once(tiny_run, tmp_path):
    given = sets({"POLY_POWER": 2})
    result = unite("train", CONST, "--out", tmp_path, "--batches", 1, *TINY, *given)
    assert result.stderr.count("no effect") == 1
    assert "POLY_POWER has no effect unless SCHEDULER is Poly" in result.stderr
    assert "POLY_POWER has no effect after training" in unite("evaluate", tiny_run, *given).stderr


def test_loss_factors_that_are_all_zero_are_refused(tmp_path):
    given = sets({"MTL.LOSS_FACTORS": [0, 1], "TASKS.normal.LOSS_FACTOR": 0})
    assert "all 0" in refusal("train", CONST, "--out", tmp_path / "run", *TINY, *given)
    assert not (tmp_path / "run").exists()


def test_the_schema_names_every_optimiser():
    assert set(OPTIMISERS) == set(optimiser.OPTIMISERS)


def test_a_recipe_is_not_blamed_for_a_later_choice_of_tasks(caplog):
    recipe = Layer({"LOSS.NORMAL": "chord", "MODEL.RESIDUAL": True, "POLY_POWER": 2}, "recipe")
    warn_of_unused(resolve(layers := [recipe, Layer({"MTL.TASKS": "seg"}, "--set")]), layers)
    assert caplog.messages == ["POLY_POWER has no effect unless SCHEDULER is Poly."]
