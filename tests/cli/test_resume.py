import shutil

import pytest

from tests.support.commands import (
    CONST,
    TINY,
    assert_same_weights,
    history,
    refusal,
    sets,
    unite,
    variant,
)
from tests.support.datasets import write_list_layout
from tests.support.oracles import one_cycle_rates
from unite.data.sampling.samples import Samples
from unite.storage.run_folder import RunFolder


def test_a_crashed_run_resumes_to_the_same_weights_and_history(tiny_run, tmp_path, monkeypatch):
    run, load = tmp_path / "run", Samples.load

    def failing(self, index, epoch=0, size=()):
        if epoch == 1:
            raise MemoryError
        return load(self, index, epoch, size)

    with monkeypatch.context() as patch:
        patch.setattr(Samples, "load", failing)
        with pytest.raises(MemoryError):
            unite("train", CONST, "--out", run, "--epochs", 2, *TINY)
    assert "from step 3" in unite("train", CONST, "--out", run, "--resume").stderr
    assert_same_weights(run, tiny_run)
    assert history(run) == history(tiny_run)


def test_a_finished_run_stays_as_it_is_and_changes_are_refused(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    for change, reason in (
        (["--epochs", 1], "max_length) is now 3 steps, and 6 are already trained"),
        (["--seed", 1], "seed was 0"),
        (["--batch-size", 3], "global_batch_size was 2"),
        (["--set", "MODEL.SHORTCUT=false"], "MODEL.SHORTCUT was True"),
        (["--set", "ROOMS.N_TRAIN=9"], "ROOMS.N_TRAIN was 6"),
    ):
        assert reason in refusal("train", CONST, "--out", run, "--resume", *change)
    unite("train", CONST, "--out", run, "--resume", "--epochs", 2, *TINY)
    assert history(run) == history(tiny_run)
    assert list(RunFolder(run).complete_checkpoints()) == [3, 6]

    shutil.rmtree(run / "checkpoints")
    assert "no longer holds" in refusal("train", CONST, "--out", run, "--resume")
    assert history(run) == history(tiny_run)


def test_a_run_goes_on_for_longer_on_that_lengths_schedule(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunFolder, "prune", lambda *_: None)
        log = unite("train", CONST, "--out", run, "--resume", "--epochs", 4).stderr
    assert "now has 12 steps, not 6" in log
    assert history(run)[:4] == history(tiny_run)
    rates = {entry["step"]: entry["lr_trunk"] for entry in history(run)[4::2]}
    assert rates == pytest.approx({step: one_cycle_rates(0.003, 12)[step - 1] for step in (9, 12)})

    again = shutil.copytree(run, tmp_path / "again")  # and it remembers the new length
    shutil.rmtree(RunFolder(again).complete_checkpoints()[12])
    unite("train", CONST, "--out", again, "--resume")
    assert_same_weights(again, run)


@pytest.mark.parametrize("schedule", ["OneCycle", "Poly", "Cosine", "Step"])
def test_a_lengthened_run_has_the_longer_ones_rates_from_its_first_update(tmp_path, schedule):
    every = "scheduling_unit: 1\noptimizations: {aggregation_frequency: 2}"
    train = ["train", variant(tmp_path, "scheduling_unit: 20", every), *TINY]
    train += sets({"SCHEDULER": schedule, "ROOMS.N_TRAIN": 24, "ROOMS.N_VAL": 1})
    train += sets({"MODEL.SHARED_STAGES": 4, "MODEL.FUSION": "cross-stitch"})  # which is quick
    unite(*train, "--out", tmp_path / "long", "--batches", 10)
    unite(*train, "--out", tmp_path / "run", "--batches", 5)
    unite(*train, "--out", tmp_path / "run", "--batches", 10, "--resume")
    ours, theirs = (
        [e["lr_fusion"] for e in history(tmp_path / name) if "lr_fusion" in e and e["step"] > 5]
        for name in ("run", "long")
    )
    assert (len(ours), ours) == (5, theirs)


def test_the_data_may_move_but_not_change(tmp_path):
    root, run = write_list_layout(tmp_path / "nyu"), tmp_path / "run"
    data = sets({"DATASET_NAME": "nyud", "DATASET_DIR": root, "MTL.TASKS": "seg"})
    unite("train", CONST, "--out", run, "--batches", 1, *TINY, *data)
    root = root.rename(tmp_path / "moved")
    unite("train", CONST, "--out", run, "--resume", "--set", f"DATASET_DIR={root}")
    (root / "list" / "training_seg.txt").write_text("img/0.png seg/0.png")
    assert "training set was (3 images" in refusal("train", CONST, "--out", run, "--resume")


def test_there_must_be_a_run_to_resume(tmp_path):
    assert "leave out --resume" in refusal("train", CONST, "--out", tmp_path / "typo", "--resume")
