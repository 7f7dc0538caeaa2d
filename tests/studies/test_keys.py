"""What a run is known by, and what a study file may say. Nothing here trains."""

import re
import shutil
from dataclasses import replace

import pytest
import torch
from PIL import Image

from tests.support.commands import CONST, ROOT
from tests.support.datasets import write_folder
from tests.support.studies import PARTS, write_study
from unite.building.experiment import Overrides, load_experiment
from unite.storage.experiment_file import find_file
from unite.studies.definition import read_study
from unite.studies.folder import StudyFolder
from unite.studies.identity import key_of
from unite.studies.runs import plan
from unite.utils.errors import UserError
from unite.utils.isolation import isolated

ROWS = {"single": {"alone": True}, "nddr": {"MODEL.FUSION": "nddr"}, "unite": {}}
ALL = {"seg-0", "normal-0", "nddr-0", "unite-0"}


def planned(path, rows=(), pretraining=None):
    with isolated():
        study = read_study(find_file(path, None), pretraining)
        return plan(study.with_rows(rows) if rows else study, StudyFolder(path.parent / "out"))


def keys(folder, rows=ROWS, **top):
    return {run.name: run.key for run in planned(write_study(folder, rows, **top)).runs}


def changed(before, after):
    return {name for name, key in after.items() if before[name] != key}


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return keys(tmp_path_factory.mktemp("usual"))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"MODEL.SIMILARITY": "bilinear"}, {"unite-0"}),
        ({"MODEL.SHORTCUT": False, "UNITES_FACTOR": 2}, {"nddr-0", "unite-0"}),
        ({"MTL.WEIGHTING": "pcgrad"}, {"nddr-0", "unite-0"}),
        ({"LOSS.DICE": 1}, ALL - {"normal-0"}),
        ({"LOSS.NORMAL": "chord", "LOSS.GAPS": 0}, ALL - {"seg-0"}),
        ({"TASKS.normal.LOSS_FACTOR": 7}, ALL - {"seg-0"}),
        ({"TRAIN.REFRESH_BN": False}, ALL),
        ({"TEST.LIMIT": 1}, ALL),
        ({"CACHE.DIR": "cache", "SPEED.RECOMPUTE": True, "POLY_POWER": 2}, set()),
        ({"TASKS.normal.LOSS_FACTOR": 3, "BASE_FACTOR": 1}, set()),  # as they were
    ],
)
def test_a_setting_changes_the_keys_of_only_the_runs_that_it_affects(
    usual, tmp_path, settings, expected
):
    assert changed(usual, keys(tmp_path, **settings)) == expected


def test_length_batch_size_seed_and_starting_runs_count(tmp_path):
    rows = {"a": {}, "same": {"batch_size": 4}, "long": {"epochs": 9}, "small": {"batch_size": 2}}
    rows |= {"after-a": {"start_from": "a"}, "after-long": {"start_from": "long"}}
    study = planned(write_study(tmp_path, rows, seeds=[5, 7]))
    assert study.table["rows"]["same"] == {"5": ["a-5"], "7": ["a-7"]}
    assert len({run.key for run in study.runs}) == 10


def test_a_plugins_code_counts_where_it_is_used_and_its_place_does_not(
    usual, tmp_path, no_plugins, monkeypatch
):
    def keys_in(name, code=PARTS, helper="SCALE = 1", **top):
        no_plugins()
        (folder := tmp_path / name).mkdir()
        (folder / "parts.py").write_text(f"from scales import SCALE\n{code}")
        (tmp_path / "scales.py").write_text(helper)
        rows = ROWS | {"mine": {"PLUGINS": "parts.py", "TASKS.seg.LOSS": "doubled"}}
        return keys(folder, rows | {"gated": {"MODEL.FUSION": "gated"}}, **top)

    monkeypatch.syspath_prepend(tmp_path)
    first, users = keys_in("first"), {"mine-0", "gated-0"}
    assert first.items() > usual.items()
    assert keys_in("moved") == first
    assert changed(first, keys_in("edited", PARTS.replace("2 *", "3 *"))) == users
    assert changed(first, keys_in("helper", helper="SCALE = 2")) == users
    assert changed(first, keys_in("option", **{"OPTIONS.gated.START": 0.5})) == {"gated-0"}
    assert "seg-0" not in changed(first, keys_in("normals", **{"LOSS.NORMAL": "flat"}))


