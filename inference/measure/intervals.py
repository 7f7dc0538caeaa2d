"""The 95% intervals of the classes' totals, from the errors of the model that predicted them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unite.data.formats.class_names import BACKGROUND
from unite.inference.familiarity import FLAGS
from unite.inference.held_out import held_out_measures
from unite.inference.measure.subjects import legends_of
from unite.inference.predict.journal import Journal, digest_of
from unite.inference.scale import Scale
from unite.inference.trained import Trained
from unite.measuring.tables import Row
from unite.tasks.measures import COUNT, SHARE
from unite.tasks.totals import LEAST_IMAGES, LEAST_WITH_CLASS, Amounts, ErrorModel

# What a folder of predictions keeps of a model's held-out errors. `errors_of` describes it.
Errors = Mapping[str, Any]

_MOST_FLAGGED = 0.1  # of the images. A few of the held-out ones would be flagged as well
_SAME_SIZE = 2  # a raster within this factor of a held-out image's pixels counts as one such image


class Entry(NamedTuple):
    """An entry is one class in one image, with what its total needs besides the row."""

    row: Row
    valid_area: float
    errors: Errors | None  # None for labels, and for masks that were measured without their model
    pieces: float  # see `pieces_of`


def errors_of(trained: Trained) -> Errors:
    """Return the `reason` why no total has an interval, or else `tasks`, by each legend's task.

    A task has for each measure the number of held-out `images`, and each class's error `models`.
    The `digest` tells these errors from another model's.
    """
    measures, reason = held_out_measures(trained)
    tasks: dict[str, dict[str, Any]] = {}
    for legend in legends_of(trained.tasks):
        for measure, name in ((SHARE, legend.segmentation or legend.objects), (COUNT, legend.task)):
            summary = measures.get(name, {"images": 0, "classes": {}})
            models = {
                c: of[measure]["error_model"]
                for c, of in summary["classes"].items()
                if measure in of
            }
            models = {c: list(ErrorModel(**model)) for c, model in models.items() if model}
            tasks.setdefault(legend.task, {})[measure] = {
                "images": summary["images"],
                "models": models,
            }
    return {"reason": reason, "tasks": tasks, "digest": digest_of(reason, tasks)}


def errors_in(journal: Journal) -> dict[str, Errors]:
    """Return the errors of the models that have predicted into a folder, by their digests."""
    models = (description.model for description in journal.descriptions.values())
    return {model["errors"]["digest"]: model["errors"] for model in models}


def pieces_of(trained: Trained, n_pixels: float, scale: Scale) -> float:
    """Return how many held-out images a raster of so many valid pixels is worth."""
    measures, sizes = held_out_measures(trained)[0], trained.image_sizes
    held_out = max((summary["mean_pixels"] for summary in measures.values()), default=0)
    if not (held_out and sizes and n_pixels):
        return 1.0
    usual_scale = sizes.scale(trained.cfg.INPUT_SHORT_SIDE) * trained.input_gain
    pieces = n_pixels * math.prod(scale) / (held_out * usual_scale**2)
    return 1.0 if 1 / _SAME_SIZE < pieces < _SAME_SIZE else pieces


def interval_columns(entries: Sequence[Entry]) -> Row:
    """Return the ends of one class's total area, share and count, and a `note` on what they lack.

    What the user has corrected counts as exact.
    """
    predicted = [e for e in entries if e.valid_area and not e.row.get("corrected")]
    flagged = [e for e in predicted if e.row.get("familiarity") in FLAGS]
    whole, notes, ends = sum(entry.valid_area for entry in entries), [], {}
    if predicted and not (reason := _why_none(predicted, flagged, whole)):
        errors, row = predicted[0].errors or {}, predicted[0].row
        by_measure = errors["tasks"][row.get("task") or next(iter(errors["tasks"]))]
        for measure in (SHARE,) if row[COUNT] is None else (SHARE, COUNT):
            if values := by_measure[measure]["models"].get(row["class"]):
                ends[measure] = _ends(ErrorModel(*values), entries, measure)
            elif row["class"] != BACKGROUND:  # which a model with only objects does not score
                notes.append(_why_no_model(by_measure[measure]["images"], bool(ends)))
        if flagged and ends:
            notes.append(
                f"The model's errors do not hold for flagged images ({len(flagged):,} here). The "
                "interval allows each from nothing to at least twice its prediction."
            )
        if ends and any(entry.row.get("surface_m2") is not None for entry in entries):
            notes.append("No interval for the surface, since its depth has errors of its own.")
    elif predicted:
        notes.append(f"No interval. {reason}.")
    columns: Row = {}
    areas, counts = ends.get(SHARE, ()), ends.get(COUNT, ())
    shares = [area / whole for area in areas]
    for key, pair in (("area", areas), (SHARE, shares), (COUNT, [*map(round, counts)])):
        columns[f"{key}_low"], columns[f"{key}_high"] = pair or (None, None)
    return columns | {"note": " ".join(notes[:1] if not ends else notes) or None}


def _why_none(predicted: Sequence[Entry], flagged: Sequence[Entry], whole: float) -> str:
    """Return why the errors do not hold for these images, or "" if they do."""
    errors = predicted[0].errors
    if not all(entry.errors for entry in predicted):
        return "Some masks were measured without their model. Predict them with --format csv"
    if any(entry.errors is not errors for entry in predicted):
        return "Several models predicted these images. Give each a folder of its own"
    if errors and errors["reason"]:
        return str(errors["reason"])
    if sum(entry.valid_area for entry in flagged) > _MOST_FLAGGED * whole:
        return (
            "The model's errors are not known for unfamiliar or blank images, and images.csv flags "
            f"{len(flagged):,} of {len(predicted):,}. Leave those out, or train on some like them"
        )
    return ""


def _why_no_model(n_images: int, is_only_of_the_count: bool) -> str:
    start = "No interval for the count." if is_only_of_the_count else "No interval."
    if n_images < LEAST_IMAGES:
        return (
            f"{start} Too few images were held out: {n_images} with whole masks, and it takes "
            f"{LEAST_IMAGES}. Label more, or raise TRAIN.HOLDOUT, and train again."
        )
    return (
        f"{start} Under {LEAST_WITH_CLASS} held-out images show the class and its limits. Label "
        "more such images, and train again."
    )


def _ends(model: ErrorModel, entries: Sequence[Entry], measure: str) -> tuple[float, float]:
    """Return the interval of the total area, if `measure` is the share, or of the total count."""
    is_share, low, high = measure == SHARE, 0.0, 0.0
    by_file: dict[Any, list[float]] = {}  # the amount, the weight and the pieces
    for row, valid_area, _, pieces in entries:
        amount, weight = (row["area"], valid_area) if is_share else (row[COUNT] or 0, pieces)
        if row.get("corrected") or not valid_area:
            low, high = low + amount, high + amount
        elif row.get("familiarity") in FLAGS:
            most = max(2 * amount, weight * (1 if model.is_of_the_rest else model.largest))
            high += min(most, weight) if is_share else most
        else:  # a video's frames and a file's pages may all err alike, and so count as one image
            sums = by_file.setdefault(row.get("image"), [0.0, 0.0, pieces])
            sums[:2] = sums[0] + amount, sums[1] + weight
    if not by_file:
        return low, high
    amounts, weights, parts = np.array(list(by_file.values())).T
    ends = model.interval(Amounts(amounts / weights, weights, parts), is_share)
    return low + ends[0], high + ends[1]
