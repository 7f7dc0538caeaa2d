"""Runs on the code of format 2, in the folder that holds it as `code`, and uses its names."""

import inspect
import json
import shutil
from pathlib import Path

import unite as api
from tests.support.commands import TINY, rewound, sets, unite
from tests.support.datasets import settings, write_folder
from tests.support.searches import ASHA, write_search
from unite.cli.main import main
from unite.inference.checkpoint import FORMAT_VERSION
from unite.searching import driver
from unite.settings.experiment import Overrides, load_experiment
from unite.settings.layers import flatten, resolve

assert FORMAT_VERSION == 2
DATA = write_folder(Path("set").resolve())
RUNS = {
    "named": settings(DATA, LOSS__DICE=0.5, LOSS__NORMAL="chord", LOSS__CLASS_BALANCE=0.5)
    | {"MTL.TASKS": "[seg, normal, depth, edge]", "TASKS.edge.SOURCE": "seg"},
    "frozen": {"MODEL.FROZEN_STAGES": -1, "MODEL.N_ADAPTERS": 2, "TRAIN.VIEWS": 2}
    | {"CACHE.ENABLED": True, "CACHE.DIR": "cache", "OPTIMIZER": "AdamW"},
}
for name, changes in RUNS.items():  # each as `whole`, and half-finished as `run`
    rewound("const.yaml", folder := Path(name).resolve(), 3, "--epochs", 2, *TINY, *sets(changes))
    (folder / "scores.json").write_text(unite("evaluate", folder / "whole", "--json").stdout)
    unite("predict", folder / "whole", "set/val/images", "--out", folder / "predictions")
for suffix in ("onnx", "pt2", "pth"):
    size = [] if suffix == "pth" else ["--size", 40, 48]
    unite("export", "frozen/whole", "--out", file := f"model.{suffix}", *size)
    Path(f"{file}.json").write_text(unite("evaluate", file, "--json").stdout)

# A search with two lengths, which a new one may not have. It is copied as its second trial ends.
rates = {"BASE_LR": {"type": "log", "base": 10, "minval": -4, "maxval": -1}}
search = write_search(Path(), rates, ASHA | {"divisor": 2, "mode": "aggressive", "max_time": 2})
end = driver._Driver._end


def copy_and_end(self, trial, *arguments, **more):
    if trial["trial"] == 2:
        shutil.copytree("search/whole", "search/half")
    end(self, trial, *arguments, **more)


driver._Driver._end = copy_and_end
unite("search", search, "--out", "search/whole")

code, data = Path("code").resolve(), Overrides({"CLASS_NAMES": ["a", "b"]})
recipes = [*code.glob("*.yaml"), *code.glob("experiments/*/*.yaml")]
facts = {
    "flags": {
        name: [word for parameter in command.params for word in parameter.opts]
        for name, command in main.commands.items()
    },
    "functions": {
        name: [(p.name, p.kind.name, repr(p.default)) for p in signature.parameters.values()]
        for name in api.__all__
        if name.islower() and (signature := inspect.signature(getattr(api, name)))
    },
    "defaults": flatten(resolve([])),
    "configs": [str(path.relative_to(code)) for path in recipes if path.parent.name == "configs"],
    "recipes": {
        str(path.relative_to(code)): flatten(load_experiment(path, code, data).cfg)
        for path in recipes
        if path.parent.name != "configs"
    },
}
Path("facts.json").write_text(json.dumps(facts))
