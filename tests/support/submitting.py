"""The real `det` command, against the stub master or a real one."""

import json
import shutil
import subprocess
from filecmp import cmp

from tests.support.commands import BIN, ROOT, TINY_SETTINGS
from tests.support.stub_experiment import merged
from unite.utils.yaml_files import read_yaml


def det(master, *arguments, folder=None, status=0):
    command = [BIN / "det", *map(str, arguments)]
    result = subprocess.run(
        command, cwd=folder, env=master.environment, capture_output=True, text=True
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def make_clone(folder):
    """Copy the repository, and fill the copy with large files that must not be uploaded."""
    ignored = shutil.ignore_patterns(".*_cache", ".venv*", ".git", "runs", "offline-*", "tests")
    shutil.copytree(ROOT, folder, ignore=ignored)
    for name in (".venv/lib/a.py", "runs/a/state_dict.pth", "nyuv2/img/0.png", "data/nyu/0.png"):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_bytes(bytes(3_000_000))
    return folder


def assert_only_code(folder, package="."):
    """Beside the modules in `package`, there is under 0.2 MB. Each decoy file has 3 MB."""

    def is_module(path):
        if not path.is_relative_to(folder / package):
            return False
        name = path.relative_to(folder / package)
        is_shipped = path.suffix == ".py" and name.parts[0] not in ("tests", "benchmarks")
        return is_shipped and (ROOT / name).is_file() and cmp(path, ROOT / name, shallow=False)

    others = [path for path in folder.rglob("*") if path.is_file() and not is_module(path)]
    assert sum(path.stat().st_size for path in others) < 2e5


def small(experiment, without=(), **changes):
    """Return a shipped experiment, made to train a tiny model for two epochs of three steps."""
    config = {k: v for k, v in read_yaml(ROOT / experiment).items() if k not in without}
    config["hyperparameters"].pop("TRAIN", None)
    config["hyperparameters"] |= TINY_SETTINGS | {"global_batch_size": 2, "n_workers": 0}
    config["hyperparameters"]["config"] = "experiments/configs/rooms.yaml"
    config["searcher"]["max_length"] = {"epochs": 2}
    return merged(config | {"scheduling_unit": 2}, changes)


def submit(master, experiment, without=(), **changes):
    """Submit a small version to the stub, and return its first trial, which has not started."""
    clone = make_clone(master.home / "clone")
    config = small(experiment, without, **{"max_restarts": 1} | changes)
    (clone / "small.yaml").write_text(json.dumps(config))
    created = det(master, "experiment", "create", "small.yaml", ".", folder=clone)
    assert "Created experiment 1" in created
    assert_only_code(master.experiments[0].upload)
    return master.trials[0]
