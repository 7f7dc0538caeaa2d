"""A trained model, rebuilt from a checkpoint or an exported file alone."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from yacs.config import CfgNode

from unite.building import build
from unite.building.datasets import normal_axes, own_folder
from unite.building.named_tasks import value_in_use
from unite.building.resolve import resolve
from unite.building.unused import warn_of_unused
from unite.data.sizes import ImageSizes, measure_sizes
from unite.data.sources.bands import Bands
from unite.data.sources.source import Size
from unite.inference.export.deployable import Form
from unite.inference.export.exported import (
    ExportedNet,
    ExportedPredictor,
    Runner,
    inner_runner,
    open_exported,
)
from unite.inference.familiarity import TrainingFeatures
from unite.modules import Predictor, UNITENet
from unite.modules.descriptors import described_map, expose_maps
from unite.modules.folding import fold_batch_norms
from unite.modules.precision import Precision
from unite.modules.predictor import resized_side, window_side, zoomed_size
from unite.modules.trunks.low_rank import merge_low_rank
from unite.settings.arguments import Place, as_path
from unite.settings.layers import Layer, flatten
from unite.settings.migrations import upgrade_settings
from unite.settings.schema import FIXED, has
from unite.storage.checkpoint import Checkpoint, is_exported, read_checkpoint, read_without_weights
from unite.storage.plugin_record import check_probe, stored_layer
from unite.storage.selection import find_checkpoint, short_names, tell_choice
from unite.tasks import Task
from unite.utils import parts
from unite.utils.errors import UserError
from unite.utils.logs import log

# Export builds these settings into the file, so they cannot change afterwards.
_BUILT_IN = ("INPUT_SHORT_SIDE", "INPUT_STRETCH", "INFERENCE.MIRROR", "INFERENCE.SCALES")
_UNLIMITED_WINDOW = 1024  # the side of a raster's windows, where INFERENCE.WINDOW sets no limit


@dataclass(frozen=True)
class Trained:
    """A model that is ready for inference, with its settings and tasks."""

    cfg: CfgNode
    tasks: dict[str, Task]
    predictor: Predictor
    record: dict[str, Any]  # the checkpoint's record, or an exported file's metadata
    device: torch.device
    has_losses: bool = True  # false for an exported file that gives class ids, and no logits
    files_map: Callable[[Tensor], Tensor | None] | None = None  # an exported file's described map
    told: set[str] = field(default_factory=set)  # what has been logged, and is said only once
    stated: frozenset[str] = frozenset()  # the settings that the user gave when it was loaded

    @property
    def normal_axes(self) -> str:
        return self.record["normal_axes"] or normal_axes(flatten(self.cfg))

    @property
    def measuring_settings(self) -> dict[str, Any]:
        """Return the settings by key. The training images' camera is only a guess at another's."""
        return flatten(self.cfg) | ({} if "CAMERA" in self.stated else {"CAMERA": ""})

    @property
    def bands(self) -> Bands | None:
        """Return the reader of the inputs beyond RGB, if the model takes any."""
        return build.bands(self.cfg)

    @property
    def task_class_names(self) -> dict[str, list[str]]:
        return {
            name: list(task.class_names) for name, task in self.tasks.items() if task.class_names
        }

    @property
    def class_names(self) -> list[str]:
        """Return the class names of the task `seg`, or else of the first segmentation task."""
        by_task = self.task_class_names
        return by_task.get("seg") or next(iter(by_task.values()), [])

    @property
    def is_exported(self) -> bool:
        return "input" in self.record

    @cached_property
    def training_features(self) -> TrainingFeatures:
        """What tells familiar images. An exported file does not give the features to compare."""
        if self.is_exported:
            return TrainingFeatures([])
        return TrainingFeatures(self.record["features"], self.record["brightness"])

    @cached_property
    def image_sizes(self) -> ImageSizes | None:
        """The training images' sizes. If the record lacks them, the data set may still be there."""
        if sizes := self.record["image_sizes"]:
            return ImageSizes(**sizes)
        stored = upgrade_settings(flatten(self.record["settings"]))
        if stored["DATASET_NAME"] == "folder" and stored["DATASET_DIR"]:
            with suppress(UserError):
                frames = own_folder(stored).open("train", [])
                return measure_sizes(frames, stored["INPUT_SHORT_SIDE"])
        return None

    @property
    def has_another_short_side(self) -> bool:
        """Return whether the user has changed INPUT_SHORT_SIDE since the model was stored."""
        return self.record["settings"].get("INPUT_SHORT_SIDE", 0) != self.cfg.INPUT_SHORT_SIDE

    def described_map(self, image: Tensor) -> Tensor | None:
        """Return the trunk's map that describes a view, or None if an exported file hides it."""
        if self.is_exported:
            return self.files_map(image) if self.files_map else None
        zoom = build.zoom(self.cfg)
        view = image if zoom == 1 else self.predictor.view(image, zoom)
        return described_map(self.predictor.net, view)

    @property
    def fixed_size(self) -> Size | None:
        """Return the one size that an exported file takes, if it was exported for one."""
        size = self.record["input"]["size"] if self.is_exported else None
        return (size[0], size[1]) if size else None

    @property
    def input_gain(self) -> float:
        """Return the pixels of the input to one of the network's. A file of one size may resize."""
        if not (size := self.fixed_size):
            return 1.0
        window = self.record["window"] and self.record["settings"]["INFERENCE"]["WINDOW"]
        return float(min(size) / resized_side(size, self.cfg.INPUT_SHORT_SIDE, window or ()))

    def window(self, size: Size) -> Size:
        """Return the size of the windows that cover a raster. Both are in the network's pixels.

        That is before `build.zoom`, which the model applies to each window. A model that resizes
        its images has never seen a longer shorter side than INPUT_SHORT_SIDE.
        """
        short_side, limits = self.cfg.INPUT_SHORT_SIDE, self.fixed_size or self.predictor.window
        if not self.is_exported:
            limits = _before_zoom(limits, self.cfg)
        height, width = (
            min(side, limit if limit > 0 else max(_UNLIMITED_WINDOW, short_side))
            for side, limit in zip(size, limits, strict=True)
        )
        if not self.fixed_size and 0 < short_side < min(height, width):
            return short_side, short_side
        return height, width

    def raster_predictor(self, size: Size, scale: Sequence[float] = (1.0, 1.0)) -> Predictor:
        """Return the predictor for a raster of `size`, at the `scale` that `raster_scale` gives.

        By default it resizes nothing, so it also predicts one window that was read at that scale.
        """
        # An exported file would enlarge a smaller window, so a checkpoint pads it in the same way.
        side = window_side(self.cfg.INPUT_SHORT_SIDE, self.predictor.window)
        window = self.window(zoomed_size(size, scale))
        if not self.is_exported:  # whose predictor cuts its windows after the zoom
            zoom = build.zoom(self.cfg)
            window = math.ceil(window[0] * zoom), math.ceil(window[1] * zoom)
        return self.predictor.zoomed(scale, window, self.fixed_size or (side, side))


