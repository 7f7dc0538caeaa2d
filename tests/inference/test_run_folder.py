import json
import shutil
import uuid

import pytest

from unite.storage.run_folder import RunFolder


def run_with(path, scores, smaller_is_better):
    """And its history."""
    run, own = RunFolder(path), {"metric": "m", "smaller_is_better": smaller_is_better}
    run.write_config({"RUN": own | {"overrides": {}, "versions": {}}})
    for step in scores:
        add_checkpoint(run, json.dumps({"steps_completed": step}))
    return run, [{"kind": "validation", "step": step, "m": score} for step, score in scores.items()]


def add_checkpoint(run, metadata):
    folder = run.checkpoints / str(uuid.uuid4())
    folder.mkdir()
    (folder / "metadata.json").write_text(metadata)


@pytest.mark.parametrize(
    ("smaller", "best", "kept"), [(True, 1, [1, 9, 10]), (False, 2, [2, 3, 10])]
)
def test_the_latest_and_the_best_few_are_kept(tmp_path, smaller, best, kept):
    scores = {1: 0.1, 2: 0.9, 3: 0.8, 4: float("nan"), 9: 0.2, 10: 0.5}
    run, history = run_with(tmp_path, scores, smaller)
    run.prune(2, history)
    assert list(run.complete_checkpoints()) == kept
    assert len(list(run.checkpoints.iterdir())) == 3
    assert run.ranked_steps(history)[0] == best


def test_a_half_written_checkpoint_does_not_count(tmp_path):
    run, _ = run_with(tmp_path, {1: 0.1}, True)
    add_checkpoint(run, '{"steps_comp')
    (run.checkpoints / "my notes").mkdir()
    (whole,) = run.complete_checkpoints().values()
    run.discard_incomplete()
    assert set(run.checkpoints.iterdir()) == {whole, run.checkpoints / "my notes"}


def test_the_users_own_links_and_copies_are_left_alone(tmp_path):
    run, history = run_with(tmp_path, {1: 0.9, 2: 0.1}, True)
    first, latest = run.complete_checkpoints().values()
    shutil.copytree(first, run.checkpoints / "keep-me")
    (run.checkpoints / "latest").symlink_to(latest)
    run.discard_incomplete()
    run.prune(0, history)
    assert {path.name for path in run.checkpoints.iterdir()} == {"keep-me", "latest", latest.name}
