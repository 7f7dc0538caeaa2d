"""Find the labels, in every split, that the other frames' labels contradict."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from yacs.config import CfgNode

from unite.building import build, splits
from unite.data.formats.base import places_of_classes
from unite.data.frames import spread
from unite.data.points.table import FILE as POINTS_FILE
from unite.data.sampling.augment import nearest_pixels
from unite.data.sampling.samples import Samples
from unite.labelling.features import Features
from unite.labelling.judges import N_FOLDS, Judge, fold_of
from unite.labelling.pool import features_at
from unite.modules.unite_net import resize
from unite.reports.pictures import FramePictures, Picture
from unite.reports.templates import render
from unite.tasks import Task
from unite.utils.atomic import write_text
from unite.utils.errors import UserError
from unite.utils.memory import reuse_freed_memory
from unite.utils.progress import track

log = logging.getLogger("unite")

_N_TEACHING, _MOST_TEACHERS = 100_000, 2000  # pixels of all frames together, and frames
_N_JUDGED = 1024  # pixels of each frame
_LONGEST = 640  # the longest side of a picture on the page
_WORDS = {"wrong": "they differ", "a right point": "they agree"}  # a judge may be the wrong one


class _Pixels(NamedTuple):
    frame: int
    features: Tensor
    labels: Tensor
    feature_map: Tensor | None = None  # of the whole frame


class _Verdict(NamedTuple):
    frame: int
    score: float
    finding: str
    points: list[dict[str, Any]]  # the suspect rows of points.csv


def run_audit(
    cfg: CfgNode, count: int, page: Path, cache_settings: Mapping[str, Any] | None = None
) -> dict[str, list[dict[str, Any]]]:
    """Write the audit's `page`, and return up to `count` most suspect frames for each task."""
    reuse_freed_memory()
    tasks = {name: task for name, task in build.tasks(cfg).items() if not task.scores_whole_images}
    if not tasks:
        raise UserError(
            "Edges cannot be audited. Set MTL.TASKS to the segmentation they come from."
        )
    look = _Look(splits.training_as_labelled(cfg), Features(cfg, cache_settings))
    judges = _train_judges(look, tasks)
    frames = look.samples.frames
    if not judges:
        raise UserError(f"An audit needs {N_FOLDS} labelled images or more. Label some more.")

    verdicts: dict[str, list[_Verdict]] = {name: [] for name in judges}
    for index in track(range(len(frames)), "judging", "image"):
        for name, pixels in look.pixels(index, {n: tasks[n] for n in judges}, _N_JUDGED):
            judge = judges[name][fold_of(index, len(frames))]
            verdicts[name].append(_verdict(look, tasks[name], judge, pixels))

    suspects, shown = dict[str, list[dict[str, Any]]](), dict[str, list[dict[str, Any]]]()
    for name, task_verdicts in verdicts.items():
        mean_score = fmean(verdict.score for verdict in task_verdicts)
        suspects[name], shown[name] = [], []
        for index, score, finding, points in sorted(task_verdicts, key=lambda v: -v.score)[:count]:
            if score > 0:
                found: dict[str, Any] = {
                    "image": frames.name(index),
                    "label": frames.labelled(index)[name],
                }
                found |= {"score": score / mean_score, "finding": finding, "points": points}
                judge = judges[name][fold_of(index, len(frames))]
                suspects[name].append(found)
                shown[name].append(
                    found | {"pictures": look.pictures(index, tasks[name], judge, points)}
                )
    counts = {name: len(task_verdicts) for name, task_verdicts in verdicts.items()}
    title = Path(cfg.DATASET_DIR).name or cfg.DATASET_NAME
    write_text(page, render("audit.html", name=title, shown=shown, counts=counts, tasks=tasks))
    return suspects


def _verdict(look: "_Look", task: Task, judge: Judge, pixels: _Pixels) -> _Verdict:
    """Judge a frame's label file by a sample of its pixels, and each of its points by itself."""
    frames, index = look.samples.frames, pixels.frame
    score, findings, suspect = 0.0, list[str](), list[dict[str, Any]]()
    rows = frames.point_rows(index) if task.reads == "seg" else ()
    if not (rows and Path(frames.labelled(index)[task.name]).name == POINTS_FILE):
        score, finding = judge.verdict(pixels.features, pixels.labels)
        findings += filter(None, [finding])
    if rows and pixels.feature_map is not None:
        places = torch.tensor([(int(row.point.y), int(row.point.x)) for row in rows]) + 0.5
        features = features_at(pixels.feature_map, places / torch.tensor(frames.header(index).size))
        labels = torch.tensor(
            [places_of_classes([row.point.name], task.class_names)[0] for row in rows]
        )
        judged = zip(judge.disputed_points(features, labels), rows, strict=True)
        for (odds, opinion), (_, (x, y, name), line) in sorted(judged, reverse=True):
            if odds:
                score, looks_like = score + odds, task.class_names[opinion]
                suspect.append(
                    {"line": line, "x": x, "y": y, "class": name, "looks_like": looks_like}
                )
                findings.append(
                    f"line {line}, at x={x:g}, y={y:g}, is {name} and looks like {looks_like}"
                )
    return _Verdict(index, score, "; ".join(findings), suspect)