def _before_zoom(window: Sequence[int], cfg: CfgNode) -> list[int]:
    """Return the height and width of the input that `build.zoom` resizes to `window`."""
    return [side if side < 0 else int(side / build.zoom(cfg)) for side in window]


def model_path(run: Place, best: bool, trust: bool) -> Path:
    """Return the path of an exported file that may be opened, or that of the run's checkpoint."""
    if not is_exported(path := as_path(run)):
        return checkpoint_path(run, best)
    if path.suffix.lower() != ".onnx" and not trust:
        raise UserError(
            f"Opening {path} can run any code that its author put in it. If you trust the file, "
            "add --trust (in Python, trust=True). An .onnx or a .pth file needs no trust."
        )
    return path


def named_model_paths(runs: list[Path], best: bool, trust: bool) -> dict[str, Path]:
    """Return each run's `model_path`, by a short name that tells it from the others."""
    if not runs:
        raise UserError("There is no run to score. Give one or more.")
    return {name: model_path(path, best, trust) for path, name in short_names(runs).items()}


def checkpoint_path(run: Place, best: bool) -> Path:
    """Return the path of the run's latest or best checkpoint, and log which one it is."""
    chosen = find_checkpoint(path := as_path(run), best)
    tell_choice(path, chosen, best, build.tasks(stored_settings(read_without_weights(chosen))))
    return chosen


def stored_settings(checkpoint: Checkpoint, with_network: bool = True) -> CfgNode:
    """Return the settings that a checkpoint was trained with. `stored_layer` has the details."""
    return _resolved(stored_layer(checkpoint.record, checkpoint.path, with_network))


def settings_at(place: Path) -> CfgNode:
    """Return the settings of a checkpoint or an exported file."""
    return _resolved(stored_layer(record_at(place), place, with_network=not is_exported(place)))


def record_at(place: Path) -> dict[str, Any]:
    """Return a checkpoint's record, or an exported file's metadata."""
    return open_exported(place)[1] if is_exported(place) else read_without_weights(place).record


def _resolved(stored: Layer) -> CfgNode:
    try:
        return resolve([stored])
    except UserError as error:
        raise UserError(f"{error}\nIf a later unite trained this model, upgrade unite.") from None


