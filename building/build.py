"""Building the tasks and the network from the settings, for training and for inference."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn
from yacs.config import CfgNode

from unite.building.named_tasks import make_task
from unite.building.parts import options_of
from unite.data.labels import DepthMap
from unite.data.sources.bands import DEPTH, Bands
from unite.modules import Branch, Predictor, UNITENet
from unite.modules.backbones import HEADS, TIMM_PREFIX, backbone_named
from unite.modules.blocks import pad_with
from unite.modules.fusion.mixing import FusionLayer
from unite.modules.fusion.table import FUSIONS, ONE_TRUNK, NoFusion
from unite.modules.heads.base import Head
from unite.modules.heads.detail import DetailHead
from unite.modules.heads.pyramid import PyramidHead
from unite.modules.speed import Speed
from unite.modules.trunks.adapters import Adapters
from unite.modules.trunks.base import Stages, Trunk
from unite.modules.trunks.low_rank import train_low_rank_only
from unite.settings.layers import flatten
from unite.tasks import CROSS_TASK_LOSSES, CrossTaskLoss, Task
from unite.tasks.evaluator import Evaluator
from unite.utils.errors import UserError


def tasks(cfg: CfgNode) -> dict[str, Task]:
    """Return the tasks of MTL.TASKS, by name."""
    return {name: make_task(flatten(cfg), name) for name in cfg.MTL.TASKS}


def bands(cfg: CfgNode) -> Bands | None:
    """Return the reader of the inputs beyond RGB, if the model takes any."""
    depth = DepthMap(cfg.LABELS.DEPTH_UNIT, tuple(cfg.LABELS.DEPTH_RANGE))
    return Bands(tuple(cfg.INPUT_BANDS), depth) if cfg.INPUT_BANDS else None


def loss_factors(cfg: CfgNode) -> dict[str, float]:
    """Return each task's loss factor, by the task's name."""
    return dict(zip(cfg.MTL.TASKS, cfg.MTL.LOSS_FACTORS, strict=True))


def losses_across_tasks(cfg: CfgNode) -> dict[str, CrossTaskLoss]:
    """Return the losses of LOSS.ACROSS_TASKS, by name. A single task has none."""
    names = cfg.LOSS.ACROSS_TASKS if len(cfg.MTL.TASKS) > 1 else []
    return {name: CROSS_TASK_LOSSES[name](**options_of(flatten(cfg), name)) for name in names}


def evaluator(cfg: CfgNode, n_images: int) -> Evaluator:
    """Return the evaluator that computes the tasks' losses and metrics on a set of `n_images`."""
    return Evaluator(tasks(cfg), loss_factors(cfg), n_images)


def _trunk(cfg: CfgNode) -> Trunk:
    backbone = backbone_named(name := cfg.MTL.BACKBONE_TYPE)
    options = options_of(flatten(cfg), name)
    if name.startswith(TIMM_PREFIX):  # aligned layers need an image that fits their grid
        options = {"aligned": cfg.MODEL.ALIGN_LAYERS and cfg.MODEL.FIT_INPUT}
    trunk = backbone.trunk(cfg.MODEL.OUTPUT_STRIDE, **options)
    if len(trunk.stages) != backbone.n_stages:
        raise UserError(
            f"The trunk {name} has {len(trunk.stages)} stages with these settings, and "
            f"{backbone.n_stages} with its defaults. Register a trunk for each number of stages."
        )
    return trunk


def _head(cfg: CfgNode, stages: Stages, n_outputs: int) -> Head:
    if cfg.INPUT_BANDS:
        return DetailHead(stages, n_outputs, [band == DEPTH for band in cfg.INPUT_BANDS])
    if name := cfg.MODEL.HEAD:
        return HEADS[name](stages, n_outputs, **options_of(flatten(cfg), name))
    return backbone_named(cfg.MTL.BACKBONE_TYPE).usual_head(stages, n_outputs)


def _branches(cfg: CfgNode) -> dict[str, Branch]:
    model = cfg.MODEL
    backbone = backbone_named(cfg.MTL.BACKBONE_TYPE)
    n_shared = _stages_in_common(cfg)
    all_shared = model.FUSION == ONE_TRUNK
    branches: dict[str, Branch] = {}
    for task, n_outputs in zip(cfg.MTL.TASKS, cfg.MTL.N_OUTPUT_PER_TASK, strict=True):
        first = next(iter(branches.values()), None)
        adapters = None
        if first and all_shared:
            trunk, adapters = first.trunk, first.adapters
        elif n_shared == backbone.n_stages:
            trunk = first.trunk if first else _trunk(cfg)
            adapters = Adapters(trunk, model.N_ADAPTERS or n_shared, model.ADAPTER_WIDTH)
        else:
            trunk = _trunk(cfg)
            if first:
                for index, stage in enumerate(first.trunk.stages[:n_shared]):
                    trunk.stages[index] = stage
        trunk.fits_input = model.FIT_INPUT
        branches[task] = Branch(trunk, _head(cfg, adapters or trunk, n_outputs), adapters)
        for part in (adapters, branches[task].head):
            if isinstance(part, Adapters | PyramidHead):
                pad_with(part, model.PADDING)
            elif isinstance(part, DetailHead):
                pad_with(part.context, model.PADDING)
    if model.LORA_RANK and trunk.is_transformer:
        n_frozen = _count(cfg, "FROZEN_STAGES")
        trained = (stage for b in branches.values() for stage in b.trunk.stages[n_frozen:])
        for stage in dict.fromkeys(trained):  # a shared stage must be changed only once
            train_low_rank_only(stage, model.LORA_RANK)
    return branches


