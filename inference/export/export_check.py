"""Checking an exported file against the model, on real frames and in each task's own unit."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from yacs.config import CfgNode

from unite.building import splits
from unite.data.frames import spread
from unite.data.sources.bands import network_input
from unite.data.sources.inputs import read_input
from unite.data.synthetic.rooms import Rooms
from unite.inference.export.deployable import Form
from unite.inference.export.exported import Runner, resized_to_levels
from unite.inference.objects import object_tasks
from unite.tasks import Task
from unite.tasks.seg import confidence_of
from unite.utils.errors import RunError, UserError
from unite.utils.logs import log, quiet_log

_N_FRAMES, _LONGEST = 3, 640
_LIMIT, _LIMIT_IN_HALF = 0.1, 1.0  # on a difference from the model, in each task's unit


def real_frames(cfg: CfgNode) -> tuple[list[Tensor], str]:
    """Return a few 3×H×W images to check a file on, and the name of their source."""
    try:
        with quiet_log():
            samples = splits.validation_samples(cfg)
        images = [network_input(samples.load(i)) for i in spread(samples.frames, _N_FRAMES)]
        return images, "validation frames"
    except UserError as error:
        log.info("The file is checked on rendered rooms. %s", error)
        return rendered_frames(len(cfg.INPUT_BANDS)), "rendered rooms"


def rendered_frames(n_bands: int = 0) -> list[Tensor]:
    """Return a few synthetic images, for use when there is no data set."""
    rooms = Rooms("val", _N_FRAMES, (121, 163))
    images = (read_input(rooms.source(index)) for index in range(_N_FRAMES))
    return [image[[0, 1, 2] + [1] * n_bands] for image in images]  # green stands in for a band


def as_batches(frames: Sequence[Tensor], size: tuple[int, int] | None) -> list[Tensor]:
    """Resize each frame into a batch of one. With no `size`, add a batch of two portrait crops."""

    def small(image: Tensor) -> list[int]:
        scale = min(_LONGEST / max(image.shape), 1)
        return [max(round(side * scale), 32) for side in image.shape[1:]]

    batches = [resized_to_levels(image[None], size or small(image)) for image in frames]
    crops = [
        resized_to_levels(frame[None, ..., : frame.shape[2] // 2 + 1], (150, 112))
        for frame in (*frames, *frames)[:2]
    ]
    return batches if size else [*batches, torch.cat(crops)]


@torch.no_grad()
def disagreements(
    model: Runner, written: Runner, tasks: Mapping[str, Task], form: Form, batches: Sequence[Tensor]
) -> dict[str, float]:
    """Return each task's largest difference between the model and the file, over the batches.

    `model` gives the network's outputs for RGB images, and `written` runs the file. Raises RunError
    if a difference is too large to come from rounding.
    """
    worst = dict.fromkeys(tasks, 0.0)
    for image in batches:
        expected, actual = model(image), written(form.encoded(image))
        for name, task in tasks.items():
            as_ids = f"{name}_confidence" in actual and form.class_ids
            if name in object_tasks(tasks):
                gaps = _gaps_of_flows(task, actual[name], expected[name])
            else:
                from_model, from_file = task.predict(expected[name]), actual[name]
                from_file = from_file if as_ids else task.predict_from_postprocessed(from_file)
                gaps = {task.disagreement_unit: float(task.disagreement(from_file, from_model))}
            if task.class_names:  # scores may be wrong though no pixel changes class
                confidence = actual[f"{name}_confidence"] if as_ids else confidence_of(actual[name])
                gaps[" points of confidence"] = float(
                    100 * (confidence - confidence_of(expected[name])).abs().mean()
                )
            for unit, gap in gaps.items():
                if not gap <= (_LIMIT_IN_HALF if form.float16 else _LIMIT):
                    raise RunError(_refusal(name, f"{gap:.2g}{unit}", image, form))
            worst[name] = max(worst[name], gaps[task.disagreement_unit])
    return worst


def _gaps_of_flows(task: Task, actual: Tensor, expected: Tensor) -> dict[str, float]:
    """Compare the outputs that objects are decoded from. Rounding alone may split an object."""
    crossings = (actual[:, 0] > 0) != (expected[:, 0] > 0)
    differences = {
        task.disagreement_unit: crossings.float(),
        " points of confidence": actual[:, 0].sigmoid() - expected[:, 0].sigmoid(),
        "% of a flow's length": actual[:, 1:] - expected[:, 1:],
    }
    return {unit: float(100 * values.abs().mean()) for unit, values in differences.items()}


def _refusal(task: str, gap: str, image: Tensor, form: Form) -> str:
    remedy = "Try a fixed --size, the other format, or other versions of torch and onnxruntime"
    return (
        f"The exported {task} differs from the model's by {gap} on a {image.shape[2]}×"
        f"{image.shape[3]} image, so the file was not kept. "
        f"{'Leave out --float16' if form.float16 else remedy}."
    )
