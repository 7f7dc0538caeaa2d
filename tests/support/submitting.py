"""The real `det` command, against a stub master."""

import json
import shutil
import subprocess

from tests.support.commands import BIN, ROOT, TINY_SETTINGS
from tests.support.stub_master import merged
from unite.settings.yaml_files import read_yaml


def det(master, *arguments, folder=None):
    command = [BIN / "det", *map(str, arguments)]
    result = subprocess.run(
        command, cwd=folder, env=master.environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def submit(master, experiment, without=(), **changes):
    """Submit a small version, from a clone full of other things. Returns the first trial."""
    clone = master.home / "clone"
    ignored = shutil.ignore_patterns(".*_cache", ".venv*", ".git", "runs", "offline-bundle")
    shutil.copytree(ROOT, clone, ignore=ignored)
    for name in (".venv/lib/a.py", "runs/a/state_dict.pth", "nyuv2/img/0.png", "data/nyu/0.png"):
        (clone / name).parent.mkdir(parents=True)
        (clone / name).write_bytes(bytes(3_000_000))
    config = {k: v for k, v in read_yaml(ROOT / experiment).items() if k not in without}
    config["hyperparameters"].pop("TRAIN", None)
    config["hyperparameters"] |= TINY_SETTINGS | {"global_batch_size": 2, "n_workers": 0}
    config["hyperparameters"]["config"] = "experiments/configs/rooms.yaml"
    config["searcher"]["max_length"] = {"epochs": 2}
    config = merged(config | {"scheduling_unit": 2, "max_restarts": 1}, changes)
    (clone / "small.yaml").write_text(json.dumps(config))
    created = det(master, "experiment", "create", "small.yaml", ".", folder=clone)
    assert "Created experiment 1" in created
    assert sum(path.stat().st_size for path in master.upload.rglob("*")) < 2_000_000
    return master.trials[0]
