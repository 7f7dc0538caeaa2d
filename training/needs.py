"""List the packages that only some experiments need. Run as a program, this installs them."""

import sys
from importlib import import_module
from pathlib import Path

import determined as det
from yacs.config import CfgNode

from unite.building.datasets import DATASETS
from unite.building.resolve import resolve
from unite.modules.backbones import backbone_named
from unite.settings.hyperparameters import read_hyperparameters
from unite.settings.layers import flatten
from unite.utils import packages
from unite.utils.errors import UserError


def needed_packages(cfg: CfgNode) -> list[str]:
    entries = cfg.MTL.WEIGHT_PER_TASK
    from_hub = any(entry == "imagenet" or entry.startswith("hf:") for entry in entries)
    names = set(backbone_named(cfg.MTL.BACKBONE_TYPE).packages)
    names.update(DATASETS[cfg.DATASET_NAME].packages(flatten(cfg)))
    if from_hub:
        names.add("huggingface_hub")
    if from_hub or cfg.CACHE.ENABLED or any(entry.endswith(".safetensors") for entry in entries):
        names.add("safetensors")
    return [packages.requirement(name) for name in sorted(names)]


def main() -> None:
    """Install what this container's task needs, and exit with a message if that fails."""
    if not (task := det.get_cluster_info()):
        return
    if task.task_type != "TRIAL":
        # A failure here would fail the task, whose command may need none of these.
        if problem := packages.install(packages.SOMETIMES):
            print(f"Some of unite's commands will not work. {problem}", file=sys.stderr)
        return
    try:
        settings = resolve(read_hyperparameters(task.trial.hparams, Path.cwd()).layers)
        needed = needed_packages(settings)
    except UserError:
        import_module("unite.training.harness")  # which makes a mistake end with its one line
        raise
    sys.exit(packages.install(needed) or 0)


if __name__ == "__main__":
    main()
