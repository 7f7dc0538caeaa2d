"""Running the commands, and reading what they leave."""

import json
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from unite.cli.main import main
from unite.storage.checkpoint import read_checkpoint
from unite.storage.run_folder import RunFolder
from unite.storage.selection import find_checkpoint

ROOT = Path(__file__).resolve().parents[2]
CONST = ROOT / "const.yaml"
_NO_EXPERIMENTS = ("configs", "studies")
EXPERIMENTS = [
    *sorted(ROOT.glob("*.yaml")),
    *sorted(p for p in ROOT.glob("experiments/*/*.yaml") if p.parent.name not in _NO_EXPERIMENTS),
]
BIN = Path(sys.executable).parent
FORKED_PYTHON = [sys.executable, "-X", "forked"]  # with torch imported. See startup/forking.py

TINY_SETTINGS = {
    "MTL.BACKBONE_TYPE": "Mini",
    "ROOMS.N_TRAIN": 6,
    "ROOMS.N_VAL": 5,
    "ROOMS.SIZE": [40, 48],
    "INPUT_SHORT_SIDE": 33,
    "TRAIN.OUTPUT_SIZE": [33, 33],
    "OPTIMIZER": "SGD",
    "BASE_LR": 0.003,
}
# Makes an own-data recipe quick, and free of downloads.
SMALL_OWN_DATA = {"MTL.BACKBONE_TYPE": "Mini", "MTL.WEIGHT_PER_TASK": "random"}
SMALL_OWN_DATA |= {"INPUT_SHORT_SIDE": 41, "CACHE.ENABLED": False, "MODEL.N_ADAPTERS": 4}
SMALL_OWN_DATA |= {"SPEED.CPU": "float32"}


def sets(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


TINY = ["--batch-size", "2", *sets(TINY_SETTINGS)]


def variant(folder, old="", new=""):
    """const.yaml with one change, as a file in `folder`."""
    text = CONST.read_text().replace("config: ", f"config: {ROOT}/")
    assert old in text
    (folder / "variant.yaml").write_text(text.replace(old, new))
    return folder / "variant.yaml"


def unite(*arguments, status=0):
    """Run the command in this process."""
    result = CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def refusal(*arguments):
    """The message of a command that must end as a mistake of the user's."""
    result = unite(*arguments, status=2)
    assert "Traceback" not in result.output
    return result.stderr


def offline_environment(home):
    """For a child process: no hub, no master, and no files outside `home`."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    return os.environ | {
        "DET_MASTER": f"http://127.0.0.1:{port}",
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(home / "hub"),
        "XDG_DATA_HOME": str(home / "data"),
        "XDG_CONFIG_HOME": str(home / "config"),
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    }


def history(run):
    return [json.loads(line) for line in (run / "history.jsonl").read_text().splitlines()]


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


def weights(run):
    return read_checkpoint(find_checkpoint(run)).weights


def assert_same_weights(run, other):
    torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=0)


def assert_same_update(run, other, start, within=1e-3):
    """The change that training made, which is far smaller than the weights."""
    a, b, before = weights(run), weights(other), weights(start)
    keys = [key for key in a if key.endswith(("weight", "bias"))]
    change = torch.cat([(a[key] - before[key]).flatten() for key in keys])
    difference = torch.cat([(a[key] - b[key]).flatten() for key in keys])
    assert difference.norm() < within * change.norm(), difference.norm() / change.norm()


def rewound(experiment, folder, step, *options):
    """Train into `whole`. Returns a copy that is as if it had been killed after `step`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunFolder, "prune", lambda *_: None)
        unite("train", experiment, "--out", folder / "whole", *options)
    run = shutil.copytree(folder / "whole", folder / "run")
    for saved, checkpoint in RunFolder(run).complete_checkpoints().items():
        if saved > step:
            shutil.rmtree(checkpoint)
    return run


def figures(results):
    """Those of a command's results, or of its JSON, that metrics.json has too."""
    results = json.loads(results) if isinstance(results, str) else results
    return {k: v for k, v in results.items() if not isinstance(v, dict) and k != "step"}