def test_the_data_and_the_weights_count_and_their_place_does_not(tmp_path):
    def key(folder):
        settings = {"DATASET_NAME": "folder", "DATASET_DIR": str(folder), "MTL.TASKS": ["seg"]}
        settings["MTL.WEIGHT_PER_TASK"] = str(folder / "weights.pth")
        with isolated():
            return key_of(load_experiment(CONST, ROOT, Overrides(settings)), ROOT, [], True)

    data = write_folder(tmp_path / "data")
    (data / "weights.pth").write_text("first")
    seen = [key(data)]
    assert key(shutil.copytree(data, tmp_path / "copy")) == seen[0]
    for pattern in ("train/seg/*", "train/images/*", "val/seg/*", "val/images/*"):
        file = min(data.glob(pattern))
        Image.open(file).transpose(Image.Transpose.ROTATE_180).save(file)
        seen.append(key(data))
    (data / "weights.pth").write_text("second")
    assert len({*seen, key(data)}) == 6


def test_picked_rows_bring_what_they_need_and_tasks_have_their_own_lengths(tmp_path):
    rows = {
        "first": {"alone": {"seg": {"epochs": 7, "BASE_LR": 0.5}}, "epochs": 2, "shown": False},
        "single": {"alone": True},
        "nddr": {"MODEL.FUSION": "nddr"},
        "other": {"BASE_LR": 0.1},
        "unite": {"start_from": "first"},
    }
    study = planned(path := write_study(tmp_path, rows, against="nddr"), ["unite"])
    assert (list(study.table["rows"]), study.table["single"]) == ([*ROWS], "single")
    assert {run.name for run in study.runs} == ALL | {"seg-0-first", "normal-0-first"}
    starts = study.runs[-1].starts
    assert [run.name for run in starts] == ["seg-0-first", "normal-0-first"]
    stated = [(run.experiment.loop.length.count, run.experiment.cfg.BASE_LR) for run in starts]
    assert stated == [(7, 0.5), (2, 0.003)]
    starts = planned(path, ["unite"], pretraining=4).runs[-1].starts
    assert [run.experiment.loop.length.count for run in starts] == [4, 4]
    with pytest.raises(UserError, match=r"--rows: the row 'unit' .* Did you mean unite"):
        planned(path, ["unit"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"BASE_LRR": 1}, "the setting 'BASE_LRR' is unknown"),
        ({"epoch": 1}, "Did you mean epochs"),
        ({"epochs": 1, "batches": 1}, "epochs and batches"),
        ({"MODEL.FUSION": "gated"}, "name its file in PLUGINS"),
        ({"TRAIN.AUGMENT": ["blurr"]}, "Did you mean blur"),
        ({"MTL.WEIGHT_PER_TASK": "gone.pth"}, "gone.pth does not exist"),
        ({"SEED": 3}, "sets SEED"),
        ({"alone": {"depth": {}}}, "the task 'depth' is unknown"),
        ({"start_from": "bad"}, "leads back to this row"),
        ({"start_from": "singel"}, "Did you mean single"),
        ({"start_from": "single", "MODEL.FUSION": "shared"}, "One trunk cannot start from 2"),
        ({"start_from": "single", "MTL.TASKS": ["seg", "depth"]}, "has no task depth"),
        ({"start_from": "single", "MTL.BACKBONE_TYPE": "R18V3"}, "starts from has Mini"),
        (3, "Give settings"),
    ],
)
def test_a_mistake_is_refused_with_its_rows_name(tmp_path, row, message):
    path = write_study(tmp_path, {"single": {"alone": True}, "bad": row})
    with pytest.raises(UserError, match=f"^{re.escape(str(path))}, row bad.*{message}"):
        planned(path)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("top", "message"),
    [
        ({"rows": {"../up": {}}}, "cannot name a row"),
        ({"rows": {}}, "has no rows"),
        ({"seeds": [1, 1]}, "different seeds"),
        ({"against": "singel"}, "Did you mean single"),
        ({"experiment": "gone.yaml"}, "gone.yaml, which is no file"),
        ({"seed": 1}, "Did you mean seeds"),
    ],
)
def test_a_mistake_outside_the_rows_is_refused(tmp_path, top, message):
    with pytest.raises(UserError, match=message):
        keys(tmp_path, **top)


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/studies/*")), ids=lambda p: p.stem)
def test_every_shipped_study_resolves_to_rows_that_differ(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # so that it is found as an installed recipe
    study = read_study(find_file(path.relative_to(ROOT), elsewhere := {"DATASET_DIR": "/no/data"}))
    with torch.device("meta"):
        runs = plan(replace(study, seeds=[2]), StudyFolder(tmp_path), for_master=True).runs
    assert {run.row for run in runs} == set(study.rows)
    if path.stem in ("nyud_vgg16v1", "nyud_r50v3p"):
        by_name = {run.name: run for run in runs}
        assert [run.name for run in by_name["unite-2"].starts] == ["seg-2", "normal-2"]
        for task in ("seg", "normal"):  # which are the runs of the single-task recipes
            recipe = ROOT / f"experiments/nyud/{path.stem.removeprefix('nyud_')}_{task}.yaml"
            alone = load_experiment(recipe, ROOT, Overrides(elsewhere, seed=2))
            assert key_of(alone, ROOT, [], False) == by_name[f"{task}-2"].key