class _Look:
    """This reads the labelled frames together with their frozen features."""

    def __init__(self, samples: Samples, features: Features) -> None:
        self.samples, self._features = samples, features

    def _seen(self, index: int) -> tuple[Mapping[str, Tensor], Tensor]:
        sample = self.samples.load(index)
        return sample, self._features(Image.fromarray(sample["image"].permute(1, 2, 0).numpy()))

    def pixels(
        self, index: int, tasks: Mapping[str, Task], count: int
    ) -> Iterator[tuple[str, _Pixels]]:
        """Yield each task's name and a random sample of `count` labelled pixels of the frame."""
        if not tasks.keys() & self.samples.frames.labelled(index):
            return
        sample, features = self._seen(index)
        for name, task in tasks.items():
            if len(valid := task.valid(sample[name][None])[0].nonzero()):
                places = valid[torch.randint(len(valid), (count,))]
                labels = sample[name][..., places[:, 0], places[:, 1], None]
                shares = (places + 0.5) / torch.tensor(sample["image"].shape[1:])
                yield name, _Pixels(index, features_at(features, shares), labels, features)

    def pictures(
        self, index: int, task: Task, judge: Judge, points: Sequence[Mapping[str, Any]]
    ) -> list[Picture]:
        """Return the page's pictures of a frame. The suspect `points` get their lines' numbers."""
        sample, features = self._seen(index)
        size = sample["image"].shape[1:]
        step = max(max(size) // _LONGEST, 1)
        outputs = judge.outputs(features)
        if not points:  # a point is judged by its own patch, and not by a blend of several
            outputs = resize(outputs, [max(side // step, 1) for side in size])
        rows, columns = map(torch.from_numpy, map(nearest_pixels, outputs.shape[2:], size))
        opinion = task.predict(outputs)[0][..., rows[:, None], columns]
        frame = FramePictures(task, sample["image"], sample[task.name], _LONGEST)
        lines = {(int(point["y"]), int(point["x"])): str(point["line"]) for point in points}
        differing = frame.error("where they differ", opinion, lines)
        legend = {_WORDS.get(name, name): colour for name, colour in differing.legend.items()}
        return [
            frame.photo(),
            frame.label(),
            frame.values("opinion", opinion),
            differing._replace(legend=legend),
        ]


def _train_judges(look: _Look, tasks: Mapping[str, Task]) -> dict[str, Sequence[Judge]]:
    """Return, by task, one judge for each fold, trained on the other folds."""
    frames = look.samples.frames
    seen = {name: list[_Pixels]() for name in tasks}
    teachers: dict[int, dict[str, int]] = {}
    for name in tasks:  # a task may have labels on few frames
        labelled = [index for index in range(len(frames)) if name in frames.labelled(index)]
        for place in spread(labelled, min(len(labelled), _MOST_TEACHERS)):
            share = _N_TEACHING // min(len(labelled), _MOST_TEACHERS)
            teachers.setdefault(labelled[place], {})[name] = share
    for index in track(sorted(teachers), "looking", "image"):
        for name, sample in look.pixels(index, {n: tasks[n] for n in teachers[index]}, _N_JUDGED):
            kept = teachers[index][name]
            seen[name].append(
                _Pixels(index, sample.features[:kept].half(), sample.labels[..., :kept, :])
            )

    judges: dict[str, Sequence[Judge]] = {}
    for name, pixels in seen.items():
        folds = [fold_of(sample.frame, len(frames)) for sample in pixels]
        if len(pixels) < N_FOLDS or len(set(folds)) < 2:
            log.warning("Too few images have %s labels to judge them.", name)
            continue
        task_judges = []
        for fold in track(range(N_FOLDS), f"learning {name}", "fold"):
            training = [sample for sample, at in zip(pixels, folds, strict=True) if at != fold]
            features = torch.cat([sample.features for sample in training])
            labels = torch.cat([sample.labels for sample in training], dim=-2)
            task_judges.append(Judge(tasks[name], features, labels))
        judges[name] = task_judges
    return judges
