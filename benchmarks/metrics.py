"""Scoring predictions of NYUv2's size, beside torchmetrics and per-pixel NumPy arrays."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from itertools import cycle, islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.models import FRAME, ON_GPU, OWN_TASKS
from benchmarks.timing import Row, Work, peak_megabytes, race
from unite.tasks.evaluator import Evaluator

Pair = tuple[dict[str, Tensor], dict[str, Tensor]]  # a frame's predictions and labels
Scores = dict[str, float]
_LIMITS = (11.25, 22.5, 30, 45)


@cache
def _pairs() -> list[Pair]:
    """Smooth maps, with a fifth of the labels invalid."""
    torch.manual_seed(0)

    def smooth(channels: int) -> Tensor:
        return F.interpolate(torch.randn(1, channels, 12, 16), FRAME, mode="bilinear")

    def maps() -> dict[str, Tensor]:
        return {
            "seg": (smooth(1)[0] * 20 % 40).byte().clamp(max=39),
            "normal": F.normalize(smooth(3)),
        }

    pairs = [(maps(), maps()) for _ in range(4)]
    for _, labels in pairs:
        invalid = smooth(1) > 0.55
        labels["seg"][invalid[0]] = 255
        labels["normal"] *= ~invalid
    return pairs


def with_numpy(pairs: Iterable[Pair]) -> Scores:
    confusion, kept = np.zeros((40, 40), np.int64), []
    for predictions, labels in pairs:
        guess, truth = predictions["seg"].numpy(), labels["seg"].numpy()
        cells = truth[truth != 255].astype(np.int64) * 40 + guess[truth != 255]
        confusion += np.bincount(cells, minlength=1600).reshape(40, 40)
        a, b = predictions["normal"][0].numpy(), labels["normal"][0].numpy()
        kept.append((a * b).sum(0)[b.any(0)])
    angles, hits = np.degrees(np.arccos(np.concatenate(kept).clip(-1, 1))), confusion.diagonal()
    return {
        "mIoU": float(100 * np.mean(hits / (confusion.sum(0) + confusion.sum(1) - hits))),
        "mean": float(angles.mean(dtype=np.float64)),
        "median": float(np.median(angles)),
        "rmse": math.sqrt(np.square(angles).mean(dtype=np.float64)),
        **{f"{limit:g}": float(100 * (angles <= limit).mean()) for limit in _LIMITS},
    }


def with_torchmetrics(pairs: Iterable[Pair]) -> Scores:
    from torchmetrics import CatMetric
    from torchmetrics.classification import MulticlassJaccardIndex

    iou = MulticlassJaccardIndex(40, ignore_index=255, validate_args=False)
    kept = CatMetric(nan_strategy="disable")
    for predictions, labels in pairs:
        iou.update(predictions["seg"], labels["seg"])
        cosines = (predictions["normal"] * labels["normal"]).sum(1)[labels["normal"].any(1)]
        kept.update(cosines.clamp(-1, 1).acos().rad2deg())
    angles = kept.compute()
    return {
        "mIoU": 100 * float(iou.compute()),
        "mean": float(angles.mean()),
        "median": float(angles.median()),
        "rmse": math.sqrt(angles.square().mean()),
        **{f"{limit:g}": 100 * int((angles <= limit).sum()) / len(angles) for limit in _LIMITS},
    }


def with_unite(pairs: Iterable[Pair]) -> Scores:
    evaluator = Evaluator(OWN_TASKS, {})
    for predictions, labels in pairs:
        evaluator.update_predictions(predictions, labels)
    return evaluator.compute().metrics


def scoring(score: Callable[[Iterable[Pair]], Scores], n_frames: int) -> Work:
    pairs = _pairs()
    return lambda: score(islice(cycle(pairs), n_frames))


def metrics(rounds: int) -> Iterator[Row]:
    ways = {"NumPy arrays": with_numpy, "unite": with_unite}
    if find_spec("torchmetrics"):
        ways["torchmetrics"] = with_torchmetrics
    own = with_unite(_pairs())
    for name, score in ways.items():
        if any(not abs(value - own[key]) < 0.01 for key, value in score(_pairs()).items()):
            raise RuntimeError(f"{name} scores differently, so the times would not compare")
    rivals = {name: partial(scoring, score, 654) for name, score in ways.items()}
    on_cpu = not ON_GPU  # else the peak would be the GPU's
    yield from race("Metrics, a frame of 654", rivals, rounds, 654, memory=on_cpu)
    if on_cpu:
        peak = peak_megabytes(partial(scoring, with_unite, 65), reuse=True)
        yield Row("Metrics' memory, 65 frames", "unite", peak, "MB")
