"""Judging an exported file against the model: on real frames, and in each task's own terms."""

import logging
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from yacs.config import CfgNode

from unite.building import splits
from unite.data.frames import spread
from unite.data.rooms import Rooms
from unite.inference.export.deployable import Form
from unite.inference.export.exported import Runner
from unite.inference.predict.images import read_input
from unite.tasks import Task
from unite.utils.errors import RunError, UserError
from unite.utils.logs import quiet_log

_N_FRAMES, _LONGEST = 3, 640
_LOOSER_IN_HALF = 10


def real_frames(cfg: CfgNode) -> tuple[list[Tensor], str]:
    """A few 3×H×W images, and what they are."""
    try:
        with quiet_log():
            samples = splits.validation_samples(cfg)
        return [
            samples.load(i)["image"] for i in spread(samples.frames, _N_FRAMES)
        ], "validation frames"
    except UserError as error:
        logging.getLogger("unite").info("The file is checked on rendered rooms. %s", error)
        return rendered_frames(), "rendered rooms"


def rendered_frames() -> list[Tensor]:
    return [read_input(Rooms("val", _N_FRAMES, (121, 163)).image(i)) for i in range(_N_FRAMES)]


def as_batches(frames: Sequence[Tensor], size: tuple[int, int] | None) -> list[Tensor]:
    """Where sizes are free, also two upright parts of them as one batch."""

    def resized(image: Tensor, size: Sequence[int]) -> Tensor:
        return F.interpolate(image[None].float(), size, mode="bilinear", antialias=True).round()

    def small(image: Tensor) -> list[int]:
        scale = min(_LONGEST / max(image.shape), 1)
        return [max(round(side * scale), 32) for side in image.shape[1:]]

    batches = [resized(image, size or small(image)) for image in frames]
    parts = [
        resized(own[..., : own.shape[2] // 2 + 1], (150, 112)) for own in (*frames, *frames)[:2]
    ]
    return batches if size else [*batches, torch.cat(parts)]


@torch.no_grad()
def disagreements(
    model: Runner, written: Runner, tasks: Mapping[str, Task], form: Form, batches: Sequence[Tensor]
) -> dict[str, float]:
    """Each task's, on the batch where it is greatest. Raises if one is more than rounding's.

    `model` gives the network's outputs for RGB, and `written` is the file.
    """
    worst = dict.fromkeys(tasks, 0.0)
    for image in batches:
        expected, found = model(image), written(form.encoded(image))
        for name, task in tasks.items():
            as_ids = f"{name}_confidence" in found and form.class_ids
            ours, theirs = (
                task.predict(expected[name]),
                found[name] if as_ids else task.predict_from_postprocessed(found[name]),
            )
            gaps = {task.disagreement_unit: float(task.disagreement(theirs, ours))}
            if task.class_names:  # scores may be wrong though no pixel changes class
                sure = found[f"{name}_confidence"] if as_ids else task.confidence(found[name])
                gaps[" points of confidence"] = float(
                    100 * (sure - task.confidence(expected[name])).abs().mean()
                )
            for unit, gap in gaps.items():
                if not gap <= task.disagreement_limit * (_LOOSER_IN_HALF if form.float16 else 1):
                    raise RunError(_refusal(name, f"{gap:.2g}{unit}", image, form))
            worst[name] = max(worst[name], gaps[task.disagreement_unit])
    return worst


def _refusal(task: str, gap: str, image: Tensor, form: Form) -> str:
    remedy = "Try a fixed --size, the other format, or other versions of torch and onnxruntime"
    return (
        f"The exported {task} differs from the model's by {gap} on a {image.shape[2]}×"
        f"{image.shape[3]} image, so the file was not kept. "
        f"{'Leave out --float16' if form.float16 else remedy}."
    )
