"""Find and load the weights that each entry of MTL.WEIGHT_PER_TASK stands for."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

import torch
from torch import Tensor, nn
from yacs.config import CfgNode

from unite.modules import Branch, UNITENet, weights
from unite.modules.backbones import TIMM_PREFIX, backbone_named
from unite.settings.layers import PUBLISHED_WEIGHTS, is_on_master, is_path
from unite.storage.checkpoint import RECORD_KEY, read_checkpoint, read_tensors
from unite.storage.selection import find_checkpoint
from unite.utils.errors import DISK_FULL, RunError, TemporaryError, UserError
from unite.utils.logs import log

_MTL_NAS_FILES = {
    "DeepLab": "vgg_deeplab_lfov/tf_deeplab.pth",
    "Seg": "{dataset}/tf_finetune_seg.pth",
    "Normal": "{dataset}/tf_finetune_normal.pth",
}
_KEY = "MTL.WEIGHT_PER_TASK"


@dataclass(frozen=True)
class StartingWeights:
    entries: Mapping[str, str]  # by task
    backbone: str
    folder: str = ""
    dataset: str = "nyud"
    normal_protocol: str = "geometric"
    optimiser: str = "SGD"

    @staticmethod
    def of(cfg: CfgNode) -> "StartingWeights":
        return StartingWeights(
            dict(zip(cfg.MTL.TASKS, cfg.MTL.WEIGHT_PER_TASK, strict=True)),
            backbone=cfg.MTL.BACKBONE_TYPE,
            folder=cfg.MTL.WEIGHT_DIR,
            dataset=cfg.DATASET_NAME,
            normal_protocol=cfg.NORMAL_PROTOCOL,
            optimiser=cfg.OPTIMIZER,
        )

    def load_into(self, net: UNITENet) -> None:
        seen = set()
        is_random = self.backbone.startswith(TIMM_PREFIX) and "random" in self.entries.values()
        if is_random and not backbone_named(self.backbone).imagenet:
            log.warning("timm has no pretrained weights for %s.", self.backbone)
        for task, entry in self.entries.items():
            if entry == "random":
                log.info("%s starts from random weights.", task)
                continue
            branch = net.branch(task)
            taken, total = self._load(branch, task, entry), len(branch.state_dict())
            log.info("%s took %d tensors from %s; its branch has %d.", task, taken, entry, total)
            seen.add(weights.fingerprint(_shared_by_all(net)) if is_path(entry) else "")
            if len(seen) > 1:
                raise UserError(
                    f"{_KEY}: the tasks share stages here that are each task's own in {entry}. "
                    "Share fewer, or start from other weights."
                )

    def _load(self, branch: Branch, task: str, entry: str) -> int:
        if entry == "imagenet":
            backbone = backbone_named(self.backbone)
            for_adamw = backbone.imagenet_for_adamw if self.optimiser != "SGD" else ""
            if not (repository := for_adamw or backbone.imagenet):
                usual = backbone.default_weights.replace("imagenet", "random")
                raise UserError(f"{_KEY}: {self.backbone} has no ImageNet weights. Use {usual}.")
            is_url = "://" in repository
            state = _timm_weights(self.backbone, repository) if is_url else _hub_weights(repository)
            return weights.load_trunk(branch.trunk, state, repository)
        if entry.startswith("hf:"):
            repository = entry.removeprefix("hf:")
            state = _hub_weights(repository)
            return weights.load_trunk(branch.trunk, state, entry, **_hub_scaling(repository))
        if entry in PUBLISHED_WEIGHTS:
            return self._load_published(branch, entry)
        path = Path(self.folder) / run_path(entry)
        if not entry or not path.exists():
            raise UserError(
                f"{_KEY}: {entry!r} is no path that exists, here or under MTL.WEIGHT_DIR. Give a "
                "run, a checkpoint or a weights file, or random, imagenet, hf:OWNER/NAME, "
                "trial:NUMBER or checkpoint:UUID."
            )
        if path.is_dir() or _is_ours(path):
            return self._load_run(branch, task, path)
        state = _state_dict(path)
        if weights.is_mtl_nas(state):
            return weights.load_mtl_nas(branch, state, str(path), fc8=False)
        return weights.load_trunk(branch.trunk, state, str(path))

    def _load_run(self, branch: Branch, task: str, path: Path) -> int:
        checkpoint = read_checkpoint(find_checkpoint(path))
        state = weights.under(checkpoint.weights, f"branches.{task}.")
        if not state:
            raise UserError(
                f"{_KEY}: {path} has no {task} branch, only {checkpoint.settings['MTL']['TASKS']}. "
                "Give one entry a task, in the order of MTL.TASKS."
            )
        log.info("%s is at step %d.", path, checkpoint.record["step"])
        taken = weights.load_branch(branch, state, str(path))
        if taken < len(branch.state_dict()):
            log.warning("Part of the %s branch of %s does not fit, and starts afresh.", task, path)
        if weights.under(checkpoint.weights, "fusions."):
            log.warning("Only the %s branch of %s is taken, not its fusion layers.", task, path)
        if (protocol := checkpoint.settings["NORMAL_PROTOCOL"]) != self.normal_protocol:
            log.warning("%s was trained in the %s protocol.", path, protocol)
        return taken

    def _load_published(self, branch: Branch, entry: str) -> int:
        if self.backbone != "VGG16V1" or entry not in _MTL_NAS_FILES:
            raise UserError(
                f"{_KEY}: the file that {entry} names for {self.backbone} was never released. "
                "Give a path to a single-task run or a state dict, or use imagenet."
            )
        name = _MTL_NAS_FILES[entry].format(dataset=self.dataset)
        path = Path(self.folder) / name
        if not self.folder or not path.is_file():
            raise UserError(
                f"{_KEY}: {entry} needs {name} under MTL.WEIGHT_DIR ({self.folder or 'not set'}). "
                "Get it from the MTL-NAS project, or use imagenet."
            )
        if entry == "Normal" and self.normal_protocol != "nddr":
            log.warning("%s predicts in the nddr protocol, so its head has to relearn.", path)
        return weights.load_mtl_nas(branch, _state_dict(path), str(path), fc8=entry != "DeepLab")


def run_path(entry: str) -> Path:
    """Return the path that a setting names. A trial or a checkpoint on a master is fetched."""
    if not is_on_master(entry):
        return Path(entry).expanduser()
    from unite.training.master_weights import fetch_model  # which imports Determined

    return fetch_model(entry)


def _shared_by_all(net: UNITENet) -> nn.Module:
    """Return the stages, and any adapters, that all tasks share."""
    shared = net.first_trunk().stages[: net.shared_stages]
    first, *more_adapters = {net.branch(task).adapters for task in net.branches}
    return shared if first is None or more_adapters else shared.append(first)


def _is_ours(path: Path) -> bool:
    """Return whether the file is a checkpoint that unite wrote."""
    return isinstance(state := read_tensors(path), dict) and RECORD_KEY in state


def _state_dict(path: Path) -> dict[str, Tensor]:
    """Read a state dict, also one that a training script has wrapped in another dict."""
    state = read_tensors(path)
    for wrapper in ("state_dict", "model_state_dict", "model"):
        if isinstance(state, dict) and wrapper in state:
            state = state[wrapper]
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise UserError(
            f"{_KEY}: {path} is not a state dict. Give a trunk's, or a checkpoint's whole folder."
        )
    return {str(key).removeprefix("module."): tensor for key, tensor in state.items()}


def _download(repository: str, name: str) -> Path | None:
    """Download a file from the Hugging Face hub. Return None if the repository lacks it."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import (
        EntryNotFoundError,
        HFValidationError,
        LocalEntryNotFoundError,
        RepositoryNotFoundError,
    )

    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # the hub's client also passes on its HTTP library's errors
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise RunError(
                f"{_KEY}: cannot store {name} of {repository}: {error.strerror}. "
                "Make room, or set the variable HF_HOME to a larger disk."
            ) from None
        is_wrong_name = isinstance(error, RepositoryNotFoundError | HFValidationError)
        raise (UserError if is_wrong_name else TemporaryError)(
            f"{_KEY}: cannot fetch {name} of {repository} from the Hugging Face hub "
            f"({type(error).__name__}). Check the name and the network, or give a file's path."
        ) from None


