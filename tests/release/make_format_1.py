"""Runs on the release's code, in the folder that holds it as `code`. It uses that code's names."""

import json
import shutil
from pathlib import Path

from click.testing import CliRunner
from experiments.experiment import Overrides, load_experiment
from experiments.settings import flatten

from cli.main import main
from tests.support.commands import TINY, rewound, sets
from tests.support.datasets import settings, write_folder

# The release shifted its outputs, unless the network saw sides of 16k + 1. These become 33×49.
SIZE = {"ROOMS.SIZE": [40, 59]}
DATA = write_folder(Path("set").resolve(), [(40, 59), (40, 59), (33, 49)])
RUNS = {
    "three": settings(DATA, MTL__WEIGHTING="uncertainty", MODEL__SHARED_STAGES=4),
    "half": {"OPTIMIZER": "AdamW", "SCHEDULER": "Poly", "MODEL.FUSION": "nddr"}
    | {"TRAIN.OUTPUT_SIZE": [33, 38], "ROOMS.SIZE": [40, 48]},  # so this one learned its shift
    "adapters": {"MODEL.FROZEN_STAGES": -1, "MODEL.N_ADAPTERS": 2, "TRAIN.VIEWS": 2}
    | {"CACHE.ENABLED": True, "CACHE.DIR": "cache"},
}


def unite(*arguments):
    result = CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


for name, own in RUNS.items():
    folder = Path(name).resolve()
    rewound(
        "code/const.yaml", folder, 3, "--epochs", 2, *TINY, *sets(SIZE | own)
    )  # `whole` and `run`
    shutil.copytree(folder / ("run" if name == "half" else "whole"), folder / "stored")
    (folder / "scores.json").write_text(unite("evaluate", folder / "stored", "--json"))
    unite("predict", folder / "stored", "set/val/images", "--out", folder / "predictions")
    unite("report", folder / "stored", "--out", folder / "report.html")

# Its recipe for the user's own data, which has changed since, on LabelMe's list of names.
labelme = shutil.copytree(DATA, Path("labelme").resolve())
(labelme / "class_names.txt").write_text("__ignore__\n_background_\na\nb\nc\nd\ne")
own = {"DATASET_DIR": labelme, "MTL.BACKBONE_TYPE": "Mini", "MTL.WEIGHT_PER_TASK": "random"}
rewound("code/experiments/folder/cpu.yaml", Path("own").resolve(), 1, "--epochs", 2, *sets(own))

code, data = Path("code").resolve(), Overrides({"CLASS_NAMES": ["a", "b"]})
recipes = {
    str(path.relative_to(code)): flatten(load_experiment(path, code, data).cfg)
    for path in [*code.glob("*.yaml"), *code.glob("experiments/*/*.yaml")]
    if path.parent.name != "configs"
}
Path("recipes.json").write_text(json.dumps(recipes))
