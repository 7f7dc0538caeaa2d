"""Runs on the release's code, in the folder that holds it as `code`. It uses that code's names."""

import json
import shutil
from pathlib import Path

from click.testing import CliRunner
from experiments.experiment import Overrides, load_experiment
from experiments.settings import flatten, resolve
from utils.evaluator import metric_names
from utils.tasks import TASKS

from cli.main import main
from tests.support.commands import TINY, rewound, sets
from tests.support.datasets import settings, write_folder

RUNS = {
    "three": settings(write_folder(Path("set").resolve()), MTL__WEIGHTING="uncertainty"),
    "half": {"OPTIMIZER": "AdamW", "SCHEDULER": "Poly"},
    "adapters": {"MODEL.FROZEN_STAGES": -1, "MODEL.N_ADAPTERS": 2, "TRAIN.VIEWS": 2}
    | {"CACHE.ENABLED": True, "CACHE.DIR": "cache"},
}


def unite(*arguments):
    result = CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


for name, own in RUNS.items():
    folder = Path(name).resolve()
    rewound("code/const.yaml", folder, 3, "--epochs", 2, *TINY, *sets(own))  # `whole` and `run`
    shutil.copytree(folder / ("run" if name == "half" else "whole"), folder / "stored")
    (folder / "scores.json").write_text(unite("evaluate", folder / "stored", "--json"))
    unite("predict", folder / "stored", "set/val/images", "--out", folder / "predictions")
    unite("report", folder / "stored", "--out", folder / "report.html")
unite("init", "trial")

code = Path("code").resolve()
recipes = [*code.glob("*.yaml"), *code.glob("experiments/*/*.yaml")]
data = Overrides({"CLASS_NAMES": ["a", "b"]})
facts = {
    "flags": {
        name: [word for parameter in command.params for word in parameter.opts]
        for name, command in main.commands.items()
    },
    "defaults": flatten(resolve([])),
    "metrics": metric_names(TASKS),
    "configs": [str(path.relative_to(code)) for path in recipes if path.parent.name == "configs"],
    "recipes": {
        str(path.relative_to(code)): flatten(load_experiment(path, code, data).cfg)
        for path in recipes
        if path.parent.name != "configs"
    },
}
Path("facts.json").write_text(json.dumps(facts))