def _stages_in_common(cfg: CfgNode) -> int:
    """Return the number of first stages that all tasks share, frozen or not."""
    return max(_count(cfg, "SHARED_STAGES"), _count(cfg, "FROZEN_STAGES"))


def _count(cfg: CfgNode, key: str) -> int:
    """Return the number of stages that the setting `MODEL.key` names, where -1 means all."""
    return cfg.MODEL[key] if cfg.MODEL[key] >= 0 else backbone_named(cfg.MTL.BACKBONE_TYPE).n_stages


def _fusion_layer(cfg: CfgNode, channels: int, n_patches: int | Sequence[int]) -> FusionLayer:
    """Build one stage's layer. The options of unite's own layers are settings under MODEL."""
    model, name = cfg.MODEL, cfg.MODEL.FUSION
    options = options_of(flatten(cfg), name)
    if name == "cross-stitch" and model.RESIDUAL:  # a residual layer has to start as the identity
        options.update(init_method="constant", init_weights=(1, 0))
    elif name in ("cross-stitch", "nddr", "unite"):
        options.update(init_method=model.INIT_METHOD, init_weights=model.INIT_WEIGHTS)
    if name in ("nddr", "unite"):
        options.update(norm_first=model.BN_BEFORE_ACTIVATION, residual=model.RESIDUAL)
    if name == "unite":
        options.update(n_patches=n_patches, similarity=model.SIMILARITY)
        options.update(reconstruct=model.RECONSTRUCT_SRC, context_from=model.CONTEXT_FROM)
    return FUSIONS[name](channels, len(cfg.MTL.TASKS), **options)


def _fusion_layers(cfg: CfgNode, branch: Branch) -> list[FusionLayer]:
    """Build a layer for each of a branch's task-specific stages, if the tasks are fused at all."""
    if len(cfg.MTL.TASKS) == 1 or FUSIONS[cfg.MODEL.FUSION] is NoFusion:
        return []
    unshared = branch.trunk.channels[_stages_in_common(cfg) :]
    widths = branch.adapters.channels if branch.adapters else unshared
    stages = zip(widths, cfg.MODEL.N_PATCHES[-len(widths) :], strict=True)
    return [_fusion_layer(cfg, channels, n_patches) for channels, n_patches in stages]


def network(cfg: CfgNode) -> UNITENet:
    """Build the network with random weights. This reads no file and downloads nothing."""
    branches = _branches(cfg)
    never_training: tuple[type[nn.Module], ...] = ()
    if cfg.TRAIN.FREEZE_BN:
        never_training += (nn.BatchNorm2d, nn.SyncBatchNorm)
    if not cfg.TRAIN.DROPOUT:
        never_training += (nn.Dropout, nn.Dropout2d)
    net = UNITENet(
        branches,
        _fusion_layers(cfg, branches[cfg.MTL.TASKS[0]]),
        shortcut=cfg.MODEL.SHORTCUT,
        norm_first=cfg.MODEL.BN_BEFORE_ACTIVATION and not cfg.MODEL.RESIDUAL,
        frozen_stages=_count(cfg, "FROZEN_STAGES"),
        never_training=never_training,
    )
    return net.train()


def predictor(
    cfg: CfgNode,
    net: UNITENet,
    windows: bool = True,
    frozen_source: Callable[[Tensor], Sequence[Tensor] | None] | None = None,
) -> Predictor:
    """Wrap `net` for inference, with the resizing, windows and averaging of the settings."""
    tasks_by_name = tasks(cfg)
    return Predictor(
        net,
        cfg.INPUT_SHORT_SIDE,
        window=cfg.INFERENCE.WINDOW if windows else (-1, -1),
        overlap=cfg.INFERENCE.OVERLAP,
        scales=cfg.INFERENCE.SCALES,
        mirror=cfg.INFERENCE.MIRROR,
        mirror_signs={name: task.mirror_signs for name, task in tasks_by_name.items()},
        zoom_powers={name: task.zoom_power for name, task in tasks_by_name.items()},
        n_outputs=sum(cfg.MTL.N_OUTPUT_PER_TASK),
        frozen_source=frozen_source,
        callers_window=(-1, -1) if windows else cfg.INFERENCE.WINDOW,
    )


def zoom(cfg: CfgNode) -> float:
    """Return the factor by which the model resizes every image, as a plan for objects may choose.

    That is the only entry of INFERENCE.SCALES, where INPUT_SHORT_SIDE is 0. Otherwise it is 1.
    """
    scales = cfg.INFERENCE.SCALES
    return scales[0] if len(scales) == 1 and not cfg.INPUT_SHORT_SIDE else 1.0


def speed(cfg: CfgNode) -> Speed:
    """Return the SPEED settings: precision, memory format, compiling and recomputing."""
    section = cfg.SPEED
    return Speed(
        section.PRECISION, section.MEMORY_FORMAT, section.COMPILE, section.RECOMPUTE, section.CPU
    )
