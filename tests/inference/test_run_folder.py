import json
import shutil
import uuid

import pytest

from unite.inference.run_folder import RunFolder, find_checkpoint


def run_with(path, scores, smaller_is_better):
    run = RunFolder(path)
    run.write_config(
        {"RUN": {"overrides": {}, "metric": "m", "smaller_is_better": smaller_is_better}}
    )
    entries = [{"kind": "validation", "step": step, "m": score} for step, score in scores.items()]
    run.history.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    for step in scores:
        add_checkpoint(run, json.dumps({"steps_completed": step}))
    return run


def add_checkpoint(run, metadata):
    folder = run.checkpoints / str(uuid.uuid4())
    folder.mkdir()
    (folder / "metadata.json").write_text(metadata)


@pytest.mark.parametrize(
    ("smaller", "best", "kept"), [(True, 1, [1, 9, 10]), (False, 2, [2, 3, 10])]
)
def test_the_latest_and_the_best_few_are_kept(tmp_path, smaller, best, kept):
    run = run_with(tmp_path, {1: 0.1, 2: 0.9, 3: 0.8, 4: None, 9: 0.2, 10: 0.5}, smaller)
    run.prune(keep_best=2)
    complete = run.complete_checkpoints()
    assert list(complete) == kept
    assert len(list(run.checkpoints.iterdir())) == 3
    assert find_checkpoint(tmp_path) == complete[10]
    assert find_checkpoint(tmp_path, best=True) == complete[best]


def test_a_half_written_checkpoint_does_not_count(tmp_path):
    run = run_with(tmp_path, {1: 0.1}, True)
    add_checkpoint(run, '{"steps_comp')
    (run.checkpoints / "my notes").mkdir()
    assert list(run.complete_checkpoints()) == [1]
    run.discard_incomplete()
    assert set(run.checkpoints.iterdir()) == {
        find_checkpoint(tmp_path),
        run.checkpoints / "my notes",
    }


def test_the_users_own_links_and_copies_are_left_alone(tmp_path):
    run = run_with(tmp_path, {1: 0.9, 2: 0.1}, True)
    first, latest = run.complete_checkpoints().values()
    shutil.copytree(first, run.checkpoints / "keep-me")
    (run.checkpoints / "latest").symlink_to(latest)
    run.discard_incomplete()
    run.prune(keep_best=0)
    assert {path.name for path in run.checkpoints.iterdir()} == {"keep-me", "latest", latest.name}
