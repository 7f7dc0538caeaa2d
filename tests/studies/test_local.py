"""Training a study on this machine: what is trained, what is kept, and what a failure stops."""

import json
import shutil

import pytest

import unite as api
from tests.support.commands import assert_same_weights, refusal, unite
from tests.support.studies import PARTS, in_this_process, write_study
from unite.storage.run_folder import RunFolder
from unite.studies import local

MINE = {"PLUGINS": "parts.py", "MODEL.FUSION": "gated", "TASKS.seg.LOSS": "doubled"}


@pytest.fixture
def compare(tmp_path, monkeypatch, no_plugins):
    """Gives a function that runs a study of these rows, and returns the runs that it started."""
    started = in_this_process(monkeypatch)
    (tmp_path / "parts.py").write_text(PARTS)

    def run(rows, *options, status=0, **top):
        started.clear()
        study = write_study(tmp_path, rows, **top)
        run.result = unite(
            "compare", study, "--out", tmp_path / "out", "--epochs", 1, *options, status=status
        )
        run.stored = json.loads((tmp_path / "out/study.json").read_bytes())
        return list(started)

    return run


def test_only_what_is_new_is_trained_and_nothing_is_lost(compare, tmp_path):
    rows = {"single": {"alone": True}, "unite": {}, "mine": MINE}
    assert compare(rows, "--rows", "mine") == ["seg-0", "normal-0", "mine-0"]
    assert list(compare.stored["rows"]) == ["single", "mine"]
    config = {n: RunFolder(tmp_path / "out" / n).read_config() for n in ("seg-0", "mine-0")}
    assert config["mine-0"]["TASKS"] == {"seg": {"LOSS": "doubled"}}
    assert "TASKS" not in config["seg-0"]

    del rows["unite"]
    (name,) = compare(rows, "--set", "OPTIONS.gated.START=0.5")
    assert name == f"mine-0-{compare.stored['runs'][name]['key'][:6]}"
    assert compare.stored["rows"]["mine"] == {"0": [name]}
    assert compare({"single": {"alone": True}, "renamed": MINE}) == []
    assert compare.stored["rows"]["renamed"] == {"0": ["mine-0"]}

    (tmp_path / "out/study.json").unlink()  # the runs' own files then tell what they are
    shutil.move(tmp_path / "out", tmp_path / "old")
    shutil.copytree(tmp_path / "old", tmp_path / "out")
    assert compare(rows) == []
    assert "mine-0 is taken to have been trained with today's code" in compare.result.stderr

    config["mine-0"]["RUN"]["length"] = "5 epochs"  # as `unite train --resume` leaves it
    RunFolder(tmp_path / "out/mine-0").write_config(config["mine-0"])
    assert len(compare(rows)) == 1


def test_the_others_go_on_after_a_failure_and_only_a_failed_run_is_tried_again(
    compare, tmp_path, monkeypatch
):
    def full_disk(path, folder, run, *more):
        if run.path.name == "unlucky-0":
            raise api.RunError("The disk is full.")
        train_job(path, folder, run, *more)

    rows = {
        "wild": {"CLASSIFIER_FACTOR": 1e38},
        "after-wild": {"start_from": "wild"},
        "unlucky": {"BASE_LR": 0.001},
        "after-unlucky": {"start_from": "unlucky"},
        "sound": {},
    }
    train_job, top = local.train_job, {"MTL.TASKS": ["seg"], "against": "sound"}
    with monkeypatch.context() as patch:
        patch.setattr(local, "train_job", full_disk)
        assert compare(rows, status=1, **top) == ["wild-0", "unlucky-0", "sound-0"]
    states = [run["state"] for run in compare.stored["runs"].values()]
    assert states == ["diverged", "cancelled", "failed", "cancelled", "finished"]
    for words in ("4 of 5 runs did not finish", "is not finite", "from unlucky-0, which failed"):
        assert words in compare.result.stderr
    assert compare(rows, status=1, **top) == ["unlucky-0", "after-unlucky-0"]
    log = (tmp_path / "out/after-unlucky-0/train.log").read_text()
    assert f"{tmp_path / 'out/unlucky-0'} is at step 1" in log


def test_an_interrupted_run_resumes_though_settings_without_effect_have_changed(
    compare, tmp_path, monkeypatch
):
    rows = {"seg": {"MTL.TASKS": ["seg"], "epochs": 2, "PLUGINS": "parts.py"}}
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "prune", lambda *_: None)
        compare(rows, "--set", "MODEL.SIMILARITY=bilinear", "--set", "OPTIONS.gated.START=1")
    whole = shutil.copytree(run := tmp_path / "out/seg-0", tmp_path / "whole")
    shutil.rmtree(RunFolder(run).complete_checkpoints()[2])
    stored = tmp_path / "out/study.json"
    stored.write_text(stored.read_text().replace("finished", "running"))
    base = tmp_path / "base.yaml"
    base.write_text(
        "entrypoint: model_def:UNITETrial\n"
        "hyperparameters: {global_batch_size: 4, config: experiments/configs/rooms.yaml,\n"
        "  MODEL.FUSION: nddr, TASKS.normal.LOSS: flat, OPTIONS.gated.START: 0.5}\n"
        "searcher: {name: single, metric: overall, smaller_is_better: false}\n"
    )
    assert compare(rows, experiment="base.yaml") == ["seg-0"]
    assert "Resuming from step 1" in (run / "train.log").read_text()
    assert_same_weights(run, whole)


def test_wrong_weights_in_the_last_row_are_refused_before_the_first_trains(compare, tmp_path):
    rows = {"sound": {}, "bad": {"MTL.WEIGHT_PER_TASK": "DeepLab"}}
    assert compare(rows, status=2) == []
    assert "Row bad: MTL.WEIGHT_PER_TASK" in compare.result.stderr
    (tmp_path / "out/study.json").write_text("[]")
    study = tmp_path / "study.yaml"
    assert "study.json is damaged" in refusal("compare", study, "--out", tmp_path / "out")


@pytest.mark.slow
def test_a_crash_in_a_worker_is_shown_and_another_worker_goes_on(tmp_path, no_plugins):
    (tmp_path / "parts.py").write_text(PARTS.replace("2 *", "{}['x'] *"))
    rows = {"sound": {}, "broken": {"PLUGINS": "parts.py", "TASKS.seg.LOSS": "doubled"}}
    study = write_study(tmp_path, dict(reversed(rows.items())), **{"MTL.TASKS": ["seg"]})
    with pytest.raises(api.RunError, match=r"1 of 2 runs did not finish.\nbroken-0: .*KeyError"):
        api.compare(study, tmp_path / "out", epochs=1)
    assert "parts.py" in (tmp_path / "out/broken-0/train.log").read_text()
    assert (tmp_path / "out/sound-0/metrics.json").exists()
