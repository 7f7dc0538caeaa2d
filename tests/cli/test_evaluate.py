import shutil

import pytest
import torch

from tests.support.commands import figures, history, metrics, refusal, unite
from unite.storage.selection import find_checkpoint


def evaluate(*arguments):
    return figures(unite("evaluate", *arguments, "--json").stdout)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_it_repeats_the_runs_last_validation_at_any_batch_size(tiny_run, batch_size):
    assert evaluate(tiny_run, "--batch-size", batch_size) == pytest.approx(
        metrics(tiny_run), abs=0.02
    )


def test_best_and_a_lone_checkpoint(tiny_run, tmp_path):
    best = max((e for e in history(tiny_run) if "mIoU" in e), key=lambda e: e["overall"])
    assert evaluate(tiny_run, "--best")["seg_loss"] == pytest.approx(best["seg_loss"], rel=1e-5)
    shutil.copy(find_checkpoint(tiny_run) / "state_dict.pth", tmp_path)  # no code, no pickle
    assert "on 2 images" in unite("evaluate", tmp_path, "--set", "TEST.LIMIT=2").stderr


def test_mistakes(tiny_run, tmp_path):
    assert "absent is not a folder" in refusal("evaluate", tmp_path / "absent")
    assert "no complete checkpoint" in refusal("evaluate", tmp_path)
    for setting in ("MODEL.RESIDUAL=false", "NORMAL_PROTOCOL=nddr", "MTL.TASKS=[depth]"):
        assert "cannot change" in refusal("evaluate", tiny_run, "--set", setting)
    assert "DATASET_DIR is not set" in refusal("evaluate", tiny_run, "--set", "DATASET_NAME=nyud")
    assert "has no test split" in refusal("evaluate", tiny_run, "--split", "test")
    for state, message in (
        ({}, "not written by unite"),
        ({"unite": {"format_version": 99}}, "Upgrade"),
    ):
        torch.save(state, tmp_path / "state_dict.pth")
        assert message in refusal("evaluate", tmp_path)