def _hub_weights(repository: str) -> dict[str, Tensor]:
    if path := _download(repository, "model.safetensors"):
        return _state_dict(path)
    raise UserError(f"{_KEY}: {repository} has no model.safetensors. Give a weights file's path.")


def _timm_weights(backbone: str, url: str) -> dict[str, Tensor]:
    """Have timm fetch a model's weights from `url`, since it knows the keys of their publisher."""
    import timm

    try:
        return timm.create_model(backbone.removeprefix(TIMM_PREFIX), pretrained=True).state_dict()
    except MemoryError:
        raise
    except Exception as error:  # the network, the disk and a damaged file each have their own
        is_passing = isinstance(error, OSError | HTTPException)
        raise (TemporaryError if is_passing else UserError)(
            f"{_KEY}: cannot load the weights of {backbone} from {url} ({type(error).__name__}). "
            f"Check the network and timm's cache, {Path(torch.hub.get_dir(), 'checkpoints')}, or "
            "give a file's path, or random."
        ) from None


def _hub_scaling(repository: str) -> dict[str, list[float]]:
    """Return the mean and std that a timm repository states. Without them, ImageNet's apply."""
    path = _download(repository, "config.json")
    stated = json.loads(path.read_bytes()).get("pretrained_cfg", {}) if path else {}
    return {key: [255 * v for v in stated[key]] for key in ("mean", "std") if key in stated}
