"""The packages that only some experiments need. As a program, it installs this trial's."""

import sys
from pathlib import Path

import determined as det
from yacs.config import CfgNode

from unite.modules import BACKBONES
from unite.settings.datasets import DATASETS
from unite.settings.hyperparameters import read_hyperparameters
from unite.settings.layers import flatten, resolve
from unite.utils import packages
from unite.utils.errors import UserError


def needed_packages(cfg: CfgNode) -> list[str]:
    entries = cfg.MTL.WEIGHT_PER_TASK
    from_hub = any(entry == "imagenet" or entry.startswith("hf:") for entry in entries)
    names = set(BACKBONES[cfg.MTL.BACKBONE_TYPE].packages)
    names.update(DATASETS[cfg.DATASET_NAME].packages(flatten(cfg)))
    if from_hub:
        names.add("huggingface_hub")
    if from_hub or cfg.CACHE.ENABLED or any(entry.endswith(".safetensors") for entry in entries):
        names.add("safetensors")
    least = {wanted.partition(">")[0]: wanted for wanted in packages.SOMETIMES}
    return [least.get(name, name) for name in sorted(names)]


if __name__ == "__main__":
    if (task := det.get_cluster_info()) and task.task_type == "TRIAL":
        try:
            settings = resolve(read_hyperparameters(task.trial.hparams, Path.cwd()).layers)
        except UserError as error:
            sys.exit(f"Error: {error}")
        packages.install(needed_packages(settings))
