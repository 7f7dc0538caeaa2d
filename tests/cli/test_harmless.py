"""No command replaces its input, or runs a stranger's code unasked."""

import pickle
import shutil

import pytest
import torch

from tests.support.commands import CONST, TINY_SETTINGS, refusal, sets, unite, variant
from tests.support.datasets import settings, write_folder
from unite.storage.selection import find_checkpoint


class Marker:
    """Unpickling this creates an empty file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["trial_state.pkl", "state_dict.pth"])
def test_resuming_unpickles_no_code(tiny_run, tmp_path, name):
    run, marker = shutil.copytree(tiny_run, tmp_path / "run"), tmp_path / "marker"
    for path in run.glob(f"checkpoints/*/{name}"):
        if name.endswith(".pkl"):
            path.write_bytes(pickle.dumps(pickle.loads(path.read_bytes()) | {"x": Marker(marker)}))
        else:
            torch.save(torch.load(path, weights_only=True) | {"x": Marker(marker)}, path)
    assert name in refusal("train", CONST, "--out", run, "--resume", "--epochs", 3)
    assert not marker.exists()


def test_a_pt2_is_not_opened_without_trust(tiny_run, tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(torch.export, "load", lambda *a, **k: opened.append(1))
    torch.save({}, file := tmp_path / "model.PT2")
    predict = ["predict", file, tmp_path, "--out", tmp_path / "out"]
    for arguments in (["evaluate", file], ["evaluate", tiny_run, file], predict):
        assert "--trust" in refusal(*arguments)
    assert not opened
    assert "damaged" in refusal(*predict, "--trust")
    assert opened


@pytest.mark.parametrize("in_config", [False, True])
def test_check_imports_only_the_plugins_that_the_user_names(tmp_path, in_config):
    plugin, marker = tmp_path / "theirs.py", tmp_path / "marker"
    plugin.write_text(f"open({str(marker)!r}, 'w').close()")
    experiment = variant(
        tmp_path, "hyperparameters:\n", "hyperparameters:\n  PLUGINS: [theirs.py]\n"
    )
    if in_config:
        (tmp_path / "settings.yaml").write_text("PLUGINS: [theirs.py]\nDATASET_NAME: rooms")
        experiment.write_text(
            "hyperparameters: {global_batch_size: 2, config: settings.yaml}\n"
            "searcher: {name: single, metric: validation_loss, max_length: {epochs: 1}}"
        )
    check = ["check", experiment, "--json", *sets(TINY_SETTINGS)]
    assert f"--set 'PLUGINS=[{plugin}]'" in refusal(*check)
    assert "PLUGINS" in refusal(*check, "--set", "PLUGINS=[]")
    assert not marker.exists()
    unite(*check, "--set", f"PLUGINS={plugin}")
    assert marker.exists()


def test_a_sheet_replaces_an_earlier_sheet_but_no_data(tmp_path):
    root = write_folder(tmp_path / "set")
    (root / "val/seg").rename(tmp_path / "elsewhere")
    (root / "val/seg").symlink_to(tmp_path / "elsewhere")
    check = ["check", CONST, *sets(TINY_SETTINGS | settings(root)), "--sheet"]
    for path in (root / "train/images/0.png", tmp_path / "elsewhere/100.png"):
        before = path.read_bytes()
        assert "is an input" in refusal(*check, path)
        assert path.read_bytes() == before
    for _ in range(2):
        unite(*check, root / "sheet.png")


def test_no_page_or_model_replaces_an_input(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    model = shutil.copy(find_checkpoint(run) / "state_dict.pth", tmp_path / "model.html")
    as_json = shutil.copy(model, tmp_path / "model.json")
    experiment = variant(tmp_path).rename(tmp_path / "experiment.html")
    for arguments in (
        ["report", model, "--out", model],
        ["report", run, "--baseline", model, "--out", model],
        ["suggest", CONST, "--run", as_json, "--out", as_json],
        ["audit", experiment, "--out", experiment],
        *(["export", run, "--out", path] for path in run.glob("checkpoints/*/state_dict.pth")),
    ):
        assert "is an input" in refusal(*arguments)
