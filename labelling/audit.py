"""Find the labels, in every split, that the other frames' labels contradict."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from heapq import nlargest
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from yacs.config import CfgNode

from unite.building import build, splits
from unite.data.formats.class_names import BACKGROUND, places_of_classes
from unite.data.frames import Frames, spread
from unite.data.labels import VOID
from unite.data.points.table import FILE as POINTS_FILE
from unite.data.points.table import Row
from unite.data.sampling.augment import nearest_pixels
from unite.data.sampling.samples import Samples
from unite.labelling.features import Features
from unite.labelling.judges import N_FOLDS, Judge, fold_of
from unite.labelling.pool import features_at
from unite.modules.unite_net import resize
from unite.reports.pictures import FramePictures, Picture
from unite.reports.templates import render
from unite.tasks import Instances, Seg, Task
from unite.tasks.objects.classes import OBJECT
from unite.tasks.overlays import photo_tile
from unite.utils.atomic import write_text
from unite.utils.errors import UserError
from unite.utils.logs import log
from unite.utils.memory import reuse_freed_memory
from unite.utils.progress import track

_N_TEACHING, _MOST_TEACHERS = 100_000, 2000  # pixels of all frames together, and frames
_N_JUDGED = 1024  # pixels of each frame
_LONGEST = 640  # the longest side of a picture on the page
_WORDS = {"wrong": "they differ", "a right point": "they agree"}  # a judge may be the wrong one


class _LabelledFrame:
    """One frame's labels, together with its frozen features.

    The labels of the tasks `with_objects` become two classes, the background and the objects.
    """

    def __init__(
        self, samples: Samples, features_of: Features, with_objects: Mapping[str, Task], index: int
    ) -> None:
        self._frames, self._index, self._sample = samples.frames, index, samples.load(index)
        self._objects = {name: (task, self._sample[name]) for name, task in with_objects.items()}
        for name, (_, ids) in self._objects.items():
            self._sample[name] = ids.sign().where(ids >= 0, VOID).byte()
        self._size = self._sample["image"].shape[1:]
        self._features = features_of(photo_tile(self._sample["image"]))

    def random_pixels(self, task: Task) -> tuple[Tensor, Tensor] | None:
        """Return the features and the labels of some labelled pixels, as a `Judge` takes them."""
        label = self._sample[task.name]
        if not len(valid := task.valid(label[None])[0].nonzero()):
            return None
        places = valid[torch.randint(len(valid), (_N_JUDGED,))]
        return self._features_at(places), label[..., places[:, 0], places[:, 1], None]

    def _features_at(self, places: Tensor) -> Tensor:
        return features_at(self._features, (places + 0.5) / torch.tensor(self._size))

    def verdict(self, judge: Judge) -> dict[str, Any] | None:
        """Judge the label file by a sample of its pixels, and each point by itself."""
        if not (pixels := self.random_pixels(task := judge.task)):
            return None
        label_file = self._frames.labelled(self._index)[task.name]
        reads_points = task.reads == "seg" and task.class_names
        rows = self._frames.point_rows(self._index) if reads_points else ()
        has_only_points = rows and Path(label_file).name == POINTS_FILE
        score, finding = (0.0, "") if has_only_points else judge.verdict(*pixels)
        findings, points = [finding], []
        for (odds, predicted), (_, (x, y, name), line) in self._judged_points(judge, rows):
            if odds:
                score, looks_like = score + odds, task.class_names[predicted]
                points.append(
                    {"line": line, "x": x, "y": y, "class": name, "looks_like": looks_like}
                )
                findings.append(
                    f"line {line}, at x={x:g}, y={y:g}, is {name} and looks like {looks_like}"
                )
        return {
            "image": self._frames.name(self._index),
            "label": label_file,
            "score": score,
            "finding": "; ".join(filter(None, findings)),
            "points": points,
        }

    def _judged_points(
        self, judge: Judge, rows: Sequence[Row]
    ) -> list[tuple[tuple[float, int], Row]]:
        """Return each row after its entry of `Judge.disputed_points`, the most suspect first."""
        if not rows:
            return []
        places = torch.tensor([(int(row.point.y), int(row.point.x)) for row in rows])
        labels = [places_of_classes([row.point.name], judge.task.class_names)[0] for row in rows]
        disputes = judge.disputed_points(self._features_at(places), torch.tensor(labels))
        return sorted(zip(disputes, rows, strict=True), reverse=True)

    def pictures(self, judge: Judge, points: Sequence[Mapping[str, Any]]) -> list[Picture]:
        """Return the page's pictures. The suspect `points` get their lines' numbers."""
        task, step = judge.task, max(max(self._size) // _LONGEST, 1)
        outputs = judge.outputs(self._features)
        if not points:  # a point is judged by its own patch, and not by a blend of several
            outputs = resize(outputs, [max(side // step, 1) for side in self._size])
        rows, columns = map(torch.from_numpy, map(nearest_pixels, outputs.shape[2:], self._size))
        prediction = task.predict(outputs)[0][..., rows[:, None], columns]
        frame = FramePictures(task, self._sample["image"], self._sample[task.name], _LONGEST)
        lines = {(int(point["y"]), int(point["x"])): str(point["line"]) for point in points}
        differing = frame.error("where they differ", prediction, lines)
        legend = {_WORDS.get(name, name): colour for name, colour in differing.legend.items()}
        photo, label, predicted = frame.side_by_side({"prediction": prediction})
        if task.name in self._objects:
            object_task, ids = self._objects[task.name]
            _, label = FramePictures(
                object_task, self._sample["image"], ids, _LONGEST
            ).side_by_side({})
        return [photo, label, predicted, differing._replace(legend=legend)]


def run_audit(
    cfg: CfgNode, count: int, page: Path, cache_settings: Mapping[str, Any]
) -> dict[str, list[dict[str, Any]]]:
    """Write the audit's `page`, and return up to `count` most suspect frames for each task."""
    reuse_freed_memory()
    all_tasks = build.tasks(cfg)
    tasks = {name: task for name, task in all_tasks.items() if not task.needs_whole_image}
    # A judge sees one patch at a time. So it can tell where objects are, but not where two meet.
    with_objects = {name: task for name, task in all_tasks.items() if isinstance(task, Instances)}
    tasks |= {name: Seg(name, [BACKGROUND, OBJECT]) for name in with_objects}
    if not tasks:
        raise UserError(
            "Edges cannot be audited. Set MTL.TASKS to the segmentation they come from."
        )
    samples = splits.training_as_labelled(cfg)
    frames = samples.frames
    read = partial(_LabelledFrame, samples, Features(cfg, cache_settings), with_objects)
    if not (judges := _train_judges(frames, read, tasks)):
        raise UserError(f"An audit needs {N_FOLDS} labelled images or more. Label some more.")

    verdicts = {name: dict[int, dict[str, Any]]() for name in judges}  # by task and frame
    for index in track(range(len(frames)), "judging", "image"):
        if judges.keys() & frames.labelled(index):
            frame = read(index)
            for name, by_fold in judges.items():
                if verdict := frame.verdict(by_fold[fold_of(index, len(frames))]):
                    verdicts[name][index] = verdict

    suspects = {name: list[dict[str, Any]]() for name in judges}
    pictures = {name: list[list[Picture]]() for name in judges}
    for name, by_frame in verdicts.items():
        scores = {index: verdict["score"] for index, verdict in by_frame.items()}
        for index in nlargest(count, filter(scores.get, scores), key=scores.__getitem__):
            judge, verdict = judges[name][fold_of(index, len(frames))], by_frame[index]
            suspects[name].append(verdict | {"score": scores[index] / fmean(scores.values())})
            pictures[name].append(read(index).pictures(judge, verdict["points"]))
    title = Path(cfg.DATASET_DIR).name or cfg.DATASET_NAME
    text = render("audit.html", name=title, verdicts=verdicts, suspects=suspects, pictures=pictures)
    write_text(page, text)
    return suspects


