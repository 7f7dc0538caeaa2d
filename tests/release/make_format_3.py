"""Runs on the code of format 3, in the folder that holds it as `code`, and uses its names."""

import inspect
import json
import re
from pathlib import Path

import numpy as np
from making import WorkerThread, store_export, store_run, store_search
from PIL import Image
from public_names import describe_public_names

import unite as api
from tests.support.commands import TINY, TINY_SETTINGS, sets
from tests.support.datasets import add_line, save, settings, write_folder
from tests.support.searches import write_search
from unite.building.experiment import Overrides, load_experiment
from unite.building.resolve import resolve
from unite.cli.main import main
from unite.searching import driver
from unite.settings.layers import flatten
from unite.settings.migrations import FORMAT_VERSION
from unite.training import compare_fusions

assert FORMAT_VERSION == 3
code, rng = Path("code").resolve(), np.random.default_rng(0)

facts = {
    "public names": describe_public_names(code),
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
    "configs": [str(path.relative_to(code)) for path in code.glob("experiments/configs/*.yaml")],
    "recipes": {
        str(path.relative_to(code)): flatten(
            load_experiment(path, code, Overrides({"CLASS_NAMES": ["a", "b"]})).cfg
        )
        for path in [*code.glob("*.yaml"), *code.glob("experiments/*/*.yaml")]
        if path.parent.name != "configs"
    },
}
Path("facts.json").write_text(json.dumps(facts))


def scene(width):
    """Return smooth random colours, 48 pixels high, and a mask of the red parts."""
    colours = Image.fromarray(rng.integers(256, size=(4, width // 12, 3), dtype="B"))
    image = np.asarray(colours.resize((width, 48), Image.Resampling.BICUBIC))
    return image, (image[..., 0] > 150).astype("B")


# Neither data set has a validation split, and a hold-out by any other rule would differ on them.
# Each photo has a class of its own, so this release holds out the only image of a class.
for index in range(7):
    image, mask = scene(64)
    mask[:12, :12] = 2 + index
    save(Path(f"photos/images/p{index}.jpg"), image)
    save(Path(f"photos/seg/p{index}.png"), mask)
add_line(Path("photos/class_names.txt"), "\n".join(["ground", "red", *"abcdefg"]))
# One panning clip, so this release holds out frames that are next to training frames.
image, mask = scene(84)
for index in range(16):
    save(Path(f"clip/images/{index:03d}.png"), image[:, index : index + 64])
    save(Path(f"clip/seg/{index:03d}.png"), mask[:, index : index + 64])
add_line(Path("clip/class_names.txt"), "ground\nred")

planned = {"MTL.BACKBONE_TYPE": "Mini", "MTL.WEIGHT_PER_TASK": "random", "INPUT_SHORT_SIDE": 48}
planned |= {"TRAIN.HEAD_CROP": 32, "TRAIN.VIEWS": 2, "CACHE.DIR": "cache", "SPEED.CPU": "float32"}
planned |= {"MODEL.N_ADAPTERS": 2, "INFERENCE.MIRROR": False}  # which are quicker to export
short = ("--epochs", 2, "--batch-size", 2)
store_run("planned", "photos", 3, "photos/images", *short, *sets(planned))
data = sets({"DATASET_DIR": "photos"})
store_export("planned/whole", "model.pth", data=data)
store_export("planned/whole", "model.onnx", "--size", 48, 64, data=data)

# A trunk with pooled shortcuts, which this release leaves shifted.
clip = settings(Path("clip").resolve(), tasks=["seg"])
shifted = clip | {"MTL.BACKBONE_TYPE": "timm:test_resnet", "MTL.WEIGHT_PER_TASK": "random"}
shifted |= {"MODEL.HEAD": "pyramid"}
store_run("timm", "const.yaml", 7, "photos/images", *TINY, *short, *sets(shifted))

# The plug-ins of the release's manual: a fusion layer, a loss, a trunk, a head and so on.
blocks = re.findall(r"```python\n(.*?)```", (code / "docs/extending.md").read_text(), re.S)
Path("my_parts.py").write_text(blocks[0] + "".join(blocks[2:5]))
for mask in write_folder(Path("set")).glob("*/seg/*.png"):
    save(mask.parents[1] / "saliency" / mask.name, np.asarray(Image.open(mask)) > 2)
parts = settings(Path("set").resolve(), tasks=["seg", "saliency"], PLUGINS="my_parts.py")
parts |= {"MODEL.FUSION": "gated", "TASKS.seg.LOSS": "focal", "TRAIN.AUGMENT": "[haze]"}
parts |= {"MTL.BACKBONE_TYPE": "strided", "MODEL.HEAD": "linear", "OPTIONS.strided.WIDTH": 4}
store_run("plugins", "const.yaml", 3, "set/val/images", *TINY, *short, *sets(parts))

# Names that later releases use: for a task, for a kind of task, and for a kind's option.
for mask in Path("set").glob("*/seg/*.png"):
    save(mask.parents[1] / "instances" / mask.name, np.asarray(Image.open(mask)) % 2)
names = {"MTL.TASKS": ["seg", "instances", "objects"], "TASKS.instances.KIND": "seg"}
names |= {"TASKS.objects.KIND": "edge", "TASKS.objects.SOURCE": "instances"}
add_line(Path("set/instances_class_names.txt"), "even\nodd")
names = settings(Path("set").resolve()) | names
store_run("names", "const.yaml", 3, "set/val/images", *TINY, *short, *sets(names))
option = '    options = (Option("CLASSES", 2, "How many there are"),)\n    n_outputs = 1'
kind = blocks[3].replace('"saliency"', '"instances"').replace("    n_outputs = 1", option)
Path("my_kind.py").write_text(kind.replace("import Task,", "import Option, Task,"))
kind = settings(Path("set").resolve(), tasks=["instances"], PLUGINS="my_kind.py")
store_run("kind", "const.yaml", 3, "set/val/images", *TINY, *short, *sets(kind))

rates = {"BASE_LR": {"type": "categorical", "vals": [0.001, 0.003, 0.01]}}
photos = settings(Path("photos").resolve(), tasks=["seg"])
driver.Worker = WorkerThread
store_search(write_search(Path(), photos | rates, {"name": "grid", "max_length": {"epochs": 1}}))

# A comparison of one fusion, whose jobs run in this process.
compare_fusions.FUSIONS = ["nddr"]
compare_fusions.run_jobs = lambda jobs, _: [job() for job in jobs.values()]
api.compare("const.yaml", "comparison", settings=TINY_SETTINGS, seeds=1, epochs=1)
