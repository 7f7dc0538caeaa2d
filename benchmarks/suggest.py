"""python -m benchmarks.suggest DATA... --out FOLDER: suggested photos, against random ones.

The learner is a stand-in for training: a linear classifier on frozen DINOv2-small's patches, whose
features FOLDER keeps. It starts from 5 random photos of train/, and gets 5 more in each of two
rounds. It is scored on val/, or with --slice on a third of train/ that it cannot pick from.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import stats
from torch import Tensor

from unite.building import build
from unite.data.sampling.samples import channels_first
from unite.inference.familiarity import familiar_distance
from unite.labelling.choosing import fit_probe
from unite.labelling.photos import pick_photos
from unite.modules.descriptors import described_map, descriptors, distances
from unite.modules.trunks.adapters import standardised
from unite.storage.experiment_file import find_experiment
from unite.training.starting_weights import StartingWeights
from unite.utils.memory import own_the_process, reuse_freed_memory

_ROWS, _PATCH = 20, 14
_STEP, _N_ROUNDS = 5, 2
_COVERED = 0.15  # of a patch, by the rarest class that it then has, so that thin classes count


def _by_doubt_and_distance(doubts: Tensor, vectors: Tensor, known: Tensor, count: int) -> list[int]:
    picks: list[int] = []
    for _ in range(count):
        gaps = distances(vectors, torch.cat([known, vectors[picks]]))
        picks.append(int((doubts * gaps).argmax()))
    return picks


_RULES: dict[str, Callable[[Tensor, Tensor, Tensor, int], Sequence[int]]] = {
    "random": lambda doubts, vectors, known, count: range(count),  # since the photos are shuffled
    "suggested": lambda doubts, *others: pick_photos(*others),
    "doubt alone": lambda doubts, vectors, known, count: doubts.topk(count).indices.tolist(),
    "doubt × distance": _by_doubt_and_distance,
}


class Photos(NamedTuple):
    patches: Tensor  # N×P×C features
    classes: Tensor  # N×P, and -1 where no class covers enough
    descriptors: Tensor


@torch.no_grad()
def _described(data: Path) -> list[Photos]:
    """Return the photos of train/ and of val/."""
    cfg = find_experiment(data, {"MTL.TASKS": ["seg"], "MTL.BACKBONE_TYPE": "DINOv2S"}).resolve()
    StartingWeights.of(cfg).load_into(net := build.network(cfg))
    build.speed(cfg).prepare(net, torch.device("cpu"), training=False).eval()
    splits, numbers = [], torch.arange(cfg.MTL.N_OUTPUT_PER_TASK[0])[:, None, None]
    for split in ("train", "val"):
        rows = []
        for path in sorted((data / split / "images").iterdir()):
            image = Image.open(path).convert("RGB")
            grid = _ROWS, round(_ROWS * image.width / image.height)
            view = channels_first(np.array(image.resize((grid[1] * _PATCH, _ROWS * _PATCH))))[None]
            maps = net.frozen_features(view)
            mask = torch.tensor(np.array(Image.open(data / split / "seg" / f"{path.stem}.png")))
            shares = F.adaptive_avg_pool2d((mask == numbers).float(), grid).flatten(1).T
            patches = standardised(maps[len(net.kept_stages) - 1].float())[0].flatten(1).T
            rows.append((patches, shares, descriptors(described_map(net, view, maps))[0]))
        splits.append([*map(torch.stack, zip(*rows, strict=True))])
    rarity, photos = 1 / splits[0][1].mean((0, 1)), []
    for patches, shares, vectors in splits:
        best, classes = ((shares >= _COVERED) * rarity).max(2)
        photos.append(Photos(patches, classes.where(best > 0, -1), vectors))
    return photos


def _learn(photos: Photos, labelled: list[int]) -> Callable[[Tensor], Tensor]:
    patches, classes = photos.patches[labelled, ::3], photos.classes[labelled, ::3]
    probe = fit_probe(patches[classes >= 0], classes[classes >= 0], int(photos.classes.max()) + 1)
    return lambda asked: probe(asked.flatten(0, 1)).unflatten(0, asked.shape[:2])


def _miou(probabilities: Tensor, true: Tensor) -> float:
    n, valid = probabilities.shape[-1], true >= 0
    counts = (true * n + probabilities.argmax(-1))[valid].bincount(minlength=n * n).view(n, n)
    ious = counts.diagonal() / (counts.sum(0) + counts.sum(1) - counts.diagonal())
    return 100 * float(ious[counts.sum(1) > 0].mean())


def _doubts(probabilities: Tensor) -> Tensor:
    """Return one minus each photo's confidence, in which each predicted class counts alike."""
    confidence, classes = probabilities.max(2)
    means = torch.full_like(probabilities[:, 0], torch.nan)
    return 1 - means.scatter_reduce(1, classes, confidence, "mean", include_self=False).nanmean(1)


def _scores(train: Photos, val: Photos | None, seed: int) -> list[float]:
    """Return each rule's mIoU, as the mean of the rounds. All rules start from the same photos."""
    rng, every = np.random.default_rng(seed), np.arange(len(train.patches))
    if val is None:  # neighbours, since they may be frames of one video
        held, every = np.split(np.roll(every, rng.integers(len(every))), [len(every) // 3])
        val = Photos(*(values[held] for values in train))
    order, scores = rng.permutation(every).tolist(), []
    first = _doubts(_learn(train, order[:_STEP])(train.patches))
    for rule in _RULES.values():
        labelled, doubts = order[:_STEP], first
        for _ in range(_N_ROUNDS):
            rest = [n for n in order if n not in labelled]
            vectors, known = train.descriptors[rest], train.descriptors[sorted(labelled)]
            doubts = doubts[rest].where(distances(vectors, known) <= familiar_distance(known), 1)
            labelled += [rest[n] for n in rule(doubts, vectors, known, _STEP)]
            learner = _learn(train, labelled)
            doubts = _doubts(learner(train.patches))
            scores.append(_miou(learner(val.patches), val.classes))
    return np.reshape(scores, (len(_RULES), _N_ROUNDS)).mean(1).tolist()


def report(data: Path, out: Path, on_slice: bool, n_seeds: int) -> None:
    if not (kept := out / f"{data.name}.pt").exists():
        torch.save([tuple(photos) for photos in _described(data)], kept)
    train, val = (Photos(*tensors) for tensors in torch.load(kept, weights_only=True))
    scores = np.array([_scores(train, None if on_slice else val, n) for n in range(n_seeds)])
    for name, of_rule in zip(_RULES, scores.T, strict=True):
        gains = of_rule - scores[:, 0]
        reach = stats.t.ppf(0.975, n_seeds - 1) * stats.sem(gains)
        line = f"{of_rule.mean():.2f} mIoU, {gains.mean():+.2f} ± {reach:.2f} against random"
        print(f"{data.name}, {name}: {line}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--slice", action="store_true")
    parser.add_argument("--seeds", type=int, default=30)
    arguments = parser.parse_args()
    own_the_process()
    reuse_freed_memory()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for data in arguments.data:
        report(data, arguments.out, arguments.slice, arguments.seeds)


if __name__ == "__main__":
    main()