def _train_judges(
    frames: Frames, read: Callable[[int], _LabelledFrame], tasks: Mapping[str, Task]
) -> dict[str, list[Judge]]:
    """Return, by task, one judge for each fold, trained on the other folds."""
    teachers = {}
    for name in tasks:  # a task may have labels on few frames
        labelled = [index for index in range(len(frames)) if name in frames.labelled(index)]
        teachers[name] = {labelled[place] for place in spread(labelled, _MOST_TEACHERS)}
    examples = {name: list[tuple[int, Tensor, Tensor]]() for name in tasks}  # each with its fold
    for index in track(sorted(set[int]().union(*teachers.values())), "looking", "image"):
        frame, fold = read(index), fold_of(index, len(frames))
        for name, task in tasks.items():
            if index in teachers[name] and (pixels := frame.random_pixels(task)):
                (features, labels), n_kept = pixels, _N_TEACHING // len(teachers[name])
                examples[name].append((fold, features[:n_kept].half(), labels[..., :n_kept, :]))

    judges: dict[str, list[Judge]] = {}
    for name, of_task in examples.items():
        if len(of_task) < N_FOLDS or len({fold for fold, *_ in of_task}) < 2:
            log.warning("Too few images have %s labels to judge them.", name)
            continue
        for judged in track(range(N_FOLDS), f"learning {name}", "fold"):
            features = torch.cat([rows for fold, rows, _ in of_task if fold != judged])
            labels = torch.cat([rows for fold, _, rows in of_task if fold != judged], dim=-2)
            judges.setdefault(name, []).append(Judge(tasks[name], features, labels))
    return judges
