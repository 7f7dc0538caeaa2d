"""Runs on the code of format 2, in the folder that holds it as `code`, and uses its names."""

import json
from contextlib import suppress
from pathlib import Path

from making import WorkerThread, store_export, store_run, store_search

from tests.support.commands import TINY, sets, unite
from tests.support.datasets import settings, write_folder
from tests.support.searches import ASHA, write_search
from unite.inference.checkpoint import FORMAT_VERSION
from unite.searching import driver, worker
from unite.settings.experiment import Overrides, load_experiment
from unite.settings.layers import flatten

assert FORMAT_VERSION == 2
DATA = write_folder(Path("set").resolve())
RUNS = {
    "named": settings(DATA, LOSS__DICE=0.5, LOSS__NORMAL="chord", LOSS__CLASS_BALANCE=0.5)
    | {"MTL.TASKS": "[seg, normal, depth, edge]", "TASKS.edge.SOURCE": "seg"},
    "frozen": {"MODEL.FROZEN_STAGES": -1, "MODEL.N_ADAPTERS": 2, "TRAIN.VIEWS": 2}
    | {"CACHE.ENABLED": True, "CACHE.DIR": "cache", "OPTIMIZER": "AdamW"},
}
for name, changes in RUNS.items():
    store_run(name, "const.yaml", 3, "set/val/images", "--epochs", 2, *TINY, *sets(changes))


def worker_thread(seat, n_seats, folder):
    def serve(pipe):
        with suppress(EOFError, ConnectionError):
            while True:
                pipe.send(worker._outcome(pipe, folder, *pipe.recv()))

    thread = WorkerThread(serve, {}, quiet=True)
    thread.seat, thread.end = seat, thread.stop
    return thread


driver.Worker = worker_thread
# A search with two lengths, which a new one may not have.
rates = {"BASE_LR": {"type": "log", "base": 10, "minval": -4, "maxval": -1}}
store_search(
    write_search(Path(), rates, ASHA | {"divisor": 2, "mode": "aggressive", "max_time": 2})
)

store_export("frozen/whole", "model.pth")
# Tracing takes its time for each layer, so these two files hold a model with few.
few = sets({"MODEL.FUSION": "shared", "MODEL.OUTPUT_STRIDE": 16, "INPUT_SHORT_SIDE": 0})
unite("train", "const.yaml", "--out", "few", "--batches", 3, *TINY, *few)
for file in ("model.onnx", "model.pt2"):
    store_export("few", file, "--size", 40, 48)

code, data = Path("code").resolve(), Overrides({"CLASS_NAMES": ["a", "b"]})
recipes = {
    str(path.relative_to(code)): flatten(load_experiment(path, code, data).cfg)
    for path in [*code.glob("*.yaml"), *code.glob("experiments/*/*.yaml")]
    if path.parent.name != "configs"
}
Path("recipes.json").write_text(json.dumps(recipes))