def load_trained(
    place: Path, device: torch.device, layers: Iterable[Layer] = (), fast: bool = True
) -> Trained:
    """Load the checkpoint at `place`. This reads no data set, starting weights or code.

    If `fast`, `place` may also be an exported file. Otherwise the network keeps its batch norms and
    stays in float32.
    """
    layers = list(layers)
    stated = frozenset(key for layer in layers for key in layer.parsed())
    if fast and is_exported(place):
        return replace(_load_exported(place, layers), stated=stated)
    checkpoint = read_checkpoint(place)
    whole, cfg = _changed(stored_layer(checkpoint.record, place), layers)
    net = build.network(whole)
    net.load_state_dict(checkpoint.weights)
    check_probe(checkpoint.record, whole, net, place)
    prepare_for_inference(net, cfg, device, fast)
    expose_maps(net)
    predictor = build.predictor(cfg, net).to(device).eval()
    return Trained(cfg, build.tasks(cfg), predictor, checkpoint.record, device, stated=stated)


def prepare_for_inference(net: UNITENet, cfg: CfgNode, device: torch.device, fast: bool) -> None:
    """Merge the low-rank adapters. If `fast`, also fold the batch norms and set the precision."""
    merge_low_rank(net)
    net.tasks_in_use = list(cfg.MTL.TASKS)
    if fast:
        fold_batch_norms(net)
        replace(build.speed(cfg), compile=False).prepare(net, device, training=False)
        if net.execution.precision != Precision():
            log.info("The precision is %s.", net.execution.precision)


def _load_exported(path: Path, layers: Sequence[Layer]) -> Trained:
    run, metadata = open_exported(path)
    _, cfg = _changed(stored_layer(metadata, path, with_network=False), layers, _BUILT_IN)
    for name, plugin in metadata["plugins"].items():
        if plugin["role"] == parts.KIND and name not in parts.plugged_in():
            log.warning(
                "Tasks of the kind %s are left out, since only %s can read and score them. For "
                "those too, name that file in --set PLUGINS.",
                *(name, plugin["source"]),
            )
    as_ids = any(output.get("values") == "class ids" for output in metadata["outputs"].values())
    form = Form.described_by(metadata["input"], as_ids)
    # A file that resizes its input leaves alone only the windows that it was exported with.
    window = metadata["window"] and metadata["settings"]["INFERENCE"]["WINDOW"]
    predictor = exported_predictor(cfg, run, form, window)
    log.info("Using the exported step %d, on the CPU.", metadata["step"])
    files_map = inner_runner(path, name, form) if (name := metadata["features_at"]) else None
    cpu = torch.device("cpu")
    return Trained(cfg, build.tasks(cfg), predictor, metadata, cpu, not as_ids, files_map)


def exported_predictor(
    cfg: CfgNode, run: Runner, form: Form, kept_window: Sequence[int] | None
) -> Predictor:
    """Wrap an exported file in a Predictor, which adds sliding windows.

    `kept_window` is the INFERENCE.WINDOW whose windows the file does not resize, if it has one.
    """
    net: Any = ExportedNet(run, form, build.tasks(cfg), short_side := cfg.INPUT_SHORT_SIDE)
    options = {"overlap": cfg.INFERENCE.OVERLAP, "n_outputs": sum(cfg.MTL.N_OUTPUT_PER_TASK)}
    options["inner_resizing"] = short_side, max(cfg.INFERENCE.SCALES)
    if not short_side:
        window = form.size or _before_zoom(cfg.INFERENCE.WINDOW, cfg)
        return Predictor(net, window=window, **options)
    if kept_window and (not form.size or [*form.size] == [*kept_window]):
        return ExportedPredictor(net, short_side, window=kept_window, **options)
    return Predictor(net, **options)


def _changed(
    stored: Layer, layers: Sequence[Layer], built_in: Collection[str] = ()
) -> tuple[CfgNode, CfgNode]:
    """Return the stored settings, first as they are and then with the user's changes."""
    whole = _resolved(stored)
    before = flatten(whole)
    overrides: dict[str, Any] = {}
    for layer in layers:
        overrides |= (layer_values := layer.parsed())
        for key, value in layer_values.items():
            is_task_subset = key == "MTL.TASKS" and set(value) <= set(before[key])
            if is_task_subset or not (has(key, FIXED) or key in built_in):
                continue
            if value != (was := before[key] if key in before else value_in_use(before, key)):
                made, remedy = ("trained", "train another run")
                if key in built_in:
                    made, remedy = ("exported", "export it again")
                raise UserError(
                    f"{layer.source}: {key} cannot change, since the model was {made} with "
                    f"{was}. Leave it out, or {remedy}."
                )
    # One entry for each task would not fit a subset of them. The network is built from `whole`.
    fewer = {"MODEL.INIT_WEIGHTS": whole.MODEL.INIT_WEIGHTS[:2]} if "MTL.TASKS" in overrides else {}
    cfg = resolve([stored, *layers, Layer(fewer, "")])
    warn_of_unused(cfg, layers, trained=True)
    return whole, cfg
